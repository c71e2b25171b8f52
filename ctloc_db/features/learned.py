"""The learned descriptor: small networks, run by ONNX Runtime on a square crop around the body."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, product
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from ctloc_db.features.body import crop_square, find_body_centre
from ctloc_db.features.spine import BOX_SIZE, compute_radiograph_rows, find_spine_centre, split_sides

if TYPE_CHECKING:
    import onnxruntime

# The column groups of the raw features. Only `FEATURES` is searched; a stored network may lack the others.
FEATURES = "features"
SMALL_VIEW = "small_view"  # log odds
LOG_SIZE = "log_size"  # in-plane size of the anatomy, relative to an adult's
# The prefix of an organ's name. It has three pairs of columns, each for the lower and the upper end: the log
# odds of lying inside that end, the distance inside it, and that distance's logistic scale.
ORGAN = "organ_"
SPINE = "spine"  # the encoding of the slice's row of the spine radiograph

ORGAN_WIDTH = 6
STORED_ORGAN_WIDTHS = (2, ORGAN_WIDTH)  # a stored network may have only the first pair
MAX_ORGAN_DISTANCE_MM = 60.0  # a greater distance is only known to exceed this
DISTANCE_UNIT_MM, SCALE_UNIT_MM, MIN_SCALE_MM = 20.0, 4.0, 1.5

_BATCH_SIZE = 16  # keeps the activations in cache
_MAX_NETWORKS = 3
_MAX_UNIFORM_FIELD_DISTANCE = 0.38  # between unit vectors
_MULTI_NETWORK_MAGIC = b"ctloc networks\n"


def pack_networks(networks: Sequence[bytes]) -> bytes:
    if len(networks) < 2:
        return b"".join(networks)
    return _MULTI_NETWORK_MAGIC + b"".join(len(network).to_bytes(4) + network for network in networks)


def unpack_networks(weights: bytes) -> list[bytes]:
    """ONNX graphs: the slice network, and then both halves of the spine network if there is one."""
    if not weights.startswith(_MULTI_NETWORK_MAGIC):
        return [weights]
    networks: list[bytes] = []
    end = len(_MULTI_NETWORK_MAGIC)
    while end < len(weights) and len(networks) < _MAX_NETWORKS:
        start, end = end + 4, end + 4 + int.from_bytes(weights[end : end + 4])
        networks.append(weights[start:end])
    return networks


@dataclass(frozen=True)
class LearnedDescriptor:
    kind: ClassVar[str] = "learned"

    weights: bytes = field(repr=False)

    @cached_property
    def _sessions(self) -> list[onnxruntime.InferenceSession]:
        # Otherwise ONNX Runtime sends telemetry and writes to the home directory.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # One thread: decoders and other workers use the remaining cores better than a spin-waiting pool.
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        return [
            onnxruntime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
            for network in unpack_networks(self.weights)
        ]

    @cached_property
    def columns(self) -> dict[str, slice]:
        """The column range of each output in a row of raw features."""
        widths = {output.name: int(output.shape[1]) for output in self._sessions[0].get_outputs()}
        if len(self._sessions) > 1:
            widths[SPINE] = int(self._sessions[2].get_inputs()[0].shape[1])
        ends = accumulate(widths.values())
        return {name: slice(end - widths[name], end) for name, end in zip(widths, ends, strict=True)}

    @property
    def size(self) -> int:
        return max(column_range.stop for column_range in self.columns.values())

    @cached_property
    def organs(self) -> tuple[str, ...]:
        return tuple(name.removeprefix(ORGAN) for name in self.columns if name.startswith(ORGAN))

    @cached_property
    def noise_features(self) -> NDArray[np.float32]:
        """The features of noise. Training maps every image that is not a body section near this vector."""
        noise = np.random.RandomState(0).normal(
            0, 400, (1, 128, 128)
        )  # `RandomState` is stable across versions
        return self.extract_features(noise.astype(np.int16))

    def match_uniform_fields(self, features: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Flags the rows that match a constant image, with or without noise. Metal streaks do not match."""
        column_range = self.columns[FEATURES]
        differences = features[:, None, column_range] - self._uniform_field_features[:, column_range]
        distances = np.linalg.norm(differences, axis=2)
        return np.asarray((distances < _MAX_UNIFORM_FIELD_DISTANCE).any(1))

    @cached_property
    def _uniform_field_features(self) -> NDArray[np.float32]:
        random = np.random.RandomState(0)
        fields = (
            random.normal(mean_hu, sd_hu, (1, size, size)).clip(-1024, 3071).astype(np.int16)
            for size, mean_hu, sd_hu in product(
                (80, 128), (-400, -150, 0, 100, 400, 1000, 3000), (0, 30, 100, 200, 400, 1000)
            )
        )
        return np.concatenate([self.extract_features(grid) for grid in fields])

    def extract_features(self, grid: NDArray[np.int16], with_spine: bool = True) -> NDArray[np.float32]:
        """Without `with_spine`, the columns `SPINE` are zero."""
        session = self._sessions[0]
        crop_size = session.get_inputs()[0].shape[-1]
        body_centres = [
            (index, centre) for index, pixels in enumerate(grid) if (centre := find_body_centre(pixels))
        ]
        features = np.full((len(grid), self.size), np.nan, np.float32)
        for start in range(0, len(body_centres), _BATCH_SIZE):
            batch = body_centres[start : start + _BATCH_SIZE]
            crops = np.array(
                [crop_square(grid[index], centre, crop_size) for index, centre in batch], np.float32
            )
            outputs = session.run(None, {"hu": crops[:, None]})
            if SPINE in self.columns and not with_spine:
                outputs.append(np.zeros((len(batch), self.size - self.columns[SPINE].start), np.float32))
            elif SPINE in self.columns:
                boxes = [
                    crop_square(grid[index], find_spine_centre(grid[index], centre), BOX_SIZE)
                    for index, centre in batch
                ]
                (codes,) = self._sessions[1].run(
                    None, {"sides": split_sides(compute_radiograph_rows(np.array(boxes)))}
                )
                outputs.append(codes.reshape(-1, len(batch)).T)
            features[[index for index, _ in batch]] = np.hstack(outputs)
        return features

    def read_organs(self, features: NDArray[np.float32]) -> dict[str, NDArray[np.float64]]:
        """Each organ's columns, with the distances and their scales in mm."""
        if not self.organs:
            return {}
        start, stop = self.columns[ORGAN + self.organs[0]].start, self.columns[ORGAN + self.organs[-1]].stop
        shape = len(features), len(self.organs), (stop - start) // len(self.organs)
        values = features[:, start:stop].astype(float).reshape(shape)
        values[..., 2:4] *= DISTANCE_UNIT_MM
        values[..., 4:] = MIN_SCALE_MM + SCALE_UNIT_MM * np.log1p(np.exp(values[..., 4:].clip(max=50)))
        return dict(zip(self.organs, values.swapaxes(0, 1), strict=True))

    def read_spine(self, features: NDArray[np.float32]) -> NDArray[np.float64]:
        """The probability of each of `spine.BINS_MM`, for slices `spine.ROW_MM` apart in ascending z."""
        codes = np.nan_to_num(features[:, self.columns[SPINE]]).T
        mirrored_pair = np.stack([codes, np.roll(codes, len(codes) // 2, 0)])  # original and mirrored
        (logits,) = self._sessions[2].run(None, {"codes": mirrored_pair[:, :, None].astype(np.float32)})
        odds = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)[:, :, 0]
        return np.asarray((odds / odds.sum(1, keepdims=True)).mean(0).T)
