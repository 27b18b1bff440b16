"""Resizing NHWC images, as a sparse linear map along each of the two axes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.errors import ArgumentError
from msjax.ops._arguments import float_dtype, require_choice, require_rank, widen
from msjax.ops._op import kernel, op
from msjax.ops._window import Size, pair

_MAX_SIZE = 1 << 20
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "half_up": lambda c: np.floor(c + 0.5),
    "half_down": lambda c: np.ceil(c - 0.5),
}


class _Blend(NamedTuple):
    """Output i is the sum over k of `weights[i, k] * input[sources[i, k]]`."""

    sources: np.ndarray
    weights: np.ndarray

    def along(self, axis: int, x: Array) -> Array:
        taps = jnp.take(x, self.sources, axis, mode="clip")
        weights = self.weights.reshape(*self.weights.shape, *[1] * (3 - axis)).astype(x.dtype)
        return (jnp.where(weights != 0, taps, 0) * weights).sum(axis + 1)

    def transposed(self, size: int) -> _Blend:
        """For each of the `size` inputs, the outputs that it went into."""
        outputs, taps = np.nonzero(self.weights)
        order = np.argsort(self.sources[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        inputs = self.sources[outputs, taps]
        slots = np.arange(len(inputs)) - np.searchsorted(inputs, inputs)
        result = _Blend(*(np.zeros((size, slots.max() + 1), dtype) for dtype in (np.int32, float)))
        result.sources[inputs, slots] = outputs
        result.weights[inputs, slots] = self.weights[outputs, taps]
        return result


def _blend(
    size: int,
    out: int,
    method: str,
    coordinates: str,
    rounding: str | None,
    cubic_coefficient: float,
) -> _Blend:
    require_choice("method", method, ("linear", "nearest", "cubic"))
    require_choice("coordinates", coordinates, ("asymmetric", "align_corners", "half_pixel"))
    require_choice("rounding", rounding, (None, *_ROUNDINGS))
    if not 0 < min(size, out) <= max(size, out) <= _MAX_SIZE:
        raise ArgumentError(f"cannot resize an axis of {size} to {out}")
    index = np.arange(out)[:, None]
    # Dividing last keeps whole coordinates exact.
    position = {
        "asymmetric": index * size / out,
        "align_corners": index * (size - 1) / max(out - 1, 1),
        "half_pixel": np.maximum(((2 * index + 1) * size - out) / (2 * out), 0),
    }[coordinates]
    if method == "nearest":
        usual = "half_up" if coordinates == "align_corners" else "floor"
        sources, weights = _ROUNDINGS[rounding or usual](position), np.ones((out, 1))
    elif method == "linear":
        sources = np.floor(position) + np.arange(2)
        weights = 1 - abs(sources - position)
    else:
        sources, a = np.floor(position) + np.arange(-1, 3), cubic_coefficient
        d = abs(sources - position)
        weights = np.where(d <= 1, (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) ** 2)
    return _Blend(sources.clip(0, size - 1).astype(np.int32), weights)


@kernel(static=["x_shape"])
def resize_grad(
    dy: Array,
    x_shape: Sequence[int],
    *,
    method: str = "linear",
    coordinates: str = "asymmetric",
    rounding: str | None = None,
    cubic_coefficient: float = -0.75,
) -> Array:
    """The gradient of `resize` for an x of `x_shape`, from `dy [N, Ho, Wo, C]`."""
    require_rank("dy", dy.shape, "batch, height, width, channels")
    if len(x_shape) != 4 or (x_shape[0], x_shape[3]) != (dy.shape[0], dy.shape[3]):
        raise ArgumentError(f"dy {dy.shape} is not a resized {tuple(x_shape)}")
    (dx,) = widen(dy)
    for axis in 1, 2:
        blend = _blend(
            x_shape[axis], dy.shape[axis], method, coordinates, rounding, cubic_coefficient
        )
        dx = blend.transposed(x_shape[axis]).along(axis, dx)
    return dx.astype(float_dtype(dy))


@op(backward=lambda dy, x, size, **options: (resize_grad(dy, x.shape, **options),), static=["size"])
def resize(
    x: Array,
    size: Size,
    *,
    method: str = "linear",
    coordinates: str = "asymmetric",
    rounding: str | None = None,
    cubic_coefficient: float = -0.75,
) -> Array:
    """Resize `x [N, H, W, C]` to `size` by "nearest", "linear" or "cubic", with no antialiasing.

    Output i samples `i * in / out` if `coordinates` is "asymmetric", `i * (in - 1) / (out - 1)`
    if "align_corners", and `(i + 0.5) * in / out - 0.5` if "half_pixel". "nearest" takes the
    floor, or rounds with aligned corners, unless `rounding` is "floor", "ceil", "half_up" or
    "half_down".
    """
    require_rank("x", x.shape, "batch, height, width, channels")
    (y,) = widen(x)
    for axis, out in enumerate(pair("size", size), 1):
        y = _blend(x.shape[axis], out, method, coordinates, rounding, cubic_coefficient).along(
            axis, y
        )
    return y.astype(float_dtype(x))
