"""A calibration's scales apply at its stored heights, independently of the current regions."""

from dataclasses import replace

import numpy as np
import pytest

from ctloc_db import CtlocError, starter
from ctloc_db.inference.atlas_file import read_atlas, write_atlas
from ctloc_db.inference.atlas_validation import read_untrusted_atlas
from ctloc_db.prediction.calibration import HeldOutVolume, fit_calibration
from ctloc_db.prediction.position_estimate import Calibration
from ctloc_db.prediction.vote import Votes
from ctloc_db.workflows.models.train import _widen_calibration

RELEASED_HEIGHTS_MM = [50, 257.5, 465, 672, 931, 1129, 1329, 1479, 1612.5]
TWO_REGIONS = Calibration(1, 1, 1, 1, region_scales=(1, 3), scale_heights_mm=(500, 1500))


def test_calibration_without_heights_uses_released_heights_and_round_trips():
    stored = read_atlas(starter.ATLAS).models[0].row.calibration
    calibration = Calibration.from_stored(stored)
    assert calibration.get_region_scale(RELEASED_HEIGHTS_MM).tolist() == stored["region_scales"]
    assert calibration.to_stored() == stored


def test_new_calibration_stores_one_height_for_each_scale():
    z_mm = np.arange(0.0, 300, 5)
    voted_mm = 1100 + z_mm + np.random.default_rng(0).normal(0, 8, len(z_mm))
    votes = Votes(*np.broadcast_arrays(voted_mm, 2.0, 0.02, 0.0, 0.0))
    stored = fit_calibration([HeldOutVolume(z_mm, 1100 + z_mm, votes)], robust=True).to_stored()
    assert len(stored["scale_heights_mm"]) == len(stored["region_scales"]) == len(stored["volume_scales"])


def test_scales_apply_at_stored_heights():
    assert Calibration.from_stored(TWO_REGIONS.to_stored()).get_region_scale(1000) == 2


def test_training_compares_scales_at_equal_heights():
    new_calibration = replace(TWO_REGIONS, region_scales=(2, 1, 1), scale_heights_mm=(500, 1000, 1500))
    assert _widen_calibration(new_calibration, TWO_REGIONS).region_scales == (2, 2, 3)


def test_import_validates_scale_heights(tmp_path):
    atlas = read_atlas(starter.ATLAS)

    def import_heights(heights_mm):
        calibration = replace(TWO_REGIONS, scale_heights_mm=heights_mm).to_stored()
        model = replace(atlas.models[0], row=replace(atlas.models[0].row, calibration=calibration))
        write_atlas(replace(atlas, models=[model], volumes=[]), tmp_path / "atlas.npz")
        return read_untrusted_atlas(tmp_path / "atlas.npz").models[0].row.calibration["scale_heights_mm"]

    assert import_heights((500, 1500)) == [500, 1500]
    for heights_mm in ((1500, 500), (500, np.nan), (500, 1000, 1500)):
        with pytest.raises(CtlocError, match="scale"):
            import_heights(heights_mm)
