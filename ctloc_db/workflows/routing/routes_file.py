"""Reads a routes file. Its keys are the fields of `FindOptions` and `FetchRequest`."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ctloc_db.arguments import PathLike
from ctloc_db.catalog.context import Context
from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.sources.dimse.address import Peer, is_dimse_url, parse_peer
from ctloc_db.options import FetchRequest, FindOptions
from ctloc_db.parameters import OptionField, get_option_fields
from ctloc_db.results import DeliveryKind
from ctloc_db.workflows.fetch.fetch import make_plan
from ctloc_db.workflows.routing.notify import Webhook
from ctloc_db.workflows.search.find import VolumeFinder

MAX_ROUTES = 100
MAX_FILE_BYTES = 1 << 20
_NAME_PATTERN = re.compile(r"\w[\w .-]{0,63}")
# These page or rank the results of a search, or belong to one scan.
_UNSUPPORTED_FILTERS = ("like", "slice_index", "tags", "limit", "after")
_UNSUPPORTED_FETCH_OPTIONS = ("volume", "masks")
# By an option's type on the command line. The options themselves validate the values.
_TOML_TYPES: dict[object, tuple[tuple[type, ...], str]] = {
    bool | None: ((bool,), "true or false"),
    int | None: ((int,), "an integer"),
    float | None: ((int, float), "a number"),
}
_TEXT_TYPES = (str, int, float, date)

type Table = Mapping[str, Any]


@dataclass(frozen=True)
class _RouteFilters(FindOptions):
    requires_query = False


@dataclass(frozen=True)
class Route:
    name: str
    finder: VolumeFinder
    destination: Peer | Path | Webhook
    request: FetchRequest | None  # with no volume; None for a webhook

    @property
    def kind(self) -> DeliveryKind:
        destination = self.destination
        return "dicom" if isinstance(destination, Peer) else "directory" if self.request else "notify"


def read_routes(context: Context, file: PathLike) -> dict[str, Route]:
    """Raises a `UsageError` that names the invalid key, and quotes no URL."""
    document = _read_toml(Path(file))
    if unknown_keys := sorted(document.keys() - {"routes"}):
        raise _make_key_error(unknown_keys[0], "Unknown key. Each route is a table named [routes.NAME].")
    tables = document.get("routes")
    if not (isinstance(tables, dict) and 0 < len(tables) <= MAX_ROUTES):
        raise _make_key_error("routes", f"There must be 1 to {MAX_ROUTES} tables named [routes.NAME].")
    directory = Path(file).absolute().parent
    return {name: _parse_route(context, name, table, directory) for name, table in tables.items()}


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"The routes file cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"The routes file must be at most {MAX_FILE_BYTES:,} bytes.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError("The routes file must be saved as UTF-8.") from None
    except RecursionError:
        raise UsageError("The routes file is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"The routes file is not valid TOML: {error}.") from None


def _parse_route(context: Context, name: str, table: object, directory: Path) -> Route:
    path = f"routes.{name}"
    if not _NAME_PATTERN.fullmatch(name):
        raise _make_key_error(
            path, "A name has up to 64 letters, digits, spaces, dots, hyphens or underscores."
        )
    if not isinstance(table, dict):
        raise _make_key_error(path, "A route must be a table named [routes.NAME].")
    fetch_table = {key: value for key, value in table.items() if key not in ("match", "notify")}
    fetch_fields = _resolve_keys(
        path, fetch_table, FetchRequest, _UNSUPPORTED_FETCH_OPTIONS, "match", "notify"
    )
    if not isinstance(filters := table.get("match"), dict):
        raise _make_key_error(
            f"{path}.match", 'A route needs filters such as { covers = "chest" }, or {} for every volume.'
        )
    finder = _build_from_table(
        f"{path}.match",
        filters,
        _resolve_keys(f"{path}.match", filters, _RouteFilters, _UNSUPPORTED_FILTERS),
        lambda values: VolumeFinder(context, _RouteFilters(**values)),
    )
    if ("out" in table) == ("notify" in table):
        raise _make_key_error(path, "A route needs exactly one of `out` and `notify`.")
    if "notify" in table:
        if fetch_table:
            raise _make_key_error(f"{path}.{next(iter(fetch_table))}", "This key needs `out`, not `notify`.")
        try:
            return Route(name, finder, Webhook(table["notify"]), None)
        except UsageError as error:
            raise _make_key_error(f"{path}.notify", str(error)) from None

    def build_request(values: Table) -> FetchRequest:
        is_whole = not values.keys() & {"range", "at", "like"}
        out = _resolve_output(values.get("out", "."), directory)
        request = FetchRequest([], **{"all": is_whole, **values, "out": out})
        make_plan(context, request)
        return request

    request = _build_from_table(path, fetch_table, fetch_fields, build_request)
    out = str(request.out)
    return Route(name, finder, parse_peer(out) if is_dimse_url(out) else Path(out).resolve(), request)


def _resolve_output(out: object, directory: Path) -> str:
    """A relative directory is relative to the routes file, since a service's working directory varies."""
    if not (isinstance(out, str) and out.strip()):
        raise UsageError("`out` must be a directory or dicom://AE@HOST:PORT.")
    if ":/" not in out and re.search(r"@.*:[0-9]+$", out):
        raise UsageError("A DICOM node is written as dicom://AE@HOST:PORT.")
    try:
        return out if ":/" in out else str(directory / Path(out).expanduser())
    except RuntimeError, ValueError:
        raise UsageError("`out` starts with ~, but that user has no home directory.") from None


def _resolve_keys(
    path: str, table: Table, options_type: type, unsupported_names: tuple[str, ...], *other_keys: str
) -> dict[str, str]:
    """Maps each key to its field's name, and checks its value's type. `_mm` is optional, as in a flag."""
    fields = {
        spelling: field
        for field in get_option_fields(options_type)
        for spelling in (field.name, field.name.removesuffix("_mm"))
    }
    name_by_key: dict[str, str] = {}
    for key, value in table.items():
        if (field := fields.get(key.replace("-", "_"))) is None:
            known_keys = [*other_keys, *(name for name in fields if name not in unsupported_names)]
            hint = "".join(
                f" Did you mean `{name}`?" for name in get_close_matches(key.lower(), known_keys, 1)
            )
            raise _make_key_error(f"{path}.{key}", f"Unknown key.{hint}")
        if field.name in unsupported_names:
            raise _make_key_error(f"{path}.{key}", "A route cannot use this option.")
        if field.name in name_by_key.values():
            raise _make_key_error(f"{path}.{key}", f"`{field.name}` is given twice.")
        if expected_type := _describe_type_mismatch(field, value):
            raise _make_key_error(f"{path}.{key}", f"The value must be {expected_type}.")
        name_by_key[key] = field.name
    return name_by_key


def _describe_type_mismatch(field: OptionField, value: object) -> str | None:
    if expectation := _TOML_TYPES.get((field.option.text_type or field.type) | None):
        return None if type(value) in expectation[0] else expectation[1]
    items = value if isinstance(value, list) else [value]
    # An empty list would silently disable a filter.
    return (
        None if items and all(type(item) in _TEXT_TYPES for item in items) else "a string or a list of them"
    )


def _build_from_table[T](
    path: str, table: Table, name_by_key: Mapping[str, str], build: Callable[[Table], T]
) -> T:
    """If `build` fails, names the keys without which it would not fail in that way."""

    def try_build(omitted_key: str | None) -> T | str:
        try:
            return build({name_by_key[key]: value for key, value in table.items() if key != omitted_key})
        except (UsageError, RefusalError) as error:
            return str(error)

    if not isinstance(result := try_build(None), str):
        return result
    invalid_keys = [f"{path}.{key}" for key in table if try_build(key) != result]
    raise _make_key_error(" and ".join(invalid_keys) or path, result)


def _make_key_error(path: str, message: str) -> UsageError:
    return UsageError(f"In the routes file, {path}: {message}")
