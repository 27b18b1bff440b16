"""Primitives that combine values along axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.populate._common import integer, integers, wide
from msjax.populate.registry import Attributes, register

_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceMean": jnp.mean,
    "ReduceMax": jnp.max,
    "ReduceMin": jnp.min,
    "ReduceProd": jnp.prod,
    "ReduceSum": jnp.sum,
    "ReduceAll": jnp.all,
    "ReduceSumSquare": lambda x, **where: jnp.sum(x * x, **where),
    "ReduceASum": lambda x, **where: jnp.sum(abs(x), **where),
    "ReduceL2": lambda x, **where: jnp.linalg.vector_norm(x, **where),
}


def _reduce_kwargs(attributes: Attributes) -> dict[str, Any]:
    attributes.choice("mode", _REDUCTIONS)
    return {name: attributes[name] for name in ("mode", "keep_dims", "reduce_to_end", "coeff")}


@register("ReduceFusion", kwargs=_reduce_kwargs, static=[1])
def _reduce(
    x: Array,
    axes: np.ndarray | None = None,
    *,
    mode: str,
    keep_dims: bool,
    reduce_to_end: bool,
    coeff: float,
) -> Array:
    reduce = _REDUCTIONS[mode]
    if reduce_to_end and axes is not None:
        y = reduce(wide(x), axis=tuple(range(x.ndim))[integer(axes) :])
        return (y * coeff if abs(coeff) > 1e-5 else y).astype(x.dtype)
    axis = None if axes is None or x.ndim == 0 else integers(axes) or None
    return reduce(wide(x), axis=axis, keepdims=keep_dims).astype(x.dtype)


@register("CumSum", static=[1], like=[0])
def _cumulative_sum(x: Array, axis: np.ndarray, *, exclusive: bool, reverse: bool) -> Array:
    along = range(x.ndim)[integer(axis)]
    sums = lax.cumsum(wide(x), along, reverse).astype(x.dtype)
    if not exclusive:
        return sums
    shift = (-1, 1, 0) if reverse else (1, -1, 0)
    return lax.pad(
        sums, np.zeros((), x.dtype), [shift if i == along else (0, 0, 0) for i in range(x.ndim)]
    )


def _arg_max_kwargs(attributes: Attributes) -> dict[str, Any]:
    names = "axis", "keep_dims", "out_max_value"
    return {"top_k": attributes.number("top_k", 1)} | {name: attributes[name] for name in names}


@register("ArgMaxFusion", kwargs=_arg_max_kwargs, dtype="int32")
def _arg_max(
    x: Array, *, axis: int, top_k: int, keep_dims: bool, out_max_value: bool, both: bool = False
) -> tuple[Array, ...]:
    """A graph sets `both` for a node with two outputs: the indices, then the values."""
    found = lax.top_k(jnp.moveaxis(x, axis, -1), top_k)
    values, indices = (
        jnp.moveaxis(a, -1, axis) if keep_dims or top_k > 1 else a[..., 0] for a in found
    )
    return (indices, values) if both else (values if out_max_value else indices,)


@register("UnsortedSegmentSum", static=[2])
def _segment_sum(x: Array, ids: Array, count: np.ndarray) -> Array:
    """Rows whose id is negative or too large are dropped."""
    if x.shape[: ids.ndim] != ids.shape:
        raise ArgumentError(f"x {x.shape} must start with the shape of the ids, {ids.shape}")
    rows = wide(x).reshape(ids.size, *x.shape[ids.ndim :])
    return jax.ops.segment_sum(rows, ids.ravel(), integer(count)).astype(x.dtype)
