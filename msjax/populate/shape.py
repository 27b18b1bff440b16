"""Primitives that rearrange a tensor without computing on it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.populate._common import integer, integers
from msjax.populate.registry import Attributes, register
from msjax.schema import TensorSpec
from msjax.schema.records import dtype_of

_MAX_PARTS = 10_000


def _infer_reshape(x: TensorSpec, shape: TensorSpec) -> tuple[TensorSpec] | None:
    """Unknown sizes may be anything that makes the reshape work, which no probe would find."""
    if shape.value is None or (x.shape is not None and -1 not in x.shape):
        return None
    sizes = zip(integers(shape.value), (*(x.shape or ()), *[-1] * shape.value.size), strict=False)
    return (TensorSpec([size or own for size, own in sizes], x.dtype),)


@register("Reshape", static=[1], infer=_infer_reshape, like=[1])
def _reshape(x: Array, shape: np.ndarray) -> Array:
    """A size of 0 copies the input's."""
    sizes = enumerate(integers(shape))
    return x.reshape([x.shape[axis] if size == 0 and x.size else size for axis, size in sizes])


@register("Transpose", static=[1])
def _transpose(x: Array, permutation: np.ndarray) -> Array:
    # Where its shape inference gives up, the converter leaves layout changes on any tensor.
    if x.ndim != 4 and integers(permutation) in ((0, 2, 3, 1), (0, 3, 1, 2)):
        return x
    return x.transpose(integers(permutation))


@register("Flatten")
def _flatten(x: Array, *, axis: int) -> Array:
    if not -x.ndim <= axis <= x.ndim:
        raise ArgumentError(f"axis={axis} is out of range for shape {x.shape}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("ExpandDims", static=[1])
def _expand_dims(x: Array, axis: np.ndarray) -> Array:
    return jnp.expand_dims(x, integer(axis))


@register("TileFusion", static=[1])
def _tile(x: Array, multiples: np.ndarray, *, dims: tuple[int, ...] | None) -> Array:
    """Unlike in NumPy, a short list of multiples applies to the leading axes."""
    counts = integers(multiples)
    repeats = [1] * max(x.ndim, len(counts))
    for axis, count in zip(dims or range(len(counts)), counts, strict=True):
        repeats[axis] = count
    return jnp.tile(x, repeats)


@register("FlattenGrad", static=[1], like=[1])
def _flatten_grad(dy: Array, shape: np.ndarray) -> Array:
    return dy.reshape(integers(shape))


def _infer_squeeze(x: TensorSpec, *axes: TensorSpec, axis: Any) -> tuple[TensorSpec] | None:
    """Without axes, an unknown size may or may not be dropped."""
    return (TensorSpec(None, x.dtype),) if not axes and not axis and -1 in (x.shape or ()) else None


@register("Squeeze", static=[1], infer=_infer_squeeze)
def _squeeze(x: Array, axes: np.ndarray | None = None, *, axis: tuple[int, ...] | None) -> Array:
    return jnp.squeeze(x, (axis if axes is None else integers(axes)) or None)


@register("Unsqueeze")
def _unsqueeze(x: Array, *, axis: tuple[int, ...] | None) -> Array:
    return jnp.expand_dims(x, axis or ())


@register("BroadcastTo", static=[1])
def _broadcast_to(
    x: Array, sizes: np.ndarray | None = None, *, shape: tuple[int, ...] | None
) -> Array:
    """A size of -1 copies the input's, and so does 1."""
    target = (shape or ()) if sizes is None else integers(sizes)
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, [1 if n == -1 else n for n in target]))


@register("Shape", dtype="int32")
def _shape(x: Array) -> np.ndarray:
    return np.array(x.shape, np.int32)


@register("Fill", static=[1], like=[1])
def _fill(value: Array, shape: np.ndarray) -> Array:
    return jnp.broadcast_to(value.reshape(()), integers(shape))


def _infer_cast(x: TensorSpec, code: TensorSpec) -> tuple[TensorSpec]:
    if code.value is None:
        raise ArgumentError("the dtype code needs a value")
    return (TensorSpec(x.shape, dtype_of(integer(code.value)), format=x.format),)


@register("Cast", static=[1], infer=_infer_cast)
def _cast(x: Array, code: np.ndarray) -> Array:
    return x.astype(jax.dtypes.canonicalize_dtype(dtype_of(integer(code))))


register("Concat")(lambda *parts, axis: jnp.concatenate(parts, axis))
register("Stack")(lambda *parts, axis: jnp.stack(parts, axis))
register("ReverseV2", like=[0])(lambda x, *, axis: jnp.flip(x, axis or ()))


def _infer_unstack(x: TensorSpec, *, axis: int) -> None:
    if x.shape is None or -1 in x.shape[axis:][:1]:
        raise ArgumentError(f"the number of outputs is the size of axis {axis}, which is unknown")


@register("Unstack", infer=_infer_unstack)
def _unstack(x: Array, *, axis: int) -> tuple[Array, ...]:
    if x.shape[axis] > _MAX_PARTS:
        raise ArgumentError(f"cannot make {x.shape[axis]} outputs; the limit is {_MAX_PARTS}")
    return jnp.unstack(x, axis=axis)


def _split_kwargs(attributes: Attributes) -> dict[str, Any]:
    count = attributes.number("output_num", 1, _MAX_PARTS)
    sizes = attributes.numbers("size_splits", (0, count), lowest=-1)
    return {"axis": attributes["axis"], "count": count, "sizes": sizes}


def _infer_split(x: TensorSpec, *, count: int, **kwargs: Any) -> tuple[TensorSpec, ...] | None:
    axis, sizes = kwargs["axis"], kwargs["sizes"] or (-1,) * count
    if x.shape is None:
        return (x,) * count
    if not -len(x.shape) <= axis < len(x.shape) or x.shape[axis] != -1:
        return None
    axis %= len(x.shape)
    return tuple(TensorSpec((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in sizes)


@register("Split", kwargs=_split_kwargs, infer=_infer_split)
def _split(x: Array, *, axis: int, count: int, sizes: tuple[int, ...]) -> Sequence[Array]:
    """A size of -1 takes what the others leave."""
    if not sizes:
        return jnp.split(x, count, axis)
    rest = x.shape[axis] - sum(sizes) - 1
    return lax.split(x, [rest if size == -1 else size for size in sizes], axis % x.ndim)


def _pad_kwargs(attributes: Attributes) -> dict[str, Any]:
    modes = {name: name.lower() for name in ("CONSTANT", "REFLECT", "SYMMETRIC")}
    return {"mode": attributes.choice("padding_mode", modes), "fill": attributes["constant_value"]}


# The attribute `paddings` repeats the second input.
@register("PadFusion", kwargs=_pad_kwargs, ignores=["paddings"], static=[1])
def _pad(
    x: Array, paddings: np.ndarray, value: Array | None = None, *, mode: str, fill: float
) -> Array:
    pads = np.reshape(integers(paddings), (x.ndim, 2))
    if mode == "constant":
        return jnp.pad(
            x,
            pads,
            constant_values=jnp.asarray(fill if value is None else value.reshape(())).astype(
                x.dtype
            ),
        )
    if (pads.max(1) > np.subtract(x.shape, mode == "reflect")).any():
        raise ArgumentError(f"paddings {pads.tolist()} reach past the far edge of {x.shape}")
    return jnp.pad(x, pads, mode)


def _block_kwargs(attributes: Attributes) -> dict[str, Any]:
    return {"block": attributes.number("block_size", 1)}


@register(
    "DepthToSpace",
    kwargs=lambda a: (
        _block_kwargs(a)
        | {"channel_major": a.choice("mode", {None: False, "DCR": False, "CRD": True})}
    ),
    ignores=["format"],
)
def _depth_to_space(x: Array, *, block: int, channel_major: bool) -> Array:
    batch, height, width, _ = x.shape
    if channel_major:
        cells = x.reshape(batch, height, width, -1, block, block).transpose(0, 1, 4, 2, 5, 3)
    else:
        cells = x.reshape(batch, height, width, block, block, -1).transpose(0, 1, 3, 2, 4, 5)
    return cells.reshape(batch, height * block, width * block, -1)


@register("SpaceToDepth", kwargs=_block_kwargs, ignores=["format"])
def _space_to_depth(x: Array, *, block: int) -> Array:
    batch, height, width, channels = x.shape
    cells = x.reshape(batch, height // block, block, width // block, block, channels)
    return cells.transpose(0, 1, 3, 2, 4, 5).reshape(batch, height // block, width // block, -1)
