"""Primitives that update variables. Their one output is a placeholder.

State needs only the weight's element count: files declare a filter's state in another layout
than the filter, but fill it in the filter's order.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.ops.optimizer import require_sgd_options
from msjax.populate._common import shaped_as
from msjax.populate.registry import REGISTRY, Attributes, Result, register

OPTIMIZERS = ("ApplyMomentum", "SGD", "Adam", "AdamWeightDecay")


def position_of(name: str, role: str) -> int:
    """Where an optimizer takes its `gradient` or its `learning_rate`."""
    return list(REGISTRY[name].parameters).index(role)


def _written(old: dict[int, Array], *new: Array) -> Result:
    pairs = zip(old.items(), new, strict=True)
    updates = {position: value.reshape(model.shape) for (position, model), value in pairs}
    return Result((jnp.zeros(1, old[0].dtype),), updates)


def _flat(w: Array, **arrays: Array) -> list[Array]:
    return [w, *(shaped_as(w, name, array) for name, array in arrays.items())]


def _scalars(**tensors: Array) -> dict[str, Any]:
    for name, tensor in tensors.items():
        if tensor.size != 1:
            raise ArgumentError(f"{name} must have one element, got shape {tensor.shape}")
    return {name: tensor.reshape(()) for name, tensor in tensors.items()}


@register(
    "ApplyMomentum",
    kwargs=lambda a: {"nesterov": a["use_nesterov"], "gradient_scale": a["gradient_scale"] or 1.0},
    ignores=["use_locking"],
    writes=[0, 1],
)
def _apply_momentum(
    w: Array,
    accumulator: Array,
    learning_rate: Array,
    gradient: Array,
    momentum: Array,
    **options: Any,
) -> Result:
    arrays = _flat(w, accumulator=accumulator, gradient=gradient)
    options |= _scalars(learning_rate=learning_rate, momentum=momentum)
    return _written({0: w, 1: accumulator}, *ops.apply_momentum(*arrays, **options))


def _sgd_kwargs(attributes: Attributes) -> dict[str, Any]:
    require_sgd_options(attributes["nesterov"], attributes["dampening"])
    attributes.number("weight_decay", 0)
    return {name: attributes[name] for name in ("nesterov", "dampening", "weight_decay")}


@register("SGD", kwargs=_sgd_kwargs, writes=[0, 3, 5])
def _sgd(
    w: Array,
    gradient: Array,
    learning_rate: Array,
    accumulator: Array,
    momentum: Array,
    stat: Array,
    **options: Any,
) -> Result:
    _, state, g = _flat(w, accumulator=accumulator, gradient=gradient)
    fresh = stat.reshape(()) if stat.size == 1 else shaped_as(w, "stat", stat)
    options |= _scalars(learning_rate=learning_rate, momentum=momentum)
    return _written({0: w, 3: accumulator, 5: stat}, *ops.sgd(w, state, fresh, g, **options))


@register(
    "Adam",
    kwargs=lambda a: {"nesterov": a["use_nesterov"]},
    ignores=["use_locking"],
    writes=[0, 1, 2],
)
def _adam(
    w: Array,
    m: Array,
    v: Array,
    beta1_power: Array,
    beta2_power: Array,
    learning_rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    gradient: Array,
    **options: Any,
) -> Result:
    options |= _scalars(beta1_power=beta1_power, beta2_power=beta2_power)
    options |= _scalars(learning_rate=learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon)
    powers = options["beta1_power"], options["beta2_power"]
    known = not any(isinstance(power, jax.core.Tracer) for power in powers)
    if known and (powers[0] >= 1 or powers[1] > 1):
        raise ArgumentError(
            "beta1_power must be below 1 and beta2_power at most 1, got {} and {}".format(*powers)
        )
    return _written(
        {0: w, 1: m, 2: v}, *ops.adam(*_flat(w, m=m, v=v, gradient=gradient), **options)
    )


@register("Assign", writes=[0])
def _assign(target: Array, value: Array) -> Result:
    return _written({0: target}, shaped_as(target, "value", value).astype(target.dtype))


@register("AssignAdd", writes=[0])
def _assign_add(target: Array, value: Array) -> Result:
    return _assign(target, target + shaped_as(target, "value", value))


@register("AdamWeightDecay", ignores=["use_locking"], writes=[0, 1, 2])
def _adam_weight_decay(
    w: Array,
    m: Array,
    v: Array,
    learning_rate: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    decay: Array,
    gradient: Array,
) -> Result:
    options = _scalars(
        learning_rate=learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=decay
    )
    return _written(
        {0: w, 1: m, 2: v},
        *ops.adam_weight_decay(*_flat(w, m=m, v=v, gradient=gradient), **options),
    )


@register("Depend", like=[0])
def _depend(value: Array, other: Array) -> Array:
    """Updates commit together at the end of a step, so there is no order to enforce."""
    return value
