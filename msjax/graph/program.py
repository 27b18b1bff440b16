"""A graph as pure JAX functions, which any transformation can be applied to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from msjax.errors import UnsupportedError
from msjax.graph.graph import Graph
from msjax.graph.roles import find_roles

Variables = Mapping[str, Array]


class State(NamedTuple):
    """All that a training step changes. `random` is the seed and the step count, for dropout."""

    variables: dict[str, Array]
    random: Array

    def key(self) -> Array:
        return jax.random.fold_in(jax.random.key(self.random[0]), self.random[1])

    def advanced(self, updates: Variables) -> "State":
        return State({**self.variables, **updates}, self.random + jnp.array([0, 1], jnp.int32))


class Program:
    """A batch is a sequence of arrays in the order of the file's inputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.roles = graph, find_roles(graph)

    def init(self, seed: int = 0) -> State:
        """The state that the file holds."""
        variables = jax.tree.map(jnp.array, self.graph.initial_variables())
        return State(variables, jnp.array([seed, 0], jnp.int32))

    def train_step(self, state: State, batch: Sequence[Array]) -> tuple[State, Array]:
        """Run the file's gradient and optimizer nodes. The loss is from before the update."""
        state, (loss, *_) = self.train_and_predict(state, batch)
        return state, loss

    def train_and_predict(self, state: State, batch: Sequence[Array]) -> tuple[State, list[Array]]:
        """As `train_step`, but with the predictions after the loss."""
        outputs, updates = self.graph.run(
            self.graph.bind(state.variables, zip(self.graph.inputs, batch, strict=True)),
            [self.loss_tensor(), *self.roles.predictions],
            writers=self.roles.writers,
            training=True,
            key=state.key(),
        )
        return state.advanced(updates), outputs

    def predict(self, variables: Variables, data: Sequence[Array]) -> list[Array]:
        """The predictions in eval mode, from the inputs that are not targets."""
        values = self.graph.bind(variables, zip(self.roles.data, data, strict=True))
        return self.graph.run(values, self.roles.predictions)[0]

    def evaluate(self, variables: Variables, batch: Sequence[Array]) -> list[Array]:
        """The loss and then the predictions, in eval mode."""
        values = self.graph.bind(variables, zip(self.graph.inputs, batch, strict=True))
        return self.graph.run(values, [self.loss_tensor(), *self.roles.predictions])[0]

    def loss_tensor(self) -> int:
        if self.roles.loss is None:
            raise UnsupportedError("this is an inference file: it has no loss and no optimizer")
        return self.roles.loss
