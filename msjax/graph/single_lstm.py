"""Runs an export's LSTMs on two copies of a single sample.

At a batch size of 1, Lite 2.0.0's LSTM gives wrong results from its second step on, or crashes.
"""

from typing import Any

import numpy as np

from msjax.graph.folding import Draft
from msjax.populate.lstm_layout import STATE_POSITIONS
from msjax.schema import Primitive

_PAIR = "/pair"  # ends the name of each tensor that holds both copies


def paired_up(draft: Draft, node: Any, read: set[int]) -> list[Any]:
    """In every sequence and state, the samples lie along the last axis but one."""
    if draft.tensors[node.inputs[0]].shape[1:2] != (1,):
        return [node]
    inputs, outputs = list(node.inputs), list(node.outputs)
    before: list[Any] = []
    after: list[Any] = []

    def doubled(tensor: int) -> int:
        stored = draft.tensors[tensor]
        dims = *stored.shape[:-2], 2, stored.shape[-1]
        return draft.add(stored._replace(name=f"{stored.name}{_PAIR}", dims=dims))

    def part(primitive: Primitive, sources: tuple[int, ...], made: int) -> Any:
        name = f"{node.name}/{len(before) + len(after)}"
        return node._replace(name=name, primitive=primitive, inputs=sources, outputs=(made,))

    for position in 0, *STATE_POSITIONS[len(inputs)]:
        single = inputs[position]
        if (value := draft.constant(single)) is not None:
            name = draft.tensors[single].name or ""
            inputs[position] = draft.add_constant(single, value.repeat(2, -2), name)
        else:
            inputs[position] = doubled(single)
            before.append(part(Primitive("Concat", axis=1), (single, single), inputs[position]))
    for position, single in enumerate(node.outputs[:3]):
        outputs[position] = doubled(single)
        if single in read:
            first, axis = (
                draft.add_literal(inputs[-1], np.array([value], "int32"))
                for value in (0, len(draft.tensors[single].shape) - 2)
            )
            after.append(part(Primitive("Gather"), (outputs[position], first, axis), single))
    return [*before, node._replace(inputs=tuple(inputs), outputs=tuple(outputs)), *after]


def unpair(draft: Draft) -> None:
    """Take out the nodes that `paired_up` added, for a graph that gets more samples."""

    def is_pair(tensor: int) -> bool:
        return (draft.tensors[tensor].name or "").endswith(_PAIR)

    single: dict[int, int] = {}
    kept = []
    for node in draft.nodes:
        if node.primitive.name == "Concat" and is_pair(node.outputs[0]):
            single[node.outputs[0]] = node.inputs[0]
        elif node.primitive.name == "Gather" and is_pair(node.inputs[0]):
            single[node.inputs[0]] = node.outputs[0]
        else:
            kept.append(node)
    draft.nodes = [
        node._replace(
            inputs=tuple(single.get(tensor, tensor) for tensor in node.inputs),
            outputs=tuple(single.get(tensor, tensor) for tensor in node.outputs),
        )
        for node in kept
    ]
