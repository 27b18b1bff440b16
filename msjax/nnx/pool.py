"""Pooling layers, and functions that stand in for Flax's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.nnx._inputs import on_images, planar, spatial


class _Pool(nnx.Module):
    def __init__(
        self,
        window_shape: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        padding: Any = "VALID",
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.window_shape, self.strides = spatial(window_shape), strides
        self.padding, self.ceil_mode = padding, ceil_mode
        self._is_bare_number = isinstance(window_shape, int)

    def _apply(self, pool: Any, x: Array, **options: Any) -> Array:
        rank, size = len(self.window_shape), self.window_shape[0]
        if self._is_bare_number and x.ndim > 3:
            raise ArgumentError(
                f"a window of {size} is ambiguous for shape {x.shape}: give ({size}, {size}) "
                f"for images, or ({size},) for one axis"
            )
        options |= {
            "stride": planar(self.strides, rank, 1),
            "padding": planar(self.padding, rank, 0),
        }
        window = planar(self.window_shape, rank, 1)
        return on_images(partial(pool, window=window, ceil_mode=self.ceil_mode, **options), x, rank)


class MaxPool(_Pool):
    """`ops.max_pool2d` on `[..., *spatial, C]`, with a spatial axis for each of the window's."""

    def __call__(self, x: Array) -> Array:
        return self._apply(ops.max_pool2d, x)


class AvgPool(_Pool):
    """`ops.avg_pool2d` on `[..., *spatial, C]`. Unlike Flax's, it skips padding by default."""

    def __init__(self, *args: Any, count_include_pad: bool = False, **options: Any) -> None:
        super().__init__(*args, **options)
        self.count_include_pad = count_include_pad

    def __call__(self, x: Array) -> Array:
        return self._apply(ops.avg_pool2d, x, count_include_pad=self.count_include_pad)


def max_pool(
    inputs: Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
) -> Array:
    """`nnx.max_pool` of `[..., *spatial, C]`, with its arguments and results, on msjax's kernel."""
    if not _has_kernel(inputs, window_shape, padding):
        return nnx.max_pool(inputs, window_shape, strides, padding)
    return MaxPool(window_shape, strides or 1, padding)(inputs)


def avg_pool(
    inputs: Array,
    window_shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    padding: Any = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """`nnx.avg_pool` of `[..., *spatial, C]`, with its arguments and results, on msjax's kernel."""
    if not _has_kernel(inputs, window_shape, padding):
        return nnx.avg_pool(inputs, window_shape, strides, padding, count_include_pad)
    return AvgPool(window_shape, strides or 1, padding, count_include_pad=count_include_pad)(inputs)


def _has_kernel(x: Array, window: Any, padding: Any) -> bool:
    """The ops take floats over one axis or two, and no window of padding alone."""
    if isinstance(window, int):
        raise ArgumentError(f"a window has a size for each axis, such as ({window}, {window})")
    if len(window) not in (1, 2) or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    if isinstance(padding, str):
        return padding in ("SAME", "VALID")
    return all(0 <= n < size for pads, size in zip(padding, window, strict=True) for n in pads)
