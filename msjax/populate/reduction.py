"""Primitives that combine values along axes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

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
