"""Optimizer updates with MindSpore Lite's arithmetic. Each returns the new weight, then its state.

The weight keeps its dtype. The state comes back in float32 or wider, because a second moment
underflows in float16. Hyper-parameters are scalars, and may be traced.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from msjax.errors import ArgumentError
from msjax.ops._arguments import float_dtype, require_same_shape, widen
from msjax.ops._op import kernel


@kernel(traced=["learning_rate", "momentum"])
def apply_momentum(
    w: Array,
    accumulator: Array,
    g: Array,
    *,
    learning_rate: ArrayLike,
    momentum: ArrayLike,
    nesterov: bool = False,
    gradient_scale: float = 1.0,
) -> tuple[Array, Array]:
    """One step with momentum, giving `(w, accumulator)`. All arrays have w's shape."""
    require_same_shape(w=w, accumulator=accumulator, g=g)
    wide, accumulator, g, rate, beta = widen(w, accumulator, g, learning_rate, momentum)
    g = g * gradient_scale
    accumulator = beta * accumulator + g
    step = g + beta * accumulator if nesterov else accumulator
    return (wide - rate * step).astype(float_dtype(w)), accumulator


def require_sgd_options(nesterov: bool, dampening: Any) -> None:
    if isinstance(dampening, jax.core.Tracer):
        return
    if not dampening >= 0 or (nesterov and dampening > 0):
        raise ArgumentError(f"dampening must be at least 0, and 0 with nesterov; got {dampening}")


@kernel(
    traced=["learning_rate", "momentum", "dampening"],
    check=lambda *arrays, nesterov, dampening, **others: require_sgd_options(nesterov, dampening),
)
def sgd(
    w: Array,
    accumulator: Array,
    fresh: Array,
    g: Array,
    *,
    learning_rate: ArrayLike,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
    dampening: ArrayLike = 0.0,
    weight_decay: float = 0.0,
) -> tuple[Array, Array, Array]:
    """One step of SGD, giving `(w, accumulator, fresh)`. `accumulator` and `g` have w's shape.

    `fresh`, a scalar or of w's shape, is positive until the first step, which skips dampening.
    Without momentum the state is left as it is.
    """
    require_same_shape(w=w, accumulator=accumulator, g=g)
    wide, old, g, rate, beta, damped = widen(w, accumulator, g, learning_rate, momentum, dampening)
    g = g + weight_decay * wide if weight_decay > 0 else g
    new = jnp.where(fresh > 0, g, beta * old + (1 - damped) * g)
    step = jnp.where(beta > 0, g + beta * new if nesterov else new, g)
    state = jnp.where(beta > 0, new, old), jnp.where(beta > 0, 0, fresh)
    return (wide - rate * step).astype(float_dtype(w)), *state


def _moments(m: Array, v: Array, g: Array, beta1: Array, beta2: Array) -> tuple[Array, Array]:
    return m + (1 - beta1) * (g - m), v + (1 - beta2) * (g * g - v)


def _normalised(m: Array, v: Array, epsilon: Array) -> Array:
    """An epsilon stored in float16 is 0, and must not turn a zero gradient into NaN."""
    spread = jnp.sqrt(v) + epsilon
    return m / jnp.where(spread == 0, jnp.inf, spread)


@kernel(traced=["learning_rate", "beta1_power", "beta2_power", "beta1", "beta2", "epsilon"])
def adam(
    w: Array,
    m: Array,
    v: Array,
    g: Array,
    *,
    learning_rate: ArrayLike,
    beta1_power: ArrayLike,
    beta2_power: ArrayLike,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-8,
    nesterov: bool = False,
) -> tuple[Array, Array, Array]:
    """One step of Adam, giving `(w, m, v)` in w's shape. At step t the powers are `beta ** t`.

    Unlike in Optax and PyTorch, epsilon is added before the bias correction.
    """
    require_same_shape(w=w, m=m, v=v, g=g)
    wide, m, v, g, rate, power1, power2, decay1, decay2, floor = widen(
        w, m, v, g, learning_rate, beta1_power, beta2_power, beta1, beta2, epsilon
    )
    m, v = _moments(m, v, g, decay1, decay2)
    step = _normalised(decay1 * m + (1 - decay1) * g if nesterov else m, v, floor)
    return (wide - rate * jnp.sqrt(1 - power2) / (1 - power1) * step).astype(float_dtype(w)), m, v


@kernel(traced=["learning_rate", "beta1", "beta2", "epsilon", "weight_decay"])
def adam_weight_decay(
    w: Array,
    m: Array,
    v: Array,
    g: Array,
    *,
    learning_rate: ArrayLike,
    beta1: ArrayLike = 0.9,
    beta2: ArrayLike = 0.999,
    epsilon: ArrayLike = 1e-6,
    weight_decay: ArrayLike = 0.0,
) -> tuple[Array, Array, Array]:
    """Adam with decoupled decay and no bias correction, giving `(w, m, v)` in w's shape."""
    require_same_shape(w=w, m=m, v=v, g=g)
    wide, m, v, g, rate, decay1, decay2, floor, shrink = widen(
        w, m, v, g, learning_rate, beta1, beta2, epsilon, weight_decay
    )
    m, v = _moments(m, v, g, decay1, decay2)
    return (wide - rate * (_normalised(m, v, floor) + shrink * wide)).astype(float_dtype(w)), m, v
