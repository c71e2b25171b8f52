"""Analysts read the published views through SQLAlchemy."""

import pytest
from psycopg.conninfo import make_conninfo
from sqlalchemy import func, select, text
from sqlalchemy.exc import ProgrammingError

import ctloc_db
from tests.support.ingestion import write_phantom_series


@pytest.mark.parametrize("options", ["", "-c role=ctloc_reader"])
def test_owner_and_reader_can_query_published_views(phantoms, tmp_path, options):
    (indexed,) = phantoms.index(write_phantom_series(tmp_path))
    with (
        ctloc_db.connect(make_conninfo(phantoms.url, options=options)) as client,
        client.db.engine().connect() as connection,
    ):
        views = client.db.views
        assert {"archive", "run_summary", "job_log"} <= set(views)
        assert not {"volumes", "run_parts"} & set(views)
        for view in views.values():
            connection.execute(select(view)).all()
        count_query = select(func.count()).select_from(views["slice_positions"])
        is_indexed_volume = client.db.views["slice_positions"].c.volume_id == indexed.volume
        assert connection.scalar(count_query.where(is_indexed_volume)) == 12


def test_reader_cannot_query_tables(phantoms):
    with ctloc_db.connect(make_conninfo(phantoms.url, options="-c role=ctloc_reader")) as reader:
        with pytest.raises(ctloc_db.CtlocError, match="role may not"):
            reader.volumes()
        with reader.db.engine().connect() as connection, pytest.raises(ProgrammingError, match="denied"):
            connection.execute(text("SELECT FROM volumes"))
