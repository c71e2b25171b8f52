"""Trains the slice network to map slices of one height to one direction in feature space."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, smooth_l1_loss

from ctloc_db.features.learned import FEATURES, LOG_SIZE, ORGAN, SMALL_VIEW
from ctloc_db.features.training.batches import BatchSampler
from ctloc_db.features.training.network import (
    HEIGHT_BINS,
    HEIGHT_STEP_MM,
    FineTunedNetwork,
    Network,
    load_base_and_tuned,
)
from ctloc_db.features.training.optimiser import compute_soft_targets, freeze_batch_norm, run_training_loop
from ctloc_db.features.training.organ_targets import compute_organ_loss
from ctloc_db.features.training.volume import MAX_LEG_HEIGHT_MM, TrainingVolume

_LABEL_SD_MM = 8.0
_LEG_LABEL_SD_MM = 16.0  # a bone shaft changes slowly along z, and its labels are estimates
_LOGIT_SCALE = 10.0  # converts cosine similarities to logits
_LEARNING_RATE = 0.017
_WARM_START_RATE = 0.01
_FINE_TUNING_RATE = 0.002
_WARM_START_ORGAN_WEIGHT = 0.4  # keeps the organ loss from dominating the height loss
_MAX_TRAINED_BIN_DISTANCE_MM = 5.0
_BIN_HEIGHTS_MM = torch.arange(HEIGHT_BINS) * float(HEIGHT_STEP_MM)


def train_network(
    volumes: Sequence[TrainingVolume],
    steps: int,
    start_from: bytes = b"",
    fine_tune: bool = False,
    on_step: Callable[[int], object] = lambda _: None,
) -> bytes:
    """Trains a new network or `start_from`; returns ONNX bytes. See `FineTunedNetwork` for `fine_tune`."""
    torch.manual_seed(0)
    sampler = BatchSampler(volumes)
    if start_from:
        base, network = load_base_and_tuned(start_from)
    else:
        network = Network.for_organs(sampler.targets.organs)
    organ_weight = _WARM_START_ORGAN_WEIGHT if start_from else 1.0
    # The index in the targets of each organ head that has labels. Other organs are found by the vote.
    organ_indices = {
        ORGAN + organ: index
        for index, organ in enumerate(sampler.targets.organs)
        if ORGAN + organ in network.heads
    }
    # Frozen class directions keep the features valid that are stored without pixels.
    network.classes.requires_grad_(not fine_tune)

    def compute_loss(
        images: Tensor, height_mm: Tensor, small_view: Tensor, log_size: Tensor, organ_bounds: Tensor
    ) -> Tensor:
        outputs, positive_count = network(images[:, None]), len(height_mm)
        logits = _LOGIT_SCALE * outputs[FEATURES] @ normalize(network.classes.weight).T
        targets = torch.zeros_like(logits)
        sd_mm = torch.where(height_mm < MAX_LEG_HEIGHT_MM, _LEG_LABEL_SD_MM, _LABEL_SD_MM)
        targets[:positive_count, :-1] = compute_soft_targets(height_mm, _BIN_HEIGHTS_MM, sd_mm[:, None])
        targets[positive_count:, -1] = 1
        total_loss = cross_entropy(logits, targets)
        if SMALL_VIEW in outputs:  # a stored network may lack both heads
            total_loss += 0.3 * binary_cross_entropy_with_logits(
                outputs[SMALL_VIEW][:positive_count, 0], small_view
            )
            total_loss += smooth_l1_loss(outputs[LOG_SIZE][:positive_count, 0], log_size, beta=0.1)
        if organ_indices:
            total_loss += organ_weight * compute_organ_loss(
                torch.stack([outputs[name][:positive_count] for name in organ_indices], 1),
                organ_bounds[:, list(organ_indices.values())],
            )
        return total_loss

    if fine_tune:
        freeze_batch_norm(network)
    run_training_loop(
        network,
        compute_loss,
        sampler.sample_batch,
        steps,
        _FINE_TUNING_RATE if fine_tune else _WARM_START_RATE if start_from else _LEARNING_RATE,
        on_step,
    )
    if not fine_tune:
        return network.to_onnx()
    bin_distances_mm = (_BIN_HEIGHTS_MM[:, None] - torch.from_numpy(sampler.heights_mm)).abs().amin(1)
    untrained_outputs = {name for name in network.heads if name.startswith(ORGAN)} - organ_indices.keys()
    is_trained_bin = bin_distances_mm <= _MAX_TRAINED_BIN_DISTANCE_MM
    return FineTunedNetwork(base, network, is_trained_bin, untrained_outputs).to_onnx()
