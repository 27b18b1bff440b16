"""MindSpore Lite's four optimizers as Optax transformations, on the kernels of `msjax.ops`.

A learning rate is a number or an Optax schedule. The state is float32 or wider.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.ops._arguments import wide_dtype
from msjax.ops.optimizer import require_sgd_options

__all__ = ["adam", "adam_weight_decay", "momentum", "sgd"]

type Rate = float | Array | Callable[[Array], Any]


class State(NamedTuple):
    """How many updates there have been, and one pytree like the parameters for each slot."""

    updates: Array
    slots: tuple[Any, ...]


def momentum(
    learning_rate: Rate, momentum: float, *, nesterov: bool = False
) -> optax.GradientTransformation:
    """Lite's ApplyMomentum."""

    def step(count: Array, rate: Array, w: Array | None, g: Array, accumulator: Array) -> Any:
        return ops.apply_momentum(
            jnp.zeros_like(g),
            accumulator,
            g,
            learning_rate=rate,
            momentum=momentum,
            nesterov=nesterov,
        )

    return _transformation(step, learning_rate, slots=1)


def sgd(
    learning_rate: Rate,
    momentum: float = 0.0,
    *,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """Lite's SGD, whose first step skips the dampening."""
    require_sgd_options(nesterov, dampening)
    kernel = partial(ops.sgd, momentum=momentum, dampening=dampening, nesterov=nesterov)

    def step(count: Array, rate: Array, w: Array | None, g: Array, accumulator: Array) -> Any:
        fresh = (count == 0).astype(g.dtype)
        return kernel(
            jnp.zeros_like(g), accumulator, fresh, g + _decay(weight_decay, w), learning_rate=rate
        )[:2]

    return _transformation(step, learning_rate, slots=1)


def adam(
    learning_rate: Rate,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    """Lite's Adam, which adds epsilon before the bias correction."""
    kernel = partial(ops.adam, beta1=beta1, beta2=beta2, epsilon=epsilon, nesterov=nesterov)

    def step(count: Array, rate: Array, w: Array | None, g: Array, m: Array, v: Array) -> Any:
        first, second = (beta ** (count + 1).astype(g.dtype) for beta in (beta1, beta2))
        return kernel(
            jnp.zeros_like(g), m, v, g, learning_rate=rate, beta1_power=first, beta2_power=second
        )

    return _transformation(step, learning_rate, slots=2)


def adam_weight_decay(
    learning_rate: Rate,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """Lite's AdamWeightDecay, which has no bias correction."""
    kernel = partial(ops.adam_weight_decay, beta1=beta1, beta2=beta2, epsilon=epsilon)

    def step(count: Array, rate: Array, w: Array | None, g: Array, m: Array, v: Array) -> Any:
        return kernel(
            jnp.zeros_like(g) - rate * _decay(weight_decay, w), m, v, g, learning_rate=rate
        )

    return _transformation(step, learning_rate, slots=2)


def _decay(rate: float, w: Array | None) -> Array | float:
    if w is None and rate:
        raise ArgumentError(
            "weight decay needs the parameters: call update(gradients, state, params)"
        )
    return 0.0 if w is None else rate * w.astype(wide_dtype(w))


def _transformation(
    step: Callable[..., Any], learning_rate: Rate, slots: int
) -> optax.GradientTransformation:
    """`step` gives one leaf's update (where a kernel moves a zero weight to) and its slots."""

    def init(params: Any) -> State:
        zeros = partial(jax.tree.map, lambda w: jnp.zeros_like(w, wide_dtype(w)), params)
        return State(jnp.zeros((), jnp.int32), tuple(zeros() for _ in range(slots)))

    def update(gradients: Any, state: State, params: Any = None) -> tuple[Any, State]:
        rate = learning_rate(state.updates) if callable(learning_rate) else learning_rate
        leaves, tree = jax.tree.flatten(gradients)
        weights = [None] * len(leaves) if params is None else jax.tree.leaves(params)
        each = zip(weights, leaves, *map(jax.tree.leaves, state.slots), strict=True)
        results = [
            step(state.updates, rate, w, g.astype(wide_dtype(g)), *old) for w, g, *old in each
        ]
        updates, *new = (
            jax.tree.unflatten(tree, [r[i] for r in results]) for i in range(slots + 1)
        )
        if params is not None:  # as Optax's own do, which its wrappers rely on
            updates = jax.tree.map(
                lambda u, w, g: u.astype(jnp.result_type(w, g)), updates, params, gradients
            )
        return updates, State(state.updates + 1, tuple(new))

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
