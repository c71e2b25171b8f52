import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ctloc_db.catalog.contents import select_archive_slices
from ctloc_db.imaging.grid import Plane
from ctloc_db.imaging.voxels.in_memory import read_array
from ctloc_db.prediction.series_fit import sample_slices
from ctloc_db.workflows.ingest import index as indexing
from tests.support.ingestion import (
    LANDMARKS,
    get_statuses,
    list_archive,
    query_rows,
    truncate_file,
    write_phantom_series,
)
from tests.support.orthanc import find_free_port
from tests.support.phantom import (
    generate_uid,
    load_grid,
    make_datasets,
    make_nifti,
    make_phantom,
    save_datasets,
    set_tags,
    write_series,
)
from tests.support.torso import generate_scan, get_landmarks, render_torso


@pytest.fixture
def pixel_reads(monkeypatch):
    """Counts the slices whose pixels are read, for whatever purpose."""
    from ctloc_db.imaging.dicom import pixels
    from ctloc_db.imaging.voxels import block

    reads = []
    for module, name in ((pixels, "read_hu"), (block, "_to_pixels")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, original=original: reads.append(1) or original(*args))
    return reads


def test_second_index_reads_only_new_scans(phantoms, tmp_path, pixel_reads):
    write_phantom_series(tmp_path / "a")
    make_nifti(make_phantom(seed=1)).to_filename(tmp_path / "b.nii.gz")
    assert get_statuses(phantoms.index(tmp_path)) == ["indexed", "indexed"]
    pixel_reads.clear()
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged", "unchanged"]
    assert not pixel_reads
    write_phantom_series(tmp_path / "c", 2)
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged", "unchanged", "indexed"]


def test_index_streams_results_and_resumes(phantoms, tmp_path):
    for seed in range(3):
        write_phantom_series(tmp_path / str(seed), seed)
    next(phantoms.iter_index(tmp_path))
    assert len(list_archive(phantoms)) == 1
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged", "indexed", "indexed"]


def test_complete_series_replaces_partial_but_not_conversely(phantoms, tmp_path):
    images = make_datasets(make_phantom())
    (part,) = phantoms.index(save_datasets(tmp_path / "first", images[3:9]))
    (whole,) = phantoms.index(save_datasets(tmp_path / "all", images))
    assert (whole.status, whole.notes) == ("updated", (f"Replaces volume {part.volume}",))
    for partial_source in (tmp_path / "first", tmp_path / "all" / "0000.dcm"):
        assert [(result.status, result.volume) for result in phantoms.index(partial_source)] == [
            ("unchanged", whole.volume)
        ]
    assert [(volume.slices, volume.source) for volume in list_archive(phantoms)] == [
        (12, str(tmp_path / "all"))
    ]


@pytest.mark.parametrize("seed", range(3))
def test_concurrent_subsets_leave_only_complete_series(phantoms, tmp_path, seed):
    images, rng = make_datasets(make_phantom()), random.Random(seed)
    parts = [images, images, *(rng.sample(images, rng.randint(1, 11)) for _ in range(6))]
    rng.shuffle(parts)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(
            phantoms.index, [save_datasets(tmp_path / str(n), part) for n, part in enumerate(parts)]
        )
    assert all(result.ok for (result,) in results)
    assert [volume.slices for volume in list_archive(phantoms)] == [12]


def test_second_phase_and_overlapping_subset_replace_nothing(phantoms, tmp_path):
    series_tags = {"SeriesInstanceUID": generate_uid(), "StudyInstanceUID": generate_uid(), "PatientID": "p"}
    first = make_datasets(make_phantom(), AcquisitionNumber=1, **series_tags)
    phantoms.index(save_datasets(tmp_path / "low", first[:7]), save_datasets(tmp_path / "high", first[4:]))
    phantoms.index(
        save_datasets(
            tmp_path / "late", make_datasets(make_phantom(seed=1), AcquisitionNumber=2, **series_tags)
        )
    )
    assert [volume.slices for volume in list_archive(phantoms)] == [7, 8, 12]


def test_volume_merged_from_two_incomplete_phases_is_replaced(phantoms, tmp_path):
    series_tags = {"SeriesInstanceUID": generate_uid(), "StudyInstanceUID": generate_uid(), "PatientID": "p"}
    early, late = (make_datasets(make_phantom(seed=n), AcquisitionNumber=n, **series_tags) for n in (1, 2))
    save_datasets(tmp_path, early[:6], "a")
    assert get_statuses(phantoms.index(save_datasets(tmp_path, late[6:], "b"))) == ["indexed"]
    save_datasets(tmp_path, early[6:], "c")
    phantoms.index(save_datasets(tmp_path, late[:6], "d"))
    assert query_rows(
        phantoms, "SELECT count(DISTINCT instance_uid), count(*) FROM slices WHERE volume_id > 3"
    ) == [(24, 24)]


@pytest.mark.parametrize("source_kind", ["nifti", "dicom"])
def test_overwritten_file_replaces_stale_volume(phantoms, tmp_path, source_kind):
    def write_scan(seed):
        if source_kind == "dicom":
            return write_phantom_series(tmp_path, seed)
        make_nifti(make_phantom(seed=seed)).to_filename(tmp_path / "scan.nii")
        return tmp_path

    phantoms.index(write_scan(0))
    (result,) = phantoms.index(write_scan(1))
    assert result.status == "updated"
    assert [volume.volume for volume in list_archive(phantoms)] == [result.volume]


@pytest.mark.parametrize("source_kind", ["nifti", "dicom"])
def test_touched_files_are_unchanged_although_grid_differs(phantoms, tmp_path, monkeypatch, source_kind):
    """Another release or processor may round the working grid differently."""
    if source_kind == "dicom":
        write_phantom_series(tmp_path)
    else:
        make_nifti(make_phantom()).to_filename(tmp_path / "scan.nii")
    (first,) = phantoms.index(tmp_path)
    to_grid = Plane.to_grid
    monkeypatch.setattr(Plane, "to_grid", lambda plane, hu: to_grid(plane, hu + 30))
    for path in tmp_path.iterdir():
        os.utime(path)
    assert [(result.status, result.volume) for result in phantoms.index(tmp_path)] == [
        ("unchanged", first.volume)
    ]


@pytest.mark.parametrize("step_mm", [0.5, 0.625, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 5, 10])
@pytest.mark.parametrize("length_mm", [0, 7, 300, 1700])
def test_archive_slices_are_about_2_5_mm_apart(step_mm, length_mm):
    z_mm = np.arange(0, length_mm + 0.1, step_mm) - 311.7
    indices = select_archive_slices(z_mm)
    assert set(sample_slices(z_mm)) <= set(indices)
    assert len(indices) == len(z_mm) if step_mm >= 2.5 else len(indices) <= 1.1 * length_mm / 2.5 + 2
    assert all(0 < step <= max(step_mm, 4) + 1e-6 for step in np.diff(z_mm[indices]))


@pytest.mark.parametrize("is_hu_measured", [True, False])
def test_thin_series_of_earlier_release_is_unchanged(phantoms, tmp_path, monkeypatch, is_hu_measured):
    """Release 0.4 read other slices between the samples, and release 0.3 measured no HU."""
    write_series(tmp_path, make_phantom(48), 1.25)
    with monkeypatch.context() as patch:
        patch.setattr(
            indexing,
            "select_archive_slices",
            lambda z_mm: np.union1d(sample_slices(z_mm, 2.5), sample_slices(z_mm)),
        )
        (first,) = phantoms.index(tmp_path)
    if not is_hu_measured:
        query_rows(phantoms, "DELETE FROM enhancement WHERE volume_id = %s RETURNING 1", first.volume)
    for path in tmp_path.iterdir():
        os.utime(path)
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged"]


@pytest.mark.parametrize("is_middle_changed", [False, True])
def test_changed_pixels_with_same_uids_are_predicted_again(phantoms, tmp_path, is_middle_changed):
    images = make_datasets(make_phantom())
    (first,) = phantoms.index(save_datasets(tmp_path, images))
    os.utime(tmp_path / "0003.dcm")
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged"]
    position_query = "SELECT position FROM slices WHERE volume_id = %s ORDER BY slice_index"
    assert np.diff(np.ravel(query_rows(phantoms, position_query, first.volume))).sum() > 0
    flipped = make_datasets(make_phantom()[::-1])
    flipped[6] = flipped[6] if is_middle_changed else images[6]
    save_datasets(tmp_path, set_tags(images, PixelData=lambda index: flipped[index].PixelData))
    (second,) = phantoms.index(tmp_path)
    assert (second.status, [volume.volume for volume in list_archive(phantoms)]) == (
        "updated",
        [second.volume],
    )
    assert np.diff(np.ravel(query_rows(phantoms, position_query, second.volume))).sum() < 0


def test_overwriting_one_of_two_copies_keeps_volume(phantoms, tmp_path):
    for name in "ab":
        make_nifti(make_phantom()).to_filename(tmp_path / f"{name}.nii")
    assert get_statuses(phantoms.index(tmp_path)) == ["indexed", "unchanged"]
    make_nifti(make_phantom(seed=1)).to_filename(tmp_path / "b.nii")
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged", "indexed"]
    assert len(list_archive(phantoms)) == 2


def test_index_records_moved_scan_but_not_corrupt_copy(phantoms, tmp_path):
    phantoms.index(write_phantom_series(tmp_path / "old"))
    (tmp_path / "old").rename(tmp_path / "new")
    assert get_statuses(phantoms.index(tmp_path / "new")) == ["unchanged"]
    truncate_file(shutil.copytree(tmp_path / "new", tmp_path / "corrupt") / "0005.dcm")
    assert phantoms.index(tmp_path / "corrupt")[0].reason == "unreadable"
    assert [volume.source for volume in list_archive(phantoms)] == [str(tmp_path / "new")]


@pytest.mark.parametrize("slice_index", range(1, 5))
def test_index_skips_volume_while_slice_is_truncated(phantoms, tmp_path, slice_index):
    write_phantom_series(tmp_path, z_mm=0.5)  # so thin that most slices are not sampled
    original_bytes = truncate_file(tmp_path / f"000{slice_index}.dcm")
    (result,) = phantoms.index(tmp_path)
    assert (result.reason, result.failed, list_archive(phantoms)) == ("unreadable", True, [])
    (tmp_path / f"000{slice_index}.dcm").write_bytes(original_bytes)
    assert get_statuses(phantoms.index(tmp_path)) == ["indexed"]


def test_add_skips_truncated_volume(phantoms, tmp_path):
    make_nifti(make_phantom()).to_filename(tmp_path / "scan.nii")
    truncate_file(tmp_path / "scan.nii")
    assert phantoms.add(tmp_path / "scan.nii", landmarks=LANDMARKS)[0].reason == "unreadable"
    assert len(phantoms.volumes("atlas")) == 3


def test_unavailable_server_and_internal_error_do_not_abort_batch(phantoms, ctloc, tmp_path, monkeypatch):
    original = indexing.run_inference

    def infer_or_raise(phantoms, model, volume, *args, **options):
        if len(volume) == 7:
            raise KeyError(volume.location)
        return original(phantoms, model, volume, *args, **options)

    monkeypatch.setattr(indexing, "run_inference", infer_or_raise)
    sources = (
        f"http://127.0.0.1:{find_free_port()}/dicom-web",
        write_phantom_series(tmp_path / "a", slices=7),
        write_phantom_series(tmp_path / "b"),
    )
    status, output, _ = ctloc("index", "--json", *sources)
    results = [json.loads(line) for line in output.splitlines()]
    assert status == 1
    assert [result["reason"] for result in results] == ["unavailable", "internal-error", None]
    assert str(tmp_path) not in results[1]["message"]


def test_model_switch_during_read_indexes_with_new_model(phantoms, tmp_path, monkeypatch):
    original = indexing.run_inference

    def switch_model_and_infer(*args, **options):
        if len(phantoms.model.list()) == 1:
            phantoms.model.fit(k2=2)
        return original(*args, **options)

    monkeypatch.setattr(indexing, "run_inference", switch_model_and_infer)
    phantoms.index(write_phantom_series(tmp_path))
    model_query = (
        "SELECT model_id FROM volumes WHERE role = 'archive' UNION SELECT model_id FROM archive_vectors"
    )
    assert query_rows(phantoms, model_query) == [(phantoms.model.list()[1].id,)]


def test_promoted_archive_volume_stays_in_atlas(phantoms, tmp_path):
    images = make_datasets(make_phantom(13))
    (indexed,) = phantoms.index(save_datasets(tmp_path, images[:12]))
    assert [(result.status, result.volume) for result in phantoms.add(tmp_path, landmarks=LANDMARKS)] == [
        ("added", indexed.volume)
    ]
    assert get_statuses(phantoms.index(tmp_path)) == ["unchanged"]
    phantoms.index(save_datasets(tmp_path, images))
    write_phantom_series(tmp_path, 5, slices=13)
    phantoms.index(tmp_path)
    assert indexed.volume in [volume.volume for volume in phantoms.volumes("atlas")]


def test_add_replaces_partial_atlas_volume(phantoms, tmp_path):
    images = make_datasets(make_phantom(14))
    phantoms.add(save_datasets(tmp_path, images[:12]), landmarks=LANDMARKS)
    phantoms.add(save_datasets(tmp_path, images), landmarks=LANDMARKS)
    assert [volume.slices for volume in phantoms.volumes("atlas")] == [12, 12, 12, 14]


@pytest.mark.parametrize("is_middle_changed", [False, True])
def test_add_replaces_grid_for_changed_pixels_with_same_uids(phantoms, tmp_path, is_middle_changed):
    images, new_images = make_datasets(make_phantom()), make_datasets(make_phantom(seed=1))
    new_images[6] = new_images[6] if is_middle_changed else images[6]
    phantoms.add(save_datasets(tmp_path, images), landmarks=LANDMARKS)
    assert get_statuses(phantoms.add(save_datasets(tmp_path, images), landmarks=LANDMARKS)) == ["unchanged"]
    save_datasets(tmp_path, set_tags(images, PixelData=lambda index: new_images[index].PixelData))
    (second,) = phantoms.add(tmp_path, landmarks=LANDMARKS)
    assert (second.status, len(phantoms.volumes())) == ("updated", 4)
    assert np.array_equal(phantoms.open_volume(second.volume).read_grid(range(12)), load_grid(tmp_path)[0])


def test_add_accepts_in_memory_volume(phantoms):
    volume = read_array(make_phantom(seed=9), (5, 2.5, 2.5))
    assert get_statuses(
        phantoms.add(volume, landmarks=LANDMARKS) + phantoms.add(volume, landmarks=LANDMARKS)
    ) == [
        "added",
        "unchanged",
    ]


def test_index_records_location_of_starter_volume(client, shared):
    path = shared / "corpus/volumes/hcc-006.nii.gz"
    (result,) = client.index(path)
    assert (result.status, list_archive(client)) == ("unchanged", [])
    assert np.array_equal(client.open_volume(result.volume).read_grid([3]), load_grid(path)[0][[3]])


def test_rotated_volume_stays_upright_under_every_model(client, shared, tmp_path):
    grid, z_mm = (part[::3] for part in load_grid(shared / "corpus/volumes/lidc-idri-0001.nii.gz"))
    (upright,) = client.index(write_series(tmp_path / "upright", grid, z_mm))
    (rotated,) = client.index(write_series(tmp_path / "rotated", grid[:, ::-1, ::-1], z_mm))
    assert "180 degrees" in rotated.notes[-1]
    client.model.use("paper")
    assert get_statuses(client.index(tmp_path)) == ["updated", "updated"]
    feature_query = "SELECT data FROM features WHERE volume_id = %s ORDER BY descriptor_id"
    assert query_rows(client, feature_query, rotated.volume) == query_rows(
        client, feature_query, upright.volume
    )
    for name in ("upright", "rotated"):
        client.add(tmp_path / name, landmarks={"t6": z_mm[len(z_mm) // 2]})
    assert query_rows(client, feature_query, rotated.volume) == query_rows(
        client, feature_query, upright.volume
    )


@pytest.fixture
def chest():
    """A scan of a patient who is not in the atlas, and its landmarks."""
    return *generate_scan("chest"), get_landmarks("chest")


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_stored_volume_keeps_its_rotation(torsos, chest, tmp_path, quarter_turns):
    grid, z_mm = (part[::3] for part in chest[:2])
    (result,) = torsos.index(write_series(tmp_path, np.rot90(grid, -quarter_turns, (1, 2)), z_mm))
    for location in (torsos.stored_location(result), *torsos.locate(result)):
        assert (
            location.quarter_turns == quarter_turns and f"{90 * quarter_turns} degrees" in location.notes[0]
        )
    volume = torsos.open_volume(result)
    assert np.array_equal(volume.read([3]), volume.read_grid([3]))
    assert np.array_equal(volume.read([3]), grid[[3]])


def test_add_and_find_correct_rotation(torsos, chest, tmp_path):
    grid, z_mm, landmarks = chest
    rotated = write_series(tmp_path / "rotated", np.rot90(grid, 1, (1, 2)), z_mm)
    torsos.index(write_series(tmp_path / "upright", grid, z_mm))
    assert torsos.find(like=rotated)[0].distance < 0.01
    assert abs(torsos.align(rotated, tmp_path / "upright").offset_mm) < 1
    (added,) = torsos.add(rotated, landmarks=landmarks)
    assert "degrees off the header" in added.notes[-1]
    assert np.array_equal(torsos.open_volume(added.volume).read_grid([9]), grid[[9]])


def test_add_keeps_rotation_if_model_disagrees_with_annotations(torsos, chest, tmp_path):
    grid, z_mm = np.rot90(chest[0][::3], 1, (1, 2)), chest[1][::3]
    (added,) = torsos.add(write_series(tmp_path, grid, z_mm), landmarks={"knee": z_mm[9]})
    assert np.array_equal(torsos.open_volume(added.volume).read_grid([9]), grid[[9]])


def test_add_refuses_upside_down_scan_with_one_landmark(torsos, chest, tmp_path):
    grid, z_mm, landmarks = chest
    (result,) = torsos.add(write_series(tmp_path, grid, -z_mm), landmarks={"carina": -landmarks["carina"]})
    assert (result.reason, "upside down" in result.message) == ("bad-annotation", True)


@pytest.mark.parametrize("source_kind", ["directory", "zip", "atlas"])
def test_shrunk_series_replaces_stored_volume(phantoms, tmp_path, source_kind):
    directory = write_phantom_series(tmp_path / "scan")

    def make_source():
        return shutil.make_archive(directory, "zip", directory) if source_kind == "zip" else directory

    (whole,) = (
        phantoms.add(directory, landmarks=LANDMARKS)
        if source_kind == "atlas"
        else phantoms.index(make_source())
    )
    for number in (0, 1, 11):
        (directory / f"{number:04}.dcm").unlink()
    (remainder,) = phantoms.index(make_source())
    assert [(volume.volume, volume.slices) for volume in list_archive(phantoms)] == [(remainder.volume, 9)]
    assert whole.volume not in [match.volume for match in phantoms.find(touches=(0, 1))]
    assert len(phantoms.volumes("atlas")) == 3 + (source_kind == "atlas")
    assert phantoms.fetch(remainder, range=(0, 1), out=tmp_path / "out")[0].slice_count == 9


def test_output_shows_location_of_each_volume(phantoms, ctloc, tmp_path):
    directories = [str(write_phantom_series(tmp_path / name)) for name in "ab"]
    for output in (ctloc("index", tmp_path).stdout, ctloc("volumes").stdout):
        assert all(directory in output for directory in directories)


def test_unfamiliar_scan_is_refused_on_every_index(client, ctloc, tmp_path):
    noise = np.random.default_rng(0).normal(0, 400, (6, 128, 128))
    write_series(tmp_path, noise)
    outcomes = [ctloc("index", "--json", tmp_path) for _ in range(2)]
    assert [(outcome.status, json.loads(outcome.stdout)["status"]) for outcome in outcomes] == [
        (1, "refused")
    ] * 2


def test_summaries_omit_regions_in_gaps(torsos, tmp_path):
    z_mm = np.arange(1000, 1520, 5)
    grid = render_torso(z_mm, seed=20)
    (whole,) = torsos.locate(write_series(tmp_path / "whole", grid, z_mm))
    is_kept = [
        located.height_mm is not None and not 1190 < located.height_mm < 1445 for located in whole.slices
    ]
    (location,) = torsos.locate(write_series(tmp_path / "gapped", grid[is_kept], z_mm[is_kept]))
    torsos.index(tmp_path / "gapped")
    assert list_archive(torsos)[0].summary == torsos.find(touches="abdomen")[0].summary == location.summary
    assert "chest" not in location.summary and "abdomen" in location.summary and len(location.runs_mm) == 2
