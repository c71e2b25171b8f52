"""Images, searches, downloads and annotations over HTTP."""

import io
import json
import shutil
import zipfile

import cv2
import numpy as np
import psycopg
import pydicom
import pytest

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.imaging.read import read_scans
from ctloc_db.imaging.voxels.in_memory import read_array
from ctloc_db.web.openapi import NeighbourSchema, ScanSchema
from tests.support.orthanc import run_orthanc
from tests.support.phantom import load_grid, make_phantom, write_series

ABDOMEN_LANDMARKS = {"t9": -154.4, "t12": -235.4, "l3": -328.4}


def decode_pixels(response):
    shape = int(response.headers["x-rows"]), int(response.headers["x-columns"])
    return np.frombuffer(response.content, "<i2").reshape(shape)


def convert_to_json(results):
    return json.loads(json.dumps([result.as_dict() for result in results]))


def get_confirmed_landmarks(http, scan):
    landmarks = http.get(f"scans/{scan}/landmarks").json()
    return {landmark["landmark"]: landmark["z_mm"] for landmark in landmarks if landmark["confirmed"]}


def test_slice_has_source_pixels(server, archive, torso_scans):
    (volume,) = read_scans(torso_scans / "abdomen")
    dataset = pydicom.dcmread(volume.images[7].path)
    expected = (dataset.pixel_array * float(dataset.RescaleSlope) + dataset.RescaleIntercept).clip(
        -1024, 3071
    )
    for scan in (archive.abdomen, server.upload(torso_scans / "abdomen")):
        response = server.http.get(f"scans/{scan}/slices/7")
        assert np.array_equal(decode_pixels(response), expected)
        assert float(response.headers["x-width-mm"]) == pytest.approx(256 * dataset.PixelSpacing[0], abs=0.01)


def test_prone_slice_is_in_patient_orientation(server, archive):
    fine, coarse = (
        decode_pixels(server.http.get(f"scans/{archive.pelvis}/slices/5", params={"coarse": coarse}))
        for coarse in (False, True)
    )
    reduced = cv2.resize(fine, coarse.shape[::-1], interpolation=cv2.INTER_AREA)
    assert len(fine) == 256
    assert np.abs(reduced - coarse).max() <= 1


def test_sections_are_superior_to_inferior_with_empty_gaps(archive, tmp_path):
    hu = make_phantom(21)
    z_mm = np.r_[np.arange(11) * 2.5, 100 + np.arange(10) * 2.5]
    (volume,) = read_scans(write_series(tmp_path, hu, z_mm))
    view = archive.client.view(volume)
    coronal, sagittal = view.section("coronal", 30 / 63), view.section("sagittal", 20 / 63)
    assert (coronal.hu.shape, coronal.height_mm, coronal.width_mm) == ((50, 64), 122.5, 160)
    assert np.array_equal(coronal.hu[:10], hu[:10:-1, 30])
    assert np.array_equal(sagittal.hu[-11:], hu[10::-1, :, 20])
    assert (coronal.hu[11:-12] == -1024).all()
    assert np.array_equal(view.section("coronal", 30 / 63, slab_mm=10).hu[0], hu[-1, 28:33].max(axis=0))


def test_empty_scan_has_sections_but_no_landmarks_or_neighbours(archive):
    hu = np.full((4, 32, 32), -1000)
    view = archive.client.view(read_array(hu, (5, 2.5, 2.5)))
    assert (view.section("sagittal").hu == -1000).all()
    assert (view.landmarks(), view.neighbours(0)) == ([], [])


def test_predicted_landmarks_approximate_annotations(server, archive):
    landmarks = server.http.get(f"scans/{archive.abdomen}/landmarks").json()
    z_by_landmark = {landmark["landmark"]: landmark["z_mm"] for landmark in landmarks}
    assert not any(landmark["confirmed"] for landmark in landmarks)
    assert list(z_by_landmark.values()) == sorted(z_by_landmark.values(), reverse=True)
    assert z_by_landmark["t12"] == pytest.approx(ABDOMEN_LANDMARKS["t12"], abs=35)
    assert "carina" not in z_by_landmark


def test_stored_scan_matches_its_upload(server, archive, torso_scans):
    names = archive.pelvis, server.upload(torso_scans / "pelvis")
    stored, uploaded = (ScanSchema.model_validate(server.http.get(f"scans/{name}").json()) for name in names)
    assert (stored.role, stored.volume, uploaded.role) == ("archive", archive.pelvis, None)
    assert [located_slice.z_mm for located_slice in stored.slices] == [
        located_slice.z_mm for located_slice in uploaded.slices
    ]
    first, second = (server.http.get(f"scans/{name}/slices/0/neighbours").json() for name in names)
    assert [row["volume"] for row in first] == [row["volume"] for row in second] != []
    assert not any(NeighbourSchema.model_validate(row).picture for row in first)


def test_find_align_and_volumes_match_cli_json(server, archive):
    torsos, get = archive.client, server.http.get
    assert get("find?covers=t10:t11").json() == convert_to_json(torsos.find("t10:t11")) != []
    assert get(f"find?like={archive.chest}&limit=2").json() == convert_to_json(
        torsos.find(like=archive.chest, limit=2)
    )
    assert [row["volume"] for row in get(f"find?touches=0:1&after={archive.chest}").json()] == [
        archive.pelvis
    ]
    for other, status in ((archive.abdomen, "aligned"), (archive.pelvis, "refused")):
        response = get(f"align?a={archive.chest}&b={other}").json()
        assert ([response], response["status"]) == (
            convert_to_json([torsos.align(archive.chest, other)]),
            status,
        )
    self_alignment_path = f"align?a={archive.chest}&b={archive.chest}&follow="
    assert (
        get(self_alignment_path + "bone").json()["follows"] == "bone"
        and get(self_alignment_path + "skin").is_client_error
    )
    assert get("volumes?role=archive").json() == [vars(volume) for volume in torsos.volumes("archive")]
    assert {"paper", "robust"} == {row["name"] for row in get("models").json()}


def test_scan_list_range_and_plan_validate_parameters(server, archive):
    def list_volume_ids(**values):
        return [row["volume"] for row in server.http.get("scans", params=values).json()]

    assert list_volume_ids() == [
        archive.pelvis,
        archive.chest,
        archive.abdomen,
    ]  # atlas volumes have no pixels
    assert list_volume_ids(before=archive.pelvis, limit=1) == list_volume_ids(text="CHEST") == [archive.chest]
    assert (
        list_volume_ids(text="%_")
        == list_volume_ids(only="atlas")
        == list_volume_ids(volume=[1, 10**30])
        == []
    )
    for path in ("scans?text=%00", "range?range=elbow", "fetch/plan?volume=1&range=a:b:c"):
        assert server.http.get(path).status_code == 400
    assert server.http.get("range?range=L2:T12").json()["heights_mm"] == [1119, 1182]
    plans = server.http.get(
        "fetch/plan", params={"volume": [archive.chest, archive.pelvis, 0], "range": "t8"}
    )
    assert [row["volume"] for row in plans.json()] == [archive.chest]


def test_find_filters_and_priors_are_served(server, archive):
    get = server.http.get
    response = get("find?touches=0:1&until=1995-01-01&max_thickness_mm=5&best_per_study=true")
    expected = archive.client.find(touches=(0, 1), until="1995-01-01", max_thickness_mm=5)
    assert response.json() == convert_to_json(expected) != [] and response.headers["Ctloc-Unranked"] == "0"
    assert len(get(f"find?patient={expected[0].patient}").json()) == 1
    assert get(f"priors?scan={archive.chest}&image=3").json() == []
    assert get(f"priors?scan={archive.chest}&image=3000").status_code == 400
    assert get("find?at=l3&since=soon").status_code == 400


def test_download_contains_original_files_and_no_paths(archive, serve, tmp_path):
    running_server = serve(archive.client)
    (fetched,) = archive.client.fetch(archive.abdomen, range="t12:l1", out=tmp_path / "out")
    response = running_server.http.get(f"fetch?volume={archive.abdomen}&range=t12:l1")
    with zipfile.ZipFile(io.BytesIO(response.content)) as zip_file:
        files = {name: zip_file.read(name) for name in zip_file.namelist()}
    result_json = files.pop("fetched.json")
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert json.loads(result_json)["slice_count"] == fetched.slice_count
    assert b"/" not in result_json
    refused = running_server.http.get(f"fetch?volume={archive.abdomen}&range=head")
    assert (refused.status_code, refused.json()["reason"]) == (422, "not-covered")
    assert not running_server.list_stored_files()


def test_annotated_upload_is_stored_without_path_and_persists_after_deletion(torsos, serve, torso_scans):
    running_server = serve(torsos)
    http, scan = running_server.http, running_server.upload(torso_scans / "abdomen")
    refused = http.put(f"scans/{scan}/landmarks", json={"t12": -328.4, "l3": -235.4})
    assert (refused.status_code, refused.json()["reason"]) == (422, "bad-annotation")
    assert http.put(f"scans/{scan}/landmarks", json={}).status_code == 400
    added = http.put(f"scans/{scan}/landmarks", json=ABDOMEN_LANDMARKS | {"0.6": -395}).json()
    assert added["status"] == "added"
    http.delete(f"uploads/{scan.partition('-')[0]}")
    with psycopg.connect(torsos.url) as connection:
        assert connection.execute("SELECT * FROM ctloc.copies").fetchall() == []
    volume, (grid, _) = added["volume"], load_grid(torso_scans / "abdomen")
    assert np.array_equal(decode_pixels(http.get(f"scans/{volume}/slices/3")), grid[3])

    second_upload = running_server.upload(torso_scans / "abdomen")
    assert (
        get_confirmed_landmarks(http, second_upload)
        == get_confirmed_landmarks(http, volume)
        == ABDOMEN_LANDMARKS
    )
    nearest = http.get(f"scans/{second_upload}/slices/20/neighbours").json()[0]
    assert (nearest["volume"], nearest["slice_index"], nearest["picture"]) == (volume, 20, True)
    assert http.put(f"scans/{volume}/landmarks", json={"t12": -236}).json()["status"] == "updated"
    assert {
        (annotation.landmark, annotation.z_mm) for annotation in torsos.view(volume).read_annotations()
    } == {
        ("t12", -236),
        (None, -395),
    }

    assert torsos.find("t12") == []
    torsos.index(torso_scans / "abdomen")
    assert [match.volume for match in torsos.find("t12")] == [volume]


def test_preview_matches_stored_landmarks_and_stale_etag_is_rejected(phantoms, serve, tmp_path):
    (indexed,) = phantoms.index(write_series(tmp_path / "scan", make_phantom(60)))
    http, path = serve(phantoms).http, f"scans/{indexed.volume}/landmarks"
    first_etag, rng = http.get(path).headers["etag"], np.random.default_rng(0)
    predicted = {row["landmark"]: row["z_mm"] for row in http.get(path).json()}
    moved, *others = predicted
    rows = http.post(f"{path}/preview", json={moved: predicted[moved] - 4}).json()
    suggested = {row["landmark"]: row["suggested_z_mm"] for row in rows if row["landmark"] in others}
    assert suggested == pytest.approx({name: predicted[name] - 4 for name in suggested}) != {}
    for names in (["t8"], ["t9", "t5"], ["carina"], ["t8", "carina", "t5"]):
        submitted = {name: round(LANDMARK_HEIGHTS_MM[name] - 1150 + rng.uniform(-9, 9), 1) for name in names}
        previewed = {
            row["landmark"]: row["z_mm"] for row in http.post(f"{path}/preview", json=submitted).json()
        }
        http.put(
            path, json=submitted, headers={"If-Match": http.get(path).headers["etag"]}
        ).raise_for_status()
        assert {row["landmark"]: row["z_mm"] for row in http.get(path).json()} == previewed
        z_mm, height_mm = np.transpose(
            [
                (located_slice.z_mm, located_slice.height_mm)
                for located_slice in phantoms.stored_location(indexed).slices
            ]
        )
        for name in previewed.keys() - submitted.keys():
            assert np.interp(previewed[name], z_mm, height_mm) == pytest.approx(
                LANDMARK_HEIGHTS_MM[name], abs=0.3
            )
    assert http.put(path, json={"t1": 9}, headers={"If-Match": first_etag}).status_code == 412
    assert get_confirmed_landmarks(http, indexed.volume) == submitted
    invalid_bodies = [{"t5": 0, "t9": 90}, {"elbow": 0}]
    assert [http.post(f"{path}/preview", json=body).status_code for body in invalid_bodies] == [422, 400]


def test_annotation_preserves_patient_and_source_of_archive_volume(torsos, serve, torso_scans, tmp_path):
    directory = shutil.copytree(torso_scans / "abdomen", tmp_path / "scan")
    torsos.index(directory)
    (before,) = torsos.volumes("archive")
    http = serve(torsos).http
    assert http.put(f"scans/{before.volume}/landmarks", json=ABDOMEN_LANDMARKS).json()["status"] == "added"
    after = torsos.volumes("atlas")[-1]
    assert (after.volume, after.patient, after.source) == (before.volume, before.patient, str(directory))
    assert len(decode_pixels(http.get(f"scans/{after.volume}/slices/0"))) == 256

    directory.chmod(0o700)
    directory.rename(tmp_path / "moved")
    assert len(decode_pixels(http.get(f"scans/{after.volume}/slices/0"))) < 256  # the stored working grid
    torsos.forget(after.volume)
    assert http.get(f"scans/{after.volume}").status_code == 404
    assert http.get(f"scans/{after.volume}/slices/0").status_code == 404


@pytest.mark.parametrize("is_indexed", [False, True])
def test_rotated_scan_is_rendered_and_stored_upright(torsos, serve, torso_scans, tmp_path, is_indexed):
    grid, z_mm = load_grid(torso_scans / "abdomen")
    directory = write_series(tmp_path / "scan", np.ascontiguousarray(np.rot90(grid, 1, (1, 2))), z_mm)
    running_server = serve(torsos)
    scans = [running_server.upload(directory), *([torsos.index(directory)[0].volume] if is_indexed else [])]
    for scan in scans:
        assert np.array_equal(decode_pixels(running_server.http.get(f"scans/{scan}/slices/3")), grid[3])
        assert np.array_equal(
            decode_pixels(running_server.http.get(f"scans/{scan}/sections/coronal?at=0.5"))[0],
            grid[-1, round((grid.shape[1] - 1) / 2)],
        )
    volume = running_server.http.put(f"scans/{scans[0]}/landmarks", json=ABDOMEN_LANDMARKS).json()["volume"]
    assert np.array_equal(torsos.open_volume(volume).read_grid([3])[0], grid[3])


def test_pacs_series_is_rendered(torsos, serve, torso_scans, tmp_path):
    with run_orthanc(tmp_path) as orthanc:
        (indexed,) = torsos.index(orthanc.upload(torso_scans / "pelvis"))
        http = serve(torsos).http
        remote = decode_pixels(http.get(f"scans/{indexed.volume}/slices/4"))
    (volume,) = read_scans(torso_scans / "pelvis")
    assert np.array_equal(remote, torsos.view(volume).slice(4).hu)
    assert http.get(f"scans/{indexed.volume}/slices/5").json()["reason"] == "unavailable"
