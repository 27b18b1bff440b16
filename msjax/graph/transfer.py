"""Transfer learning: a frozen backbone file under a trainable head file, as one graph."""

from collections.abc import Mapping

import numpy as np

from msjax.errors import ArgumentError
from msjax.graph.export import assemble, inference_file
from msjax.graph.graph import Graph
from msjax.graph.program import Program
from msjax.graph.roles import find_roles
from msjax.schema import MetaGraph, Node, Primitive, Tensor


def stack(
    backbone: MetaGraph, head: MetaGraph, joins: Mapping[str, str] | None = None
) -> MetaGraph:
    """Feed the backbone's predictions to the head's data inputs.

    `joins` maps names of head inputs to names of backbone outputs. Without it they are joined by
    shape, with NCHW turned into NHWC if need be. The inputs are the backbone's, then the rest.
    """
    program, top = Program(Graph(backbone)), Graph(head)
    base = inference_file(program, program.graph.initial_variables())
    start = len(top.tensors)
    taken = {tensor.name for tensor in top.tensors}
    tensors = dict(enumerate(top.tensors))
    for index, tensor in enumerate(base.tensors or (), start):
        is_input = index - start in (base.inputs or ())
        clashes = tensor.name in taken and not (is_input and _is_data(top, tensor.name))
        tensors[index] = tensor._replace(name=f"backbone/{tensor.name}") if clashes else tensor

    def moved(indices: tuple[int, ...] | None) -> tuple[int, ...]:
        return tuple(index + start for index in indices or ())

    nodes = [
        n._replace(name=f"backbone/{n.name}", inputs=moved(n.inputs), outputs=moved(n.outputs))
        for n in base.nodes or ()
    ]
    outputs = {index + start: (base.tensors or ())[index] for index in base.outputs or ()}
    links = {}
    for target in find_roles(top).data:
        wanted = top.tensors[target]
        if joins is None or wanted.name in joins:
            source = _partner(wanted, outputs, None if joins is None else joins[str(wanted.name)])
            if source is not None and outputs[source].shape != wanted.shape:
                order, made = len(tensors), len(tensors) + 1
                tensors[order] = Tensor(name=f"{wanted.name}/perm").with_array(
                    np.array([0, 2, 3, 1], np.int32)
                )
                tensors[made] = wanted._replace(name=f"{wanted.name}/joined", node_type=2)
                nodes.append(
                    Node(f"{wanted.name}/join", 0, Primitive("Transpose"), (source, order), (made,))
                )
                source = made
            if source is not None:
                links[target] = source
    if len(links) < (1 if joins is None else max(len(joins), 1)):
        shown = [
            {t.name: t.shape for t in side}
            for side in (outputs.values(), [top.tensors[i] for i in top.inputs])
        ]
        raise ArgumentError(
            f"cannot join the backbone's outputs {shown[0]} to the head's inputs {shown[1]}: "
            "a pair needs the same shape, batch size included"
        )

    nodes += [
        n._replace(inputs=tuple(links.get(t, t) for t in n.inputs or ())) for n in head.nodes or ()
    ]
    inputs = *moved(base.inputs), *(tensor for tensor in top.inputs if tensor not in links)
    return assemble(head, nodes, tensors, inputs, top.outputs)


def _is_data(graph: Graph, name: str | None) -> bool:
    """Whether the name is that of the head's one data input, which the join removes."""
    return [graph.tensors[tensor].name for tensor in find_roles(graph).data] == [name]


def _partner(wanted: Tensor, outputs: Mapping[int, Tensor], name: str | None) -> int | None:
    named = {index: t.shape for index, t in outputs.items() if name in (None, t.name)}
    found = [index for index, shape in named.items() if shape == wanted.shape]
    found = found or [
        i for i, s in named.items() if len(s) == 4 and (s[0], *s[2:], s[1]) == wanted.shape
    ]
    if len(found) > 1:
        names = [outputs[index].name for index in found]
        raise ArgumentError(
            f"the outputs {names} all fit the input {wanted.name!r}; choose one with joins="
        )
    return found[0] if found else None
