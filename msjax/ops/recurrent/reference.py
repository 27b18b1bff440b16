"""The textbook LSTM cell, which autodiff differentiates in a check."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.ops.recurrent.weights import LSTMWeights, Settings, State


def forward(
    x: Array, cell: LSTMWeights, state: State, live: Array | None, reverse: bool, settings: Settings
) -> tuple[Array, State, None]:
    def linear(v: Array, w: Array, b: Array | None = None) -> Array:
        return jnp.dot(v, w.T, precision=settings.precision) + (0 if b is None else b)

    def step(state: State, inputs: Any) -> tuple[State, Array]:
        (h, c), (x, on) = state, inputs
        gates = linear(x, cell.w_ih, cell.b_ih) + linear(h, cell.w_hh, cell.b_hh)
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        new_c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        y = jax.nn.sigmoid(o) * jnp.tanh(new_c)
        if cell.w_hr is not None:
            y = linear(y, cell.w_hr)
        new_h = settings.zoneout_hidden * h + (1 - settings.zoneout_hidden) * y
        new_c = settings.zoneout_cell * c + (1 - settings.zoneout_cell) * new_c
        return (jnp.where(on, new_h, h), jnp.where(on, new_c, c)), jnp.where(on, y, 0)

    on = jnp.ones(x.shape[0], bool) if live is None else live
    state, y = lax.scan(step, state, (x, on), reverse=reverse)
    return y, state, None
