import numpy as np
import pytest

from ctloc_db.store import copies, volumes
from ctloc_db.store.volumes import NewVolume, Slices
from tests.support.torso import generate_scan


@pytest.fixture(scope="session")
def chest():
    """The working grid and z of a generated chest scan: 297 mm in 3 mm steps."""
    return generate_scan("chest")


@pytest.fixture(scope="session")
def abdomen():
    return generate_scan("abdomen")


@pytest.fixture
def store_volume(empty_client):
    """Returns a function that stores a synthetic volume with heights `height_mm` and returns its id."""
    volume_count = 0

    def insert_volume(height_mm, z_mm=None, has_source=True, patient="someone", **fields):
        nonlocal volume_count
        volume_count += 1
        height_mm = np.array(height_mm, float)
        z_mm = height_mm - 1000 if z_mm is None else np.array(z_mm, float)
        slice_count = len(height_mm)
        uids = [f"1.{volume_count}.{index}" for index in range(slice_count)]
        slices = Slices(z_mm, height_mm / 1700, height_mm - 8, height_mm + 8, uids, [None] * slice_count)
        volume = NewVolume(
            fingerprint=str(volume_count),
            role="archive",
            origin="site",
            patient=patient,
            slice_count=slice_count,
            **fields,
        )
        with empty_client._context.database.transaction() as connection:
            volume_id = volumes.insert_volume(connection, volume, slices)
            if has_source:
                source_and_location = f"scan{volume_count}", f"/scan{volume_count}"
                copies.write_copy(
                    connection, copies.Copy(volume_id, "", "", "", *source_and_location, None, None, None)
                )
        return volume_id

    return insert_volume
