"""The base class of the client's method groups."""

from ctloc_db.catalog.context import Context


class Methods:
    """A group of the client's methods, such as `client.model`."""

    def __init__(self, context: Context) -> None:
        self._context = context
