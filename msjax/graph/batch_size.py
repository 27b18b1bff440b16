"""Gives an inference file another batch size."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np

from msjax.errors import ArgumentError, MsjaxError, UnsupportedError
from msjax.graph.batch_axes import Axis, BatchAxes, output_axes, random_input
from msjax.graph.export import inference_file
from msjax.graph.folding import Draft
from msjax.graph.graph import Graph
from msjax.graph.program import Program
from msjax.graph.single_lstm import unpair
from msjax.graph.steps import Step
from msjax.populate.lstm_layout import STATE_POSITIONS
from msjax.schema import MetaGraph

type _NewConstant = tuple[Step, int, np.ndarray]  # for the step's input at that position


def with_batch_size(file: MetaGraph, axes: BatchAxes | None, size: int) -> MetaGraph:
    """The result is run beside `file`, since the old size may be built in anywhere."""
    if not isinstance(size, int | np.integer) or size < 1:
        raise ArgumentError(f"batch_size must be a whole number above 0, got {size!r}")
    if (old := Program(Graph(file))).roles.loss is not None:
        raise ArgumentError("only a save with inference=True can change the batch size")
    if axes is None:
        raise UnsupportedError("no axis of the inputs keeps the samples apart, as a batch's does")
    if size == axes.size:
        return file
    refusal = f"this graph has its batch size of {axes.size} built in"
    try:
        new = Program(Graph(_rewritten(old.graph, axes, size)))
        is_same = _agree(old, new, axes, size)
    except MsjaxError as error:
        raise UnsupportedError(f"{refusal}: {error}") from error
    if not is_same:
        raise UnsupportedError(f"{refusal}: its predictions would change")
    return inference_file(new, new.graph.initial_variables())


def _rewritten(graph: Graph, axes: BatchAxes, size: int) -> MetaGraph:
    draft = Draft(list(graph.file.nodes or ()), dict(enumerate(graph.tensors)), [*graph.outputs])
    for tensor, axis in zip(graph.inputs, axes.data, strict=True):
        dims = list(graph.tensors[tensor].shape)
        dims[axis.position] = axis.rows * size
        draft.tensors[tensor] = graph.tensors[tensor]._replace(dims=tuple(dims))
    for step, position, value in (*_sizes(graph, axes, size), *_lstm_states(graph, size)):
        inputs = list(draft.nodes[step.node].inputs)
        like = inputs[position]
        inputs[position] = draft.add_constant(like, value, graph.tensors[like].name or "")
        draft.nodes[step.node] = draft.nodes[step.node]._replace(inputs=tuple(inputs))
    unpair(draft)
    return graph.file._replace(nodes=tuple(draft.nodes), tensors=tuple(draft.tensors.values()))


def _sizes(graph: Graph, axes: BatchAxes, size: int) -> Iterator[_NewConstant]:
    """The shapes of reshapes and the ends of slices, where they count the samples."""
    listed = []  # each step, the position of its sizes, and the tensor that they are of
    for step in graph.steps:
        if step.kind == "StridedSlice" and step.inputs[2] in graph.constants:
            listed.append((step, 2, step.inputs[0]))
        elif step.kind == "Reshape" and step.inputs[-1] in graph.constants:
            listed.append((step, 1, step.outputs[0]))
    found = _axes_of(graph, axes, [tensor for *_, tensor in listed])
    for (step, position, _), axis in zip(listed, found, strict=True):
        if axis is None:  # the samples take turns along an axis, which may well be open
            continue
        sizes = graph.tensors[step.inputs[position]].array()
        is_batch = (np.arange(sizes.size) == axis.position) & (sizes == axis.rows * axes.size)
        yield step, position, np.where(is_batch, axis.rows * size, sizes)


def _lstm_states(graph: Graph, size: int) -> Iterator[_NewConstant]:
    for step in graph.steps:
        for position in STATE_POSITIONS[len(step.inputs)] if step.kind == "LSTM" else ():
            if (state := step.inputs[position]) in graph.constants:
                yield step, position, graph.tensors[state].array().take([0] * size, 1)


def _axes_of(graph: Graph, axes: BatchAxes, tensors: Sequence[int]) -> list[Axis | None]:
    def run(variables: dict[str, np.ndarray], data: Sequence[np.ndarray]) -> list[jax.Array]:
        return graph.run(graph.bind(variables, zip(graph.inputs, data, strict=True)), tensors)[0]

    specs = list(map(graph.spec, graph.inputs))
    return output_axes(jax.jit(run), graph.initial_variables(), specs, axes.data, axes.size)


def _agree(old: Program, new: Program, axes: BatchAxes, size: int) -> bool:
    """Whether each end of a new batch predicts what an old batch of its copies does."""

    def copies(arrays: Sequence[np.ndarray], each: Sequence[Axis], sample: int) -> list[np.ndarray]:
        return [
            np.take(array, np.tile(sample * rows + np.arange(rows), axes.size), position)
            for array, (position, rows) in zip(arrays, each, strict=True)
        ]

    rng = np.random.default_rng(0)
    data = [random_input(new.graph.spec(tensor), rng) for tensor in new.roles.data]
    before, after = (partial(jax.jit(p.predict), p.graph.initial_variables()) for p in (old, new))
    with jax.default_matmul_precision("highest"):
        outputs = list(map(np.asarray, after(data)))
        for sample in {0, size - 1}:
            wanted = before(copies(data, axes.data, sample))
            for got, want in zip(copies(outputs, axes.predictions, sample), wanted, strict=True):
                slack = 1e-3 * np.abs(np.nan_to_num(want)).max()
                if got.shape != want.shape or not np.allclose(got, want, 0, slack, equal_nan=True):
                    return False
    return True
