"""Normalisation primitives."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.populate.registry import Attributes, Result, register


def _epsilon(attributes: Attributes) -> dict[str, Any]:
    return {"epsilon": attributes.number("epsilon", 0)}


def _fused_kwargs(attributes: Attributes) -> dict[str, Any]:
    momentum, learns = attributes.number("momentum", 0, 1), attributes["mode"] != 0
    return _epsilon(attributes) | {"momentum": momentum, "batch_statistics": learns}


@register("FusedBatchNorm", kwargs=_fused_kwargs, writes=[3, 4], like=[0, 1, 2, 3, 4])
def _fused_batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    moving_mean: Array,
    moving_variance: Array,
    *,
    epsilon: float,
    momentum: float,
    batch_statistics: bool,
    training: bool,
) -> Result:
    """`momentum` weights the new value."""
    gain, shift = scale.ravel(), offset.ravel()
    if not (training and batch_statistics):
        statistics = moving_mean.ravel(), moving_variance.ravel()
        y = ops.batch_norm_inference(x, gain, shift, *statistics, epsilon=epsilon)
        return Result((y, scale, offset, *statistics), {})

    def moved(old: Array, new: Array) -> Array:
        return (old + momentum * (new.reshape(old.shape) - old)).astype(old.dtype)

    y, mean, variance = ops.batch_norm(x, gain, shift, epsilon=epsilon)
    count = x.size // x.shape[-1]
    unbiased = variance if x.ndim == 2 else variance * (count / max(count - 1, 1))
    updates = {3: moved(moving_mean, mean), 4: moved(moving_variance, unbiased)}
    return Result((y, scale, offset, mean, variance), updates)


@register(
    "BatchNormGrad",
    kwargs=lambda a: _epsilon(a) | {"batch_statistics": a["is_training"]},
    like=[1, 2, 2],
)
def _batch_norm_grad(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    reserve: Array,
    *,
    epsilon: float,
    batch_statistics: bool,
    training: bool,
) -> tuple[Array, ...]:
    per_channel = map(jnp.ravel, (scale, mean, variance))
    return ops.batch_norm_grad(
        dy, x, *per_channel, epsilon=epsilon, training=training and batch_statistics
    )
