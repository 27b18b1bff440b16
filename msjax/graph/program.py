"""A graph as pure JAX functions, which any transformation can be applied to."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError, UnsupportedError
from msjax.graph import precision
from msjax.graph.freezing import with_frozen_statistics
from msjax.graph.graph import Graph
from msjax.graph.roles import find_roles, stored_activations
from msjax.graph.steps import Step, differentiable, downstream, needed_for
from msjax.populate.optimizer import OPTIMIZERS, position_of
from msjax.schema import TensorSpec

Variables = Mapping[str, Array]

LEAST_RATE = 1e-8  # rounding leaves about this much of a schedule that ends at 0


class State(NamedTuple):
    """All that a training step changes.

    `random` is the seed and the step count, which decide dropout's masks. `optimizer` is the
    state of an Optax optimizer, while fine-tuning.
    """

    variables: dict[str, Array]
    random: Array
    optimizer: Any = None

    def key(self) -> Array:
        """The random key of the current step."""
        return jax.random.fold_in(jax.random.key(self.random[0]), self.random[1])

    def advanced(self, updates: Variables) -> State:
        """The state after a step that changed these variables."""
        random = self.random + jnp.array([0, 1], jnp.int32)
        return self._replace(variables={**self.variables, **updates}, random=random)


class Program:
    """A file's pure functions. A batch is a sequence of arrays in the order of its inputs.

    Training leaves the variables in `frozen` alone, and the optimizer state of those. A batch norm
    whose statistics are frozen normalises by them.
    """

    def __init__(self, graph: Graph, frozen: Collection[str] = ()) -> None:
        self.graph, self.roles, self.frozen = graph, find_roles(graph), frozenset(frozen)
        self._training = with_frozen_statistics(graph, self.frozen)
        self._scaled = precision.with_loss_scaling(self._training, self.roles)
        self._writers = [
            s for s in self.roles.writers if graph.names.get(s.writes[0]) not in frozen
        ]
        self._optimizers = [step for step in self._writers if step.kind in OPTIMIZERS]

    def init(self, seed: int = 0, step: int = 0) -> State:
        """The state that the file holds."""
        return State(
            jax.device_put(jax.tree.map(np.array, self.graph.initial_variables())),
            jnp.array([seed, step], jnp.int32),
        )

    def train_step(self, state: State, batch: Sequence[Array]) -> tuple[State, Array]:
        """Run the file's gradient and optimizer nodes. The loss is from before the update."""
        return self.train_step_with_activations(state, batch)[:2]

    def train_step_with_activations(
        self, state: State, batch: Sequence[Array]
    ) -> tuple[State, Array, list[Array]]:
        """`train_step`, and the inputs and outputs of convolutions that the step had to store."""
        stored = [] if self._scaled else stored_activations(self.graph, self.loss_tensor())
        outputs, updates = self._train(state.variables, batch, state.key(), stored, self._writers)
        return state.advanced(updates), outputs[0], outputs[1:]

    def train_on_group(self, state: State, batches: Sequence[Array]) -> tuple[State, list[Array]]:
        """One update from several stacked batches, as if they were one: a virtual batch.

        Returns the loss and the predictions of each. Gradients and statistics are averaged.
        """
        predictions = self.roles.predictions
        if len(batches[0]) == 1:
            batch = [array[0] for array in batches]
            outputs, updates = self._train(
                state.variables, batch, state.key(), predictions, self._writers
            )
            return state.advanced(updates), [output[None] for output in outputs]

        def run(key: Array, batch: Sequence[Array]) -> tuple[Any, list[Array]]:
            outputs, *changes = self._gradients(state.variables, batch, key, predictions)
            return changes, outputs

        def accumulate(sums: Any, each: Any) -> tuple[Any, list[Array]]:
            changes, outputs = run(*each)
            return jax.tree.map(lambda total, part: total + part / count, sums, changes), outputs

        count = len(batches[0])
        keys = jax.random.split(state.key(), count)
        zeros = jax.tree.map(
            jnp.zeros_like, jax.eval_shape(run, keys[0], [b[0] for b in batches])[0]
        )
        (gradients, statistics), outputs = lax.scan(accumulate, zeros, (keys, list(batches)))
        state = self.apply_gradients(state, gradients)
        return state._replace(variables=state.variables | statistics), outputs

    def gradients(self, state: State, batch: Sequence[Array]) -> tuple[Array, dict[str, Array]]:
        """The loss, and what each weight's optimizer would get, by the weight's name."""
        outputs, gradients, _ = self._gradients(state.variables, batch, state.key(), [])
        return outputs[0], gradients

    def apply_gradients(self, state: State, gradients: Variables) -> State:
        """Run the optimizer nodes, and the nodes that count steps, on the given gradients."""
        names = list(self._gradient_tensors)
        if set(gradients) != set(names):
            odd = sorted(set(gradients).symmetric_difference(names))
            raise ArgumentError(
                f"expected a gradient for each trained weight and no other: see {odd}"
            )
        given, rewired = dict[int, Array](), dict[int, Step]()
        for name, step in zip(names, self._optimizers, strict=True):
            shape = state.variables[name].shape
            if jnp.shape(gradients[name]) != shape:
                raise ArgumentError(f"the gradient for {name!r} must have shape {shape}")
            inputs, tensor = list(step.inputs), -1 - len(given)
            inputs[position_of(step.kind, "gradient")], given[tensor] = tensor, gradients[name]
            rewired[step.node] = step._replace(inputs=tuple(inputs))
        graph = self.graph.with_steps([rewired.get(step.node, step) for step in self.graph.steps])
        writers = [rewired.get(s.node, s) for s in self._writers if s.kind != "FusedBatchNorm"]
        return state.advanced(
            graph.run(
                graph.bind(state.variables, given.items()), [], writers=writers, training=True
            )[1]
        )

    def predict(self, variables: Variables, data: Sequence[Array]) -> list[Array]:
        """The predictions in eval mode, from the inputs that are not targets."""
        return self.forward(variables, data)[0]

    def prediction_specs(self, variables: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
        """What `predict` returns. It is traced, since the sizes that a file stores can be stale."""
        specs = list(map(self.graph.spec, self.roles.data))
        stored = tuple(map(self.graph.spec, self.roles.predictions))
        if any(spec.shape is None or -1 in spec.shape for spec in specs):
            return stored
        data = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
        outputs = jax.eval_shape(self.predict, variables, data)
        return tuple(
            TensorSpec(o.shape, o.dtype, name=s.name) for o, s in zip(outputs, stored, strict=True)
        )

    def forward(
        self,
        variables: Variables,
        data: Sequence[Array],
        key: Array | None = None,
        use_running_average: bool | None = None,
    ) -> tuple[list[Array], dict[str, Array]]:
        """The predictions and the new statistics: in train mode if there is a `key` for dropout.

        `use_running_average` gives batch norm a mode of its own.
        Under `jax.grad` this uses the hand-written kernels, but none of the file's backward nodes.
        """
        steps = differentiable(needed_for(self._training.steps, self.roles.predictions))
        writers = [
            s for s in steps if s.writes and self.graph.names.get(s.writes[0]) not in self.frozen
        ]
        values = self.graph.bind(variables, zip(self.roles.data, data, strict=True))
        learns = key is not None if use_running_average is None else not use_running_average
        return self.graph.with_steps(steps).run(
            values,
            self.roles.predictions,
            writers=writers if learns else (),
            training=lambda step: learns if step.kind == "FusedBatchNorm" else key is not None,
            key=key,
        )

    def evaluate(self, variables: Variables, batch: Sequence[Array]) -> list[Array]:
        """The loss and then the predictions, in eval mode."""
        values = self.graph.bind(variables, zip(self.graph.inputs, batch, strict=True))
        return self.graph.run(values, [self.loss_tensor(), *self.roles.predictions])[0]

    def loss_tensor(self) -> int:
        """The tensor that holds the loss. An inference file has none, and is refused."""
        if self.roles.loss is None:
            raise UnsupportedError(
                "this is an inference file, with no loss and no optimizer; train it with "
                "`Model.fine_tune` in Python"
            )
        return self.roles.loss

    def learning_rates(self) -> list[int]:
        """The tensors that the optimizers take their rate from."""
        steps = [step for step in self.roles.writers if step.kind in OPTIMIZERS]
        if not steps:
            raise UnsupportedError("the file has no optimizer node, and so no learning rate")
        # AdamWeightDecay's rate reaches it through a Reshape.
        sources = {s.outputs[0]: s.inputs[0] for s in self.graph.steps if s.kind == "Reshape"}
        rates = (step.inputs[position_of(step.kind, "learning_rate")] for step in steps)
        return list(dict.fromkeys(sources.get(rate, rate) for rate in rates))

    def is_stalled(self, variables: Variables) -> bool:
        """Whether every optimizer's rate is a variable near 0 that no node changes."""
        written = {*step.writes for step in self.roles.writers}
        rates = self.learning_rates() if self._optimizers else []
        return bool(rates) and all(
            rate in self.graph.names
            and rate not in written
            and np.asarray(variables[self.graph.names[rate]]).max() < LEAST_RATE
            for rate in rates
        )

    def with_learning_rate(self, variables: Variables, rate: Any) -> dict[str, Array]:
        """New values for the variables that hold the learning rate."""
        changed = {}
        for tensor in self.learning_rates():
            if tensor not in self.graph.names:
                raise UnsupportedError(
                    "the graph computes its learning rate; change the variables that it uses"
                )
            if self.graph.tensors[tensor].is_anonymous and not self._is_only_a_rate(tensor):
                raise UnsupportedError("the learning rate shares its constant with another value")
            name = self.graph.names[tensor]
            changed[name] = jnp.full(variables[name].shape, rate, variables[name].dtype)
        return changed

    def _is_only_a_rate(self, tensor: int) -> bool:
        return all(
            self._is_only_a_rate(step.outputs[0])
            if step.kind == "Reshape"
            else step.kind in OPTIMIZERS and position == position_of(step.kind, "learning_rate")
            for step in self.graph.steps
            for position, used in enumerate(step.inputs)
            if used == tensor
        )

    @cached_property
    def _gradient_tensors(self) -> dict[str, int]:
        varying = downstream(self.graph.steps, self.graph.inputs)
        assigns = [
            s for s in self._writers if s.kind.startswith("Assign") and s.inputs[1] in varying
        ]
        if assigns or not self._optimizers:
            raise UnsupportedError(
                "this file does not update its weights through optimizer nodes alone"
            )
        return {
            self.graph.names[s.inputs[0]]: s.inputs[position_of(s.kind, "gradient")]
            for s in self._optimizers
        }

    def _gradients(
        self, variables: Variables, batch: Sequence[Array], key: Array, wanted: Sequence[int]
    ) -> tuple[list[Array], dict[str, Array], dict[str, Array]]:
        """The loss and `wanted`, the gradients, and the new statistics."""
        tensors, count = self._gradient_tensors, 1 + len(wanted)
        norms = [step for step in self._writers if step.kind == "FusedBatchNorm"]
        outputs, statistics = self._train(
            variables, batch, key, [*wanted, *tensors.values()], norms
        )
        pairs = zip(tensors, outputs[count:], strict=True)
        gradients = {n: g.reshape(variables[n].shape).astype(variables[n].dtype) for n, g in pairs}
        return outputs[:count], gradients, statistics

    def _train(
        self,
        variables: Variables,
        batch: Sequence[Array],
        key: Array,
        wanted: Sequence[int],
        writers: Sequence[Step],
    ) -> tuple[list[Array], dict[str, Array]]:
        """The loss and `wanted` in train mode, and what `writers` update."""
        values = self.graph.bind(variables, zip(self.graph.inputs, batch, strict=True))

        def run(scale: Array | None) -> Any:
            graph, tensors = self._scaled or self._training, [self.loss_tensor(), *wanted]
            return graph.run(
                values | {precision.SCALE: scale}, tensors, writers=writers, training=True, key=key
            )

        outputs, updates = precision.at_largest_safe_scale(run) if self._scaled else run(None)
        return outputs, {name: value for name, value in updates.items() if name not in self.frozen}
