"""Losses, stable for any logits. Each `NAME_grad(dloss, ...)` is the gradient for the prediction.

A label out of range is an error where its value is known, and gives NaN under `jit`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import (
    require_integers,
    require_same_shape,
    require_shape,
    widen,
    widened,
)
from msjax.ops._op import kernel, op


def _log_softmax(logits: Array) -> Array:
    if logits.ndim < 1:
        raise ArgumentError("logits must have a class axis, got a scalar")
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _weighted(weight: Array, value: Array) -> Array:
    """`weight * value`, where a zero weight silences an infinite value."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


@kernel()
@widened
def softmax_cross_entropy_grad(dloss: Array, logits: Array, targets: Array) -> Array:
    """The gradient for `logits [..., C]` from `dloss [...]`. Targets need not sum to 1."""
    require_same_shape(logits=logits, targets=targets)
    require_shape("dloss", dloss, logits.shape[:-1])
    mass = targets.sum(-1, keepdims=True)
    return (jnp.exp(_log_softmax(logits)) * mass - targets) * dloss[..., None]


def _softmax_backward(dloss: Array, logits: Array, targets: Array) -> tuple[Any, ...]:
    return (
        lambda: softmax_cross_entropy_grad(dloss, logits, targets),
        lambda: -_weighted(dloss[..., None], _log_softmax(*widen(logits))),
    )


@op(backward=_softmax_backward)
@widened
def softmax_cross_entropy(logits: Array, targets: Array) -> Array:
    """`-sum(targets * log_softmax(logits))` over the last axis: `[..., C]` to `[...]`."""
    require_same_shape(logits=logits, targets=targets)
    return -_weighted(targets, _log_softmax(logits)).sum(-1)


def _check_labels(scores: Array, labels: Array, *others: Any, **options: Any) -> None:
    if jnp.ndim(scores) < 1:
        raise ArgumentError("the scores must have a class axis, got a scalar")
    require_shape("labels", labels, scores.shape[:-1])
    require_integers("labels", labels, scores.shape[-1] - 1)


def _one_hot(labels: Array, scores: Array) -> Array:
    """Rows of NaN stand for labels out of range."""
    labels, classes = labels.astype(jnp.int32)[..., None], scores.shape[-1]
    hot = (labels == jnp.arange(classes)).astype(scores.dtype)
    return jnp.where((labels >= 0) & (labels < classes), hot, jnp.nan)


@kernel(check=lambda dloss, *arguments: _check_labels(*arguments))
def sparse_softmax_cross_entropy_grad(dloss: Array, logits: Array, labels: Array) -> Array:
    """The gradient for `logits [..., C]` from `dloss [...]`."""
    return softmax_cross_entropy_grad(dloss, logits, _one_hot(labels, logits))


@op(
    backward=lambda *arguments: (sparse_softmax_cross_entropy_grad(*arguments),),
    check=_check_labels,
)
def sparse_softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """`-log_softmax(logits)[label]` for `logits [..., C]` and integer `labels [...]`."""
    return softmax_cross_entropy.reference(logits, _one_hot(labels, logits))
