"""The server returns no data of a volume that any client has forgotten or replaced."""

import pydicom
import pytest

import ctloc_db
from tests.support.ingestion import LANDMARKS, write_phantom_series

SCAN_SUBPATHS = [
    "slices/3",
    "slices/3?coarse=true",
    "slices/3/neighbours",
    "sections/coronal",
    "landmarks",
    "version",
]


@pytest.fixture
def other_client(phantoms):
    with ctloc_db.connect(phantoms.url) as client:
        yield client


@pytest.mark.parametrize("id_format", ["{}", "id:{}"])
def test_routes_return_404_for_forgotten_volume(phantoms, other_client, serve, tmp_path, id_format):
    http = serve(phantoms).http
    (stored,) = other_client.index(write_phantom_series(tmp_path / "scan"))
    name = id_format.format(stored.volume)
    paths = [f"scans/{name}/{subpath}" for subpath in SCAN_SUBPATHS] + [f"scans/{name}", f"find?like={name}"]
    paths += [f"align?a={name}&b=1", f"fetch?volume={name}&range=0:1"]
    for path in paths[::-1]:
        response = http.get(path)
        assert (response.status_code, response.headers["cache-control"]) == (200, "no-store")
    other_client.forget(stored)
    assert [http.get(path).status_code for path in paths] == [404] * len(paths)


@pytest.mark.parametrize("role", ["archive", "atlas"])
def test_replaced_pixels_invalidate_cache(phantoms, other_client, serve, tmp_path, role):
    http, directory = serve(phantoms).http, write_phantom_series(tmp_path / "scan")

    def store_volume():
        if role == "archive":
            return other_client.index(directory)[0].volume
        return other_client.add(directory, landmarks=LANDMARKS)[0].volume

    volume = store_volume()
    paths = [f"scans/{volume}/{subpath}" for subpath in ("sections/coronal", "version")]
    old_contents = [http.get(path).content for path in paths]
    image = pydicom.dcmread(file := sorted(directory.iterdir())[1])
    image.PixelData = (image.pixel_array // 2).tobytes()
    image.save_as(file)
    assert store_volume() == volume
    for path, old_content in zip(paths, old_contents, strict=True):
        assert http.get(path).raise_for_status().content != old_content


@pytest.mark.parametrize("is_stored_first", [False, True])
def test_forget_removes_duplicate_upload(phantoms, other_client, serve, tmp_path, is_stored_first):
    running_server, directory = serve(phantoms), write_phantom_series(tmp_path / "scan")
    if is_stored_first:
        volume, scan = other_client.index(directory), running_server.upload(directory)
    else:
        scan = running_server.upload(directory)
        volume = running_server.http.put(f"scans/{scan}/landmarks", json=LANDMARKS).json()["volume"]
    other_client.forget(volume)
    assert running_server.http.get("uploads").json() == running_server.list_stored_files() == []
    assert running_server.http.get(f"scans/{scan}/slices/3").status_code == 404


def test_neighbours_exclude_forgotten_volume(phantoms, other_client, serve, tmp_path):
    running_server = serve(phantoms)
    path = f"scans/{running_server.upload(write_phantom_series(tmp_path / 'scan'))}/slices/3/neighbours"
    neighbour_id = running_server.http.get(path).json()[0]["volume"]
    other_client.forget(neighbour_id)
    assert neighbour_id not in [neighbour["volume"] for neighbour in running_server.http.get(path).json()]
