"""Runs a training file in float64: by its own backward nodes, and by autodiff of its forward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax import ops
from msjax.check import rewrite
from msjax.check.oracle import on_cpu
from msjax.graph import Graph
from msjax.graph.batch_axes import enlivened
from msjax.graph.roles import find_roles
from msjax.graph.steps import Step, differentiable, downstream, needed_for
from msjax.populate import Result
from msjax.schema import MetaGraph

type Edge = tuple[int, int]  # a node and the position of one of its inputs


class Replay(Graph):
    """Both runs use the same inputs and the same dropout masks."""

    def __init__(self, file: MetaGraph, seed: int) -> None:
        super().__init__(file)
        self.roles, self._seed = find_roles(self), seed
        self.forward = needed_for(
            self.steps, self.outputs[:1] if self.roles.loss is None else [self.roles.loss]
        )
        self.values: dict[int, Any] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.current: Step | None = None
        self._nudges: Mapping[Edge, Array] = {}

    def feed(self, batch: Sequence[Any] | None) -> None:
        """Take the file's weights, and `batch` or else a random one."""
        rng = np.random.default_rng(self._seed)
        variables = {n: enlivened(v, rng) for n, v in self.initial_variables().items()}
        if batch is None:
            batch = [self._random_input(tensor, rng) for tensor in self.inputs]
        arrays = [
            np.asarray(a, self.spec(t).dtype) for t, a in zip(self.inputs, batch, strict=True)
        ]
        self.values = self.bind(variables, zip(self.inputs, arrays, strict=True))

    def run_step(self, step: Step, inputs: list[Any], training: bool, key: Array | None) -> Result:
        self.current = step
        self.shapes.update(zip(step.inputs, map(np.shape, inputs), strict=True))
        edges = enumerate(inputs)
        inputs = [
            x + self._nudges[step.node, i].astype(x.dtype) if (step.node, i) in self._nudges else x
            for i, x in edges
        ]
        result = super().run_step(step, inputs, training, key)
        self.shapes.update(zip(step.outputs, map(np.shape, result.outputs), strict=False))
        return result

    def computed(self, tensors: Sequence[int], zeroed: Sequence[int] = ()) -> list[np.ndarray]:
        """What the file's own nodes give for `tensors`, if those in `zeroed` were zero."""

        def run(values: dict[int, Array]) -> list[Array]:
            zeros = {tensor: jnp.zeros(self.shapes[tensor]) for tensor in zeroed}
            return self.run(values | zeros, tensors, training=True, key=jax.random.key(self._seed))[
                0
            ]

        return self._in_float64(run)

    def true_gradients(self, weights: Sequence[int]) -> list[np.ndarray]:
        def gradients(values: dict[int, Array]) -> list[Array]:
            own = [values[tensor] for tensor in weights]
            return jax.grad(lambda own: self._loss(values | dict(zip(weights, own, strict=True))))(
                own
            )

        return self._in_float64(gradients)

    def true_cotangents(self, weights: Sequence[int]) -> dict[Edge, np.ndarray]:
        """The loss's gradient for each input of each forward node that a weight bears on."""
        active = downstream(
            self.forward, weights, lambda step: step.kind not in ("Shape", "ArgMaxFusion")
        )
        shapes = {
            (step.node, position): self.shapes[tensor]
            for step in self.forward
            for position, tensor in enumerate(step.inputs)
            if tensor in active and self.spec(tensor).dtype.kind == "f"
        }

        def nudged(nudges: dict[Edge, Array], values: dict[int, Array]) -> Array:
            self._nudges = nudges
            try:
                return self._loss(values)
            finally:
                self._nudges = {}

        found = self._in_float64(
            lambda values: jax.grad(nudged)({e: jnp.zeros(s) for e, s in shapes.items()}, values)
        )
        return dict(zip(sorted(shapes), found, strict=True))

    def _loss(self, values: dict[int, Array]) -> Array:
        assert self.roles.loss is not None
        with ops.using_references():
            key = jax.random.key(self._seed)
            graph = self.with_steps(differentiable(self.steps))
            return graph.run(values, [self.roles.loss], training=True, key=key)[0][0].sum()

    def _in_float64(self, function: Callable[[dict[int, Array]], Any]) -> list[np.ndarray]:
        with on_cpu(x64=False):
            traced = jax.make_jaxpr(function)(self.values)
        with on_cpu(x64=True):
            run = jax.jit(lambda leaves: rewrite.evaluate(traced, leaves, wide=True))
            return [np.asarray(array, np.float64) for array in run(jax.tree.leaves(self.values))]

    def _random_input(self, tensor: int, rng: np.random.Generator) -> np.ndarray:
        spec = self.spec(tensor)
        shape = spec.shape or ()
        reached = downstream(
            self.forward, [tensor], lambda step: step.kind in ("Reshape", "Cast", "Transpose")
        )
        users = [step for step in self.forward if not reached.isdisjoint(step.inputs)]
        if spec.dtype.kind == "f":
            if any(step.kind == "SoftmaxCrossEntropyWithLogits" for step in users):
                return np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])]
            return rng.uniform(0.05, 0.95, shape)
        tables = [self.tensors[step.inputs[0]].shape[:1] for step in users if step.kind == "Gather"]
        classes = self.tensors[self.roles.predictions[0]].shape[-1:] * (
            tensor in self.roles.targets
        )
        return rng.integers(min((*sum(tables, ()), *classes), default=2), size=shape)
