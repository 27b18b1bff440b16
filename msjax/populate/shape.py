"""Primitives that rearrange a tensor without computing on it."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.errors import ArgumentError
from msjax.populate._common import integer, integers
from msjax.populate.registry import register


@register("Reshape", static=[1])
def _reshape(x: Array, shape: np.ndarray) -> Array:
    """A size of 0 copies the input's."""
    sizes = enumerate(integers(shape))
    return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in sizes])


@register("Transpose", static=[1])
def _transpose(x: Array, permutation: np.ndarray) -> Array:
    # Where its shape inference gives up, the converter leaves layout changes on any tensor.
    if x.ndim != 4 and integers(permutation) in ((0, 2, 3, 1), (0, 3, 1, 2)):
        return x
    return x.transpose(integers(permutation))


@register("Flatten")
def _flatten(x: Array, *, axis: int) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ArgumentError(f"axis={axis} is out of range for shape {x.shape}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("ExpandDims", static=[1])
def _expand_dims(x: Array, axis: np.ndarray) -> Array:
    return jnp.expand_dims(x, integer(axis))


@register("TileFusion", static=[1])
def _tile(x: Array, multiples: np.ndarray, *, dims: tuple[int, ...] | None) -> Array:
    """Unlike in NumPy, a short list of multiples applies to the leading axes."""
    counts = integers(multiples)
    repeats = [1] * max(x.ndim, len(counts))
    for axis, count in zip(dims or range(len(counts)), counts, strict=True):
        repeats[axis] = count
    return jnp.tile(x, repeats)
