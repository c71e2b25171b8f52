"""The z at which a volume's map reaches each landmark."""

import numpy as np

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.prediction.gaps import is_covered
from ctloc_db.prediction.series_fit import Floats


def interpolate_landmarks(z_mm: Floats, height_mm: Floats) -> dict[str, float]:
    """Returns the `z_mm` of each landmark within the finite `height_mm` values and outside gaps."""
    has_position = np.isfinite(height_mm)
    if has_position.sum() < 2:
        return {}
    z_mm, height_mm = z_mm[has_position], height_mm[has_position]
    order = np.argsort(height_mm, kind="stable")
    landmark_z_mm = np.interp(
        list(LANDMARK_HEIGHTS_MM.values()), height_mm[order], z_mm[order], np.nan, np.nan
    )
    return {
        name: round(float(z), 1)
        for name, z in zip(LANDMARK_HEIGHTS_MM, landmark_z_mm, strict=True)
        if np.isfinite(z) and is_covered(z_mm, np.array([z]))[0]
    }
