"""Chooses the image source for a path or URL."""

from pkgutil import resolve_name

from ctloc_db.imaging.sources.base import ImageSource
from ctloc_db.imaging.sources.files import FileSource
from ctloc_db.imaging.sources.server import Server
from ctloc_db.urls import SERVER_CLASSES, is_url


def open_source(location: str) -> ImageSource:
    """Opens no file or connection yet."""
    return open_server(location) if is_url(location) else FileSource(location)


def open_server(url: str) -> Server:
    return _get_server_class(url)(url)


def validate_url(url: str) -> str:
    """Returns `url` normalised for storage. Sends no request."""
    _get_server_class(url).validate_url(url)
    return url.rstrip("/")


def _get_server_class(url: str) -> type[Server]:
    """For an unknown scheme, DICOMweb's validation gives the error message."""
    scheme = "".join(url.lower().partition("://")[:2])
    return resolve_name(SERVER_CLASSES.get(scheme, SERVER_CLASSES["http://"]))
