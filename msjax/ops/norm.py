"""Normalisation layers, channels last. Statistics are centred and at least float32."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import cast, float_dtype, require_shape, widen
from msjax.ops._op import kernel, op


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).mean(axes, keepdims=True)


def _batch_axes(x: Array, **per_channel: Array) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ArgumentError(f"x must have a batch axis and a channel axis, got shape {x.shape}")
    for name, array in per_channel.items():
        require_shape(name, array, x.shape[-1:])
    return tuple(range(x.ndim - 1))


@kernel()
def batch_norm_inference(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, *, epsilon: float = 1e-5
) -> Array:
    """Normalise `x [..., C]` with the given statistics; the other arrays are `[C]`."""
    _batch_axes(x, scale=scale, offset=offset, mean=mean, variance=variance)
    wide, scale, offset, mean, variance = widen(x, scale, offset, mean, variance)
    return ((wide - mean) * (scale * lax.rsqrt(variance + epsilon)) + offset).astype(float_dtype(x))


@kernel(unbatched=[1, 2])
def batch_norm_grad(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    training: bool = True,
) -> tuple[Array, Array, Array]:
    """The gradients of y for `x [..., C]`, the scale and the offset.

    `mean` and `variance` are the batch's own, or constants if not `training`.
    """
    axes = _batch_axes(x, scale=scale, mean=mean, variance=variance)
    require_shape("dy", dy, x.shape)
    x_dtype, scale_dtype = float_dtype(x), float_dtype(scale)
    dy, x, scale, mean, variance = widen(dy, x, scale, mean, variance)
    inverse, centred = lax.rsqrt(variance + epsilon), x - mean
    doffset, dscale = dy.sum(axes), (dy * centred).sum(axes) * inverse
    if training:
        count = x.size // max(x.shape[-1], 1)
        dy = dy - doffset / count - centred * (dscale * inverse / count)
    return cast(dy * (scale * inverse), x_dtype), *cast((dscale, doffset), scale_dtype)


def _batch_norm_backward(
    cotangents: Any, outputs: Any, x: Array, scale: Array, offset: Array, *, epsilon: float
) -> tuple[Array, ...]:
    (dy, dmean, dvariance), (_, mean, variance) = cotangents, outputs
    dy, x, scale = widen(dy, x, scale)
    dx, dscale, doffset = batch_norm_grad(dy, x, scale, mean, variance, epsilon=epsilon)
    count = x.size // max(x.shape[-1], 1)
    return dx + dmean / count + (x - mean) * (2 * dvariance / count), dscale, doffset


@op(backward=_batch_norm_backward, saves_output=True, unbatched=[1, 2])
def batch_norm(
    x: Array, scale: Array, offset: Array, *, epsilon: float = 1e-5
) -> tuple[Array, Array, Array]:
    """Normalise `x [..., C]` with its own statistics, then apply `scale [C]` and `offset [C]`.

    Returns y in x's dtype, and the mean and the biased variance `[C]` in float32 or wider.
    """
    axes = _batch_axes(x, scale=scale, offset=offset)
    wide, scale, offset = widen(x, scale, offset)
    mean, variance = (jnp.squeeze(moment, axes) for moment in _moments(wide, axes))
    y = batch_norm_inference(wide, scale, offset, mean, variance, epsilon=epsilon)
    return y.astype(float_dtype(x)), mean, variance
