"""Decorators for ops that act on each element by itself."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from msjax.ops._arguments import require_same_shape, widened
from msjax.ops._op import Kernel, Op


def gradient[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """Make a kernel of a pointwise `function(dy, x_or_y)`."""

    def check(dy: Array, value: Array, **options: Any) -> None:
        require_same_shape(dy=dy, input=value)

    return Kernel(widened(function), check=check)


def pointwise[**P, R](
    grad: Callable[..., Array], *, from_output: bool = False
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Make an op of a pointwise function, with `grad(dy, x)` or `grad(dy, y)` as its rule."""

    def backward(dy: Array, value: Array, *rest: Array, **options: Any) -> tuple[Array]:
        return (grad(dy, value, **options),)

    return lambda function: Op(widened(function), backward=backward, saves_output=from_output)


def weighted(weight: Array, value: Array) -> Array:
    """`weight * value`, where a zero weight also silences an infinity or a NaN.

    So a masked element gets no gradient, even where its slope is not finite.
    """
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)
