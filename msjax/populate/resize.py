"""Resize and ResizeGrad."""

from typing import Any

import numpy as np
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import integers
from msjax.populate.registry import Attributes, register
from msjax.schema import TensorSpec

_METHODS = {name: name.lower() for name in ("LINEAR", "NEAREST", "CUBIC")}
_COORDINATES = {name: name.lower() for name in ("ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL")}
_ROUNDINGS = {
    "NORMAL": None,
    "FLOOR": "floor",
    "CEIL": "ceil",
    "ROUND_HALF_UP": "half_up",
    "ROUND_HALF_DOWN": "half_down",
}


def _resize_kwargs(attributes: Attributes) -> dict[str, Any]:
    method = attributes.choice("method", _METHODS)
    # Only a cubic window reaches outside the image far enough for this to matter.
    if attributes["exclude_outside"] and method == "cubic":
        attributes.refuse("exclude_outside", "is not supported with method='CUBIC'")
    return {
        "size": (attributes["new_height"], attributes["new_width"]),
        "method": method,
        "coordinates": attributes.choice("coordinate_transform_mode", _COORDINATES),
        "rounding": attributes.choice("nearest_mode", _ROUNDINGS),
        "cubic_coefficient": attributes["cubic_coeff"],
    }


def _size(x: Array, given: np.ndarray) -> tuple[int, ...]:
    """From sizes or factors, as `[h, w]` or `[n, h, w, c]`, or from one zoom."""
    given, old = given.ravel(), np.array(x.shape[1:3])
    if given.size not in (1, 2, 4):
        raise ArgumentError(f"the size input must have 1, 2 or 4 entries, got {given.size}")
    spatial = given[1:3] if given.size == 4 else given
    if given.dtype.kind == "f":
        return integers(np.floor(spatial * old + 0.5).astype(int))
    return integers(old + (old - 1) * (given - 1) if given.size == 1 else spatial)


# No coordinate mode of the schema samples outside the image, so nothing is extrapolated.
@register("Resize", kwargs=_resize_kwargs, ignores=["format", "extrapolation_value"], static=[1])
def _resize(x: Array, new_size: np.ndarray | None = None, *, size: Any, **options: Any) -> Array:
    return ops.resize(x, size if new_size is None else _size(x, new_size), **options).astype(
        x.dtype
    )


def _gradient_kwargs(attributes: Attributes) -> dict[str, Any]:
    coordinates = "align_corners" if attributes["align_corners"] else "asymmetric"
    return {"method": attributes.choice("method", _METHODS), "coordinates": coordinates}


def _input_shape(dy_shape: tuple[int, ...], like: Any) -> tuple[int, ...]:
    """The shape of `like` if it has rank 4, or else the size that it holds."""
    if len(like.shape) == 4:
        return like.shape
    return dy_shape[0], *integers(np.asarray(like)), dy_shape[3]


def _infer_gradient(dy: TensorSpec, like: TensorSpec, **kwargs: Any) -> tuple[TensorSpec]:
    if like.shape is not None and len(like.shape) == 4:
        return (TensorSpec(like.shape, dy.dtype),)
    size = np.full(2, -1) if like.value is None else like.value
    return (TensorSpec(_input_shape(dy.shape or (-1,) * 4, size), dy.dtype),)


@register("ResizeGrad", kwargs=_gradient_kwargs, static_if_integer=[1], infer=_infer_gradient)
def _resize_grad(dy: Array, like: Any, **options: Any) -> Array:
    return ops.resize_grad(dy, _input_shape(dy.shape, like), **options)
