"""Elementwise arithmetic. Binary ops broadcast, and their gradients sum back to each operand.

An element whose cotangent is zero gets a zero gradient, even where its slope is infinite.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax.ops._arguments import cast, float_dtype, require_shape, widen, widened
from msjax.ops._op import Kernel, kernel, op
from msjax.ops._pointwise import gradient, pointwise, weighted

type Pair = tuple[Array, Array]


@gradient
def abs_grad(dy: Array, x: Array) -> Array:
    """`dy * sign(x)`, which is 0 at 0. Elementwise."""
    return dy * jnp.sign(x)


@pointwise(abs_grad)
def abs(x: Array) -> Array:
    """The absolute value, elementwise."""
    return jnp.where(x == 0, 0, jnp.abs(x))


@kernel()
def neg_grad(dy: Array) -> Array:
    """`-dy`, elementwise."""
    return -dy


@op(backward=lambda dy, x: (neg_grad(dy),))
def neg(x: Array) -> Array:
    """`-x`, elementwise."""
    return -x


@gradient
def sqrt_grad(dy: Array, y: Array) -> Array:
    """`dy / (2 * y)`. Elementwise."""
    return weighted(dy, 0.5 / y)


@pointwise(sqrt_grad, from_output=True)
def sqrt(x: Array) -> Array:
    """The square root, elementwise."""
    return jnp.sqrt(x)


@gradient
def rsqrt_grad(dy: Array, y: Array) -> Array:
    """`-dy * y ** 3 / 2`. Elementwise."""
    return weighted(dy, -0.5 * y**3)


@pointwise(rsqrt_grad, from_output=True)
def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`, elementwise."""
    return lax.rsqrt(x)


@gradient
def log_grad(dy: Array, x: Array) -> Array:
    """`dy / x`. Elementwise."""
    return weighted(dy, 1 / x)


@pointwise(log_grad)
def log(x: Array) -> Array:
    """The natural logarithm, elementwise."""
    return jnp.log(x)


def _binary_gradient(function: Callable[..., Pair]) -> Kernel[..., Pair]:
    """Make a kernel of `function(dy, a, b)`, which gives both gradients in dy's shape."""

    @functools.wraps(function)
    def summed(dy: Array, a: Array, b: Array, **options: Any) -> Pair:
        require_shape("dy", dy, jnp.broadcast_shapes(a.shape, b.shape))
        da, db = function(*widen(dy, a, b), **options)
        return cast((_sum_to(da, a.shape), _sum_to(db, b.shape)), float_dtype(dy))

    return Kernel(summed)


def _sum_to(array: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (array.ndim - len(shape)) + shape
    return array.sum([axis for axis, size in enumerate(padded) if size == 1]).reshape(shape)


@_binary_gradient
def add_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `a + b`, in the shapes of a and b, from `dy` in that of the result."""
    return dy, dy


@op(backward=add_grad)
def add(a: Array, b: Array) -> Array:
    """`a + b`, for shapes that broadcast."""
    return a + b


@_binary_gradient
def sub_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `a - b`, in the shapes of a and b, from `dy` in that of the result."""
    return dy, -dy


@op(backward=sub_grad)
def sub(a: Array, b: Array) -> Array:
    """`a - b`, for shapes that broadcast."""
    return a - b


@_binary_gradient
def mul_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `a * b`, in the shapes of a and b, from `dy` in that of the result."""
    return weighted(dy, b), weighted(dy, a)


@op(backward=mul_grad)
def mul(a: Array, b: Array) -> Array:
    """`a * b`, for shapes that broadcast."""
    return a * b


@_binary_gradient
def div_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `a / b`, in the shapes of a and b, from `dy` in that of the result."""
    da = weighted(dy, 1 / b)
    return da, -weighted(da, a / b)  # b * b could overflow


@op(backward=div_grad)
@widened
def div(a: Array, b: Array) -> Array:
    """`a / b`, for shapes that broadcast."""
    return a / b


def _chosen(first: Array, dy: Array) -> Pair:
    return jnp.where(first, dy, 0), jnp.where(first, 0, dy)


@_binary_gradient
def maximum_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `maximum(a, b)`, in the shapes of a and b. On a tie, b gets everything."""
    return _chosen((a > b) | jnp.isnan(a), dy)


@op(backward=maximum_grad)
def maximum(a: Array, b: Array) -> Array:
    """The larger of a and b, whose shapes broadcast, or NaN if either is."""
    return jnp.where((a > b) | jnp.isnan(a), a, b)


@_binary_gradient
def minimum_grad(dy: Array, a: Array, b: Array) -> Pair:
    """The gradients of `minimum(a, b)`, in the shapes of a and b. On a tie, b gets everything."""
    return _chosen((a < b) | jnp.isnan(a), dy)


@op(backward=minimum_grad)
def minimum(a: Array, b: Array) -> Array:
    """The smaller of a and b, whose shapes broadcast, or NaN if either is."""
    return jnp.where((a < b) | jnp.isnan(a), a, b)


@_binary_gradient
def power_grad(
    dy: Array, x: Array, exponent: Array, *, scale: float = 1.0, shift: float = 0.0
) -> Pair:
    """The gradients of `power` in the shapes of x and the exponent (0 at a base of 0)."""
    base = scale * x + shift
    dx = weighted(dy * exponent * scale, base ** (exponent - 1))
    return dx, weighted(dy, weighted(jnp.log(jnp.where(base == 0, 1, base)), base**exponent))


@op(backward=power_grad)
@widened
def power(x: Array, exponent: Array, *, scale: float = 1.0, shift: float = 0.0) -> Array:
    """`(scale * x + shift) ** exponent`, for shapes that broadcast."""
    base = scale * x + shift
    return jnp.where((base == 0) & (exponent == 0), 1, base) ** exponent
