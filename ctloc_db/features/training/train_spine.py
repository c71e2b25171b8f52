"""Trains the spine network."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ctloc_db.anatomy.scale import LANDMARK_HEIGHTS_MM
from ctloc_db.features.learned import pack_networks, unpack_networks
from ctloc_db.features.spine import BINS_MM
from ctloc_db.features.training.optimiser import compute_soft_targets, freeze_batch_norm, run_training_loop
from ctloc_db.features.training.spine_network import SpineNetwork
from ctloc_db.features.training.spine_windows import SpineWindowSampler
from ctloc_db.features.training.volume import TrainingVolume

_LABEL_SD_MM = 4.0
_LEARNING_RATE = 0.03
_FINE_TUNING_RATE = 0.0005
# With less coverage the network would overfit, or forget the rest of the spine.
_REQUIRED_HEIGHTS_MM = np.arange(LANDMARK_HEIGHTS_MM["l4"], LANDMARK_HEIGHTS_MM["c7"], 20)
_MIN_VOLUMES = 5
_BINS_MM = torch.from_numpy(BINS_MM).float()


def train_spine(
    volumes: Sequence[TrainingVolume],
    steps: int,
    start_from: bytes = b"",
    fine_tune: bool = False,
    on_step: Callable[[int], object] = lambda _: None,
) -> bytes:
    """Returns both halves, packed, or `start_from` unchanged if too few `volumes` cover the spine."""
    sampler = SpineWindowSampler(volumes)
    volume_counts = sum(
        (radiograph.height_mm.min() < _REQUIRED_HEIGHTS_MM)
        & (radiograph.height_mm.max() > _REQUIRED_HEIGHTS_MM)
        for radiograph in sampler.radiographs
    )
    if np.min(volume_counts) < _MIN_VOLUMES:
        return start_from
    torch.manual_seed(0)
    network = SpineNetwork.from_onnx(*unpack_networks(start_from)) if start_from else SpineNetwork()

    def compute_loss(sides: Tensor, height_mm: Tensor, misses_spine: Tensor) -> Tensor:
        is_labelled = (height_mm >= BINS_MM[0]) & (height_mm <= BINS_MM[-1])
        targets = compute_soft_targets(height_mm[is_labelled], _BINS_MM, _LABEL_SD_MM)
        targets[misses_spine[is_labelled]] = 1 / len(BINS_MM)
        return torch.nn.functional.cross_entropy(network(sides)[is_labelled], targets)

    if fine_tune:
        freeze_batch_norm(network)
    run_training_loop(
        network,
        compute_loss,
        sampler.sample_batch,
        steps,
        _FINE_TUNING_RATE if fine_tune else _LEARNING_RATE,
        on_step,
    )
    return pack_networks(network.to_onnx())
