"""Losses, stable for any logits. Each `NAME_grad(dloss, ...)` is the gradient for the prediction.

A label out of range is an error where its value is known, and gives NaN under `jit`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import (
    float_dtype,
    require_choice,
    require_integers,
    require_same_shape,
    require_shape,
    widen,
    widened,
)
from msjax.ops._op import kernel, op
from msjax.ops._pointwise import weighted

_REDUCTIONS = ("none", "sum", "mean")
_LOG_FLOOR = 1e-12


def _log_softmax(logits: Array) -> Array:
    if logits.ndim < 1:
        raise ArgumentError("logits must have a class axis, got a scalar")
    shifted = logits - lax.stop_gradient(logits.max(-1, keepdims=True))
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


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
        lambda: -weighted(dloss[..., None], _log_softmax(*widen(logits))),
    )


@op(backward=_softmax_backward)
@widened
def softmax_cross_entropy(logits: Array, targets: Array) -> Array:
    """`-sum(targets * log_softmax(logits))` over the last axis: `[..., C]` to `[...]`."""
    if logits.ndim and jnp.shape(targets) == logits.shape[:-1]:
        raise ArgumentError("targets has no class axis; use sparse_softmax_cross_entropy")
    require_same_shape(logits=logits, targets=targets)
    return -weighted(targets, _log_softmax(logits)).sum(-1)


def _check_labels(scores: Array, labels: Array, *others: Any, **options: Any) -> None:
    if jnp.ndim(scores) < 1:
        raise ArgumentError("the scores must have a class axis, got a scalar")
    if jnp.shape(labels) == scores.shape and scores.shape[-1] > 1:
        raise ArgumentError("labels takes class indices; for rows, use softmax_cross_entropy")
    require_shape("labels", labels, scores.shape[:-1])
    require_integers("labels", labels, scores.shape[-1] - 1)


def _one_hot(labels: Array, scores: Array, dloss: Any = 1) -> Array:
    """Rows of NaN stand for labels out of range, unless a `dloss` of 0 has masked them out."""
    masked = jnp.expand_dims(dloss == 0, -1) if jnp.shape(dloss) == labels.shape else False
    labels, classes = labels.astype(jnp.int32)[..., None], scores.shape[-1]
    hot = (labels == jnp.arange(classes)).astype(scores.dtype)
    return jnp.where(masked | ((labels >= 0) & (labels < classes)), hot, jnp.nan)


@kernel(check=lambda dloss, *arguments: _check_labels(*arguments))
def sparse_softmax_cross_entropy_grad(dloss: Array, logits: Array, labels: Array) -> Array:
    """The gradient for `logits [..., C]` from `dloss [...]`."""
    return softmax_cross_entropy_grad(dloss, logits, _one_hot(labels, logits, dloss))


@op(
    backward=lambda *arguments: (sparse_softmax_cross_entropy_grad(*arguments),),
    check=_check_labels,
)
def sparse_softmax_cross_entropy(logits: Array, labels: Array) -> Array:
    """`-log_softmax(logits)[label]` for `logits [..., C]` and integer `labels [...]`."""
    return softmax_cross_entropy.reference(logits, _one_hot(labels, logits))


def _reduced(losses: Array, reduction: str, count: Any) -> Array:
    require_choice("reduction", reduction, _REDUCTIONS)
    return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)


def _unreduced(dloss: Array, shape: tuple[int, ...], reduction: str, count: Any) -> Array:
    """The cotangent of each term of `_reduced`."""
    require_choice("reduction", reduction, _REDUCTIONS)
    require_shape("dloss", dloss, shape if reduction == "none" else ())
    return jnp.broadcast_to(dloss / (count if reduction == "mean" else 1), shape)


def _nll_terms(
    log_probabilities: Array, labels: Array, weights: Array | None, dloss: Any = 1
) -> tuple[Array, ...]:
    """The scores, the one-hot labels, and those scaled by their classes' weights."""
    wide, weights = widen(log_probabilities, weights)
    hot = _one_hot(labels, wide, dloss)
    if weights is not None:
        require_shape("weights", weights, wide.shape[-1:])
    return wide, hot, hot if weights is None else hot * weights


@kernel(check=lambda dloss, *arguments, **options: _check_labels(*arguments))
def nll_loss_grad(
    dloss: Array,
    log_probabilities: Array,
    labels: Array,
    weights: Array | None = None,
    total_weight: Array | None = None,
    *,
    reduction: str = "mean",
) -> Array:
    """The gradient for `log_probabilities [..., C]`. A mean is over `total_weight`, if given."""
    _, _, picked = _nll_terms(log_probabilities, labels, weights, dloss)
    total = picked.sum() if total_weight is None else total_weight
    shares = _unreduced(dloss.astype(picked.dtype), labels.shape, reduction, total)
    return (-picked * shares[..., None]).astype(float_dtype(log_probabilities))


def _nll_backward(
    dloss: Array, scores: Array, labels: Array, weights: Any, *, reduction: str
) -> tuple[Any, ...]:
    def for_weights() -> Array:
        wide, hot, picked = _nll_terms(scores, labels, weights, dloss)
        if reduction == "mean":  # the weights are in the divisor too
            wide = wide + nll_loss(wide, labels, weights)
        shares = _unreduced(dloss, labels.shape, reduction, picked.sum())
        return -(weighted(hot, wide) * shares[..., None]).sum(range(labels.ndim))

    return (
        lambda: nll_loss_grad(dloss, scores, labels, weights, reduction=reduction),
        None,
        for_weights,
    )


@op(backward=_nll_backward, check=_check_labels)
def nll_loss(
    log_probabilities: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    reduction: str = "mean",
) -> Array:
    """`-weights[label] * log_probabilities[label]`, for scores `[..., C]` and `labels [...]`.

    `reduction` is "none", "sum", or "mean", which divides by the sum of the labels' weights.
    """
    wide, _, picked = _nll_terms(log_probabilities, labels, weights)
    losses = -weighted(picked, wide).sum(-1)
    return _reduced(losses, reduction, picked.sum()).astype(float_dtype(log_probabilities))


@kernel()
@widened
def sigmoid_cross_entropy_grad(dloss: Array, logits: Array, targets: Array) -> Array:
    """`(sigmoid(logits) - targets) * dloss`, for three arrays of one shape."""
    require_same_shape(logits=logits, targets=targets, dloss=dloss)
    return ((1 - targets) * lax.logistic(logits) - targets * lax.logistic(-logits)) * dloss


@op(
    backward=lambda dloss, z, t: (
        sigmoid_cross_entropy_grad(dloss, z, t),
        lambda: -weighted(dloss, z),
    )
)
@widened
def sigmoid_cross_entropy(logits: Array, targets: Array) -> Array:
    """The binary cross-entropy of `sigmoid(logits)`, elementwise."""
    require_same_shape(logits=logits, targets=targets)
    return weighted(targets, jax.nn.softplus(-logits)) + weighted(
        1 - targets, jax.nn.softplus(logits)
    )


def _logs(p: Array) -> tuple[Array, Array]:
    # The `where` keeps XLA from folding the floor into the 1, where it would vanish.
    return jnp.log(p + _LOG_FLOOR), jnp.log(jnp.where(p == 1, 0, 1 - p) + _LOG_FLOOR)


def _bce_terms(p: Array, targets: Array) -> Array:
    require_same_shape(probabilities=p, targets=targets)
    yes, no = _logs(p)
    return -(targets * yes + (1 - targets) * no)


def _scaled(values: Array, weights: Array | None) -> Array:
    if weights is not None and weights.ndim:
        require_shape("weights", weights, values.shape)
    return values if weights is None else values * weights


@kernel()
@widened
def binary_cross_entropy_grad(
    dloss: Array,
    probabilities: Array,
    targets: Array,
    weights: Array | None = None,
    *,
    reduction: str = "mean",
) -> Array:
    """The gradient for the probabilities p. Its divisor `p * (1 - p)` is at least 1e-12."""
    require_same_shape(probabilities=probabilities, targets=targets)
    slopes = (probabilities - targets) / jnp.maximum(
        probabilities * (1 - probabilities), _LOG_FLOOR
    )
    return _scaled(slopes, weights) * _unreduced(dloss, targets.shape, reduction, targets.size)


def _bce_backward(
    dloss: Array, p: Array, targets: Array, weights: Any, *, reduction: str
) -> tuple[Any, ...]:
    dloss, p, targets, weights = widen(dloss, p, targets, weights)
    shares = _unreduced(dloss, p.shape, reduction, p.size)
    return (
        lambda: binary_cross_entropy_grad(dloss, p, targets, weights, reduction=reduction),
        lambda: _scaled(-jnp.subtract(*_logs(p)), weights) * shares,
        lambda: (_bce_terms(p, targets) * shares).sum(() if weights.ndim else None),
    )


@op(backward=_bce_backward)
@widened
def binary_cross_entropy(
    probabilities: Array, targets: Array, weights: Array | None = None, *, reduction: str = "mean"
) -> Array:
    """`-weights * (t * log(p + 1e-12) + (1 - t) * log(1 - p + 1e-12))`, for arrays of one shape.

    `reduction` is "none", "sum", or "mean", which divides by the number of elements.
    """
    return _reduced(_scaled(_bce_terms(probabilities, targets), weights), reduction, targets.size)


def _difference(predictions: Array, targets: Array, beta: float) -> Array:
    require_same_shape(predictions=predictions, targets=targets)
    if not beta >= 0:
        raise ArgumentError(f"beta must be at least 0, got {beta}")
    return predictions - targets


@kernel()
@widened
def smooth_l1_loss_grad(
    dloss: Array, predictions: Array, targets: Array, *, beta: float = 1.0
) -> Array:
    """`clip((predictions - targets) / beta, -1, 1) * dloss`, for three arrays of one shape."""
    require_same_shape(predictions=predictions, dloss=dloss)
    difference = _difference(predictions, targets, beta)
    return (jnp.clip(difference / beta, -1, 1) if beta else jnp.sign(difference)) * dloss


def _smooth_l1_backward(*arguments: Array, beta: float) -> tuple[Array, Array]:
    gradient = smooth_l1_loss_grad(*arguments, beta=beta)
    return gradient, -gradient


@op(backward=_smooth_l1_backward)
@widened
def smooth_l1_loss(predictions: Array, targets: Array, *, beta: float = 1.0) -> Array:
    """Elementwise, for the difference d: `d**2 / (2 * beta)` within beta, else `|d| - beta / 2`."""
    difference = _difference(predictions, targets, beta)
    distance = jnp.sign(difference) * difference
    near = jnp.where(distance < beta, difference, 0)
    return jnp.where(distance < beta, near * near / (2 * beta or 1), distance - beta / 2)
