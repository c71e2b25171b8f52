"""Trains networks on annotated pixels, and caches the weights so that an interrupted job can resume."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ctloc_db.anatomy.scale import BODY_HEIGHT_MM
from ctloc_db.catalog.context import Progress
from ctloc_db.errors import CtlocError
from ctloc_db.features.learned import LearnedDescriptor, pack_networks, unpack_networks
from ctloc_db.workflows.models.atlas_sample import PixelScan

TRAINING_STEPS = 3600
FINE_TUNING_STEPS = 1000
_MAX_SPINE_STEPS = 3000  # of one stage


def train_descriptor(
    scans: Sequence[PixelScan],
    steps: int,
    progress: Progress,
    *,
    start_from: bytes | None = None,
    fine_tune: bool = False,
    cache_directory: Path | None = None,
) -> LearnedDescriptor:
    """Trains the networks on `scans`. Reuses matching weights from `cache_directory`.

    New networks take a third of the `steps`, and then the rest as a warm start.
    """
    try:
        from ctloc_db.features.training.train import train_network
        from ctloc_db.features.training.train_spine import train_spine
        from ctloc_db.features.training.volume import TrainingVolume
    except ModuleNotFoundError as error:
        raise CtlocError(
            f'Training needs {error.name}. Install ctloc with its extra: pip install ".[train]"'
        ) from error
    volume_counts = Counter(scan.patient for scan in scans)
    volumes = [
        TrainingVolume(
            scan.grid,
            scan.z_mm,
            scan.position * BODY_HEIGHT_MM,
            scan.organs,
            volume_counts[scan.patient] ** -0.5,
        )
        for scan in scans
    ]

    def load_or_train(train: Callable[..., bytes], task: str, initial_weights: bytes, steps: int) -> bytes:
        path = (
            cache_directory
            and cache_directory
            / f"{_compute_digest(scans, initial_weights)}-{task}-{steps}{'-tuned' * fine_tune}"
        )
        if path and path.exists():
            return path.read_bytes()
        on_step = partial(progress, f"Training on the {task}")
        weights = train(
            volumes, steps, initial_weights, fine_tune, lambda step_count: on_step(step_count, steps)
        )
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(".part")
            temporary_path.write_bytes(weights)
            temporary_path.replace(path)
        return weights

    slice_weights, *spine_networks = unpack_networks(start_from or b"")
    spine_weights = pack_networks(spine_networks)
    for stage_steps in filter(None, [steps] if start_from else [steps // 3, steps - steps // 3]):
        slice_weights = load_or_train(train_network, "slices", slice_weights, stage_steps)
        spine_weights = load_or_train(train_spine, "spine", spine_weights, min(stage_steps, _MAX_SPINE_STEPS))
    return LearnedDescriptor(
        pack_networks([slice_weights, *unpack_networks(spine_weights)]) if spine_weights else slice_weights
    )


def _compute_digest(scans: Sequence[PixelScan], start_from: bytes) -> str:
    def encode_labels(scan: PixelScan) -> bytes:
        ends = [(name, label.low_z_mm, label.high_z_mm) for name, label in sorted(scan.organs.items())]
        return scan.position.round(6).tobytes() + repr(ends).encode()

    scan_digests = sorted(
        hashlib.sha256(scan.grid.tobytes() + encode_labels(scan)).digest() for scan in scans
    )
    return hashlib.sha256(b"".join([*scan_digests, start_from])).hexdigest()[:20]
