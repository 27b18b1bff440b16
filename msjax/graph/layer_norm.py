"""Spells an export's layer norms out in simpler nodes.

On more than one thread, which is its default, Lite 2.0.0's LayerNormFusion leaves out rows.
"""

from typing import Any

import numpy as np

from msjax.graph.folding import Draft
from msjax.schema import Primitive

_MEAN = Primitive("ReduceFusion", mode="ReduceMean", keep_dims=True)


def spelt_out(draft: Draft, node: Any, read: set[int]) -> list[Any]:
    full = draft.tensors[node.inputs[0]].shape
    if not full or -2 in full or not read.isdisjoint(node.outputs[1:]):
        return [node]  # its rank is unknown, or its statistics are needed
    (x, scale, offset), attributes = node.inputs, node.primitive
    first = attributes["begin_norm_axis"] % len(full)
    reduced = full[:first] + (1,) * (len(full) - first)
    parts: list[Any] = []

    def literal(value: Any, dtype: str) -> int:
        return draft.add_literal(scale, np.array(value, dtype))

    def add(primitive: Primitive | str, shape: tuple[int, ...], *inputs: int) -> int:
        primitive = Primitive(primitive) if isinstance(primitive, str) else primitive
        name = f"{node.name}/{len(parts)}"
        made = draft.add(draft.tensors[node.outputs[0]]._replace(name=name, dims=shape))
        parts.append(node._replace(name=name, primitive=primitive, inputs=inputs, outputs=(made,)))
        return made

    def shaped(parameter: int) -> int:
        shape = full[attributes["begin_params_axis"] :]
        fits = draft.tensors[parameter].shape == shape
        return parameter if fits else add("Reshape", shape, parameter, literal(shape, "int32"))

    axes = literal(range(first, len(full)), "int32")
    centred = add("SubFusion", full, x, add(_MEAN, reduced, x, axes))
    variance = add(_MEAN, reduced, add("Square", full, centred), axes)
    padded = add("AddFusion", reduced, variance, literal([attributes["epsilon"]], "float32"))
    unit = add("DivFusion", full, centred, add("Sqrt", reduced, padded))  # Lite's Rsqrt is rough
    add("AddFusion", full, add("MulFusion", full, unit, shaped(scale)), shaped(offset))
    return [*parts[:-1], parts[-1]._replace(outputs=node.outputs[:1])]
