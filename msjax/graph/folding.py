"""Simplifies an inference graph: drops what does nothing, and folds biases and batch norm."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from msjax.schema import Primitive, Tensor
from msjax.schema.records import DTYPES

_LAYERS = ("Conv2DFusion", "Conv2dTransposeFusion", "MatMulFusion", "FullConnection")
_LAYOUT_CHANGES = ([0, 2, 3, 1], [0, 3, 1, 2])


@dataclass
class Draft:
    """A graph being edited. Its nodes are `schema.Node`s in topological order."""

    nodes: list[Any]
    tensors: dict[int, Tensor]
    outputs: list[int]

    def constant(self, index: int) -> np.ndarray | None:
        return self.tensors[index].array() if self.tensors[index].data else None

    def add(self, tensor: Tensor) -> int:
        self.tensors[len(self.tensors)] = tensor
        return len(self.tensors) - 1

    def add_constant(self, like: int, value: np.ndarray, name: str) -> int:
        """A new tensor, since another node may share the old one."""
        value = value.astype("float32") if value.dtype.kind == "f" else value
        return self.add(self.tensors[like]._replace(name=name, node_type=0).with_array(value))

    def add_literal(self, like: int, value: np.ndarray) -> int:
        """With a name like the converter's own, it does not count as a weight."""
        return self.add_constant(like, value, f"data-{len(self.tensors)}")

    def expand(self, kind: str, parts: Callable[[Draft, Any, set[int]], list[Any]]) -> None:
        """Replace each node of a kind by `parts(draft, node, the tensors that are read)`."""
        read = {*self.outputs, *(*node.inputs for node in self.nodes)}
        self.nodes = [
            *(parts(self, node, read) if node.primitive.name == kind else [node])
            for node in self.nodes
        ]


def fold(draft: Draft) -> None:
    _drop_identities(draft)
    readers = collections.Counter([*draft.outputs, *(*node.inputs for node in draft.nodes)])
    kept: list[Any] = []
    makers: dict[int, int] = {}
    for node in draft.nodes:
        source = node.inputs[0]
        at = makers.get(source) if readers[source] == 1 else None
        alone = not any(readers[tensor] for tensor in node.outputs[1:])
        affine = _as_affine(draft, node) if alone else None
        merged = None if at is None else _merged(draft, kept[at], node, affine)
        if at is not None and merged is not None:
            kept[at], makers[node.outputs[0]] = merged._replace(outputs=node.outputs[:1]), at
        else:
            makers[node.outputs[0]] = len(kept)
            is_norm = node.primitive.name.endswith("BatchNorm")
            kept.append(_as_scale(draft, node, *affine) if affine and is_norm else node)
    draft.nodes = kept


def _drop_identities(draft: Draft) -> None:
    same: dict[int, int] = {}
    kept = []
    for node in draft.nodes:
        node = node._replace(inputs=tuple(same.get(tensor, tensor) for tensor in node.inputs))
        if _is_identity(draft, node):
            same[node.outputs[0]] = node.inputs[0]
        else:
            kept.append(node)
    draft.nodes, draft.outputs = kept, [same.get(tensor, tensor) for tensor in draft.outputs]


def _is_identity(draft: Draft, node: Any) -> bool:
    kind, source = node.primitive.name, draft.tensors[node.inputs[0]]
    if kind == "Cast":
        return (
            source.data_type == draft.tensors[node.outputs[0]].data_type
            and source.data_type in DTYPES
        )
    if kind == "Transpose" and (order := draft.constant(node.inputs[1])) is not None:
        return bool(source.dims) and len(source.shape) != 4 and order.tolist() in _LAYOUT_CHANGES
    return kind in ("Dropout", "Depend")


def _as_affine(draft: Draft, node: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the offset, if the node applies constant ones along the last axis."""
    kind = node.primitive.name
    if kind not in ("BiasAdd", "BatchNorm", "FusedBatchNorm"):
        return None
    constants = [draft.constant(tensor) for tensor in node.inputs[1:]]
    values: Any = [np.ravel(value).astype(float) for value in constants if value is not None]
    if len(values) < len(constants):
        return None
    if kind == "BiasAdd":
        return np.ones_like(values[0]), values[0]
    gain, offset, mean, variance = values if kind == "FusedBatchNorm" else (1, 0, *values)
    scale = gain / np.sqrt(variance + node.primitive["epsilon"])
    return scale, offset - mean * scale


def _merged(draft: Draft, layer: Any, node: Any, affine: Any) -> Any:
    """`layer` doing the work of the `node` after it as well, or None if it cannot."""
    primitive = layer.primitive
    if primitive.name not in _LAYERS or primitive["activation_type"] != "NO_ACTIVATION":
        return None
    if node.primitive.name == "Activation" and node.primitive["activation_type"] in (
        "RELU",
        "RELU6",
    ):
        return layer._replace(
            primitive=primitive.replace(activation_type=node.primitive["activation_type"])
        )
    weight, *bias = map(draft.constant, layer.inputs[1:])
    transposed = primitive.name == "Conv2dTransposeFusion"
    if (
        affine is None
        or weight is None
        or any(b is None for b in bias)
        or (transposed and primitive["group"] > 1)
    ):
        return None

    scale, offset = affine
    x, w = layer.inputs[:2]
    if (scale != 1).any():
        axis = _output_axis(primitive)
        scaled = np.moveaxis(np.moveaxis(weight, axis, -1) * scale, -1, axis)
        w = draft.add_constant(w, scaled, f"{draft.tensors[w].name}")
    total = offset + sum(np.ravel(np.asarray(b)) * scale for b in bias)
    name = _bias_name(draft, layer, node)
    primitive = (
        primitive.replace(has_bias=True) if primitive.name == "FullConnection" else primitive
    )
    return layer._replace(
        primitive=primitive, inputs=(x, w, draft.add_constant(node.inputs[1], total, name))
    )


def _bias_name(draft: Draft, layer: Any, node: Any) -> str:
    own = layer.inputs[2:] or (node.inputs[1:] if node.primitive.name == "BiasAdd" else ())
    return f"{draft.tensors[own[0]].name}" if own else _sibling_name(draft, layer.inputs[1], "bias")


def _sibling_name(draft: Draft, tensor: int, last: str) -> str:
    """A name in the same layer as the tensor's, so that one pattern can freeze both."""
    return f"{draft.tensors[tensor].name}".rsplit(".", 1)[0] + f".{last}"


def _output_axis(layer: Primitive) -> int:
    """The axis of the layer's weight that runs over its output channels."""
    if layer.name == "MatMulFusion":
        return -2 if layer["transpose_b"] else -1
    return -1 if layer.name == "Conv2dTransposeFusion" else 0


def _as_scale(draft: Draft, node: Any, scale: np.ndarray, offset: np.ndarray) -> Any:
    added = (
        draft.add_constant(node.inputs[1], value, _sibling_name(draft, node.inputs[1], name))
        for name, value in (("scale", scale), ("offset", offset))
    )
    primitive = Primitive("ScaleFusion", axis=-1)
    return node._replace(
        primitive=primitive, inputs=(node.inputs[0], *added), outputs=node.outputs[:1]
    )
