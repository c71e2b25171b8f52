"""Accepts an imported network only if it uses allowlisted operators on embedded weights.

ONNX can also loop, call other libraries and read files. The relevant fields are parsed directly from the
protobuf encoding, since the `onnx` package is installed only with the `train` extra.
"""

from collections import defaultdict

from ctloc_db.errors import CtlocError
from ctloc_db.features.learned import unpack_networks

MAX_NETWORK_BYTES = 64 << 20
_MAX_NODES = 2000
_MAX_INPUT_SIZE = 512
_ALLOWED_OPERATORS = {
    *(b"Add", b"BatchNormalization", b"Cast", b"Clip", b"Concat", b"Constant", b"Conv", b"Flatten", b"Gemm"),
    *(b"GlobalAveragePool", b"GlobalMaxPool", b"LpNormalization", b"Mul", b"Relu", b"Sigmoid"),
    *(b"Softmax", b"Sub"),
}
_MAX_PADDING = 16
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type

Message = dict[int, list]


def check_network(weights: bytes) -> None:
    if len(weights) > MAX_NETWORK_BYTES:
        raise CtlocError("its network is over 64 MiB")
    for network in unpack_networks(weights):
        _check_graph(network)


def _check_graph(weights: bytes) -> None:
    """The integer keys are the field numbers in onnx.proto."""
    model = _parse_message(weights)
    (graph,) = map(_parse_message, model[7])
    nodes = list(map(_parse_message, graph[1]))
    attributes = [_parse_message(attribute) for node in nodes for attribute in node[5]]
    (graph_input,) = map(_parse_message, graph[11])
    is_allowed = (
        model.keys() <= {1, 2, 3, 4, 5, 6, 7, 8, 14}  # no functions
        and not graph[15]  # no sparse weights
        and len(nodes) <= _MAX_NODES
        and all(len(node[4]) == 1 and node[4][0] in _ALLOWED_OPERATORS and not any(node[7]) for node in nodes)
        and all(attribute.keys() <= {1, 2, 3, 4, 7, 8, 20} for attribute in attributes)  # numbers and text
        and all(
            0 <= pad <= _MAX_PADDING
            for attribute in attributes
            if attribute[1] == [b"pads"]
            for pad in attribute[8]
        )
        and not any(
            tensor[13] or any(tensor[14]) for tensor in map(_parse_message, graph[5])
        )  # no external data
        and all(size <= _MAX_INPUT_SIZE for size in _parse_shape(graph_input))
    )
    if not is_allowed:
        raise CtlocError("its network uses more than the allowed arithmetic operators and sizes")


def _parse_shape(value: Message) -> list[int]:
    for field in (2, 1, 2):  # ValueInfoProto.type, TypeProto.tensor_type, Tensor.shape
        (value,) = map(_parse_message, value[field])
    return [size for dimension in map(_parse_message, value[1]) for size in dimension[1]]


def _parse_message(data: bytes) -> Message:
    fields: Message = defaultdict(list)
    offset = 0
    while offset < len(data):
        key, offset = _parse_varint(data, offset)
        if key & 7 == 0:
            number, offset = _parse_varint(data, offset)
            fields[key >> 3].append(number)
            continue
        size, offset = _parse_varint(data, offset) if key & 7 == 2 else (_FIXED_SIZES[key & 7], offset)
        fields[key >> 3].append(data[offset : offset + size])
        offset += size
    return fields


def _parse_varint(data: bytes, start: int) -> tuple[int, int]:
    end = next(index for index in range(start, start + 10) if data[index] < 128) + 1
    return sum((byte & 127) << 7 * byte_index for byte_index, byte in enumerate(data[start:end])), end
