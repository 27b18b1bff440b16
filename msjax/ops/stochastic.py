"""Dropout, by the probability of keeping an element, as MindSpore states it."""

import jax
import jax.numpy as jnp
from jax import Array

from msjax.ops._arguments import float_dtype, require_fraction, require_same_shape, widen
from msjax.ops._op import kernel, op


@kernel()
def dropout_grad(dy: Array, mask: Array, *, keep_prob: float) -> Array:
    """`dy * mask / keep_prob`, for the mask of 0 and 1 that `dropout` returned. Elementwise."""
    require_fraction("keep_prob", keep_prob)
    require_same_shape(dy=dy, mask=mask)
    (wide,) = widen(dy)
    return jnp.where((mask != 0) & (keep_prob > 0), wide / (keep_prob or 1), 0).astype(
        float_dtype(dy)
    )


@op(
    backward=lambda cotangents, outputs, x, key, **options: (
        dropout_grad(cotangents[0], outputs[1], **options),
    ),
    saves_output=True,
)
def dropout(x: Array, key: Array, *, keep_prob: float) -> tuple[Array, Array]:
    """Keep each element with `keep_prob`, and scale it up. Returns y and the mask, like x."""
    require_fraction("keep_prob", keep_prob)
    kept = jax.random.bernoulli(key, jnp.float32(keep_prob), x.shape)
    (wide,) = widen(x)
    y = jnp.where(kept, wide * (1 / keep_prob if keep_prob else 0), 0)
    return y.astype(float_dtype(x)), kept.astype(float_dtype(x))
