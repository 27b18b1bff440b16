"""Trains and measures a file by its own loss, gradient and optimizer nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from msjax.errors import ArgumentError
from msjax.graph import Program, State
from msjax.graph.roles import network_variables
from msjax.populate.optimizer import OPTIMIZERS
from msjax.train import evaluation
from msjax.train.feed import Feed
from msjax.train.fitting import Trainer
from msjax.train.loop import Loop
from msjax.train.placement import Placement
from msjax.train.schedules import Schedule


class OwnNodes:
    """Keeps its compiled programs, so that a second `fit` with the same settings starts at once."""

    def __init__(self, program: Program, feed: Feed, placement: Placement) -> None:
        self._program, self._feed, self._placement = program, feed, placement
        self._measure = placement.jit(self._measures)
        self._last: tuple[Any, Loop] | None = None  # the settings of the last loop, and that loop

    def evaluate(self, variables: Mapping[str, Array], data: Any) -> dict[str, float]:
        batcher = self._feed.prepare().batcher
        return evaluation.evaluate(partial(self._measure, variables), batcher, data)

    def trainer(
        self, schedule: Schedule | None, group: int, current: Callable[[], State]
    ) -> Trainer:
        feed, program = self._feed.prepare(), self._program
        if program.frozen:
            weights, statistics = network_variables(program.graph, program.roles)
            if program.frozen.issuperset(weights + statistics):
                raise ArgumentError("there is no weight left to train")
        if self._last is None or self._last[0] != (schedule, group):
            loop = Loop(partial(self._step, schedule), feed.batcher.size, group, self._placement)
            self._last = (schedule, group), loop
        return Trainer(
            self._last[1],
            feed.batcher,
            lambda data: self.evaluate(current().variables, data),
            feed.accuracy is not None,
            has_rate=any(step.kind in OPTIMIZERS for step in program.roles.writers),
            loss_kind=feed.loss_kind,
        )

    def _measures(self, variables: Mapping[str, Array], batch: Sequence[Array]) -> dict[str, Array]:
        loss, *predictions = self._program.evaluate(variables, batch)
        accuracy = self._feed.accuracy
        return {"loss": loss} | ({"accuracy": accuracy(predictions, batch)} if accuracy else {})

    def _step(
        self, schedule: Schedule | None, state: State, batches: Sequence[Array]
    ) -> tuple[State, Array, Array]:
        program, feed = self._program, self._feed
        if schedule is not None:
            rates = program.with_learning_rate(state.variables, schedule(state.random[1]))
            state = state._replace(variables=state.variables | rates)
        state, (losses, *predictions) = program.train_on_group(state, batches)
        if feed.accuracy is None:
            return state, losses.mean(), jnp.zeros((len(losses), feed.batcher.size))
        return state, losses.mean(), jax.vmap(feed.accuracy)(predictions, batches)
