"""Max and average pooling over NHWC arrays."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import float_dtype, require_choice, require_rank, require_shape, widen
from msjax.ops._fusion import apart
from msjax.ops._op import kernel, op
from msjax.ops._window import Axis, Padding, Size, Window, total

# "taps" unrolls the window into one fused loop, which takes too long to compile beyond this.
_MAX_UNROLLED = 81


def _window(
    x_shape: Any, window: Size | None, stride: Size | None, padding: Padding, ceil_mode: bool
) -> Window:
    require_rank("x", x_shape, "batch, height, width, channels")
    window = x_shape[1:3] if window is None else window
    stride = window if stride is None else stride
    geometry = Window.over(x_shape[1:3], window, stride, padding, ceil_mode=ceil_mode)
    is_empty = (axis.before >= axis.kernel or axis.overhang >= axis.kernel for axis in geometry)
    if not isinstance(padding, str) and any(is_empty):
        raise ArgumentError(f"padding {padding} leaves a window of {window} with no real cell")
    # A single window has no stride to speak of, and one without overlap is cheapest to spread.
    return Window(
        *(a._replace(stride=max(a.stride, a.kernel)) if a.out == 1 else a for a in geometry)
    )


def _unrolls(terms: int, algorithm: str | None) -> bool:
    if algorithm is None:
        return terms <= _MAX_UNROLLED
    require_choice("algorithm", algorithm, ("taps", "xla"))
    return algorithm == "taps"


def _spreads(window: Window, algorithm: str | None) -> bool:
    return _unrolls(len(window.rows.shifts()) * len(window.columns.shifts()), algorithm)


def _reduce_window(operands: Any, initial: Any, combine: Any, window: Window) -> Any:
    edges = [
        (0, 0),
        *window.padding,
        (0, 0),
    ]
    sizes, strides = (1, *window.kernel, 1), (1, *window.stride, 1)
    return lax.reduce_window(operands, initial, combine, sizes, strides, edges)


def _beats(challenger: Array, best: Array) -> Array:
    """A NaN beats any number, and nothing beats a NaN or an equal value."""
    return ~(challenger <= best) & ~jnp.isnan(best)


def _max_and_winners(x: Array, window: Window, algorithm: str | None) -> tuple[Array, Array]:
    """Each window's maximum, and the flat number of the first tap that holds it."""
    x = x.astype(float_dtype(x))
    if not _unrolls(window.tap_count, algorithm):
        return _search_windows(x, window)
    return window.map(_compare_taps, x)


def _compare_taps(window: Window, x: Array) -> tuple[Array, Array]:
    (wide,) = widen(x)  # a CPU would round half precision after every step
    taps = window.taps(wide, -np.inf)
    best = reduce(lambda best, tap: jnp.where(_beats(tap, best), tap, best), taps)
    # Comparing with the finished maximum is cheap enough for XLA to repeat in the backward pass.
    winners = jnp.full_like(best, len(taps) - 1, np.min_scalar_type(len(taps) - 1))
    for index, tap in reversed(list(enumerate(taps[:-1]))):
        winners = jnp.where((tap == best) | jnp.isnan(tap), index, winners)
    # A window of -inf must not choose its padding.
    top, left = (np.maximum(-corner, 0) for corner in _corners(window))
    if top.any() or left.any():
        winners = jnp.maximum(
            winners, jnp.add(top * window.columns.kernel, left).astype(winners.dtype)
        )
    return best.astype(x.dtype), winners


def _search_windows(x: Array, window: Window) -> tuple[Array, Array]:
    height, width = window.size
    nowhere = np.int32(height * width)
    cells = jnp.broadcast_to(jnp.arange(nowhere, dtype=jnp.int32).reshape(-1, width, 1), x.shape)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, ...]:
        takes = _beats(b[0], a[0]) | (~_beats(a[0], b[0]) & (b[1] < a[1]))
        return tuple(lax.select(takes, new, old) for old, new in zip(a, b, strict=True))

    initial = np.array(-np.inf, x.dtype), nowhere
    _, cells = _reduce_window((lax.stop_gradient(x), cells), initial, better, window)
    batch, *_, channels = x.shape
    flat = cells.reshape(batch, window.rows.out * window.columns.out, channels)
    best = jnp.take_along_axis(x.reshape(batch, nowhere, channels), flat, 1, mode="clip")
    top, left = _corners(window)
    winners = (cells // width - top) * window.columns.kernel + cells % width - left
    return best.reshape(cells.shape), winners


def _corners(window: Window) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column where each window starts, broadcastable to the output."""
    top, left = (axis.positions()[:, 0].astype(np.int32) for axis in window)
    return top[:, None, None], left[:, None]


def _route(dy: Array, winners: Array, window: Window, algorithm: str | None) -> Array:
    """Give each window's cotangent to the cell that won it."""
    require_shape("dy", dy, winners.shape)
    (wide,) = widen(dy)
    if _spreads(window, algorithm):

        def term(taps: np.ndarray, dy: Array, winners: Array) -> Array:
            return jnp.where(winners == taps.astype(winners.dtype), dy, 0)

        return apart(partial(window.spread, term), wide, winners).astype(float_dtype(dy))

    def scatter(dy: Array, rows: Array, columns: Array) -> Array:
        zeros = jnp.zeros_like(dy, shape=(*window.size, dy.shape[2]))
        return zeros.at[rows, columns, jnp.arange(dy.shape[2])].add(dy)

    top, left = _corners(window)
    down, right = jnp.divmod(winners.astype(jnp.int32), window.columns.kernel)
    return jax.vmap(scatter)(wide, top + down, left + right).astype(float_dtype(dy))


def _max_record(x: Array, *args: Any, algorithm: str | None, **options: Any) -> tuple[Array, Array]:
    return _max_and_winners(x, _window(x.shape, *args, **options), algorithm)


def _max_backward(
    dy: Array, winners: Array, x: Array, *args: Any, algorithm: str | None, **options: Any
) -> tuple[Array]:
    return (_route(dy, winners, _window(x.shape, *args, **options), algorithm),)


@op(
    forward=lambda *args, **options: _max_record(*args, **options)[0],
    record=_max_record,
    backward=_max_backward,
    static=["window"],
)
def max_pool2d(
    x: Array,
    window: Size | None,
    *,
    stride: Size | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    algorithm: str | None = None,
) -> Array:
    """The maximum of each window of `x [N, H, W, C]`, giving `[N, Ho, Wo, C]`.

    A `window` of None covers the whole image, and `stride` defaults to the window. Padding
    never wins. The first maximum in row-major order takes the whole gradient, and a NaN counts
    as a maximum. `algorithm` forces "taps" or "xla".
    """
    geometry = _window(x.shape, window, stride, padding, ceil_mode)
    # Padding repeats the nearest real cell, which changes neither the maximum nor its place.
    rows, columns = (axis.positions().clip(0, axis.size - 1) for axis in geometry)
    cells = jnp.asarray(x, float_dtype(x))[:, rows[:, None, :, None], columns[:, None]]
    cells = cells.reshape(x.shape[0], *geometry.out, geometry.tap_count, x.shape[3])
    return jnp.take_along_axis(cells, jnp.argmax(cells, 3, keepdims=True), 3)[:, :, :, 0]


@kernel(static=["window"])
def max_pool2d_grad(
    dy: Array,
    x: Array,
    window: Size | None,
    *,
    stride: Size | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `max_pool2d` for `x [N, H, W, C]`, from `dy [N, Ho, Wo, C]`."""
    geometry = _window(x.shape, window, stride, padding, ceil_mode)
    return _route(dy, _max_and_winners(x, geometry, algorithm)[1], geometry, algorithm)


def _divisors(window: Window, count_include_pad: bool, dtype: np.dtype) -> Array:
    """How many cells each window averages. What ceil mode adds past the padding never counts."""

    def counts(axis: Axis) -> Array:
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        count = ((axis.positions() >= low) & (axis.positions() < high)).sum(1).astype(dtype)
        is_even = isinstance(count, np.ndarray) and np.ptp(count) == 0
        return jnp.asarray(count[:1] if is_even else count)

    return jnp.outer(counts(window.rows), counts(window.columns))[:, :, None]


def _avg_forward(
    x: Array, *args: Any, count_include_pad: bool, algorithm: str | None, **options: Any
) -> Array:
    window = _window(x.shape, *args, **options)
    (wide,) = widen(x)
    if algorithm is None and window.kernel == window.size and window.edges == [(0, 0)] * 2:
        sums = wide.sum((1, 2), keepdims=True)
    elif _unrolls(window.tap_count, algorithm):
        sums = window.map(lambda window, x: total(window.taps(x)), wide)
    else:
        sums = _reduce_window(wide, 0.0, lax.add, window)
    return (sums / _divisors(window, count_include_pad, wide.dtype)).astype(float_dtype(x))


def _avg_backward(dy: Array, x: Array, window: Size | None, **options: Any) -> tuple[Array]:
    return (avg_pool2d_grad(dy, x.shape, window, **options),)


@op(forward=_avg_forward, backward=_avg_backward, static=["window"])
def avg_pool2d(
    x: Array,
    window: Size | None,
    *,
    stride: Size | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    algorithm: str | None = None,
) -> Array:
    """The mean of each window of `x [N, H, W, C]`, giving `[N, Ho, Wo, C]`.

    It divides by the number of real cells, or with `count_include_pad` by those and the
    padding. The other options are those of `max_pool2d`.
    """
    geometry = _window(x.shape, window, stride, padding, ceil_mode)
    (wide,) = widen(x)
    sums = _reduce_window(wide, 0.0, lax.add, geometry)
    return (sums / _divisors(geometry, count_include_pad, wide.dtype)).astype(float_dtype(x))


@kernel(static=["x_shape", "window"])
def avg_pool2d_grad(
    dy: Array,
    x_shape: tuple[int, ...],
    window: Size | None,
    *,
    stride: Size | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `avg_pool2d` for an x of `x_shape`, from `dy [N, Ho, Wo, C]`."""
    geometry = _window(x_shape, window, stride, padding, ceil_mode)
    require_shape("dy", dy, (x_shape[0], *geometry.out, x_shape[3]))
    (wide,) = widen(dy)
    shares = wide / _divisors(geometry, count_include_pad, wide.dtype)
    if _spreads(geometry, algorithm):
        return geometry.spread(lambda taps, share: share, shares).astype(float_dtype(dy))
    gaps = [(a.kernel - 1 - a.before, a.kernel - 1 - a.overhang, a.stride - 1) for a in geometry]
    spaced = lax.pad(shares, np.zeros((), wide.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    dx = lax.reduce_window(spaced, 0.0, lax.add, (1, *geometry.kernel, 1), (1,) * 4, "valid")
    return dx.astype(float_dtype(dy))
