"""A file's nodes as populated steps, in an order that they can run in."""

import collections
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msjax.errors import FormatError, UnsupportedError, located
from msjax.populate import REGISTRY, Op, populate
from msjax.schema import MetaGraph, Primitive, Tensor
from msjax.schema.support import unsupported


class Step(NamedTuple):
    """One node. Tensors go by their index in the file.

    `handed_on` gives an in-place result a tensor of its own, by the position of its input.
    """

    node: int
    name: str
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    handed_on: Mapping[int, int] = {}

    @property
    def kind(self) -> str:
        return self.op.primitive.kind

    @property
    def results(self) -> tuple[int, ...]:
        return *self.outputs, *self.handed_on.values()

    @property
    def writes(self) -> list[int]:
        """The tensors that this step may update for the next training step."""
        return [self.inputs[i] for i in self.op.entry.writes if i not in self.handed_on]


def populate_nodes(file: MetaGraph) -> list[Step]:
    if missing := unsupported(file, REGISTRY):
        raise UnsupportedError(f"msjax does not support: {', '.join(missing)}")
    steps = []
    for index, node in enumerate(file.nodes or ()):
        name, inputs = node.name or f"#{index}", node.inputs or ()
        with located(f"node {name!r}"):
            if node.primitive is None:
                raise FormatError("it has no primitive")
            op = populate(_completed(node.primitive, [(file.tensors or ())[i] for i in inputs]))
            with located(node.primitive.kind):
                op.require_count(len(inputs))
        steps.append(Step(index, name, op, inputs, node.outputs or ()))
    return steps


def _completed(primitive: Primitive, inputs: Sequence[Tensor]) -> Primitive:
    """Converters from other frameworks leave an LSTM's sizes for its weights to tell."""
    if primitive.name != "LSTM" or len(inputs) < 6 or len(inputs[1].shape) != 3:
        return primitive
    _, gates, features = inputs[1].shape
    return primitive.replace(input_size=features, hidden_size=gates // 4, num_layers=1)


def in_order(steps: Sequence[Step], given: Callable[[int], bool]) -> list[Step]:
    """Sort topologically, keeping the file's order where it allows."""
    producers: dict[int, int] = {}
    for position, step in enumerate(steps):
        for tensor in step.results:
            if producers.setdefault(tensor, position) != position:
                raise FormatError(f"node {step.name!r} makes tensor {tensor}, and so does another")
    consumers = collections.defaultdict(list)
    waiting = [0] * len(steps)
    for position, step in enumerate(steps):
        for tensor in step.inputs:
            if tensor in producers:
                consumers[producers[tensor]].append(position)
                waiting[position] += 1
            elif not given(tensor):
                raise FormatError(f"node {step.name!r} reads tensor {tensor}, which has no value")

    ready, ordered = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        position = heapq.heappop(ready)
        ordered.append(steps[position])
        for consumer in consumers[position]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) < len(steps):
        stuck = next(step for step, count in zip(steps, waiting, strict=True) if count)
        raise FormatError(f"the graph has a cycle, at or before node {stuck.name!r}")
    return ordered


def upstream(
    steps: Sequence[Step],
    tensors: Iterable[int],
    through: Callable[[Step], bool] = lambda step: True,
) -> set[int]:
    """`tensors`, and all that they are computed from by steps that pass `through`."""
    found = set(tensors)
    for step in reversed(steps):
        if not found.isdisjoint(step.results) and through(step):
            found.update(step.inputs)
    return found


def downstream(
    steps: Sequence[Step],
    tensors: Iterable[int],
    through: Callable[[Step], bool] = lambda step: True,
) -> set[int]:
    """`tensors`, and all that is computed from them by steps that pass `through`."""
    found = set(tensors)
    for step in steps:
        if not found.isdisjoint(step.inputs) and through(step):
            found.update(step.results)
    return found


def needed_for(
    steps: Sequence[Step], tensors: Iterable[int], known: Iterable[int] = ()
) -> list[Step]:
    """The steps that compute `tensors`, given the values of the `known` ones."""
    wanted, known, needed = set(tensors), set(known), []
    for step in reversed(steps):
        if not wanted.isdisjoint(set(step.results) - known):
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1]


def differentiable(steps: Sequence[Step]) -> list[Step]:
    """The steps for `jax.grad` to differentiate, in place of the file's own backward nodes."""
    return [
        s._replace(op=s.op.with_kwargs(keeps_reserve=False)) if s.kind == "LSTM" else s
        for s in steps
    ]
