"""Accuracy, for the graphs that classify, and how measures are printed."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from msjax.graph.batch_axes import Axis

# Under a binary loss, the accuracy counts a yes or a no for each element.
type LossKind = Literal["classes", "binary", "regression"]


def shown(measures: Mapping[str, float]) -> str:
    return "  ".join(f"{n} {v:.4{'f' if abs(v) < 1e6 else 'e'}}" for n, v in measures.items())


def channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """NCHW as NHWC. The converter does that to a file's inputs, but not to its predictions."""
    return (shape[0], *shape[2:], shape[1]) if len(shape) == 4 else shape


class Accuracy(NamedTuple):
    """With a `threshold` every prediction is a yes or a no; without, the last axis is the class."""

    axis: Axis
    threshold: float | None = None
    only_one_hot: bool = False  # for a loss that may be a regression's: NaN for other targets
    channels_first: bool = False  # the predictions are NCHW, and the targets NHWC or NHW

    def __call__(self, predictions: Array, targets: Array) -> Array:
        """The share of each sample's predictions that are right."""
        predictions = jnp.moveaxis(predictions, 1, -1) if self.channels_first else predictions
        if self.threshold is not None:
            right = (predictions > self.threshold) == (targets.reshape(predictions.shape) > 0.5)
            # A target in the middle, such as a grey pixel, is neither a yes nor a no.
            right = jnp.where((abs(targets - 0.5) < 0.25).any(), jnp.nan, right)
        else:
            one_hot = targets.size == predictions.size
            labels = targets.reshape(predictions.shape).argmax(-1) if one_hot else targets
            right = predictions.argmax(-1) == labels.reshape(predictions.shape[:-1])
            right &= ~jnp.isnan(predictions).any(-1)
            # A label that the loss ignores leaves no accuracy to report.
            ignored = (labels < 0) | (labels >= predictions.shape[-1])
            right = jnp.where(ignored.any(), jnp.nan, right)
        right = jnp.moveaxis(right, self.axis.position, 0)
        shares = right.reshape(len(right) // self.axis.rows, -1).mean(1, dtype=jnp.float32)
        if not self.only_one_hot:
            return shares
        is_one_hot = (targets * (1 - targets) == 0).all() & (targets.sum(-1) == 1).all()
        return jnp.where(is_one_hot, shares, jnp.nan)
