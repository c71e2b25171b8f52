import subprocess
import sys

from tests.support.ingestion import write_phantom_series


def test_locate_on_migrated_database_imports_neither_sqlalchemy_nor_queue(client, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "ctloc_db", "locate", write_phantom_series(tmp_path)]
    log = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "ctloc_db.store.atlas_search" in imported and "onnxruntime" in imported
    assert not imported & {"sqlalchemy", "alembic", "procrastinate", "pynetdicom"}
