"""`lax.conv_general_dilated`, on the fast kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.ops._arguments import has_symbolic_size
from msjax.ops._op import kernel
from msjax.ops.conv import conv2d, conv2d_grad_input
from msjax.ops.conv.xla import adjoint_filter


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`lax.conv_general_dilated`, with its arguments, shapes and results.

    Real convolutions in one or two dimensions run on msjax's kernels, and all others on `lax`.
    """
    options: dict[str, Any] = {
        "window_strides": window_strides,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": dimension_numbers,
        "feature_group_count": feature_group_count,
        "precision": precision,
    }
    is_real = jnp.issubdtype(lhs.dtype, jnp.floating) and lhs.dtype == rhs.dtype
    is_plain = (
        batch_group_count == 1
        and out_sharding is None
        and (preferred_element_type is None or preferred_element_type == lhs.dtype)
    )
    if lhs.ndim in (3, 4) and is_real and is_plain and not has_symbolic_size(lhs, rhs):
        return _on_kernels(lhs, rhs, **options)
    return lax.conv_general_dilated(
        lhs,
        rhs,
        **options,
        batch_group_count=batch_group_count,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )


@kernel()
def _on_kernels(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    precision: Any,
) -> Array:
    geometry = (
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
    )
    result, rank = (
        jax.eval_shape(lambda a, b: lax.conv_general_dilated(a, b, *geometry), lhs, rhs),
        lhs.ndim - 2,
    )
    if 0 in (lhs.size, result.size):
        return lax.conv_general_dilated(lhs, rhs, *geometry)

    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    (batch, feature, *space), (out, into, *taps), (y_batch, y_feature, *y_space) = numbers
    x, w = lhs.transpose(batch, *space, feature), rhs.transpose(*taps, into, out)
    spacing, dilation = (tuple(given or (1,) * rank) for given in (lhs_dilation, rhs_dilation))
    if isinstance(padding, str):
        extents = (np.array(w.shape[:rank]) - 1) * dilation + 1
        padding = lax.padtype_to_pads(x.shape[1:-1], extents, window_strides, padding)
    pads, stride = [(int(low), int(high)) for low, high in padding], tuple(window_strides)
    if rank == 1:
        x, w, pads = x[:, None], w[None], [(0, 0), *pads]
        stride, spacing, dilation = (1, *stride), (1, *spacing), (1, *dilation)
    y = _convolve(x, w, pads, stride, spacing, dilation, feature_group_count, precision)
    return (y[:, 0] if rank == 1 else y).transpose(
        np.argsort([y_batch, *y_space, y_feature]).tolist()
    )


def _convolve(
    x: Array,
    w: Array,
    pads: Any,
    stride: Any,
    spacing: Any,
    dilation: Any,
    groups: int,
    precision: Any,
) -> Array:
    options = {"dilation": dilation, "groups": groups, "precision": precision}
    reach = (np.array(w.shape[:2]) - 1) * dilation
    crops = reach[:, None] - pads
    if spacing != (1, 1) and stride == (1, 1) and crops.min() >= 0:
        # This is a transposed convolution, which need not multiply the zeros between the inputs.
        size = (np.array(x.shape[1:3]) - 1) * spacing + 1 + reach - crops.sum(1)
        shape = len(x), *size.tolist(), w.shape[3]
        return conv2d_grad_input(
            x, adjoint_filter(w, groups), shape, stride=spacing, padding=crops.tolist(), **options
        )
    if spacing != (1, 1) or np.min(pads) < 0:
        gaps = [(low, high, step - 1) for (low, high), step in zip(pads, spacing, strict=True)]
        x, pads = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *gaps, (0, 0, 0)]), 0
    return conv2d(x, w, stride=stride, padding=pads, **options)
