"""Flax's normalisation layers, with centred statistics and hand-written gradients."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from msjax import ops
from msjax.nnx._inputs import require_features


def _operands(layer: Any, x: Array, *statistics: Array) -> tuple[Array, Array, Array]:
    """x in the dtype to compute in, which `statistics` have a say in, the scale and the offset."""
    require_features(x, "num_features", layer.num_features)
    scale, bias = (None if p is None else p[...] for p in (layer.scale, layer.bias))
    x, scale, bias, *_ = layer.promote_dtype((x, scale, bias, *statistics), dtype=layer.dtype)
    ones = jnp.ones(x.shape[-1], x.dtype)
    return x, ones if scale is None else scale, 0 * ones if bias is None else bias


class BatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm`, with its arguments and state. A large mean does not cancel its variance."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("use_fast_variance", False)
        super().__init__(*args, **options)

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if (
            frozen is not False
            or mask is not None
            or self.axis_name
            or self.axis != -1
            or x.ndim < 2
            or jnp.iscomplexobj(x)
        ):
            return super().__call__(x, use_running_average, mask=mask)
        operands = _operands(self, x, self.mean[...], self.var[...])
        y, *moments = ops.batch_norm(*operands, epsilon=self.epsilon)
        for moving, new in zip((self.mean, self.var), lax.stop_gradient(moments), strict=True):
            moving[...] = self.momentum * moving[...] + (1 - self.momentum) * new
        return y


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm`, with its arguments and state. A large mean does not cancel its variance."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("use_fast_variance", False)
        super().__init__(*args, **options)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if (
            mask is not None
            or self.axis_name
            or (self.reduction_axes, self.feature_axes) != (-1, -1)
            or jnp.iscomplexobj(x)
        ):
            return super().__call__(x, mask=mask)
        return ops.layer_norm(*_operands(self, x), epsilon=self.epsilon)[0]
