"""Fits a layer's input, with any batch axes and one spatial axis or two, to the ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from msjax.errors import ArgumentError


def spatial(sizes: int | Sequence[int]) -> tuple[int, ...]:
    """As in Flax, a single number is a window in one dimension."""
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    if len(sizes) not in (1, 2):
        raise ArgumentError(f"a window has one or two sizes, got {sizes}")
    return sizes


def planar(value: Any, rank: int, neutral: int) -> Any:
    """An option for `rank` spatial axes as one for two, with `neutral` for an added first axis."""
    if rank == 2 or value is None or isinstance(value, str):
        return value
    return neutral, *([value] if isinstance(value, int) else value)


def require_features(x: Array, name: str, count: int) -> None:
    if x.shape[-1:] != (count,):
        raise ArgumentError(f"the layer has {name}={count}, but x has shape {x.shape}")


def on_images(function: Callable[[Array], Array], x: Array, rank: int) -> Array:
    if x.ndim <= rank:
        raise ArgumentError(
            f"x must have {rank} spatial axes and the channels, got shape {x.shape}"
        )
    batch = x.shape[: -rank - 1]
    y = function(x.reshape(math.prod(batch), *(1,) * (2 - rank), *x.shape[len(batch) :]))
    return y.reshape(*batch, *y.shape[-rank - 1 :])
