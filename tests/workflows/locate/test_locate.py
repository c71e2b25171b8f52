"""The starter atlas on real scans of patients that it does not contain."""

import socket
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest

import ctloc_db
from ctloc_db import Reason
from ctloc_db.imaging.dicom import pixels
from tests.support.ingestion import truncate_file
from tests.support.phantom import load_grid, write_series
from tests.support.torso import generate_scan, render_torso
from tests.support.truth import compute_errors_mm, compute_true_heights, get_slice_column, read_landmarks

ANNOTATED_SERIES = ("abdomen-5mm", "chest-implicit", "chest-jpegls")


@pytest.fixture(scope="module")
def starter_client(postgres, starter_template):
    with postgres.create_database(source_url=starter_template) as url, ctloc_db.connect(url) as client:
        yield client


@pytest.fixture(scope="module")
def abdomen(shared):
    return load_grid(shared / "dicom" / "abdomen-5mm")[0]


@pytest.mark.parametrize("model", ["paper", "learned"])
def test_example_is_located_in_head(starter_client, model):
    (location,) = starter_client.locate(example=True, model=model)
    assert (location.status, location.model, location.regions) == ("located", model, ["head"])


@pytest.mark.parametrize(
    ("model", "each_slice", "limit_mm"), [("paper", True, 25), (None, True, 8), (None, False, 6)]
)
def test_mean_error_on_full_size_series(starter_client, shared, model, each_slice, limit_mm):
    errors, is_in_interval = [], []
    for name in ANNOTATED_SERIES:
        (location,) = starter_client.locate(shared / "dicom" / name, model=model, each_slice=each_slice)
        landmarks = read_landmarks(shared / "dicom", name)
        truth = compute_true_heights(location, landmarks)
        errors.extend(compute_errors_mm(location, landmarks))
        is_in_interval.extend(
            (get_slice_column(location, "low_mm") <= truth) & (truth <= get_slice_column(location, "high_mm"))
        )
    assert np.nanmean(errors) <= limit_mm
    assert np.isnan(errors).mean() < 0.02
    assert np.mean(is_in_interval) > 0.8


@pytest.mark.parametrize("each_slice", [False, True])
def test_prone_series_with_truncated_field_of_view_is_pelvis(starter_client, shared, each_slice):
    (location,) = starter_client.locate(shared / "dicom" / "pelvis-prone", each_slice=each_slice)
    assert "pelvis" in location.regions and set(location.regions) <= {"abdomen", "pelvis"}
    assert 880 < np.nanmedian(get_slice_column(location)) < 1033


def test_file_dataset_and_array_match_each_slice_result(starter_client, shared):
    path = shared / "dicom" / "abdomen-5mm" / "1-20.dcm"
    dataset = pydicom.dcmread(path)
    hu = dataset.pixel_array * float(dataset.RescaleSlope) + float(dataset.RescaleIntercept)
    locations = starter_client.locate(path, dataset, hu, spacing_mm=float(dataset.PixelSpacing[0]))
    (series,) = starter_client.locate(path.parent, each_slice=True)
    (expected,) = [
        located.height_mm for located in series.slices if located.instance_uid == dataset.SOPInstanceUID
    ]
    assert [location.source for location in locations] == [str(path), "dataset", "array"]
    assert [location.slices[0].height_mm for location in locations] == pytest.approx([expected] * 3, abs=0.3)


def test_neighbours_have_names_and_average_to_paper_position(starter_client):
    (located,) = starter_client.locate(example=True, model="paper", neighbours=True)[0].slices
    assert len({neighbour.volume for neighbour in located.neighbours}) == 3
    assert all(neighbour.name for neighbour in located.neighbours)
    assert located.position == pytest.approx(
        np.mean([neighbour.position for neighbour in located.neighbours]), abs=1e-4
    )


def make_negatives(abdomen):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[-100:100, -100:100] * 2.5
    water = np.where(np.hypot(x, y) < 100, 0, -1000) + rng.normal(0, 8, x.shape)
    rods = water.copy()
    for angle, hu in enumerate((-1000, -100, 120, 340, 950, -200)):
        rods[np.hypot(x - 58 * np.cos(angle), y - 58 * np.sin(angle)) < 7] = hu
    middle = np.array(abdomen.shape[1:]) // 2
    return {
        "water": water,
        "rods": rods,
        "noise": rng.normal(0, 400, x.shape),
        "uniform noise": rng.uniform(-1000, 1000, x.shape),
        "tight crop": abdomen[10, middle[0] - 20 : middle[0] + 4, middle[1] - 40 : middle[1] - 16],
        "coronal": np.repeat(abdomen[::-1, middle[0]], 2, axis=0),
        "sagittal": np.repeat(abdomen[::-1, :, middle[1]], 2, axis=0),
    }


def test_negatives_are_refused(starter_client, abdomen):
    for name, image in make_negatives(abdomen).items():
        for hu, spacing_mm in ((image, 2.5), (np.stack([image] * 20), (5, 2.5, 2.5))):
            (location,) = starter_client.locate(hu, spacing_mm=spacing_mm)
            assert not location.ok and location.reason, name
            assert np.isnan(get_slice_column(location)).all(), name


def test_noise_is_refused_after_adding_unfamiliar_anatomy(client, shared, abdomen, tmp_path):
    grid, z_mm = load_grid(shared / "corpus" / "volumes" / "visible-human-female.nii.gz")
    one_leg = write_series(tmp_path, grid[::4, :, :100], z_mm[::4])
    assert client.add(one_leg, landmarks={"knee": 337, "ankle": 10})[0].ok
    locations = client.locate(*make_negatives(abdomen).values(), spacing_mm=2.5)
    assert {location.reason for location in locations} == {Reason.UNFAMILIAR}


@pytest.mark.parametrize("model", ["paper", "learned"])
def test_empty_slice_is_refused_as_empty(starter_client, model):
    (location,) = starter_client.locate(np.full((100, 100), -1000), spacing_mm=2, model=model)
    assert (location.status, location.reason, location.slices[0].position) == ("refused", Reason.EMPTY, None)


def test_empty_and_noisy_slices_have_no_position(starter_client, abdomen):
    corrupted = abdomen.copy()
    corrupted[:4] = -1000
    corrupted[20:25] = np.random.default_rng(0).normal(0, 400, corrupted[20:25].shape)
    clean, as_series = starter_client.locate(abdomen, corrupted, spacing_mm=(5, 2.5, 2.5))
    (per_slice,) = starter_client.locate(corrupted, spacing_mm=(5, 2.5, 2.5), each_slice=True)
    assert np.flatnonzero(np.isnan(get_slice_column(as_series))).tolist() == [*range(4), *range(20, 25)]
    assert np.nanmean(np.abs(get_slice_column(as_series) - get_slice_column(clean))) < 3
    assert [per_slice.slices[index].reason for index in (0, 22, 30)] == [
        Reason.EMPTY,
        Reason.UNFAMILIAR,
        None,
    ]


def test_wrong_orientation_is_corrected(starter_client, abdomen):
    def locate_array(hu):
        return starter_client.locate(hu, spacing_mm=(5, 2.5, 2.5))[0]

    clean, upside_down = locate_array(abdomen), locate_array(abdomen[::-1])
    assert not clean.notes and "upside down" in upside_down.notes[0]
    assert np.abs(get_slice_column(upside_down)[::-1] - get_slice_column(clean)).mean() < 1
    for reoriented in (
        *(np.rot90(abdomen, quarter_turns, (1, 2)) for quarter_turns in (1, 2, 3)),
        abdomen[:, ::-1],
        abdomen[:, :, ::-1],
    ):
        assert np.abs(get_slice_column(locate_array(reoriented)) - get_slice_column(clean)).mean() < 4


def test_rotated_scan_is_decoded_once(starter_client, abdomen, tmp_path, monkeypatch):
    write_series(tmp_path, np.rot90(abdomen, 1, (1, 2)))
    read_hu, decoded_z_mm = pixels.read_hu, []
    monkeypatch.setattr(
        pixels, "read_hu", lambda stream, image: decoded_z_mm.append(image.z_mm) or read_hu(stream, image)
    )
    assert starter_client.locate(tmp_path)[0].quarter_turns == 3
    assert len(decoded_z_mm) == len(set(decoded_z_mm)) == len(abdomen)


def test_summary_omits_region_in_gap(torsos, tmp_path):
    z_mm = np.r_[860:960:5, 1280:1420:5]
    (location,) = torsos.locate(write_series(tmp_path, render_torso(z_mm, seed=20), z_mm))
    assert "abdomen" not in location.regions and {"chest", "pelvis"} <= set(location.regions)
    assert location.summary.count(";") == 1


def test_unavailable_server_does_not_abort_batch(starter_client):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        locations = starter_client.locate(
            f"http://127.0.0.1:{closed_socket.getsockname()[1]}/dicom-web", example=True
        )
    assert [location.reason for location in locations] == [Reason.UNAVAILABLE, None]


def test_shuffled_slices_are_refused(starter_client, abdomen):
    shuffled = np.random.default_rng(0).permutation(abdomen)
    assert starter_client.locate(shuffled, spacing_mm=(5, 2.5, 2.5))[0].reason == Reason.INCONSISTENT


def test_child_sized_scan_gets_same_positions(starter_client, abdomen):
    adult, child = (
        starter_client.locate(abdomen, spacing_mm=np.array([5, 2.5, 2.5]) * size)[0] for size in (1, 0.7)
    )
    assert np.abs(get_slice_column(child) - get_slice_column(adult)).mean() < 8


def test_thin_slices_are_sampled_and_all_get_positions(torsos, tmp_path):
    abdomen, _ = generate_scan("abdomen")
    (thick,) = torsos.locate(abdomen, spacing_mm=(5, 2.5, 2.5))
    interpolated = cv2.resize(abdomen.reshape(51, -1), None, fx=1, fy=5).reshape(-1, *abdomen.shape[1:])
    (thin,) = torsos.locate(write_series(tmp_path, interpolated, 1.0), neighbours=True)
    assert sum(located.neighbours is not None for located in thin.slices) <= 53
    assert np.abs(get_slice_column(thin)[2::5] - get_slice_column(thick)).mean() < 3


def test_neighbour_features_keep_single_slice_accuracy(client, shared):
    """The bound is relative: leaving out a tenth of the atlas moves either error by up to 3.5 mm."""
    client.model.fit("smooth", like="paper", m=5, weighting="polynome")
    series, landmarks = (
        shared / "dicom" / "chest-implicit",
        read_landmarks(shared / "dicom", "chest-implicit"),
    )
    plain_error_mm = compute_errors_mm(client.locate(series, model="paper")[0], landmarks).mean()
    for each_slice in (True, False):
        (location,) = client.locate(series, model="smooth", each_slice=each_slice)
        assert compute_errors_mm(location, landmarks).mean() <= plain_error_mm < 21
    assert client.locate(example=True, model="smooth")[0].regions == ["head"]


@pytest.mark.parametrize(
    ("arguments", "options", "expected_message"),
    [
        ((), {}, "Name a scan"),
        ((np.zeros((9, 9)),), {}, "spacing_mm"),
        ((0.5,), {}, "float names none"),
        (("a",), {"model": "x"}, "paper@1"),
    ],
)
def test_usage_error_names_invalid_argument(starter_client, arguments, options, expected_message):
    with pytest.raises(ctloc_db.UsageError, match=expected_message):
        starter_client.locate(*arguments, **options)


@pytest.mark.parametrize(("missing_count", "gap_count"), [(1, 0), (3, 1)])
def test_summary_note_and_store_agree_on_gap_count(
    torsos, torso_scans, tmp_path, sql, missing_count, gap_count
):
    grid, z_mm = load_grid(torso_scans / "abdomen")
    slice_indices = np.delete(np.arange(len(z_mm)), range(20, 20 + missing_count))
    (stored,) = torsos.index(write_series(tmp_path, grid[slice_indices], z_mm[slice_indices]))
    (location,) = torsos.locate(tmp_path)
    spans = sql(torsos, "SELECT * FROM spans WHERE volume_id = %s", stored.volume)
    assert len(location.runs_mm) == len(torsos.stored_location(stored).runs_mm) == len(spans) == gap_count + 1
    assert sum("gap" in note for note in location.notes) == gap_count


def test_damaged_slices_get_no_position_or_match(torsos, torso_scans, tmp_path):
    directory = write_series(tmp_path, *load_grid(torso_scans / "abdomen"))
    (whole,) = torsos.locate(directory)
    damaged = [image.path for image in torsos.view(directory).volume.images[30:]]
    for file in damaged:
        truncate_file(Path(file))
    (location,) = torsos.locate(directory)
    assert [located.reason for located in location.slices] == [None] * 30 + [Reason.UNREADABLE] * len(damaged)
    assert location.runs_mm == [
        pytest.approx((whole.slices[0].height_mm, whole.slices[29].height_mm), abs=15)
    ]
    matched = [
        located.matched_slice is not None
        for located in torsos.align(directory, torso_scans / "abdomen").slices
    ]
    assert any(matched) and not any(matched[30:])
    matched = [located.matched_slice for located in torsos.align(torso_scans / "abdomen", directory).slices]
    assert max(filter(None, matched)) == 29
