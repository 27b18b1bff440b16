"""Normalisation layers, channels last. Statistics are centred and at least float32."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import cast, float_dtype, has_symbolic_size, require_shape, widen
from msjax.ops._fusion import settled
from msjax.ops._op import kernel, op
from msjax.ops._sums import channel_sums

_MIN_STREAMED, _SAMPLED_SHARE = 1 << 17, 16


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, (centred * centred).mean(axes, keepdims=True)


def _streams(x: Array) -> bool:
    """Whether sums that share one pass over x pay for their longer compilation."""
    return x.ndim > 2 and x.size >= _MIN_STREAMED and math.prod(x.shape[1:-1]) >= _SAMPLED_SHARE


def _batch_sums(*arrays: Array) -> Any:
    """Each array's sum over all but its channels."""
    x = arrays[0]
    if not _streams(x):
        return [array.sum(tuple(range(x.ndim - 1))) for array in arrays]
    return channel_sums([array.reshape(len(x), -1, x.shape[-1]) for array in arrays])


def _batch_moments(x: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel, in one pass where x is large.

    That pass centres on the mean of a share of x. A sixteenth's mean lies within four standard
    deviations of the whole one, so the variance loses at most four bits, whatever the offset.
    """
    axes = tuple(range(x.ndim - 1))
    if not _streams(x):
        mean, variance = _moments(x, axes)
        return mean.squeeze(axes), variance.squeeze(axes)
    rows = x.reshape(len(x), -1, x.shape[-1])
    near = rows[:, : -(-rows.shape[1] // _SAMPLED_SHARE)].mean((0, 1))
    centred = rows - near
    shift, square = channel_sums([centred, centred * centred]) / math.prod(x.shape[:-1])
    return near + shift, jnp.maximum(square - shift * shift, 0)


def _moments_grad(x: Array, axes: tuple[int, ...], *statistics: Array) -> Array:
    """The gradient for x, from its mean and the cotangents of its mean and variance."""
    mean, dmean, dvariance = (jnp.expand_dims(array, axes) for array in statistics)
    count = math.prod(x.shape[axis] for axis in axes)
    return dmean / count + (x - mean) * (2 * dvariance / count)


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
    _batch_axes(x, scale=scale, mean=mean, variance=variance)
    require_shape("dy", dy, x.shape)
    x_dtype, scale_dtype = float_dtype(x), float_dtype(scale)
    dy, x, scale, mean, variance = widen(dy, x, scale, mean, variance)
    inverse, centred = lax.rsqrt(variance + epsilon), x - mean
    doffset, dscale = _batch_sums(dy, dy * centred)
    dscale = dscale * inverse
    if training:
        count = x.size // max(x.shape[-1], 1)
        dy = dy - doffset / count - centred * (dscale * inverse / count)
    return cast(dy * (scale * inverse), x_dtype), *cast((dscale, doffset), scale_dtype)


def _batch_norm_backward(
    cotangents: Any, outputs: Any, x: Array, scale: Array, offset: Array, *, epsilon: float
) -> tuple[Array, ...]:
    (dy, *dmoments), (_, mean, variance) = cotangents, outputs
    dy, x, scale = widen(dy, x, scale)
    dx, dscale, doffset = batch_norm_grad(dy, x, scale, mean, variance, epsilon=epsilon)
    return dx + _moments_grad(x, tuple(range(x.ndim - 1)), mean, *dmoments), dscale, doffset


def _batch_norm_forward(
    x: Array, scale: Array, offset: Array, *, epsilon: float
) -> tuple[Array, Array, Array]:
    _batch_axes(x, scale=scale, offset=offset)
    mean, variance = _batch_moments(widen(x, scale, offset)[0])
    return batch_norm_inference(x, scale, offset, mean, variance, epsilon=epsilon), mean, variance


@op(forward=_batch_norm_forward, backward=_batch_norm_backward, saves_output=True, unbatched=[1, 2])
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


def _layer_axes(
    x: Array, begin_norm_axis: int, begin_params_axis: int, **parameters: Array
) -> tuple[tuple[int, ...], ...]:
    """The axes that are normalised, and those that the parameters are shared along."""
    for name, axis in (
        ("begin_norm_axis", begin_norm_axis),
        ("begin_params_axis", begin_params_axis),
    ):
        if not -x.ndim <= axis < x.ndim:
            raise ArgumentError(f"{name}={axis} is out of range for shape {x.shape}")
    for name, array in parameters.items():
        require_shape(name, array, x.shape[begin_params_axis:])
    axes = tuple(range(x.ndim))
    return axes[begin_norm_axis:], axes[:begin_params_axis]


def _shared_sums(shared: tuple[int, ...], *arrays: Array) -> Any:
    """Each array's sum over those leading axes."""
    x = arrays[0]
    if not shared or has_symbolic_size(x) or x.size == 0:
        return [array.sum(shared) for array in arrays]
    sums = channel_sums([array.reshape(*x.shape[: len(shared)], -1) for array in arrays])
    return sums.reshape(len(arrays), *x.shape[len(shared) :])


@kernel(unbatched=[1, 2])
def layer_norm_grad(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
) -> tuple[Array, Array, Array]:
    """The gradients of y for x, the scale and the offset, each in its shape.

    `dy` has x's shape. `mean` and `variance` are those that `layer_norm` returned.
    """
    axes, shared = _layer_axes(x, begin_norm_axis, begin_params_axis, scale=scale)
    require_shape("dy", dy, x.shape)
    x_dtype, scale_dtype = float_dtype(x), float_dtype(scale)
    dy, x, scale, mean, variance = widen(dy, x, scale, mean, variance)
    kept = x.shape[: axes[0]] + (1,) * len(axes)
    inverse = lax.rsqrt(variance.reshape(kept) + epsilon)
    centred = x - mean.reshape(kept)
    scaled = dy * scale
    level, slope = settled([term.mean(axes, keepdims=True) for term in (scaled, scaled * centred)])
    dx = (scaled - level - centred * (slope * inverse * inverse)) * inverse
    dscale, doffset = _shared_sums(shared, dy * centred * inverse, dy)
    return cast(dx, x_dtype), *cast((dscale, doffset), scale_dtype)


def _layer_norm_backward(
    cotangents: Any, outputs: Any, x: Array, scale: Array, offset: Array, **options: Any
) -> tuple[Array, ...]:
    (dy, *dmoments), (_, mean, variance) = cotangents, outputs
    dy, x, scale = widen(dy, x, scale)
    dx, dscale, doffset = layer_norm_grad(dy, x, scale, mean, variance, **options)
    return dx + _moments_grad(x, tuple(range(mean.ndim, x.ndim)), mean, *dmoments), dscale, doffset


@op(backward=_layer_norm_backward, saves_output=True)
def layer_norm(
    x: Array,
    scale: Array,
    offset: Array,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = -1,
    begin_params_axis: int = -1,
) -> tuple[Array, Array, Array]:
    """Normalise x over its axes from `begin_norm_axis` on, then apply `scale` and `offset`.

    Those two span the axes from `begin_params_axis` on. Returns y, and the mean and the biased
    variance without the normalised axes.
    """
    axes, _ = _layer_axes(x, begin_norm_axis, begin_params_axis, scale=scale, offset=offset)
    wide, scale, offset = widen(x, scale, offset)
    mean, variance = settled(_moments(wide, axes))
    y = (wide - mean) * lax.rsqrt(variance + epsilon) * scale + offset
    return y.astype(float_dtype(x)), mean.squeeze(axes), variance.squeeze(axes)
