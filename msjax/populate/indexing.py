"""Primitives that pick elements: slices, gathers and one-hot rows."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import integer, integers
from msjax.populate.registry import Attributes, register

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _masks(attributes: Attributes) -> dict[str, Any]:
    return {name: attributes.number(name, 0) for name in _MASKS}


@register("StridedSlice", kwargs=_masks, static=[1, 2, 3, 4])
def _strided_slice(
    x: Array,
    begin: np.ndarray,
    end: np.ndarray,
    strides_or_axes: np.ndarray,
    strides: np.ndarray | None = None,
    **masks: Any,
) -> Array:
    bounds = integers(begin), integers(end)
    if strides is None:
        return ops.strided_slice(x, *bounds, integers(strides_or_axes), **masks)
    if masks["ellipsis_mask"] or masks["new_axis_mask"] or masks["shrink_axis_mask"]:
        raise ArgumentError("with an axes input, only begin_mask and end_mask may be set")
    axes = integers(strides_or_axes)
    leading = range(len(axes))
    sliced = ops.strided_slice(jnp.moveaxis(x, axes, leading), *bounds, integers(strides), **masks)
    return jnp.moveaxis(sliced, leading, axes)


@register("StridedSliceGrad", kwargs=_masks, static=[1, 2, 3, 4], like=[1])
def _strided_slice_grad(
    dy: Array,
    x_shape: np.ndarray,
    begin: np.ndarray,
    end: np.ndarray,
    strides: np.ndarray,
    **masks: Any,
) -> Array:
    return ops.strided_slice_grad(
        dy, integers(x_shape), integers(begin), integers(end), integers(strides), **masks
    )


@register("SliceFusion", static=[1, 2])
def _slice(x: Array, begin: np.ndarray, size: np.ndarray, *, axes: tuple[int, ...] | None) -> Array:
    """A size of -1 runs to the end."""
    index = [slice(None)] * x.ndim
    for axis, start, length in zip(
        axes or range(begin.size), integers(begin), integers(size), strict=True
    ):
        stop = x.shape[axis] if length == -1 else start + length
        if not 0 <= start <= stop <= x.shape[axis]:
            raise ArgumentError(f"begin {start} and size {length} overrun axis {axis} of {x.shape}")
        index[axis] = slice(start, stop)
    return x[tuple(index)]


@register("Gather", static=[2])
def _gather(x: Array, indices: Array, axis: np.ndarray) -> Array:
    """Negative indices count from the end, and one out of range gives zeros."""
    return jnp.take(x, indices.astype(jnp.int32), integer(axis), mode="fill", fill_value=0)


@register("GatherNd")
def _gather_nd(x: Array, indices: Array) -> Array:
    return x.at[jnp.unstack(indices, axis=-1)].get(mode="fill", fill_value=0)


@register("GatherD", static=[1], like=[2])
def _gather_elements(x: Array, axis: np.ndarray, indices: Array) -> Array:
    along = range(x.ndim)[integer(axis)]
    covered = tuple(slice(None if i == along else size) for i, size in enumerate(indices.shape))
    return jnp.take_along_axis(x[covered], indices, along, mode="fill", fill_value=0)


@register("OneHot", static=[1], dtype=2)
def _one_hot(
    indices: Array, depth: np.ndarray, on: Array, off: Array | None = None, *, axis: int
) -> Array:
    """With three inputs, the third is `[off, on]` and negative indices count from the end."""
    count = integer(depth)
    if off is None:
        off, on = on.ravel()
        indices = jnp.where(indices < 0, indices + count, indices)
    hot = jnp.moveaxis(indices[..., None] == jnp.arange(count), -1, axis)
    return jnp.where(hot, on.reshape(()), off.reshape(()))
