"""Makes a batch norm whose statistics are frozen use them in training, as it will afterwards."""

from collections.abc import Collection

from msjax.graph.graph import Graph
from msjax.graph.link import CARRIERS
from msjax.graph.steps import Step, downstream


def with_frozen_statistics(graph: Graph, frozen: Collection[str]) -> Graph:
    norms = {
        step.node: step
        for step in graph.steps
        if step.kind == "FusedBatchNorm" and graph.names.get(step.writes[0]) in frozen
    }
    means = downstream(
        graph.steps,
        (*step.outputs[1:] for step in norms.values()),
        lambda step: step.kind in CARRIERS,
    )

    def held(step: Step) -> Step:
        if step.node in norms or (step.kind == "BatchNormGrad" and step.inputs[3] in means):
            return step._replace(op=step.op.with_kwargs(batch_statistics=False))
        return step

    return graph.with_steps(list(map(held, graph.steps)))
