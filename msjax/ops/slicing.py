"""Strided slices with TensorFlow's five masks. Bit k of a mask refers to entry k."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import require_shape
from msjax.ops._op import kernel, op


def _plan(
    shape: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> tuple[list[range], list[int]]:
    """The positions taken along each axis of x, and the shape of the result."""
    if not len(begin) == len(end) == len(strides) or 0 in strides:
        raise ArgumentError(
            f"begin, end and nonzero strides must pair up, got {begin}, {end}, {strides}"
        )
    index: list[Any] = []
    for k, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if ellipsis_mask >> k & 1:
            index.append(...)
        elif new_axis_mask >> k & 1:
            index.append(None)
        elif shrink_axis_mask >> k & 1:
            index.append(0 if begin_mask >> k & 1 else start)
        else:
            index.append(
                slice(
                    None if begin_mask >> k & 1 else start,
                    None if end_mask >> k & 1 else stop,
                    step,
                )
            )
    try:
        result = np.broadcast_to(False, shape)[tuple(index)].shape
    except IndexError as error:
        raise ArgumentError(f"cannot slice shape {tuple(shape)}: {error}") from None

    taken = [entry for entry in index if entry is not None]
    at = taken.index(...) if ... in taken else len(taken)
    taken[at : at + 1] = [slice(None)] * (len(shape) - len(taken) + (... in taken))
    picks = (range(size)[entry] for size, entry in zip(shape, taken, strict=True))
    return [range(p, p + 1) if isinstance(p, int) else p for p in picks], list(result)


@kernel(static=["x_shape", "begin", "end", "strides"])
def strided_slice_grad(
    dy: Array,
    x_shape: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    """Zeros of `x_shape`, with `dy` at the positions that `strided_slice` takes."""
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    picks, shape = _plan(x_shape, begin, end, strides, *masks)
    require_shape("dy", dy, shape)
    if dy.size == 0:
        return jnp.zeros_like(dy, shape=x_shape)
    backwards = [axis for axis, pick in enumerate(picks) if pick.step < 0]
    dy = lax.rev(dy.reshape([len(pick) for pick in picks]), backwards)
    gaps = [
        (min(p[0], p[-1]), size - 1 - max(p[0], p[-1]), (abs(p.step) - 1) * (len(p) > 1))
        for size, p in zip(x_shape, picks, strict=True)
    ]
    return lax.pad(dy, np.zeros((), dy.dtype), gaps)


def _backward(dy: Array, x: Array, *bounds: Any, **masks: Any) -> tuple[Array]:
    return (strided_slice_grad(dy, x.shape, *bounds, **masks),)


@op(backward=_backward, static=["begin", "end", "strides"])
def strided_slice(
    x: Array,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    """`x[begin[0]:end[0]:strides[0], ...]`, by Python's rules.

    A bit of `begin_mask` or `end_mask` leaves that bound out. One of the other masks makes its
    entry an ellipsis, a new axis, or the single index `begin[k]`.
    """
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    picks, shape = _plan(x.shape, begin, end, strides, *masks)
    slices = (
        slice(p.start, None if p.stop < 0 else p.stop, p.step) if p else slice(0) for p in picks
    )
    return jnp.asarray(x)[tuple(slices)].reshape(shape)
