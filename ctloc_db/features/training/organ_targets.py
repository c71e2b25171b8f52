"""Training targets for organs: bounds of each slice's distance inside an organ's lower and upper end."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from ctloc_db.anatomy.organs import ORGAN_EDGE_MM
from ctloc_db.features.learned import DISTANCE_UNIT_MM, MAX_ORGAN_DISTANCE_MM, MIN_SCALE_MM, SCALE_UNIT_MM
from ctloc_db.features.training.volume import TrainingVolume

_MARGIN_MM = 15.0  # an unlabelled end may lie this far beyond the labelled heights
_LABEL_TOLERANCE_MM = 1.5
_UNBOUNDED_MM = 1e4  # finite, so that gradients stay finite
_DISTANCE_WEIGHT = 0.15
_INWARD_SIGNS = np.array([1, -1])


class OrganTargets:
    def __init__(self, volumes: Sequence[TrainingVolume]) -> None:
        organs, bands_mm = [], []  # for each organ and end, the lowest and highest labelled height
        for organ in sorted({organ for volume in volumes for organ in volume.organs}):
            heights = np.array(
                [
                    np.interp(_get_organ_ends(volume, organ), volume.z_mm, volume.height_mm)
                    for volume in volumes
                ]
            )
            if np.isfinite(heights).any(0).all():
                organs.append(organ)
                bands_mm.append((np.nanmin(heights, 0) - _MARGIN_MM, np.nanmax(heights, 0) + _MARGIN_MM))
        self.organs = tuple(organs)  # the organs with labels for both ends
        self._bands_mm = np.reshape(bands_mm, (-1, 2, 2))

    def get_bounds(self, volume: TrainingVolume, z_mm: float, height_mm: float) -> NDArray[np.float64]:
        """(organ, end, bound): the least and greatest distance inside that end. A label makes both equal."""
        ends_mm = np.reshape([_get_organ_ends(volume, organ) for organ in self.organs], (-1, 2))
        low, high = np.sort(_INWARD_SIGNS * (height_mm - self._bands_mm), 1).swapaxes(0, 1)
        # An organ that is labelled without an end runs past the scan there.
        is_shown = np.array([organ in volume.organs for organ in self.organs], bool)[:, None]
        low = np.where(is_shown, np.maximum(low, _INWARD_SIGNS * (z_mm - volume.z_mm[[0, -1]])), low)
        inside_mm = (_INWARD_SIGNS * (z_mm - ends_mm))[..., None]
        bounds = np.stack([low, np.maximum(high, low + 2 * _MARGIN_MM)], -1)
        return np.where(np.isnan(inside_mm), bounds, inside_mm)


def compute_organ_loss(outputs: Tensor, bounds: Tensor) -> Tensor:
    """`outputs` is (slice, organ, column), with the columns of `learned.ORGAN`."""
    low, high = bounds.unbind(-1)
    is_labelled = high - low < 0.1
    loss = binary_cross_entropy_with_logits(
        outputs[..., :2],
        torch.where(is_labelled, (low / ORGAN_EDGE_MM).sigmoid(), (low > 0).float()),
        (is_labelled | (low > _MARGIN_MM) | (high < -_MARGIN_MM)).float(),
        reduction="sum",
    )
    if outputs.shape[-1] > 2:
        # The negative log probability of the bounds under a logistic distribution, censored at both sides.
        limit = MAX_ORGAN_DISTANCE_MM
        low = torch.where(low < -limit, -_UNBOUNDED_MM, low.clamp(max=limit) - _LABEL_TOLERANCE_MM)
        high = torch.where(high > limit, _UNBOUNDED_MM, high.clamp(min=-limit) + _LABEL_TOLERANCE_MM)
        mean = DISTANCE_UNIT_MM * outputs[..., 2:4]
        scale = MIN_SCALE_MM + SCALE_UNIT_MM * softplus(outputs[..., 4:])
        a, b = (low - mean) / scale, (high - mean) / scale
        log_probability = logsigmoid(b) + logsigmoid(-a) + (-(a - b).clamp(max=-1e-3).expm1()).log()
        loss = loss - _DISTANCE_WEIGHT * log_probability.sum()
    return loss / len(outputs)


def _get_organ_ends(volume: TrainingVolume, organ: str) -> NDArray[np.float64]:
    label = volume.organs.get(organ)
    return np.array([label.low_z_mm, label.high_z_mm] if label else [None, None], float)
