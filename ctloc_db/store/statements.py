"""Executes SQLAlchemy statements on psycopg connections, in their current transaction."""

from collections.abc import Iterable, Mapping
from typing import Any

from psycopg import Cursor
from psycopg.rows import class_row, tuple_row
from sqlalchemy import ClauseElement, ColumnElement, Table, any_, literal
from sqlalchemy.dialects.postgresql import ARRAY, Insert, insert
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.util import LRUCache

from ctloc_db.store.database import Connection

_DIALECT = PGDialect_psycopg(paramstyle="pyformat")
_compiled_statements: LRUCache[Any, Any] = LRUCache(500)


def execute_statement(
    connection: Connection,
    statement: ClauseElement,
    row_class: type | None = None,
    *,
    prepare: bool | None = None,
) -> Cursor[Any]:
    """Rows are tuples, or `row_class` instances built from the column names. psycopg adapts the values."""
    cursor = connection.cursor(row_factory=class_row(row_class) if row_class else tuple_row)
    return cursor.execute(*_compile_statement(statement), prepare=prepare, binary=True)


def _compile_statement(statement: ClauseElement) -> tuple[str, Mapping[str, Any]]:
    """Caches the SQL by the statement's structure, as an `Engine` does. Compiling costs more than a query."""
    cache_key = statement._generate_cache_key()
    compiled: Any = cache_key and _compiled_statements.get(cache_key.key)
    if compiled is None:
        compiled = statement.compile(dialect=_DIALECT, cache_key=cache_key)
        if cache_key:
            _compiled_statements[cache_key.key] = compiled
    parameters = compiled.construct_params(extracted_parameters=cache_key and cache_key.bindparams)
    if compiled.post_compile_params or compiled.literal_execute_params:  # as for `in_`
        expanded = compiled.construct_expanded_state(parameters)
        return expanded.statement, expanded.parameters
    return compiled.string, parameters


def fetch_scalar(connection: Connection, statement: ClauseElement) -> Any:
    """The first column of the first row; None if there is no row."""
    row = execute_statement(connection, statement).fetchone()
    return row[0] if row else None


def fetch_column(
    connection: Connection, statement: ClauseElement, *, prepare: bool | None = None
) -> list[Any]:
    return [row[0] for row in execute_statement(connection, statement, prepare=prepare)]


def build_upsert(
    table: Table, update_condition: ColumnElement[bool] | None = None, /, **values: Any
) -> Insert:
    """Inserts `values`, or on a primary key conflict updates the row if it meets `update_condition`."""
    statement = insert(table).values(**values)
    updates = {name: statement.excluded[name] for name in values if not table.c[name].primary_key}
    return statement.on_conflict_do_update(
        index_elements=table.primary_key, set_=updates, where=update_condition
    )


def equals_any(column: ColumnElement[Any], values: Iterable[Any]) -> ColumnElement[bool]:
    """Like `in_`, but binds one array, which avoids the limit on the parameter count."""
    return column == any_(literal(list(values), ARRAY(column.type)))
