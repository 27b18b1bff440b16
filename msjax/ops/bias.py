"""The bias of a dense or convolutional layer."""

from jax import Array

from msjax.errors import ArgumentError
from msjax.ops._arguments import require_shape, widened
from msjax.ops._op import kernel, op


@kernel(unbatched=[0])
@widened
def bias_add_grad(dy: Array) -> Array:
    """The gradient `[C]` for the bias, from `dy [..., C]`."""
    if dy.ndim < 1:
        raise ArgumentError("dy must have a channel axis, got a scalar")
    return dy.sum(tuple(range(dy.ndim - 1)))


@op(backward=lambda dy, x, bias: (dy, bias_add_grad(dy)))
def bias_add(x: Array, bias: Array) -> Array:
    """`x [..., C] + bias [C]`."""
    require_shape("bias", bias, x.shape[-1:])
    return x + bias
