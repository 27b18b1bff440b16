"""Checks a learning rate schedule before `fit` compiles it."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.errors import ArgumentError
from msjax.graph.program import LEAST_RATE
from msjax.train.callbacks import StepDecay

type Schedule = Callable[[Array], Any]

_AHEAD = np.array([0, *2 ** np.arange(25)], np.int32)


def require_running(schedule: Schedule, step: int) -> None:
    """Refuse what is no schedule, and one that has run out before `step`. Warn of one nearly so."""
    if not callable(schedule):
        raise ArgumentError("schedule must be a function; for one rate, set `learning_rate`")
    if isinstance(schedule, StepDecay):
        raise ArgumentError("StepDecay is a callback; pass it in callbacks=[...]")
    try:
        rates = jax.vmap(schedule)(jnp.asarray(step + _AHEAD))
        earlier = jax.vmap(schedule)(jnp.asarray(np.minimum(_AHEAD, step)))
    except jax.errors.JAXTypeError as error:
        raise ArgumentError(
            "a schedule runs inside the compiled step: write it with Optax or jax.numpy "
            "(jnp.where, not `if`), or set `learning_rate` in a callback"
        ) from error
    if step and np.max(rates) < LEAST_RATE:
        raise ArgumentError(
            f"the schedule is 0 from step {step} on, where this model is; "
            "to start the schedule anew, set `model.step = 0`"
        )
    if np.max(rates) < np.max(earlier) / 200:
        warnings.warn(
            "the model's earlier steps count, so this schedule is near its end already; "
            "to start it anew, set `model.step = 0`",
            stacklevel=4,
        )
