import numpy as np

from ctloc_db import starter
from ctloc_db.inference.atlas_file import read_atlas
from ctloc_db.inference.model import Model
from ctloc_db.prediction.calibration import fit_calibration
from ctloc_db.prediction.position_estimate import estimate_slice_positions
from ctloc_db.store.raw_features import Features
from ctloc_db.workflows.models.atlas_sample import PixelScan
from ctloc_db.workflows.models.folds import FittedAtlas
from tests.support.phantom import load_grid


def test_calibration_votes_match_inference_with_noise_in_atlas(shared):
    model = Model.from_row(read_atlas(starter.ATLAS).models[0].row)

    def load_noisy_scan(volume_id, name):
        grid, z_mm = load_grid(shared / "corpus" / "volumes" / f"{name}.nii.gz")
        grid, z_mm = grid[:40].astype(np.int16), z_mm[:40]
        grid[:10] = np.random.default_rng(volume_id).normal(0, 400, grid[:10].shape)
        return PixelScan(volume_id, name, z_mm, (1100 + z_mm) / 1700, grid).to_feature_scan(model.descriptor)

    atlas = FittedAtlas([load_noisy_scan(1, "hcc-006")], model.settings, model.projection)
    scan = load_noisy_scan(2, "hcc-011")
    held_out = atlas.predict_held_out(scan)
    expected = model.predict_positions(
        scan.z_mm, Features(np.arange(40), scan.features), atlas.search, True
    ).estimate
    actual = estimate_slice_positions(held_out.votes, model.calibration, refuse=True)
    assert np.isnan(expected.height_mm[:10]).all() and np.isfinite(expected.height_mm[10:]).any()
    np.testing.assert_array_equal(actual.height_mm, expected.height_mm)
    assert fit_calibration([held_out], robust=True).furthest < 1
