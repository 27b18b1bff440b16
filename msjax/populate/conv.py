"""Convolution primitives. Files hold filters as `[out, kh, kw, in / groups]`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import edges, finish, fused, integers
from msjax.populate.registry import Attributes, register

# The tensors give the channels, `mode` is always 1, and `pad` repeats `pad_list`.
_DESCRIPTIVE = ("format", "in_channel", "out_channel", "mode", "pad")


def _spatial(attributes: Attributes, name: str) -> tuple[int, ...]:
    """`[h, w]`, or `[1, 1, h, w]` as MindSpore writes it."""
    values = attributes.numbers(name, (2, 4), lowest=1)
    if values[:-2] not in ((), (1, 1)):
        attributes.refuse(name, "must start with 1, 1 when it has four entries")
    return values[-2:]


def _geometry(attributes: Attributes) -> dict[str, Any]:
    same = attributes.choice("pad_mode", {"PAD": False, "VALID": False, "SAME": True})
    pads = attributes["pad_list"] if same else attributes.numbers("pad_list", (0, 4), lowest=0)
    return {
        "kernel_size": attributes.numbers("kernel_size", (0, 2), lowest=1) or None,
        "stride": _spatial(attributes, "stride"),
        "dilation": _spatial(attributes, "dilation"),
        "padding": "same" if same else edges(pads),
        "groups": attributes.number("group", 0),
    }


def _gradient(attributes: Attributes) -> dict[str, Any]:
    attributes.number("group", 1)
    return _geometry(attributes)


def _hwio(shape: Sequence[int], kernel_size: tuple[int, ...] | None) -> tuple[int, ...]:
    if len(shape) != 4:
        raise ArgumentError(f"the filter must have four axes, got shape {tuple(shape)}")
    if kernel_size and tuple(shape[1:3]) != kernel_size:
        raise ArgumentError(f"kernel_size={kernel_size} is not that of the filter {tuple(shape)}")
    return *shape[1:], shape[0]


def _shape(value: np.ndarray, channels_first: bool) -> tuple[int, ...]:
    """A graph sets `channels_first` where the shape tensor's own format says so."""
    shape = integers(value)
    return (shape[0], *shape[2:], shape[1]) if channels_first else shape


def _filter(w: Array, kernel_size: tuple[int, ...] | None) -> Array:
    _hwio(w.shape, kernel_size)
    return w.transpose(1, 2, 3, 0)


@register("Conv2DFusion", kwargs=lambda a: _geometry(a) | fused(a), ignores=_DESCRIPTIVE)
def _conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    kernel_size: Any,
    groups: int,
    activation: str | None,
    **options: Any,
) -> Array:
    y = ops.conv2d(x, _filter(w, kernel_size).astype(x.dtype), groups=groups or len(w), **options)
    return finish(y, activation, bias)


@register("Conv2DBackpropInputFusion", kwargs=_gradient, ignores=_DESCRIPTIVE, static=[2], like=[2])
def _grad_input(
    dy: Array,
    w: Array,
    x_shape: np.ndarray,
    *,
    kernel_size: Any,
    channels_first: bool = False,
    **options: Any,
) -> Array:
    w = _filter(w, kernel_size).astype(dy.dtype)
    return ops.conv2d_grad_input(dy, w, _shape(x_shape, channels_first), **options)


@register(
    "Conv2DBackpropFilterFusion", kwargs=_gradient, ignores=_DESCRIPTIVE, static=[2], like=[2]
)
def _grad_filter(
    dy: Array,
    x: Array,
    w_shape: np.ndarray,
    *,
    kernel_size: Any,
    channels_first: bool = False,
    **options: Any,
) -> Array:
    shape = _hwio(_shape(w_shape, channels_first), kernel_size)
    return ops.conv2d_grad_filter(dy, x.astype(dy.dtype), shape, **options).transpose(3, 0, 1, 2)


def _transposed(attributes: Attributes) -> dict[str, Any]:
    extra = attributes.numbers("output_paddings", (0, 2), lowest=0) or (0, 0)
    return _geometry(attributes) | fused(attributes) | {"output_padding": extra}


@register("Conv2dTransposeFusion", kwargs=_transposed, ignores=_DESCRIPTIVE)
def _conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    kernel_size: Any,
    groups: int,
    activation: str | None,
    **options: Any,
) -> Array:
    w = _filter(w, kernel_size).astype(x.dtype)
    return finish(ops.conv2d_transpose(x, w, groups=groups or 1, **options), activation, bias)


def _transposed_gradient(attributes: Attributes) -> dict[str, Any]:
    return _gradient(attributes) | {"kernel_size": attributes.numbers("kernel_size", [2], lowest=1)}


@register("DeConv2DGradFilter", kwargs=_transposed_gradient, ignores=_DESCRIPTIVE)
def _transpose_grad_filter(dy: Array, x: Array, *, kernel_size: Any, **options: Any) -> Array:
    """The result is laid out like the forward weight, `[in, kh, kw, out / groups]`."""
    shape = *kernel_size, dy.shape[3] // options["groups"], x.shape[3]
    w = jax.ShapeDtypeStruct(shape, x.dtype)
    reached = jax.eval_shape(partial(ops.conv2d_transpose, **options), x, w)
    # The primitive has no output_paddings, so dy's size tells them.
    extra = np.subtract(dy.shape[1:3], reached.shape[1:3]).clip(0)
    dw = ops.conv2d_transpose_grad_filter(dy, x, shape, output_padding=extra, **options)
    return dw.transpose(3, 0, 1, 2)
