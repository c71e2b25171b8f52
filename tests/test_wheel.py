import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from ctloc_db.store.embedded import EmbeddedServer


@pytest.mark.slow
def test_wheel_locates_example_with_empty_home(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    installed, home = tmp_path / "installed", tmp_path / "home"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    for part in (
        "py.typed",
        "starter/CREDITS.md",
        "migrations/env.py",
        "store/sql/archive.sql",
        "web/static/index.html",
    ):
        assert (installed / "ctloc_db" / part).exists()
    try:
        process = subprocess.run(
            [sys.executable, "-m", "ctloc_db", "locate", "--example"],
            cwd=installed,  # which comes first on the path
            env=os.environ | {"CTLOC_HOME": str(home)},
            capture_output=True,
            text=True,
        )
    finally:
        EmbeddedServer(home).stop()
    assert process.returncode == 0 and ": head" in process.stdout, process.stderr
