"""Matrix products and biases."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import finish, fused, wide
from msjax.populate.registry import Attributes, register


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=wide(a).dtype).astype(a.dtype)


@register(
    "MatMulFusion", kwargs=lambda a: {n: a[n] for n in ("transpose_a", "transpose_b")} | fused(a)
)
def _matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
) -> Array:
    return finish(
        _product(a.mT if transpose_a else a, b.mT if transpose_b else b), activation, bias
    )


@register("BiasAdd", ignores=["format"], like=[0])
def _bias_add(x: Array, bias: Array) -> Array:
    return finish(x, None, bias)


@register("BiasAddGrad")
def _bias_add_grad(dy: Array) -> Array:
    return ops.bias_add_grad(dy)


@register("BiasGrad", ignores=["axis"])
def _bias_grad(dy: Array) -> Array:
    """The form from before MSL2, which keeps the rank."""
    return jnp.expand_dims(ops.bias_add_grad(dy), range(dy.ndim - 1))


def _dense_kwargs(attributes: Attributes) -> dict[str, Any]:
    axis = attributes.number("axis", 1) if attributes["use_axis"] else None
    return {"has_bias": attributes["has_bias"], "axis": axis} | fused(attributes)


@register("FullConnection", kwargs=_dense_kwargs, ignores=["axis"])
def _dense(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    has_bias: bool,
    axis: int | None,
    activation: str | None,
) -> Array:
    if has_bias != (bias is not None):
        raise ArgumentError(f"has_bias={has_bias}, but it has {2 if bias is None else 3} inputs")
    _, features = w.shape
    rows = x.reshape(-1, features) if axis is None else x.reshape(*x.shape[:axis], features)
    return finish(_product(rows, w.T), activation, bias)
