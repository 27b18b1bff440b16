"""Turns a graph and its current variables back into a file: to resume, or for inference."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from msjax.errors import ArgumentError
from msjax.graph import layer_norm, single_lstm
from msjax.graph.folding import Draft, fold
from msjax.graph.graph import Graph
from msjax.graph.program import Program
from msjax.graph.steps import Step, downstream, needed_for
from msjax.schema import MetaGraph, Node, SubGraph, Tensor
from msjax.schema.records import code_of


def training_file(graph: Graph, variables: Mapping[str, Any]) -> MetaGraph:
    """The file as it was read, with the current variables."""
    tensors = list(graph.tensors)
    for name, index in graph.variables.items():
        value = np.asarray(variables[name], graph.spec(index).dtype)
        if value.shape != tensors[index].shape:
            raise ArgumentError(
                f"variable {name!r} has shape {tensors[index].shape} in the file, got "
                f"{value.shape}; only a save with inference=True can change a layer's size"
            )
        tensors[index] = tensors[index]._replace(data=value.tobytes())
    return graph.file._replace(tensors=tuple(tensors))


def inference_file(program: Program, variables: Mapping[str, Any]) -> MetaGraph:
    """Only what the predictions need, in float32, with constants and batch norm folded."""
    graph, data = program.graph, program.roles.data
    steps = needed_for(graph.steps, program.roles.predictions)
    varying = downstream(steps, data)
    steps = [step for step in steps if not varying.isdisjoint(step.outputs)]
    # Parameters may have been cast for training, and the nodes that use them have not.
    values = {
        tensor: np.asarray(value, graph.spec(tensor).dtype)
        for tensor, value in graph.bind(variables, ()).items()
    }
    fixed = sorted({*(*step.inputs for step in steps), *program.roles.predictions} - varying)
    computed = [tensor for tensor in fixed if tensor not in graph.constants]
    values |= zip(computed, jax.jit(lambda: graph.run(values, computed)[0])(), strict=True)

    tensors = dict(enumerate(graph.tensors)) | _with_traced_shapes(graph, values, data, steps)
    for index in set(fixed).intersection(values):
        value = np.asarray(values[index])
        value = value.astype("float32") if value.dtype == "float16" else value
        tensors[index] = tensors[index]._replace(node_type=0).with_array(value)
    nodes = [(graph.file.nodes or ())[step.node]._replace(inputs=step.inputs) for step in steps]
    draft = Draft(nodes, tensors, list(program.roles.predictions))
    fold(draft)
    draft.expand("LayerNormFusion", layer_norm.spelt_out)
    draft.expand("LSTM", single_lstm.paired_up)
    return assemble(graph.file, draft.nodes, draft.tensors, data, draft.outputs)


def _with_traced_shapes(
    graph: Graph, values: Mapping[int, Any], data: Sequence[int], steps: Sequence[Step]
) -> dict[int, Tensor]:
    """The steps' outputs as they really are: stored sizes can be stale or missing."""
    specs = [graph.spec(tensor) for tensor in data]
    if any(spec.shape is None or -1 in spec.shape for spec in specs):
        return {}
    made = [*step.outputs for step in steps]
    inputs = {t: jax.ShapeDtypeStruct(s.shape, s.dtype) for t, s in zip(data, specs, strict=True)}
    traced = jax.eval_shape(lambda inputs: graph.run(values | inputs, made)[0], inputs)
    return {
        tensor: graph.tensors[tensor]._replace(
            dims=found.shape,
            data_type=code_of("float32" if found.dtype.kind in "fV" else found.dtype),
        )
        for tensor, found in zip(made, traced, strict=True)
    }


def assemble(
    model: MetaGraph,
    nodes: Sequence[Node],
    tensors: Mapping[int, Tensor],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> MetaGraph:
    """A file like `model` with these nodes, and only the tensors that they use."""
    used = [*inputs, *(t for n in nodes for t in (*(n.inputs or ()), *(n.outputs or ()))), *outputs]
    numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys(used))}

    def renumbered(indices: Sequence[int] | None) -> tuple[int, ...]:
        return tuple(numbers[index] for index in indices or ())

    whole = SubGraph(
        "subgraph_0_0",
        renumbered(inputs),
        renumbered(outputs),
        tuple(range(len(nodes))),
        tuple(numbers.values()),
    )
    return model._replace(
        inputs=whole.inputs,
        outputs=whole.outputs,
        nodes=tuple(
            n._replace(inputs=renumbered(n.inputs), outputs=renumbered(n.outputs)) for n in nodes
        ),
        tensors=tuple(tensors[tensor] for tensor in numbers),
        subgraphs=(whole,),
    )
