"""Matrix products and biases."""

import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.populate._common import finish, fused, wide
from msjax.populate.registry import register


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
