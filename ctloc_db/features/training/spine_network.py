"""The spine network, in two halves: `across` encodes each slice's row, and `along` convolves the codes in z.

The codes are small and contain no image, so they are stored with the raw features.
"""

import torch
from torch import Tensor, nn

from ctloc_db.features.spine import BAND_COUNT, BINS_MM, SIDE_WIDTH
from ctloc_db.features.training.graph import GraphBuilder, load_weights

_CODE_SIZE = 20  # per side
# (in_channels, out_channels, kernel size, stride)
_ACROSS_LAYERS = ((BAND_COUNT, 32, 8, 3), (32, 32, 3, 2), (32, _CODE_SIZE, 6, 1))
_ALONG_CHANNELS = 64
_DILATIONS = (1, 1, 2, 4, 8, 16, 1)


def _create_block(*arguments: object) -> nn.Module:
    convolution = nn.Conv2d(*arguments, bias=False)  # type: ignore[arg-type, misc]
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels))


class SpineNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.across = nn.ModuleList(
            _create_block(in_channels, out_channels, (1, kernel), (1, stride))
            for in_channels, out_channels, kernel, stride in _ACROSS_LAYERS
        )
        self.along = nn.ModuleList(
            _create_block(
                _ALONG_CHANNELS if i else 2 * _CODE_SIZE,
                _ALONG_CHANNELS,
                (1, 3),
                1,
                (0, dilation),
                (1, dilation),
            )
            for i, dilation in enumerate(_DILATIONS)
        )
        self.along_bins = nn.Conv2d(_ALONG_CHANNELS, len(BINS_MM), 1)

    def forward(self, sides: Tensor) -> Tensor:
        """(window, 2, band, row, `SIDE_WIDTH`) -> logits (window, row, bin)."""
        x = sides.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        for block in self.across:
            x = block(x).relu_()
        x = x.reshape(len(sides), 2 * _CODE_SIZE, 1, -1).contiguous(memory_format=torch.channels_last)
        for i, block in enumerate(self.along):
            x = (x + block(x) if i else block(x)).relu_()
        return self.along_bins(x)[:, :, 0].transpose(1, 2)

    def to_onnx(self) -> tuple[bytes, bytes]:
        graph, x = GraphBuilder(self, "across"), "sides"
        for i in range(len(self.across)):
            x = graph.add_node("Relu", graph.add_layer(f"across.{i}.1", graph.add_layer(f"across.{i}.0", x)))
        across = graph.serialise_graph(
            {"sides": (2, BAND_COUNT, "rows", SIDE_WIDTH)}, {x: (2, _CODE_SIZE, "rows", 1)}
        )
        graph, x = GraphBuilder(self, "along"), "codes"
        for i in range(len(self.along)):
            y = graph.add_layer(f"along.{i}.1", graph.add_layer(f"along.{i}.0", x))
            x = graph.add_node("Relu", graph.add_node("Add", x, y) if i else y)
        logits = {graph.add_layer("along_bins", x): (2, len(BINS_MM), 1, "rows")}
        return across, graph.serialise_graph({"codes": (2, 2 * _CODE_SIZE, 1, "rows")}, logits)

    @classmethod
    def from_onnx(cls, across: bytes, along: bytes) -> SpineNetwork:
        network = cls()
        network.load_state_dict(network.state_dict() | load_weights(across) | load_weights(along))
        return network
