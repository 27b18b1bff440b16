"""Normalisation primitives."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import finish, fused, shaped_as, wide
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


@register("BatchNorm", kwargs=_epsilon, ignores=["format"], like=[0])
def _batch_norm(x: Array, mean: Array, variance: Array, *, epsilon: float) -> Array:
    mean, variance = mean.ravel(), variance.ravel()
    return ops.batch_norm_inference(
        x, jnp.ones_like(mean), jnp.zeros_like(mean), mean, variance, epsilon=epsilon
    )


def _layer_axes(attributes: Attributes) -> dict[str, Any]:
    return {name: attributes[name] for name in ("begin_norm_axis", "begin_params_axis")}


def _parameter(name: str, array: Array, x: Array, begin_params_axis: int) -> Array:
    return shaped_as(jnp.zeros(x.shape[begin_params_axis:]), name, array)


# Lite applies the scale and the offset whatever `elementwise_affine` says.
@register(
    "LayerNormFusion",
    kwargs=lambda a: _layer_axes(a) | _epsilon(a),
    ignores=["elementwise_affine"],
    like=[0, None, None],
)
def _layer_norm(x: Array, scale: Array, offset: Array, **options: Any) -> tuple[Array, ...]:
    scale = _parameter("scale", scale, x, options["begin_params_axis"])
    return ops.layer_norm(x, scale, shaped_as(scale, "offset", offset), **options)


@register("LayerNormGrad", kwargs=_layer_axes, like=[0, 4, 4])
def _layer_norm_grad(
    x: Array, dy: Array, variance: Array, mean: Array, scale: Array, **options: Any
) -> tuple[Array, ...]:
    shaped = _parameter("scale", scale, x, options["begin_params_axis"])
    dx, *parameters = ops.layer_norm_grad(dy, x, shaped, mean, variance, **options)
    return dx, *(gradient.reshape(scale.shape) for gradient in parameters)


def _by_groups(x: Array, groups: int, scale: Array, offset: Array, epsilon: float) -> Array:
    """Normalise each group of each sample of a channels-first x."""
    if x.ndim < 2 or x.shape[1] % groups:
        raise ArgumentError(f"{groups} groups do not divide the channels of {x.shape}")
    grouped = wide(x).reshape(len(x), groups, -1)
    ones = jnp.ones_like(grouped[0, 0])
    unit = ops.layer_norm(grouped, ones, 0 * ones, epsilon=epsilon)[0].reshape(x.shape)
    per_channel = (x.shape[1],) + (1,) * (x.ndim - 2)
    return (unit * scale.reshape(per_channel) + offset.reshape(per_channel)).astype(x.dtype)


@register(
    "GroupNormFusion",
    kwargs=lambda a: {"groups": a.number("num_groups", 1)} | _epsilon(a),
    ignores=["affine"],
    like=[0],
)
def _group_norm(x: Array, scale: Array, offset: Array, *, groups: int, epsilon: float) -> Array:
    """Unlike the other image primitives, this one takes NCHW."""
    return _by_groups(x, groups, scale, offset, epsilon)


@register("InstanceNorm", kwargs=_epsilon, like=[0])
def _instance_norm(
    x: Array, scale: Array, offset: Array, *, epsilon: float, channels_first: bool = False
) -> Array:
    axis = 1 if channels_first else -1
    y = _by_groups(jnp.moveaxis(x, axis, 1), x.shape[axis], scale, offset, epsilon)
    return jnp.moveaxis(y, 1, axis)


@register(
    "L2NormalizeFusion",
    kwargs=lambda a: (
        {"axis": a.numbers("axis", range(1, 9), lowest=-8, highest=7)} | _epsilon(a) | fused(a)
    ),
    like=[0],
)
def _l2_normalize(
    x: Array, *, axis: tuple[int, ...], epsilon: float, activation: str | None
) -> Array:
    squares = jnp.square(wide(x)).sum(axis, keepdims=True)
    return finish(
        (x * lax.rsqrt(jnp.maximum(squares, max(epsilon, 1e-6)))).astype(x.dtype), activation
    )
