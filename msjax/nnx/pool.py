"""Pooling layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
