"""The training loop that both networks share, on a GPU if one is available."""

import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ctloc_db.features.training.augment import Augmenter

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_WARM_UP_STEPS = 50
_MAX_WORKERS = 16

SampleBatch = Callable[[Augmenter], Iterable[np.ndarray]]


def run_training_loop(
    network: nn.Module,
    compute_loss: Callable[..., Tensor],
    sample_batch: SampleBatch,
    step_count: int,
    learning_rate: float,
    on_step: Callable[[int], object],
) -> None:
    """Minimises `compute_loss`, which takes the arrays from `sample_batch` as tensors."""
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if has_gpu else "cpu")
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainable_weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimisers = (
        Muon((weight for weight in trainable_weights if weight.ndim == 4), learning_rate),
        torch.optim.AdamW(
            (weight for weight in trainable_weights if weight.ndim < 4), learning_rate / 10, fused=True
        ),
    )
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / step_count)
        )
        for optimiser in optimisers
    ]
    # With a GPU, augmentation is the bottleneck; without one, the network needs every core.
    worker_count = min(os.cpu_count() or 1, _MAX_WORKERS) if has_gpu else 0
    # The default start method, forkserver, would pickle every volume to each worker.
    start_method = "fork" if worker_count else None
    batches = DataLoader(
        _BatchDataset(sample_batch),
        batch_size=None,
        num_workers=worker_count,
        multiprocessing_context=start_method,
    )
    for completed_steps, batch in zip(range(1, step_count + 1), batches, strict=False):
        compute_loss(*(tensor.to(device) for tensor in batch)).backward()
        for optimiser, scheduler in zip(optimisers, schedulers, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            scheduler.step()
        on_step(completed_steps)


def freeze_batch_norm(network: nn.Module) -> None:
    """Keeps the running statistics, which a few scans of one region would bias."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def compute_soft_targets(height_mm: Tensor, bins_mm: Tensor, sd_mm: float | Tensor) -> Tensor:
    return (-0.5 * ((bins_mm.to(height_mm.device) - height_mm[..., None]) / sd_mm) ** 2).softmax(-1)


class _BatchDataset(IterableDataset):
    def __init__(self, sample_batch: SampleBatch) -> None:
        self._sample_batch = sample_batch

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        worker = get_worker_info()
        augmenter = Augmenter(np.random.default_rng(worker.id if worker else 0))
        while True:
            yield list(self._sample_batch(augmenter))


class Muon(torch.optim.Optimizer):
    """Jordan et al. 2024, for convolutions: orthogonalised momentum. It needs far fewer steps than Adam."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.mul_(_MOMENTUM).add_(weight.grad)
                update = _orthogonalise_matrix(weight.grad.add(momentum, alpha=_MOMENTUM).flatten(1))
                # Batch norm makes the scale irrelevant, so a fixed norm replaces weight decay.
                weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(
                    update.view(weight.shape), alpha=group["lr"]
                )


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
