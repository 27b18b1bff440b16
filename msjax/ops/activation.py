"""Activation functions. Each gradient takes `dy`, then whichever of x and y it needs.

At a kink the slope is MindSpore Lite's, and the reference is written to have the same one.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._pointwise import gradient, pointwise

_CUBIC = 0.044715
_TANH_SCALE = math.sqrt(2 / math.pi)


@gradient
def relu_grad(dy: Array, x: Array) -> Array:
    """`dy` where `x > 0`. y serves as well as x. Elementwise."""
    return jnp.where(x <= 0, 0, dy)


@pointwise(relu_grad, from_output=True)
def relu(x: Array) -> Array:
    """`max(x, 0)`, elementwise."""
    return jnp.where(x <= 0, 0, x)


@gradient
def hard_tanh_grad(dy: Array, x: Array, *, low: float = -1.0, high: float = 1.0) -> Array:
    """`dy` where `low < x <= high`. Elementwise."""
    return jnp.where((x <= low) | (x > high), 0, dy)


@pointwise(hard_tanh_grad)
def hard_tanh(x: Array, *, low: float = -1.0, high: float = 1.0) -> Array:
    """`clip(x, low, high)`, elementwise."""
    return jnp.where(x <= low, low, jnp.where(x > high, high, x))


@gradient
def relu6_grad(dy: Array, x: Array) -> Array:
    """`dy` where `0 < x <= 6`. Elementwise."""
    return hard_tanh_grad(dy, x, low=0, high=6)


@pointwise(relu6_grad)
def relu6(x: Array) -> Array:
    """`clip(x, 0, 6)`, elementwise."""
    return hard_tanh.reference(x, low=0, high=6)


@gradient
def leaky_relu_grad(dy: Array, x: Array, *, alpha: float = 0.01) -> Array:
    """`dy` where `x > 0`, else `alpha * dy`. Elementwise."""
    return jnp.where(x > 0, dy, alpha * dy)


@pointwise(leaky_relu_grad)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    """x where `x > 0`, else `alpha * x`. Elementwise."""
    return jnp.where(x > 0, x, alpha * x)


@gradient
def elu_grad(dy: Array, y: Array, *, alpha: float = 1.0) -> Array:
    """`dy` where `y > 0`, else `dy * (y + alpha)`. Elementwise."""
    if alpha < 0:
        raise ArgumentError(f"with alpha={alpha} below 0, y does not tell the sign of x")
    return jnp.where(y > 0, dy, dy * (y + alpha))


@pointwise(elu_grad, from_output=True)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    """x where `x > 0`, else `alpha * (exp(x) - 1)`. Elementwise."""
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x)))


@gradient
def sigmoid_grad(dy: Array, y: Array) -> Array:
    """`dy * y * (1 - y)`. Elementwise."""
    return dy * y * (1 - y)


@pointwise(sigmoid_grad, from_output=True)
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, elementwise."""
    return lax.logistic(x)


@gradient
def tanh_grad(dy: Array, y: Array) -> Array:
    """`dy * (1 - y ** 2)`. Elementwise."""
    return dy * (1 - y) * (1 + y)


@pointwise(tanh_grad, from_output=True)
def tanh(x: Array) -> Array:
    """The hyperbolic tangent, elementwise."""
    return jnp.tanh(x)


@gradient
def hard_sigmoid_grad(dy: Array, x: Array) -> Array:
    """`dy / 6` where `-3 <= x <= 3`. Elementwise."""
    return jnp.where(abs(x) > 3, 0, dy / 6)


@pointwise(hard_sigmoid_grad)
def hard_sigmoid(x: Array) -> Array:
    """`clip(x + 3, 0, 6) / 6`, elementwise."""
    return jnp.where(x < -3, 0, jnp.where(x > 3, 1, (x + 3) / 6))


@gradient
def hard_swish_grad(dy: Array, x: Array) -> Array:
    """0 below -3, `dy` above 3, and `dy * (2 * x + 3) / 6` from -3 to 3. Elementwise."""
    return jnp.where(x < -3, 0, jnp.where(x > 3, dy, dy * (2 * x + 3) / 6))


@pointwise(hard_swish_grad)
def hard_swish(x: Array) -> Array:
    """`x * hard_sigmoid(x)`, elementwise."""
    return _gated(x, hard_sigmoid.reference(x))


@gradient
def swish_grad(dy: Array, x: Array) -> Array:
    """`dy * sigmoid(x) * (1 + x * sigmoid(-x))`. Elementwise."""
    gate = lax.logistic(x)
    return dy * (gate + _gated(x, gate * lax.logistic(-x)))


@pointwise(swish_grad)
def swish(x: Array) -> Array:
    """`x * sigmoid(x)`, elementwise."""
    return _gated(x, lax.logistic(x))


@gradient
def softplus_grad(dy: Array, x: Array) -> Array:
    """`dy * sigmoid(x)`. Elementwise."""
    return dy * lax.logistic(x)


@pointwise(softplus_grad)
def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, elementwise."""
    return jax.nn.softplus(x)


@gradient
def gelu_grad(dy: Array, x: Array, *, approximate: bool = False) -> Array:
    """`dy * (gate(x) + x * gate'(x))`, for the gate of `gelu`. Elementwise."""
    gate = _gelu_gate(x, approximate)
    if approximate:
        bell = gate * _gelu_gate(-x, approximate)
        density = _gated(2 * _TANH_SCALE * (1 + 3 * _CUBIC * x * x), bell)
    else:
        density = jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return dy * (gate + _gated(x, density))


@pointwise(gelu_grad)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """x times the normal distribution function (its tanh form if `approximate`). Elementwise."""
    return _gated(x, _gelu_gate(x, approximate))


def _gelu_gate(x: Array, approximate: bool) -> Array:
    if approximate:
        return lax.logistic(2 * _TANH_SCALE * (x + _CUBIC * x**3))
    return lax.erfc(-x / math.sqrt(2)) / 2


def _gated(x: Array, gate: Array) -> Array:
    """`x * gate`, where a closed gate stops an infinity too."""
    return jnp.where(jnp.isinf(x) & (gate == 0), 0, x) * gate
