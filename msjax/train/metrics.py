"""Accuracy, for the graphs whose loss says that they classify."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from msjax.graph.batch_axes import Axis


class Accuracy(NamedTuple):
    """With a `threshold` every prediction is a yes or a no; without, the last axis is the class."""

    axis: Axis
    threshold: float | None = None

    def __call__(self, predictions: Array, targets: Array) -> Array:
        """The share of each sample's predictions that are right."""
        if self.threshold is not None:
            right = (predictions > self.threshold) == (targets.reshape(predictions.shape) > 0.5)
        else:
            one_hot = targets.size == predictions.size
            labels = targets.reshape(predictions.shape).argmax(-1) if one_hot else targets
            right = predictions.argmax(-1) == labels.reshape(predictions.shape[:-1])
            right &= ~jnp.isnan(predictions).any(-1)
        right = jnp.moveaxis(right, self.axis.position, 0)
        return right.reshape(len(right) // self.axis.rows, -1).mean(1, dtype=jnp.float32)
