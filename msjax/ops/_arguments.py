"""Validation and dtype rules that all op families share."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from msjax.errors import ArgumentError


def float_dtype(*arrays: Any) -> np.dtype:
    """The floating-point dtype of a result computed from `arrays`, which may be pytrees."""
    dtype = jnp.result_type(float, *jax.tree.leaves(arrays))
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ArgumentError(f"expected real numbers, got {dtype}")
    return dtype


def wide_dtype(*arrays: Any) -> np.dtype:
    """The dtype to compute in: half precision is widened, so that sums do not stall."""
    return jnp.promote_types(float_dtype(*arrays), jnp.float32)


def cast(arrays: Any, dtype: np.dtype) -> Any:
    """Every array of a pytree in `dtype`."""
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), arrays)


def widen(*arrays: Any) -> Any:
    """All of `arrays` in their common `wide_dtype`."""
    return cast(arrays, wide_dtype(*arrays))


def widened[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` on widened positional arrays, and round its result once."""

    @functools.wraps(function)
    def run(*arrays: P.args, **options: P.kwargs) -> R:
        return cast(function(*widen(*arrays), **options), float_dtype(*arrays))

    return run


def has_symbolic_size(*arrays: Array) -> bool:
    """Whether `jax.export` has left a size open."""
    return any(export.is_symbolic_dim(size) for array in arrays for size in np.shape(array))


def require_shape(name: str, array: Array, shape: Sequence[int]) -> None:
    if np.shape(array) != tuple(shape):
        raise ArgumentError(f"{name} must have shape {tuple(shape)}, got {np.shape(array)}")


def require_same_shape(**arrays: Array) -> None:
    first, *others = arrays
    for name in others:
        require_shape(f"{name}, like {first},", arrays[name], np.shape(arrays[first]))


def require_rank(name: str, shape: Sequence[int], axes: str) -> None:
    """Require one entry in `shape` for each of the comma-separated `axes`."""
    if len(shape) != len(axes.split(",")):
        raise ArgumentError(f"{name} must have the axes [{axes}], got shape {tuple(shape)}")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} must lie in [0, 1], got {value}")


def require_integers(name: str, values: Any, highest: int) -> None:
    """Require integers, and where their values are known, that they lie in [0, highest]."""
    if not jnp.issubdtype(jnp.result_type(values), jnp.integer):
        raise ArgumentError(f"{name} must be integers, got {jnp.result_type(values)}")
    if not isinstance(values, jax.core.Tracer) and not export.is_symbolic_dim(highest):
        values = np.asarray(values)
        outside = values[(values < 0) | (values > highest)]
        if outside.size:
            raise ArgumentError(f"{name} must lie in [0, {highest}], got {outside[0]}")
