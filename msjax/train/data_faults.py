"""Looks in the data for the cause of a loss that is huge or not finite, or of a poor accuracy."""

import warnings
from typing import Any

import jax
import numpy as np

from msjax.graph.values import holds_bytes
from msjax.train.batches import Batcher, Share
from msjax.train.metrics import LossKind

HUGE_LOSS, MAX_BYTE = 100, 255
_SAMPLED_IMAGES, _SAMPLED_LABELS = 256, 10_000
_SAMPLES_PER_CLASS = 500  # that a training must have seen before its accuracy tells
_CURES = (
    "standardise the inputs, try another learning rate (most often a lower one), "
    "and check the labels"
)
_REGRESSION_CURE = (
    "the file's loss is one for regression, which learns classes poorly; "
    "train with `Model.fine_tune` and a cross-entropy"
)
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
        or "the data are finite, so lower the learning rate, or standardise each column"
    )


def guessing(
    batcher: Batcher, data: Any, seen: int, accuracy: float, loss_kind: LossKind
) -> str | None:
    """Advice for a training of `seen` samples that does no better than its commonest class."""
    target, is_binary = batcher.inputs[batcher.target], loss_kind == "binary"
    classes = target.classes or (target.shape[-1] if target.spec.dtype.kind == "f" else 0)
    classes = 2 if is_binary else classes
    if classes < 2 or seen < _SAMPLES_PER_CLASS * classes:
        return None
    if batcher.is_stream(data):
        share = 1 / classes
    else:
        labels = batcher.samples(data)[batcher.target]
        labels = labels[:: 1 + len(labels) // _SAMPLED_LABELS]
        share = (
            _commonest_answers(labels, target.shape) if is_binary else _commonest(labels, classes)
        )
    if accuracy >= share + min(0.02, share / 5, (1 - share) / 5):
        return None
    return (
        f"the last epoch's accuracy of {accuracy:.2f} is little or no better than "
        f"always guessing one class ({share:.2f}): "
        f"{_REGRESSION_CURE if loss_kind == 'regression' else _CURES}"
    )


def _commonest(labels: np.ndarray, classes: int) -> float:
    """The share of the commonest class, or 0 for rows that are not of one class each."""
    if labels.shape[-1] == classes and labels.ndim > 2:
        if not np.allclose(labels.sum(-1), 1):
            return 0
        labels = labels.argmax(-1)
    return float(np.unique_counts(labels).counts.max() / labels.size)


def _commonest_answers(labels: np.ndarray, shape: tuple[int, ...]) -> float:
    """The share that is right if each output always says its commoner answer."""
    outputs = shape[-1] if len(shape) > 1 else 1
    if labels.shape[-1] != outputs > 1:  # class indices, which stand for one-hot rows
        labels = labels[..., None] == np.arange(outputs)
    yes = (labels > 0.5).reshape(-1, outputs).mean(0)
    return float(np.maximum(yes, 1 - yes).mean())


def _views(batcher: Batcher, data: Any) -> list[tuple[str | None, np.ndarray]]:
    if batcher.is_stream(data):
        return []
    pairs = zip(batcher.inputs, batcher.samples(data), strict=True)
    return [(each.spec.name, view) for each, view in pairs if view.size and view.dtype.kind == "f"]
