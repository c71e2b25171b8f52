"""The peer, bpreg: its architecture with random weights, which take as long as its own."""

from collections.abc import Callable

import torch
from torch import nn

_VGG_16 = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))


def build_inference_job(slices: int) -> Callable[[], object]:
    """Scores one batch of 128 x 128 slices, on PyTorch's default threads. Reads no file."""
    layers, before = [], 1
    for block in _VGG_16:
        for channels in block:
            layers += [nn.Conv2d(before, channels, 3, padding=1), nn.ReLU(inplace=True)]
            before = channels
        layers.append(nn.MaxPool2d(2))
    head = nn.Conv2d(before, 512, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1)
    model, batch = nn.Sequential(*layers, *head).eval(), torch.rand(slices, 1, 128, 128)
    return torch.no_grad()(lambda: model(batch))
