import pydicom
import pytest

from tests.support.phantom import load_grid


@pytest.fixture(scope="session")
def reference_grid(shared):
    """The working grid and `z_mm` of a real series."""
    return load_grid(shared / "dicom" / "abdomen-5mm")


@pytest.fixture
def real_series(shared):
    """The datasets of the `reference_grid` series in ascending z. Tests may modify them."""
    series = [pydicom.dcmread(path) for path in (shared / "dicom" / "abdomen-5mm").iterdir()]
    return sorted(series, key=lambda dataset: float(dataset.ImagePositionPatient[2]))
