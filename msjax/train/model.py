"""`Model`: a file's pure functions, with the state that they work on."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from msjax import schema
from msjax.errors import DataError, DivergenceError
from msjax.graph import Graph, Program, State
from msjax.schema import TensorSpec
from msjax.schema.file import Source
from msjax.train import evaluation
from msjax.train.feed import Feed
from msjax.train.inputs import arrange
from msjax.train.loop import Loop
from msjax.train.placement import Placement
from msjax.train.variables import Variables


def load(
    source: Source,
    *,
    seed: int = 0,
    batch_axis: int | Mapping[str, int] | None = None,
    mesh: Mesh | None = None,
) -> "Model":
    """Load a training or an inference file, from its path or its bytes."""
    return Model(Program(Graph(schema.read(source))), seed=seed, batch_axis=batch_axis, mesh=mesh)


class Model:
    """A `.ms` file that can train and predict. Inputs go by position or by their names."""

    def __init__(
        self,
        program: Program,
        *,
        seed: int = 0,
        batch_axis: int | Mapping[str, int] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.program, self.placement, self.epoch = program, Placement(mesh), 0
        self._seed = seed
        self._predict = self.placement.jit(program.predict)
        self._train_step = self.placement.jit(program.train_step, donate_argnums=0)
        self._evaluate = self.placement.jit(self._measures)
        self._feed = Feed(program, self._predict, batch_axis)

    @cached_property
    def state(self) -> State:
        """The current state of `program`. The next `train_step` takes over its buffers."""
        return self.placement.replicate(self.program.init(self._seed))

    @property
    def variables(self) -> Variables:
        """Weights, statistics and optimizer state, by the file's names and in its layouts."""
        return Variables(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.program.graph.spec, self.program.graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The file's outputs. In a training file that is the loss; see `predictions`."""
        return tuple(map(self.program.graph.spec, self.program.graph.outputs))

    @property
    def predictions(self) -> tuple[TensorSpec, ...]:
        """What `predict` returns, at the file's batch size."""
        return self._feed.predictions

    def train_step(self, *inputs: Any, **named: Any) -> Array:
        """Train on one batch of the file's shapes, and return its loss from before the update."""
        self.state, loss = self._train_step(self.state, self._batch(inputs, named))
        return loss

    def predict(self, *inputs: Any, **named: Any) -> Any:
        """The predictions in eval mode for any number of samples: an array, or a tuple of them."""
        feed, variables = self._feed, self.state.variables
        data = arrange(feed.data, inputs, named)
        exact = all(
            np.shape(value) == each.shape for value, each in zip(data, feed.data, strict=True)
        )
        if exact:
            outputs = self._predict(
                variables, [each.batch(v) for each, v in zip(feed.data, data, strict=True)]
            )
        else:
            outputs = evaluation.predict(lambda batch: self._predict(variables, batch), feed, data)
        arrays = tuple(map(np.array, outputs))
        return arrays[0] if len(arrays) == 1 else arrays

    def evaluate(self, data: Any) -> dict[str, float]:
        """The "loss" in eval mode, and the "accuracy" if the graph classifies."""
        variables, batcher = self.state.variables, self._feed.batcher
        self._feed.accuracy  # noqa: B018 - worked out now, and not inside a trace
        return evaluation.evaluate(lambda batch: self._evaluate(variables, batch), batcher, data)

    def fit(self, data: Any, epochs: int = 1, *, shuffle: bool = True) -> dict[str, list[float]]:
        """Train on arrays of any length, or on an iterable of batches."""
        batcher, history = self._feed.batcher, dict[str, list[float]]()
        loop = Loop(self._fit_step, batcher.size, 1)
        for _ in range(epochs):
            rng = np.random.default_rng([self._seed, self.epoch]) if shuffle else None
            losses = []
            for progress in loop.run(self.state, batcher.chunks(data, rng), list):
                self.state = progress.state
                losses += progress.losses.tolist()
                if progress.diverged:
                    raise DivergenceError("the loss or a weight is no longer finite")
            if not losses:
                raise DataError("there are no samples to train on")
            history.setdefault("loss", []).append(float(np.mean(losses)))
            self.epoch += 1
        return history

    def _fit_step(self, state: State, batches: Sequence[Array]) -> tuple[State, Array, Array]:
        state, loss = self.program.train_step(state, [batch[0] for batch in batches])
        return state, loss.mean(), jnp.zeros(self._feed.batcher.size)

    def _batch(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        inputs = self._feed.inputs
        batch = [
            each.batch(v)
            for each, v in zip(inputs, arrange(inputs, positional, named), strict=True)
        ]
        return (
            batch
            if self.placement.mesh is None
            else self.placement.split(batch, self._feed.batcher.axes)
        )

    def _measures(self, variables: Mapping[str, Array], batch: Sequence[Array]) -> dict[str, Array]:
        loss, *predictions = self.program.evaluate(variables, batch)
        accuracy = self._feed.accuracy
        return {"loss": loss} | ({"accuracy": accuracy(predictions, batch)} if accuracy else {})
