import numpy as np
import pytest

from tests.support.phantom import write_series
from tests.support.torso import render_torso

STUDY_TAGS = {
    "PatientID": "a",
    "StudyInstanceUID": "1.2",
    "FrameOfReferenceUID": "1.3",
    "StudyDate": "20200101",
}


@pytest.fixture
def index_series(torsos, tmp_path):
    """Indexes a series of one study, in which a slice's height is its z + 1000 + `offset_mm`."""

    def write_and_index(name, low_mm=50, high_mm=220, offset_mm=0, **tags):
        z_mm = np.arange(low_mm, high_mm + 1, 5.0)
        hu = render_torso(z_mm + 1000 + offset_mm, 21)
        (result,) = torsos.index(write_series(tmp_path / name, hu, z_mm, **STUDY_TAGS | tags))
        return result

    return write_and_index
