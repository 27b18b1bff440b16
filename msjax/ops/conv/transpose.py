"""Transposed convolution: the input gradient of a convolution, used as a forward op."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import require_rank, require_shape
from msjax.ops._op import kernel, op
from msjax.ops._window import Padding, Size, pad_spatial, pads, pair
from msjax.ops.conv import conv2d, conv2d_grad_filter, conv2d_grad_input


def _adjoint(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    stride: Size,
    padding: Padding,
    output_padding: Size,
    dilation: Size,
    groups: int,
    precision: lax.PrecisionLike,
) -> tuple[tuple[int, ...], list[tuple[int, int]], dict[str, Any]]:
    """The convolution that this op is the adjoint of: its input shape and its options.

    Also the rows and columns to append as zeros, where that convolution would not reach.
    """
    require_rank("x", x_shape, "batch, height, width, channels")
    require_rank("w", w_shape, "height, width, out / groups, in")
    if x_shape[3] != w_shape[3]:
        raise ArgumentError(f"x {tuple(x_shape)} and w {tuple(w_shape)} must end in the same size")
    sizes, edges, tails = [], [], []
    for size, taps, step, gap, edge, extra in zip(
        x_shape[1:3],
        w_shape[:2],
        pair("stride", stride),
        pair("dilation", dilation),
        pads(padding),
        pair("output_padding", output_padding, lowest=0),
        strict=True,
    ):
        full = (size - 1) * step + (taps - 1) * gap + 1
        out = (size * step if edge is None else full - sum(edge)) + extra
        before = max(full - out, 0) // 2 if edge is None else edge[0]
        if min(out, full - before) < 1:
            raise ArgumentError(f"padding {padding} leaves nothing of an axis of {full}")
        reached = min(out, full - before)
        sizes.append(reached)
        edges.append((before, full - before - reached))
        tails.append((0, out - reached))
    options = {"stride": stride, "padding": edges, "dilation": dilation, "groups": groups}
    return (x_shape[0], *sizes, w_shape[2] * groups), tails, options | {"precision": precision}


def _crop(dy: Array, shape: Sequence[int], tails: list[tuple[int, int]]) -> Array:
    height, width = (size + tail for size, (_, tail) in zip(shape[1:3], tails, strict=True))
    require_shape("dy", dy, (shape[0], height, width, shape[3]))
    return dy[:, : shape[1], : shape[2]]


def _forward(x: Array, w: Array, **options: Any) -> Array:
    shape, tails, adjoint = _adjoint(x.shape, w.shape, **options)
    return pad_spatial(conv2d_grad_input(x, w, shape, **adjoint), tails)


def _backward(dy: Array, x: Array, w: Array, **options: Any) -> tuple[Any, ...]:
    shape, tails, adjoint = _adjoint(x.shape, w.shape, **options)
    return (
        lambda: conv2d(_crop(dy, shape, tails), w, **adjoint),
        lambda: conv2d_transpose_grad_filter(dy, x, w.shape, **options),
    )


@op(forward=_forward, backward=_backward)
def conv2d_transpose(
    x: Array,
    w: Array,
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The adjoint of `conv2d` with the same `w [kh, kw, O / groups, I]`, for `x [N, H, W, I]`.

    An axis grows to `(size - 1) * stride + (kernel - 1) * dilation + 1`, less its padding,
    or to `size * stride` with "same". `output_padding` adds to the bottom and the right.
    """
    shape, tails, adjoint = _adjoint(
        x.shape, w.shape, stride, padding, output_padding, dilation, groups, precision
    )
    return pad_spatial(conv2d_grad_input.reference(x, w, shape, **adjoint), tails)


@kernel(static=["w_shape"], unbatched=[0])
def conv2d_transpose_grad_filter(
    dy: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The gradient of `conv2d_transpose` for w, of shape `w_shape`, from `dy [N, Ho, Wo, O]`."""
    shape, tails, adjoint = _adjoint(
        x.shape, w_shape, stride, padding, output_padding, dilation, groups, precision
    )
    return conv2d_grad_filter(x, _crop(dy, shape, tails), w_shape, **adjoint)
