"""Loss primitives."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import shaped_as, wide
from msjax.populate.registry import Attributes, register
from msjax.schema import TensorSpec


def _like(model: Array, **arrays: Array) -> list[Array]:
    return [shaped_as(model, name, array).astype(model.dtype) for name, array in arrays.items()]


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


@register("SigmoidCrossEntropyWithLogits", like=[0])
def _sigmoid(logits: Array, targets: Array) -> Array:
    return ops.sigmoid_cross_entropy(logits, *_like(logits, targets=targets))


@register("SigmoidCrossEntropyWithLogitsGrad", like=[0])
def _sigmoid_grad(logits: Array, targets: Array, dloss: Array) -> Array:
    targets, dloss = _like(logits, targets=targets, dloss=dloss)
    return ops.sigmoid_cross_entropy_grad(dloss, logits, targets)


def _beta(attributes: Attributes) -> dict[str, Any]:
    return {"beta": attributes.number("beta", 0)}


@register("SmoothL1Loss", kwargs=_beta, like=[0])
def _smooth_l1(predictions: Array, targets: Array, *, beta: float) -> Array:
    return ops.smooth_l1_loss(predictions, *_like(predictions, targets=targets), beta=beta)


@register("SmoothL1LossGrad", kwargs=_beta, like=[0])
def _smooth_l1_grad(predictions: Array, targets: Array, dloss: Array, *, beta: float) -> Array:
    targets, dloss = _like(predictions, targets=targets, dloss=dloss)
    return ops.smooth_l1_loss_grad(dloss, predictions, targets, beta=beta)


def _reduction(attributes: Attributes) -> dict[str, Any]:
    names = {"REDUCTION_SUM": "sum", "MEAN": "mean", "NONE": "none"}
    return {"reduction": attributes.choice("reduction", names)}


def _cotangent(dloss: Array, terms: Array, reduction: str) -> Array:
    return shaped_as(terms if reduction == "none" else jnp.zeros(()), "dloss", dloss)


def _weights(p: Array, weights: Array | None) -> Array | None:
    if weights is None:
        return None
    return (shaped_as(p, "weights", weights) if weights.ndim else weights).astype(p.dtype)


@register("BinaryCrossEntropy", kwargs=_reduction)
def _bce(p: Array, targets: Array, weights: Array | None = None, *, reduction: str) -> Array:
    (targets,) = _like(p, targets=targets)
    loss = ops.binary_cross_entropy(p, targets, _weights(p, weights), reduction=reduction)
    return loss if reduction == "none" else loss[None]


def _infer_bce_grad(
    p: TensorSpec,
    targets: TensorSpec,
    dloss: TensorSpec,
    weights: TensorSpec | None = None,
    *,
    reduction: str,
) -> None:
    """MindSpore's graph-level rule, which is stricter than the kernel."""
    if p.dtype not in ("float16", "float32"):
        raise ArgumentError(f"x must be float16 or float32, got {p.dtype}")
    others = {"targets": targets} | ({"dloss": dloss, "weights": weights} if weights else {})
    for name, spec in others.items():
        if spec.dtype != p.dtype:
            raise ArgumentError(f"{name} must be {p.dtype} like x, got {spec.dtype}")
        exempt = name == "dloss" or (name == "weights" and spec.shape == ())
        if not exempt and not (spec.may_equal(p) and spec.may_equal(targets)):
            raise ArgumentError(f"{name} must have the shape of x, {p.shape}; got {spec.shape}")


@register("BinaryCrossEntropyGrad", kwargs=_reduction, like=[0], infer=_infer_bce_grad)
def _bce_grad(
    p: Array, targets: Array, dloss: Array, weights: Array | None = None, *, reduction: str
) -> Array:
    (targets,), dloss = _like(p, targets=targets), _cotangent(dloss, p, reduction).astype(p.dtype)
    return ops.binary_cross_entropy_grad(
        dloss, p, targets, _weights(p, weights), reduction=reduction
    )


@register("NLLLoss", kwargs=_reduction, like=[None, None])
def _nll(scores: Array, labels: Array, weights: Array, *, reduction: str) -> tuple[Array, Array]:
    _require_matrix(scores)
    loss = ops.nll_loss(scores, labels, weights, reduction=reduction)
    return loss, wide(weights)[labels].sum().astype(scores.dtype)


@register("NLLLossGrad", kwargs=_reduction, like=[0])
def _nll_grad(
    scores: Array,
    dloss: Array,
    labels: Array,
    weights: Array,
    total_weight: Array,
    *,
    reduction: str,
) -> Array:
    _require_matrix(scores)
    dloss, total = _cotangent(dloss, labels, reduction), total_weight.reshape(())
    return ops.nll_loss_grad(dloss, scores, labels, weights, total, reduction=reduction)
