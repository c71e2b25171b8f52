import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the file system encoding is always UTF-8")
def test_unencodable_scan_name_is_refused(tmp_path):
    (table := tmp_path / "a.csv").write_text("scan,landmark,z_mm\nSchädel,c3,10\n", encoding="utf-8")
    code = (
        "import sys; from ctloc_db.workflows.ingest.annotated_scans import list_table_scans;"
        "print(list_table_scans(sys.argv[1])[0].message)"
    )
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    assert b"PYTHONUTF8=1" in subprocess.check_output([sys.executable, "-c", code, table], env=environment)
