"""Loss primitives."""

import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import shaped_as
from msjax.populate.registry import register


def _require_matrix(logits: Array) -> None:
    if logits.ndim != 2:
        raise ArgumentError(f"the logits must be [batch, classes], got shape {logits.shape}")


@register("SoftmaxCrossEntropyWithLogits", like=[None, 0])
def _softmax(logits: Array, targets: Array) -> tuple[Array, Array]:
    _require_matrix(logits)
    targets = targets.astype(logits.dtype)
    loss = ops.softmax_cross_entropy(logits, targets)
    return loss[:, None], ops.softmax_cross_entropy_grad(jnp.ones_like(loss), logits, targets)


@register("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_softmax(logits: Array, labels: Array, *, is_grad: bool) -> Array:
    _require_matrix(logits)
    labels = shaped_as(logits[:, 0], "labels", labels)
    if is_grad:
        shares = jnp.full(len(logits), 1 / len(logits), logits.dtype)
        return ops.sparse_softmax_cross_entropy_grad(shares, logits, labels)
    return ops.sparse_softmax_cross_entropy(logits, labels).mean(keepdims=True)
