"""SQLAlchemy access for users: an engine, and the published views as `Table` objects."""

from collections.abc import Mapping
from types import MappingProxyType
from weakref import WeakKeyDictionary

from sqlalchemy import Engine, MetaData, NullPool, Table, create_engine

from ctloc_db.store.database import SCHEMA, Connection, Database

_SELECT_PUBLISHED_VIEWS = f"""SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('{SCHEMA}')
                 AND obj_description(oid, 'pg_class') = 'Published'"""
# Cached, because SQLAlchemy treats two `Table` objects for one view as different tables.
_view_cache: WeakKeyDictionary[Database, Mapping[str, Table]] = WeakKeyDictionary()


def build_engine(database: Database) -> Engine:
    """The engine pools no connections, so it needs no disposal and survives a server restart or a fork."""

    def open_connection() -> Connection:
        connection = database.connect()
        connection.autocommit = False
        return connection

    return create_engine("postgresql+psycopg://", creator=open_connection, poolclass=NullPool)


def get_published_views(database: Database) -> Mapping[str, Table]:
    if database not in _view_cache:
        with database.snapshot() as connection:
            names = [name for (name,) in connection.execute(_SELECT_PUBLISHED_VIEWS)]
        metadata = MetaData(SCHEMA)
        metadata.reflect(build_engine(database), views=True, only=names)
        _view_cache.setdefault(
            database, MappingProxyType({view.name: view for view in metadata.sorted_tables})
        )
    return _view_cache[database]
