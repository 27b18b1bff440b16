"""Finds what a graph's tensors are for: data or target, prediction or loss."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msjax.errors import ArgumentError
from msjax.graph.graph import Graph
from msjax.graph.steps import Step, downstream, needed_for, upstream

_LOSS_SCOPES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
_LOSSES = (
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "NLLLoss",
    "SigmoidCrossEntropyWithLogits",
    "BinaryCrossEntropy",
    "SmoothL1Loss",
)
_TARGET_BOUNDS = {
    "SigmoidCrossEntropyWithLogits": (0, 1),
    "BinaryCrossEntropy": (0, 1),
    "SoftmaxCrossEntropyWithLogits": (0, math.inf),  # a row may carry a weight
}
_REARRANGEMENTS = ("Reshape", "Transpose", "Flatten", "ExpandDims", "Squeeze", "Unsqueeze", "Cast")
_SELECTIONS = (*_REARRANGEMENTS, "StridedSlice", "SliceFusion", "Split", "Unstack")
_ARITHMETIC = (
    "AddFusion",
    "SubFusion",
    "MulFusion",
    "DivFusion",
    "RealDiv",
    "Maximum",
    "Minimum",
    "Select",
)


class Roles(NamedTuple):
    """An inference graph has no loss and no targets, and its outputs are its predictions."""

    data: tuple[int, ...]
    targets: tuple[int, ...]
    predictions: tuple[int, ...]
    loss: int | None
    loss_steps: tuple[Step, ...]
    writers: tuple[Step, ...]


def find_roles(graph: Graph) -> Roles:
    """Go by the graph's structure. Names only help, since shared code mixes up their scopes."""
    writers = tuple(step for step in graph.steps if step.writes)
    updates = [step for step in writers if step.kind != "FusedBatchNorm"]
    placeholders = downstream(graph.steps, (*step.outputs for step in updates))
    losses = [tensor for tensor in graph.outputs if tensor not in placeholders]
    if not updates or not losses:
        return Roles(graph.inputs, (), graph.outputs, None, (), writers)

    forward = needed_for(graph.steps, losses[:1])
    varying = downstream(forward, graph.inputs)
    # A reduction of weights is a penalty on them, not a layer.
    written = (*step.writes for step in updates)
    weights = downstream(forward, written, lambda step: step.kind != "ReduceFusion") - varying
    layers = [
        *varying.intersection(step.outputs)
        for step in forward
        if not weights.isdisjoint(step.inputs)
    ]
    network = upstream(forward, layers)
    late = downstream(forward, [t for t in graph.inputs if t not in network and layers])
    for step in forward:
        is_loss = step.kind in _LOSSES or any(scope in step.name for scope in _LOSS_SCOPES)
        if is_loss and network.isdisjoint(step.outputs):
            late.update(step.outputs)
    late = downstream(forward, late) - network

    loss_steps = tuple(step for step in forward if not late.isdisjoint(step.outputs))
    learned = downstream(forward, layers) - late
    handed = (tensor for step in loss_steps for tensor in step.inputs if tensor in learned)
    predictions = tuple(dict.fromkeys(handed)) or (losses[0],)
    used = upstream(forward, predictions)
    data = tuple(tensor for tensor in graph.inputs if tensor in used)
    targets = tuple(tensor for tensor in graph.inputs if tensor not in used)
    return Roles(data, targets, predictions, losses[0], loss_steps, writers)


def input_bounds(graph: Graph, tensor: int) -> tuple[float, float] | None:
    """The range of an input that indexes a table, or that is the target of a cross-entropy."""
    if (table := indexed_table(graph, tensor)) is not None:
        return index_bounds(graph.tensors[table])
    kinds = (step.kind for step in _second_operand_of(graph, tensor))
    return next((_TARGET_BOUNDS[kind] for kind in kinds if kind in _TARGET_BOUNDS), None)


def indexed_table(graph: Graph, tensor: int) -> int | None:
    """The embedding table whose rows an input picks."""
    for step in _second_operand_of(graph, tensor):
        if step.kind == "Gather" and graph.constants.issuperset(step.inputs[::2]):
            table, axis = (graph.tensors[index] for index in step.inputs[::2])
            if len(table.shape) > 1 and axis.array().ravel().tolist() == [0]:
                return step.inputs[0]
    return None


def index_bounds(table: Any) -> tuple[int, int]:
    return -table.shape[0], table.shape[0] - 1


def _second_operand_of(graph: Graph, tensor: int) -> list[Step]:
    same = downstream(graph.steps, [tensor], lambda step: step.kind in _REARRANGEMENTS)
    return [step for step in graph.steps if len(step.inputs) > 1 and step.inputs[1] in same]


def stored_activations(graph: Graph, loss: int) -> list[int]:
    """What the convolutions read and write, where it has to last until the backward pass."""
    forward = needed_for(graph.steps, [loss])
    nodes = {step.node for step in forward}
    read_later = {*step.inputs for step in graph.steps if step.node not in nodes}
    layers = (step for step in forward if step.kind in ("Conv2DFusion", "Conv2dTransposeFusion"))
    tensors = {tensor for step in layers for tensor in (step.inputs[0], *step.outputs)}
    return sorted((tensors & read_later).difference(graph.inputs, graph.constants))


def network_variables(graph: Graph, roles: Roles) -> tuple[list[str], list[str]]:
    """The names of the weights that the predictions depend on, and of their other variables."""
    steps = needed_for(graph.steps, roles.predictions)
    moving = {"FusedBatchNorm": slice(3, 5), "BatchNorm": slice(1, 3)}
    statistics = {*s.inputs[moving[s.kind]] for s in steps if s.kind in moving}
    # A constant initial state has a row for each place in the batch, and those must stay alike.
    states = (
        s.inputs[4:6] if len(s.inputs) > 4 else s.inputs[1:3] for s in steps if s.kind == "LSTM"
    )
    written = {*step.writes for step in roles.writers}
    starts = upstream(steps, (*pair for pair in states), lambda s: s.kind in _SELECTIONS)
    statistics |= starts - written
    # The converter names every parameter, so these are masks, normalisation constants and the like.
    in_layers = {*step.inputs for step in steps if step.kind not in _ARITHMETIC}
    statistics |= {t for t in graph.names if graph.tensors[t].is_anonymous} - in_layers - written
    used = [t for t in sorted(upstream(steps, roles.predictions)) if t in graph.names]
    return (
        [graph.names[t] for t in used if t not in statistics and graph.tensors[t].is_weight],
        [graph.names[t] for t in used if t in statistics or not graph.tensors[t].is_weight],
    )


def node_outputs(graph: Graph, roles: Roles, names: Sequence[str]) -> tuple[int, ...]:
    """The first output of each named node between the data and the predictions.

    A name that no node has may be that of such an output.
    """
    steps = needed_for(graph.steps, roles.predictions)
    varying = downstream(steps, roles.data)
    made = {step.name: step.outputs[0] for step in steps if step.outputs[0] in varying}
    tensors = {str(graph.tensors[tensor].name): tensor for tensor in made.values()}

    def output(name: str) -> int:
        found = _named(name, made) or _named(name, tensors)
        if len(found) != 1:
            last = ", ".join(repr(full.rpartition("/")[2]) for full in list(made)[-5:])
            raise ArgumentError(
                f"{len(found) or 'no'} forward nodes that depend on the data are named {name!r}; "
                f"the last ones are {last}, and `msjax inspect --forward` shows the others"
            )
        return found[0]

    return tuple(map(output, names))


def _named(name: str, tensors: Mapping[str, int]) -> list[int]:
    return [t for full, t in tensors.items() if name in (full, full.rpartition("/")[2])]
