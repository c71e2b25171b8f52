"""Bulk inserts with binary COPY."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from ctloc_db.store.database import Connection


def copy_rows(
    connection: Connection, table: str, types: Mapping[str, str], rows: Iterable[Sequence[object]]
) -> None:
    """`types` gives each column's PostgreSQL type, in the order of the rows' values."""
    with connection.cursor().copy(f"COPY {table} ({', '.join(types)}) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(list(types.values()))
        for row in rows:
            copy.write_row(row)


def convert_nan_to_none(values: NDArray[np.float64]) -> list[float | None]:
    """A missing value is NaN in arrays and NULL in SQL."""
    return [None if value != value else value for value in values.tolist()]
