"""Convolution layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array, lax

from msjax import ops
from msjax.errors import ArgumentError
from msjax.nnx._inputs import on_images, planar, require_features, spatial

# A transposed filter has its inputs last.
_LECUN_TRANSPOSED = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)


class Conv(nnx.Conv):
    """`nnx.Conv`, with its arguments and state, on msjax's kernels."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("conv_general_dilated", ops.conv_general_dilated)
        super().__init__(*args, **options)


class ConvTranspose(nnx.Module):
    """The adjoint of a convolution with the same options, on `[..., *spatial, in_features]`.

    The kernel is `[*kernel_size, out_features / groups, in_features]`, as for Flax's
    `transpose_kernel=True`. Sizes are those of `ops.conv2d_transpose`: padding crops the output.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: Any = "SAME",
        output_padding: int | Sequence[int] = 0,
        kernel_dilation: int | Sequence[int] = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Any = _LECUN_TRANSPOSED,
        bias_init: Any = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        groups, self.kernel_size, self.dtype = feature_group_count, spatial(kernel_size), dtype
        if in_features % groups or out_features % groups:
            raise ArgumentError(
                f"{groups} groups must divide {in_features} and {out_features} features"
            )
        shape = *self.kernel_size, out_features // groups, in_features
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.data(
            nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype)) if use_bias else None
        )
        self.strides = 1 if strides is None else strides
        self.padding, self.output_padding = padding, output_padding
        self.kernel_dilation, self.feature_group_count, self.precision = (
            kernel_dilation,
            groups,
            precision,
        )

    def __call__(self, x: Array) -> Array:
        require_features(x, "in_features", self.kernel.shape[-1])
        rank, bias = len(self.kernel_size), None if self.bias is None else self.bias[...]
        x, kernel, bias = promote_dtype((x, self.kernel[...], bias), dtype=self.dtype)
        convolve = partial(
            ops.conv2d_transpose,
            w=kernel if rank == 2 else kernel[None],
            stride=planar(self.strides, rank, 1),
            padding=planar(self.padding, rank, 0),
            output_padding=planar(self.output_padding, rank, 0),
            dilation=planar(self.kernel_dilation, rank, 1),
            groups=self.feature_group_count,
            precision=self.precision,
        )
        y = on_images(convolve, x, rank)
        return y if bias is None else y + bias
