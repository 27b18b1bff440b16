"""Stacks of LSTM layers, and their gradients as a whole or split into data and weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import cast, float_dtype, require_integers, require_shape, wide_dtype
from msjax.ops._op import kernel, op
from msjax.ops._window import total
from msjax.ops.recurrent import cell, reference
from msjax.ops.recurrent.weights import (
    LSTMWeights,
    Settings,
    State,
    Weights,
    as_grid,
    dropout_scales,
    live_steps,
    shaped_like,
    sizes,
    stacked_state,
    validate,
)


class Layer(NamedTuple):
    """What the backward pass keeps of one layer."""

    x: Array | None  # None in the first layer, whose input the caller has
    scales: Array | None  # the dropout applied to that input
    cells: list[Any]  # a `Trace` for each direction, or after `lstm_grad_data` its `Deltas`


type Reserve = list[Layer]


def _run(
    run_cell: Callable[..., tuple[Array, State, Any]],
    x: Array,
    weights: Weights,
    state: State | None,
    lengths: Array | None,
    key: Array | None,
    settings: Settings,
) -> tuple[tuple[Array, State], Reserve]:
    dtype, wide = float_dtype(x, weights, state), wide_dtype(x, weights, state)
    grid = cast(as_grid(weights), wide)
    validate(x.shape, grid, settings)
    if x.shape[0] == 0:
        raise ArgumentError("x has no time steps")
    live = live_steps(lengths, x.shape)
    y = _without_padding(cast(x, wide), live)
    initial = zip(*stacked_state(state, y, grid), strict=True)
    finals, reserve = [], []
    for depth, layer in enumerate(grid):
        drops = depth > 0 and settings.dropout > 0
        scales = dropout_scales(key, settings.dropout, depth, y) if drops else None
        y = y if scales is None else y * scales
        outputs, states, traces = zip(
            *(run_cell(y, w, next(initial), live, d == 1, settings) for d, w in enumerate(layer)),
            strict=True,
        )
        reserve.append(Layer(y if depth else None, scales, list(traces)))
        finals += states
        y = jnp.concatenate(outputs, axis=-1)
    return cast((y, shaped_like(state, _stack(finals))), dtype), reserve


def _without_padding(x: Array, live: Array | None) -> Array:
    """Padding may hold anything, even NaN, so it is replaced and not merely multiplied."""
    return x if live is None else jnp.where(live, x, 0)


def _stack(states: list[State]) -> State:
    return jnp.stack([h for h, _ in states]), jnp.stack([c for _, c in states])


def _check(x: Array, *others: Any, lengths: Array | None, **options: Any) -> None:
    if lengths is not None:
        require_integers("lengths", lengths, x.shape[0])


@kernel(traced=["lengths", "key"], check=_check)
def lstm_with_reserve(
    x: Array,
    weights: Weights,
    state: State | None = None,
    *,
    lengths: Array | None = None,
    key: Array | None = None,
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
    dropout: float = 0.0,
    precision: lax.PrecisionLike = None,
) -> tuple[tuple[Array, State], Reserve]:
    """The result of `lstm` for `x [T, B, I]`, and the opaque pytree that its gradients need."""
    settings = Settings(zoneout_cell, zoneout_hidden, dropout, precision)
    return _run(cell.forward, x, weights, state, lengths, key, settings)


@kernel(traced=["lengths"])
def lstm_grad_data(
    dy: Array,
    dstate: State | None,
    weights: Weights,
    reserve: Reserve,
    *,
    lengths: Array | None = None,
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, State, Reserve]:
    """Backpropagate `dy [T, B, D * R]` and the cotangent of the final `(h, c)` through time.

    Returns the gradients for x and the initial state, and a reserve for `lstm_grad_weights`.
    """
    settings = Settings(zoneout_cell, zoneout_hidden, precision=precision)
    dtype, wide = float_dtype(dy, weights), wide_dtype(dy, weights)
    grid, reserve = cast((as_grid(weights), reserve), wide)
    directions = len(grid[0])
    require_shape("dy", dy, (*reserve[0].cells[0].h.shape[:2], directions * sizes(grid)[1]))
    live = live_steps(lengths, dy.shape)
    dx = cast(dy, wide)
    finals = list(zip(*stacked_state(dstate, dx, grid), strict=True))
    initials: list[State] = []
    used: Reserve = []
    for depth, layer in reversed(list(enumerate(reserve))):
        parts = jnp.split(dx, directions, axis=-1)
        cells = zip(parts, finals[depth * directions :], grid[depth], layer.cells, strict=False)
        dxs, states, deltas = zip(
            *(cell.backward(*given, live, d == 1, settings) for d, given in enumerate(cells)),
            strict=True,
        )
        dx = total(dxs) if layer.scales is None else total(dxs) * layer.scales
        initials[:0] = states
        used.insert(0, layer._replace(cells=list(deltas)))
    return cast(dx, dtype), cast(shaped_like(dstate, _stack(initials)), dtype), used


@kernel(traced=["lengths"], unbatched=range(2**31))
def lstm_grad_weights(
    x: Array,
    reserve: Reserve,
    *,
    lengths: Array | None = None,
    precision: lax.PrecisionLike = None,
) -> list[list[LSTMWeights]]:
    """The weights' gradients, as `[layer][direction]`, from the reserve of `lstm_grad_data`."""
    if not isinstance(reserve[0].cells[0], cell.Deltas):
        raise ArgumentError("reserve must be the one that lstm_grad_data returns")
    settings, wide = Settings(precision=precision), wide_dtype(x, reserve)
    first = _without_padding(cast(x, wide), live_steps(lengths, x.shape))
    return [
        [
            cell.weight_gradients(first if layer.x is None else layer.x, deltas, settings)
            for deltas in layer.cells
        ]
        for layer in reserve
    ]


def lstm_grad(
    dy: Array,
    dstate: State | None,
    x: Array,
    weights: Weights,
    reserve: Reserve,
    *,
    lengths: Array | None = None,
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Weights, State]:
    """The gradients of `lstm` for x, the weights and the initial state, each in its shape.

    `dy` is `[T, B, D * R]`, and `dstate` the cotangent of the final `(h, c)`, or None.
    """
    shared: dict[str, Any] = {"lengths": lengths, "precision": precision}
    dx, dstate, reserve = lstm_grad_data(
        dy,
        dstate,
        weights,
        reserve,
        zoneout_cell=zoneout_cell,
        zoneout_hidden=zoneout_hidden,
        **shared,
    )
    gradients = lstm_grad_weights(x, reserve, **shared)
    present = [
        cast(gradient, float_dtype(weight))
        for layer, layer_gradients in zip(as_grid(weights), gradients, strict=True)
        for pair in zip(layer, layer_gradients, strict=True)
        for weight, gradient in zip(*pair, strict=True)
        if weight is not None
    ]
    return dx, jax.tree.unflatten(jax.tree.structure(weights), present), dstate


def _backward(
    cotangent: tuple[Array, State],
    reserve: Reserve,
    x: Array,
    weights: Weights,
    state: State | None,
    *,
    key: Array | None,
    dropout: float,
    **options: Any,
) -> tuple[Any, ...]:
    dx, dweights, dstate = lstm_grad(*cotangent, x, weights, reserve, **options)
    given = [d for part, d in zip(state or (), dstate, strict=False) if part is not None]
    return dx, dweights, jax.tree.unflatten(jax.tree.structure(state), given)


@op(
    forward=lambda *args, **options: lstm_with_reserve(*args, **options)[0],
    record=lstm_with_reserve,
    backward=_backward,
    traced=["lengths", "key"],
    check=_check,
)
def lstm(
    x: Array,
    weights: Weights,
    state: State | None = None,
    *,
    lengths: Array | None = None,
    key: Array | None = None,
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
    dropout: float = 0.0,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, State]:
    """Run L layers in D directions over `x [T, B, I]`, giving `y [T, B, D * R]` and `(h, c)`.

    `weights` is one `LSTMWeights`, or `weights[layer][direction]`. The states are
    `h [L * D, B, R]` and `c [L * D, B, H]`, zero by default; a single cell also takes and then
    returns them without the first axis. Past its entry in `lengths [B]`, a sample's y is zero
    and its state stands still. Zoneout keeps that fraction of the old state at every step.
    `dropout` acts between layers, and needs a random `key`.
    """
    settings = Settings(zoneout_cell, zoneout_hidden, dropout, precision)
    return _run(reference.forward, x, weights, state, lengths, key, settings)[0]
