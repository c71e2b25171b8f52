import csv
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest

from ctloc_db.errors import RefusalError
from ctloc_db.results import Fetched
from ctloc_db.workflows.fetch import manifest as manifest_module
from ctloc_db.workflows.fetch.manifest import Manifest


def write_slice(directory, name, volume=1):
    (path := directory / name).parent.mkdir(exist_ok=True)
    path.write_text("pixels")
    return Fetched(source="scan", status="fetched", files=(str(path),), volume=volume, first_z_mm=-12.5)


def run_fetch(directory, names, level="l3", volume=1):
    with Manifest(directory, level) as manifest:
        for name in names:
            manifest.add_row(write_slice(directory, name, volume))


def read_columns(directory, *columns):
    with (directory / "manifest.csv").open(newline="", encoding="utf-8") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    "convert_text",
    [
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,\r\n",
        lambda text: text.replace(",", ";").replace("-12.5", "-12,5"),
        lambda text: text.replace(",", "\t"),
        lambda text: "\n".join(
            ",".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in text.split()
        ),
        lambda text: "\n".join(line.rstrip(",") for line in text.split()),
        lambda text: text + text.split()[-1],
    ],
    ids=["no-newline", "bom-crlf", "semicolons", "tabs", "reordered", "short-rows", "duplicate-row"],
)
def test_manifest_saved_by_spreadsheet_keeps_rows(convert_text, tmp_path):
    run_fetch(tmp_path, ["a", "b"])
    (path := tmp_path / "manifest.csv").write_text(convert_text(path.read_text()), newline="")
    run_fetch(tmp_path, ["c"])
    assert read_columns(tmp_path, "file", "z_mm", "notes") == [(name, "-12.5", "") for name in "abc"]


def test_user_columns_persist_while_file_exists(tmp_path):
    run_fetch(tmp_path, "abc")
    path = tmp_path / "manifest.csv"
    path.write_text("checked," + path.read_text().rstrip().replace("\n", "\nyes,"))
    (tmp_path / "b").unlink()
    (tmp_path / "c").unlink()
    run_fetch(tmp_path, "ab", "l4")
    assert read_columns(tmp_path, "file", "level", "checked") == [("a", "l4", "yes"), ("b", "l4", "")]


def test_killed_run_leaves_one_valid_row_per_file(tmp_path):
    run_fetch(tmp_path, "ab")
    (tmp_path / "b").unlink()
    manifest = Manifest(tmp_path, "l3")  # never closed
    for name, volume in (("a", 1), ("b", 2), ("c", 3)):
        manifest.add_row(write_slice(tmp_path, name, volume))
    assert read_columns(tmp_path, "file", "volume") == [("a", "1"), ("b", "2"), ("c", "3")]


def test_failed_rewrite_keeps_manifest(tmp_path, monkeypatch):
    run_fetch(tmp_path, "a")

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_fetch(tmp_path, "a", "l4")
    assert read_columns(tmp_path, "file", "level") == [("a", "l3")]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "manifest.csv"]


def test_rewrite_count_is_independent_of_row_count(tmp_path, monkeypatch):
    rewrites, names = [], [f"volume-{number}/a.dcm" for number in range(300)]
    monkeypatch.setattr(os, "fsync", rewrites.append)
    for level in ("l3", "l4"):
        run_fetch(tmp_path, names, level)
    assert len(rewrites) == 1 and read_columns(tmp_path, "file", "level") == [(name, "l4") for name in names]


def test_concurrent_runs_lose_no_row(tmp_path):
    def fetch_twice(number):
        for level in ("l3", "l4"):
            run_fetch(tmp_path, [f"{number:02}"], level)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch_twice, range(20)))
    assert sorted(read_columns(tmp_path, "file", "level")) == [(f"{number:02}", "l4") for number in range(20)]


def test_escaped_filenames_keep_their_rows(tmp_path):
    run_fetch(tmp_path, ["=1+1.nii", "a\udce4.nii", "line\rbreak.nii"])
    run_fetch(tmp_path, ["=1+1.nii"])
    assert read_columns(tmp_path, "file") == [("'=1+1.nii",), ("a\\udce4.nii",), ("line\\rbreak.nii",)]


@pytest.mark.parametrize(("suffix", "cause"), [(b"\xe4", "UTF-8"), (b"b,l3,2", "Line 2")])
def test_unreadable_manifest_is_refused_unchanged(suffix, cause, tmp_path):
    run_fetch(tmp_path, "a")
    (path := tmp_path / "manifest.csv").write_bytes(expected := path.read_bytes().rstrip() + suffix)
    with pytest.raises(RefusalError, match=cause):
        Manifest(tmp_path, "l3")
    assert path.read_bytes() == expected


def test_piped_level_column_is_not_a_fetched_level(tmp_path):
    for _ in range(2):
        with Manifest(tmp_path, None) as manifest:
            manifest.add_row(write_slice(tmp_path, "a"), {"level": "severe"})
    assert read_columns(tmp_path, "file", "level") == [("a", "severe")]


def test_deferred_rewrites_are_rare_and_keep_one_row_per_level(tmp_path, monkeypatch):
    def deliver_slice(volume, slice_index=0):
        with Manifest(tmp_path, "l3", defers_rewrite=True) as manifest:
            fetched = write_slice(tmp_path, f"volume-{volume}/{slice_index}", volume)
            manifest.add_row(replace(fetched, first_slice=slice_index), {"scan_key": f"volume-{volume}"})

    deliver_slice(1)
    (tmp_path / "volume-1/0").unlink()
    parse_manifest = Mock(wraps=manifest_module._parse_manifest)
    monkeypatch.setattr(manifest_module, "_parse_manifest", parse_manifest)
    for volume in range(2, 100):
        deliver_slice(volume)
    assert parse_manifest.call_count < 8
    assert Manifest(tmp_path, "l3", defers_rewrite=True).get_scan_key(tmp_path / "VOLUME-5/0") == "volume-5"

    deliver_slice(98)  # a retry
    deliver_slice(99, 7)  # a retry after a correction
    (path := tmp_path / "manifest.csv").write_text(path.read_text() + "volume-100/0,l")  # a killed append
    for volume in (101, 100):
        deliver_slice(volume)
    expected = [(f"volume-{volume}/{7 * (volume == 99)}", str(volume)) for volume in range(2, 102)]
    assert sorted(read_columns(tmp_path, "file", "volume")) == sorted(expected)
