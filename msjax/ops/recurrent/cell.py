"""One direction of one LSTM layer: the forward loop, and backpropagation through time.

Only the recurrent product stays in the loops. One buffer holds, in turn, the projected inputs,
the gates and the gates' gradients, each step overwriting its own row. A step reads the next
row only after that write, and hands it on in the carry; otherwise XLA would copy the buffer.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.ops._window import total
from msjax.ops.recurrent.weights import LSTMWeights, Settings, State

_row = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_set_row = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


class Trace(NamedTuple):
    """What the forward loop keeps of each step, all `[T, B, size]`."""

    gates: Array  # tanh of the pre-activations, halved first for i, f and o
    h: Array  # the state that the step started from
    c: Array
    unprojected: Array | None


class Deltas(NamedTuple):
    """All that the weight gradients need besides the layer's input, all `[T, B, size]`."""

    gates: Array  # the gradient of the pre-activations
    h: Array
    projected: Array | None  # the gradient of the projection's output
    unprojected: Array | None


def forward(
    x: Array, cell: LSTMWeights, state: State, live: Array | None, reverse: bool, settings: Settings
) -> tuple[Array, State, Trace]:
    dot = partial(jnp.dot, precision=settings.precision)
    # sigmoid(z) = (tanh(z / 2) + 1) / 2, so with halved weights one tanh serves all four gates.
    halves = np.repeat(np.array([0.5, 0.5, 1, 0.5], x.dtype), len(cell.w_hh) // 4)
    w_x, w_h = cell.w_ih.T * halves, cell.w_hh.T * halves
    biases = [bias * halves for bias in (cell.b_ih, cell.b_hh) if bias is not None]

    def step(carry: Any, t: Array) -> tuple[Any, Any]:
        buffer, projected_input, h, c = carry
        gates = jnp.tanh(total([projected_input, dot(h, w_h), *biases]))
        i, f, g, o = _open(gates)
        new_c = f * c + i * g
        y = unprojected = o * jnp.tanh(new_c)
        if cell.w_hr is not None:
            y = dot(unprojected, cell.w_hr.T)
        new_h, new_c = (
            _blend(h, y, settings.zoneout_hidden),
            _blend(c, new_c, settings.zoneout_cell),
        )
        if live is not None:
            on = _row(live, t)
            y, new_h, new_c = jnp.where(on, y, 0), jnp.where(on, new_h, h), jnp.where(on, new_c, c)
        buffer = _set_row(buffer, gates, t)
        carry = buffer, _row(buffer, _next(t, reverse)), new_h, new_c
        return carry, (y, h, c, None if cell.w_hr is None else unprojected)

    buffer = dot(x, w_x)
    start = buffer, buffer[-1 if reverse else 0], *state
    (gates, _, h, c), (y, *kept) = lax.scan(step, start, _times(len(x)), reverse=reverse)
    return y, (h, c), Trace(gates, *kept)


def backward(
    dy: Array,
    dstate: State,
    cell: LSTMWeights,
    trace: Trace,
    live: Array | None,
    reverse: bool,
    settings: Settings,
) -> tuple[Array, State, Deltas]:
    """The gradients for the input and the initial state, and the deltas."""
    dot = partial(jnp.dot, precision=settings.precision)

    def step(carry: Any, t: Array) -> tuple[Any, Any]:
        buffer, gates, c, dh, dc = carry
        dnew_h, dh_kept = _unblend(dh, settings.zoneout_hidden)
        dnew_c, dc_kept = _unblend(dc, settings.zoneout_cell)
        dout = dprojected = dnew_h + _row(dy, t)
        if live is not None:
            on = _row(live, t)
            dout = dprojected = jnp.where(on, dout, 0)
            dnew_c = jnp.where(on, dnew_c, 0)
            dh_kept, dc_kept = jnp.where(on, dh_kept, dh), jnp.where(on, dc_kept, dc)
        if cell.w_hr is not None:
            dout = dot(dprojected, cell.w_hr)
        i, f, g, o = _open(gates)
        squashed = jnp.tanh(f * c + i * g)
        dnew_c = dnew_c + dout * o * (1 - squashed * squashed)
        dgates = jnp.concatenate(
            [
                dnew_c * g * i * (1 - i),
                dnew_c * c * f * (1 - f),
                dnew_c * i * (1 - g * g),
                dout * squashed * o * (1 - o),
            ],
            axis=-1,
        )
        buffer, then = _set_row(buffer, dgates, t), _next(t, not reverse)
        dh, dc = dot(dgates, cell.w_hh) + dh_kept, dnew_c * f + dc_kept
        carry = buffer, _row(buffer, then), _row(trace.c, then), dh, dc
        return carry, None if cell.w_hr is None else dprojected

    last = 0 if reverse else -1
    start = trace.gates, trace.gates[last], trace.c[last], *dstate
    (dgates, *_, dh, dc), dprojected = lax.scan(step, start, _times(len(dy)), reverse=not reverse)
    return dot(dgates, cell.w_ih), (dh, dc), Deltas(dgates, trace.h, dprojected, trace.unprojected)


def weight_gradients(x: Array, deltas: Deltas, settings: Settings) -> LSTMWeights:
    """Each one a single product over all steps. Both biases have the same gradient."""

    def outer(a: Array, b: Array) -> Array:
        # Matrices need no transposed copy, but merging the axes would gather a sharded batch.
        if jax.device_count() == 1:
            a, b = (sequence.reshape(-1, sequence.shape[2]) for sequence in (a, b))
        return jnp.tensordot(a, b, [tuple(range(a.ndim - 1))] * 2, precision=settings.precision)

    dgates = deltas.gates
    dbias, dw_hr = dgates.sum((0, 1)), None
    if deltas.projected is not None and deltas.unprojected is not None:
        dw_hr = outer(deltas.projected, deltas.unprojected)
    # The join stops XLA from folding the transpose into the products, which would slow them.
    matrices = jnp.concatenate([outer(x, dgates), outer(deltas.h, dgates)]).T
    dw_ih, dw_hh = jnp.split(matrices, x.shape[2:], axis=1)
    return LSTMWeights(dw_ih, dw_hh, dbias, dbias, dw_hr)


def _open(gates: Array) -> tuple[Array, Array, Array, Array]:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    return 0.5 * i + 0.5, 0.5 * f + 0.5, g, 0.5 * o + 0.5


def _blend(old: Array, new: Array, zoneout: float) -> Array:
    return zoneout * old + (1 - zoneout) * new if zoneout else new


def _unblend(gradient: Array, zoneout: float) -> tuple[Array, Array | float]:
    """The gradients of `_blend` for the new value and for the old one."""
    return ((1 - zoneout) * gradient, zoneout * gradient) if zoneout else (gradient, 0.0)


def _times(steps: int) -> Array:
    return jnp.arange(steps, dtype=jnp.int32)


def _next(t: Array, reverse: bool) -> Array:
    """The step after `t`. Past either end a read is clamped, and its value is never used."""
    return jnp.maximum(t - 1, 0) if reverse else t + 1
