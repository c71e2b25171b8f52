"""Lists the organs that a model finds, with the evidence for each."""

import numpy as np

from ctloc_db.anatomy.organs import KNOWN_ORGANS
from ctloc_db.catalog.context import Context
from ctloc_db.prediction.organ_estimate import measure_held_out_errors
from ctloc_db.results import OrganInfo


def list_organs(context: Context, model_reference: str | None) -> list[OrganInfo]:
    model = context.get_model(model_reference)
    atlas, organs = context.atlas.get_organ_atlas(model), []
    for name in model.list_organs(atlas):
        # The network has seen the atlas's labels of its own organs, so only its calibration is held out.
        error_mm = model.calibration.organ_errors_mm.get(name)
        if atlas and name not in model.organs:
            errors_mm, _ = measure_held_out_errors(atlas, name)
            error_mm = float(np.nanmean(errors_mm)) if np.isfinite(errors_mm).any() else None
        organs.append(
            OrganInfo(
                organ=name,
                people=atlas.count_people(name) if atlas else 0,
                mean_error_mm=None if error_mm is None else round(error_mm, 1),
                optional=name in KNOWN_ORGANS and KNOWN_ORGANS[name].is_optional,
            )
        )
    return organs
