"""Looks in the data for the cause of a loss that is huge or not finite."""

import warnings
from typing import Any

import jax
import numpy as np

from msjax.graph.values import holds_bytes
from msjax.train.batches import Batcher, Share

HUGE_LOSS, MAX_BYTE = 100, 255
_SAMPLED_IMAGES = 256
_PIXELS = "pixels from 0 to 255; if the model wants 0..1, pass x / 255"


def not_finite(batcher: Batcher, data: Any) -> str | None:
    """Where arrays have NaN or infinity. A stream is not read again."""
    for name, view in _views(batcher, data):
        others = tuple(range(1, view.ndim))
        if (bad := np.flatnonzero(~np.isfinite([view.min(others), view.max(others)]).all(0))).size:
            first = data.numbers[bad[0]] if isinstance(data, Share) else bad[0]
            return (
                f"input {name!r} has NaN or infinity in {bad.size:,} of its samples, "
                f"first in sample {first}"
            )
    return None


def unscaled(batcher: Batcher, data: Any) -> str | None:
    """Which images look like bytes that were only cast to floats."""
    for name, view in _views(batcher, data):
        if view.ndim == 5 and holds_bytes(view[:_SAMPLED_IMAGES]):
            return f"input {name!r} has {_PIXELS}"
    return None


def warn_if_unscaled(symptom: str, data: Any) -> None:
    """For the caller of a `Model` method, whose `data` need not have its targets."""
    images = (leaf for leaf in jax.tree.leaves(data) if getattr(leaf, "ndim", 0) == 4)
    if any(holds_bytes(np.asarray(each[:_SAMPLED_IMAGES])) for each in images):
        warnings.warn(f"{symptom}, and the images have {_PIXELS}", stacklevel=3)


def only_unscaled(batcher: Batcher, data: Any, beside: Any) -> str | None:
    """As `unscaled`, if the other data are known to be scaled."""
    return (
        None if batcher.is_stream(beside) or unscaled(batcher, beside) else unscaled(batcher, data)
    )


def cause_of_divergence(batcher: Batcher, data: Any) -> str:
    if batcher.is_stream(data):
        return "look for NaN in the data, or lower the learning rate"
    return (
        not_finite(batcher, data)
        or unscaled(batcher, data)
        or "the data are finite, so lower the learning rate or scale the data down"
    )


def _views(batcher: Batcher, data: Any) -> list[tuple[str | None, np.ndarray]]:
    if batcher.is_stream(data):
        return []
    pairs = zip(batcher.inputs, batcher.samples(data), strict=True)
    return [(each.spec.name, view) for each, view in pairs if view.size and view.dtype.kind == "f"]
