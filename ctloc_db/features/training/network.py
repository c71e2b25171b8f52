"""The architecture of the single-slice network."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ctloc_db.features.learned import FEATURES, LOG_SIZE, ORGAN, ORGAN_WIDTH, SMALL_VIEW
from ctloc_db.features.training.graph import GraphBuilder, load_weights

CROP_SIZE = 128  # pixels of the working grid: 320 mm
HEIGHT_STEP_MM = 10
HEIGHT_BINS = 171  # 0 to 1700 mm; one extra class is for negatives
_FEATURE_DIMENSIONS = 96
_ORGAN_CODE_SIZE = 128
_GATE_SHARPNESS = 20.0

# (centre, half width) in HU: everything, soft tissue, bone, lung.
_WINDOWS = ((0, 1000), (30, 200), (500, 500), (-750, 250))
# The first layer has stride 4. A later layer has stride 2 if it adds channels, and is residual otherwise.
_CHANNELS = (32, 48, 48, 80, 80, 128, 128)
_FINE_LAYER = -3  # the last layer with 8 x 8 cells


class Network(nn.Module):
    window_scale: Tensor
    window_shift: Tensor

    def __init__(self, widths: Mapping[str, int], channels: Sequence[int] = _CHANNELS) -> None:
        """`widths` has the name and width of each output other than the features."""
        super().__init__()
        centre, half_width = torch.tensor(_WINDOWS, dtype=torch.float32).T.reshape(2, 1, -1, 1, 1)
        self.register_buffer("window_scale", 1 / half_width)
        self.register_buffer("window_shift", -centre / half_width)
        self.convolutions = nn.ModuleList([nn.Conv2d(len(_WINDOWS), channels[0], 6, 4, 1, bias=False)])
        for in_channels, out_channels in pairwise(channels):
            self.convolutions.append(
                nn.Conv2d(
                    in_channels, out_channels, 3, 1 if in_channels == out_channels else 2, 1, bias=False
                )
            )
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, channels))
        self.embed = nn.Linear(channels[-1], _FEATURE_DIMENSIONS)
        self.classes = nn.Linear(_FEATURE_DIMENSIONS, HEIGHT_BINS + 1, bias=False)
        self.classes.weight.data[:-1] = _initialise_class_directions()
        self.widths = dict(widths)
        # The narrower organ heads of stored networks read the mean, like the other heads.
        self.organ_heads = [name for name, width in widths.items() if width == ORGAN_WIDTH]
        if self.organ_heads:
            self.organ_code = nn.Linear(2 * channels[-1] + channels[_FINE_LAYER], _ORGAN_CODE_SIZE)
        self.heads = nn.ModuleDict(
            {
                name: nn.Linear(_ORGAN_CODE_SIZE if name in self.organ_heads else channels[-1], width)
                for name, width in widths.items()
            }
        )

    @classmethod
    def for_organs(cls, organs: Sequence[str]) -> Network:
        return cls({SMALL_VIEW: 1, LOG_SIZE: 1} | {ORGAN + organ: ORGAN_WIDTH for organ in organs})

    def forward(self, hu: Tensor) -> dict[str, Tensor]:
        """(slice, 1, row, column) in HU -> each output by name. The features have unit norm."""
        x = torch.addcmul(self.window_shift, hu, self.window_scale).clamp_(-1, 1)
        layers = []
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.training and _has_bfloat16(x)):
            x = x.contiguous(memory_format=torch.channels_last)
            for convolution, norm in zip(self.convolutions, self.norms, strict=True):
                y = norm(convolution(x))
                layers.append(x := (y + x if y.shape == x.shape else y).relu_())
        mean = code = x.float().mean((2, 3))
        if self.organ_heads:  # a mean hardly shows something as small as an organ's tip
            maxima = [layers[index].float().amax((2, 3)) for index in (-1, _FINE_LAYER)]
            code = self.organ_code(torch.cat([mean, *maxima], 1)).relu()
        return {FEATURES: nn.functional.normalize(self.embed(mean))} | {
            name: head(code if name in self.organ_heads else mean) for name, head in self.heads.items()
        }

    def add_nodes(self, graph: GraphBuilder, prefix: str = "") -> dict[str, str]:
        """Adds the nodes equivalent to `forward` to `graph`, and returns the names of the output values."""
        add_node = graph.add_node
        x = add_node("Add", add_node("Mul", "hu", f"{prefix}window_scale"), f"{prefix}window_shift")
        x = add_node("Clip", x, add_node("Constant", value_float=-1.0), add_node("Constant", value_float=1.0))
        layers = []
        for i, convolution in enumerate(self.convolutions):
            y = graph.add_layer(f"{prefix}norms.{i}", graph.add_layer(f"{prefix}convolutions.{i}", x))
            layers.append(x := add_node("Relu", add_node("Add", y, x) if convolution.stride == (1, 1) else y))
        mean = code = add_node("Flatten", add_node("GlobalAveragePool", x))
        if self.organ_heads:
            maxima = [add_node("Flatten", add_node("GlobalMaxPool", layers[i])) for i in (-1, _FINE_LAYER)]
            pooled = add_node("Concat", mean, *maxima, axis=1)
            code = add_node("Relu", graph.add_layer(f"{prefix}organ_code", pooled))
        features = add_node("LpNormalization", graph.add_layer(f"{prefix}embed", mean))
        return {FEATURES: features} | {
            name: graph.add_layer(f"{prefix}heads.{name}", code if name in self.organ_heads else mean)
            for name in self.heads
        }

    def serialise_graph(self, graph: GraphBuilder, values: Mapping[str, str]) -> bytes:
        widths = {FEATURES: _FEATURE_DIMENSIONS} | self.widths
        outputs = {graph.name_output(value, name): ("slices", widths[name]) for name, value in values.items()}
        return graph.serialise_graph({"hu": ("slices", 1, CROP_SIZE, CROP_SIZE)}, outputs)

    def to_onnx(self) -> bytes:
        return self.serialise_graph(graph := GraphBuilder(self), self.add_nodes(graph))

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Network:
        channels = [len(value) for name, value in weights.items() if name.startswith("convolutions.")]
        widths = {
            name.split(".")[1]: len(value) for name, value in weights.items() if name.startswith("heads.")
        }
        network = cls(widths, channels)
        network.load_state_dict(network.state_dict() | dict(weights))
        return network


class FineTunedNetwork(nn.Module):
    """A frozen `base` network, and a `copy` that was fine-tuned on a range of heights.

    `copy` forgets the rest of the body, so a gate selects it only for slices that `base` classifies as one of
    those heights or as a negative.
    """

    def __init__(
        self, base: Network, copy: Network, is_trained_bin: Tensor, untrained_outputs: Collection[str] = ()
    ) -> None:
        """`copy` was trained on the height bins of `is_trained_bin`, and without `untrained_outputs`."""
        super().__init__()
        self.base, self.copy, self._untrained_outputs = base, copy, untrained_outputs
        # The attribute names are the names of stored ONNX weights.
        self.which = nn.Linear(_FEATURE_DIMENSIONS, HEIGHT_BINS + 1, bias=False)
        self.which.weight.data = _GATE_SHARPNESS * nn.functional.normalize(base.classes.weight.data)
        self.share = nn.Linear(HEIGHT_BINS + 1, 1, bias=False)
        self.share.weight.data = torch.cat([is_trained_bin.float(), torch.ones(1)])[None]

    def to_onnx(self) -> bytes:
        graph = GraphBuilder(self)
        add_node = graph.add_node
        base, copy = self.base.add_nodes(graph, "base."), self.copy.add_nodes(graph, "copy.")
        gate = graph.add_layer("share", add_node("Softmax", graph.add_layer("which", base[FEATURES])))
        values = base | {
            name: add_node("Add", base[name], add_node("Mul", gate, add_node("Sub", copy[name], base[name])))
            for name in base
            if name not in self._untrained_outputs
        }
        return self.base.serialise_graph(
            graph, values | {FEATURES: add_node("LpNormalization", values[FEATURES])}
        )


def load_base_and_tuned(onnx_bytes: bytes) -> tuple[Network, Network]:
    """The two networks are equal unless the stored network was fine-tuned."""
    weights = load_weights(onnx_bytes)
    base, copy = (
        {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        or weights
        for prefix in ("base.", "copy.")
    )
    return Network.from_weights(base), Network.from_weights(copy)


def _initialise_class_directions() -> Tensor:
    """Initialises nearby heights with similar directions, which speeds up convergence."""
    radians_per_mm = torch.logspace(-2.6, -0.9, _FEATURE_DIMENSIONS // 2)
    angles = HEIGHT_STEP_MM * torch.arange(HEIGHT_BINS)[:, None] * radians_per_mm
    return torch.cat([angles.cos(), angles.sin()], 1) * 0.15


def _has_bfloat16(x: Tensor) -> bool:
    """Without hardware support, bfloat16 is slower than float32."""
    return x.is_cuda or bool(torch.cpu._is_avx512_bf16_supported())
