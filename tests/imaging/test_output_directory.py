import subprocess
import sys
from pathlib import Path

import pytest

from ctloc_db.errors import RefusalError, UsageError
from ctloc_db.imaging.output_directory import stage_files, validate_output_directory
from ctloc_db.imaging.read import read_scans

EXIT_ON_SECOND_RENAME_SCRIPT = """
import os, pathlib, sys
from ctloc_db.imaging.output_directory import stage_files
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]).endswith("b") and os._exit(9))
with stage_files(pathlib.Path(sys.argv[1])) as staging_directory:
    for name in "abc":
        (staging_directory / name).write_text(name)
"""


def write_files(directory):
    with stage_files(directory) as staging_directory:
        for name in "abc":
            (staging_directory / name).write_text(name)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


def test_killed_writer_leaves_complete_files_and_retry_succeeds(tmp_path):
    assert subprocess.run([sys.executable, "-c", EXIT_ON_SECOND_RENAME_SCRIPT, tmp_path]).returncode == 9
    assert read_files(tmp_path) == {"a": "a"}
    assert [result.files for result in read_scans(tmp_path)] == [(str(tmp_path / "a"),)]
    write_files(tmp_path)
    assert read_files(tmp_path) == {"a": "a", "b": "b", "c": "c"}


def test_stage_files_overwrites_only_empty_files(tmp_path):
    (tmp_path / "b").touch()
    (tmp_path / "c").write_text("existing")
    with pytest.raises(RefusalError, match="named c"):
        write_files(tmp_path)
    assert read_files(tmp_path) == {"b": "", "c": "existing"}
    (tmp_path / "c").unlink()
    write_files(tmp_path)
    assert read_files(tmp_path) == {"a": "a", "b": "b", "c": "c"}


@pytest.mark.parametrize(
    "out", ["http://pacs/a", Path("HTTPS://pacs"), "s3://a", "", "a\0", "file", "file/a"]
)
def test_non_directory_output_raises_usage_error(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(UsageError, match="must be a directory"):
        validate_output_directory(out)
    assert validate_output_directory("new/at 10:30") == Path("new/at 10:30")
