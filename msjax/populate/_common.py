"""Small pieces that several families of entries share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate.registry import Attributes

_FUSED: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "relu": ops.relu,
    "relu6": ops.relu6,
}


def fused(attributes: Attributes) -> dict[str, Any]:
    """The kwarg for an activation that is applied last."""
    kinds = {"NO_ACTIVATION": None, "RELU": "relu", "RELU6": "relu6"}
    return {"activation": attributes.choice("activation_type", kinds)}


def finish(y: Array, activation: str | None, bias: Array | None = None) -> Array:
    """Add the bias, then apply the fused activation."""
    if bias is not None:
        y = ops.bias_add(y, bias.ravel().astype(y.dtype))
    return _FUSED[activation](y).astype(y.dtype)


def wide(x: Array) -> Array:
    """Half precision as float32, to accumulate in; any other dtype as it is."""
    return x.astype(jnp.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x


def integers(value: np.ndarray) -> tuple[int, ...]:
    """The entries of a static input."""
    if value.size and not np.issubdtype(value.dtype, np.integer):
        raise ArgumentError(f"expected integers, got {value.dtype}")
    if value.size > 64:
        raise ArgumentError(f"expected a few sizes or axes, got {value.size} of them")
    return tuple(value.ravel().tolist())


def integer(value: np.ndarray) -> int:
    if value.size != 1:
        raise ArgumentError(f"expected one integer, got shape {value.shape}")
    return integers(value)[0]


def shaped_as(model: Array, name: str, array: Array) -> Array:
    """`array` in the shape of `model`: Lite walks both as flat memory."""
    if array.size != model.size:
        raise ArgumentError(f"{name} {array.shape} must have the size of {model.shape}")
    return jnp.reshape(array, model.shape)


def edges(pads: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """`[top, bottom, left, right]`, or an empty list, as ops take it."""
    return (pads[:2], pads[2:]) if pads else ((0, 0), (0, 0))
