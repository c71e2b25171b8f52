"""Serialises a network as an ONNX graph that also contains all the weights needed for fine-tuning."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

Shapes = Mapping[str, Sequence[int | str]]


class GraphBuilder:
    """Stores weights as float16 under their `state_dict` names, so that `load_weights` can restore them."""

    def __init__(self, network: nn.Module, prefix: str = "") -> None:
        self._network = network
        self._weights = {
            name: value.cpu()
            for name, value in network.state_dict().items()
            if value.is_floating_point() and name.startswith(prefix)
        }
        self._nodes = [
            helper.make_node("Cast", [f"{name}:16"], [name], to=TensorProto.FLOAT) for name in self._weights
        ]

    def add_node(self, operator: str, *inputs: str, **attributes: object) -> str:
        output = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    def add_layer(self, name: str, x: str) -> str:
        """Adds the node equivalent to the network's submodule `name`, with the input `x`."""
        layer = self._network.get_submodule(name)
        weight_names = (f"{name}.{suffix}" for suffix in ("weight", "bias", "running_mean", "running_var"))
        inputs = [x, *(weight_name for weight_name in weight_names if weight_name in self._weights)]
        if isinstance(layer, nn.Linear):
            return self.add_node("Gemm", *inputs, transB=1)
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            attributes = {"strides": layer.stride, "pads": layer.padding * 2, "dilations": layer.dilation}
            return self.add_node("Conv", *inputs, **attributes)
        return self.add_node("BatchNormalization", *inputs)

    def name_output(self, value: str, name: str) -> str:
        """Renames `value`, which must not be the input of another node."""
        next(node for node in self._nodes if node.output[0] == value).output[0] = name
        return name

    def serialise_graph(self, inputs: Shapes, outputs: Shapes) -> bytes:
        def make_value_infos(shapes: Shapes) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name]) for name in shapes]

        weights = [
            numpy_helper.from_array(weight.half().numpy(), f"{name}:16")
            for name, weight in self._weights.items()
        ]
        graph = helper.make_graph(
            self._nodes, "learned", make_value_infos(inputs), make_value_infos(outputs), weights
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())


def load_weights(onnx_bytes: bytes) -> dict[str, Tensor]:
    return {
        tensor.name.removesuffix(":16"): torch.from_numpy(numpy_helper.to_array(tensor).astype(np.float32))
        for tensor in onnx.load_from_string(onnx_bytes).graph.initializer
    }
