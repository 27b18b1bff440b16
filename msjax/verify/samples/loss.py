"""Cases for the gradients of the losses."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from msjax import ops
from msjax.populate import populate
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases

_REDUCTIONS = {"NONE": "none", "REDUCTION_SUM": "sum", "MEAN": "mean"}


@cases("SoftmaxCrossEntropyWithLogits")
def _softmax(draw: Draw) -> Iterator[Case]:
    for scale in 1, 30:
        logits = draw.normal(draw.size(2, 6), draw.size(3, 9), scale=scale)
        targets = draw.uniform(*logits.shape, low=0, high=1)
        yield Case(
            Primitive("SoftmaxCrossEntropyWithLogits"),
            partial(ops.softmax_cross_entropy.reference, targets=targets),
            (logits,),
            lambda dloss, logits, targets=targets: (logits, targets),
            gradients=lambda dloss, loss, slopes: (slopes * dloss[:, None],),
        )


@cases("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_softmax(draw: Draw) -> Iterator[Case]:
    for scale in 1, 30:
        logits = draw.normal(draw.size(4, 8), draw.size(3, 9), scale=scale)
        labels = draw.rng.integers(logits.shape[1], size=len(logits), dtype=np.int32)
        yield Case(
            Primitive("SparseSoftmaxCrossEntropyWithLogits", is_grad=True),
            lambda logits, labels=labels: ops.sparse_softmax_cross_entropy.reference(
                logits, labels
            ).mean(),
            (logits,),
            lambda dloss, logits, labels=labels: (logits, labels),
            gradients=lambda dloss, slopes: (slopes * dloss,),
        )


def _paired(primitive: Primitive, reference: Any, x: Any, targets: Any, *weights: Any) -> Case:
    """A loss gradient whose inputs are the prediction, the targets, dloss and any weights."""
    return Case(
        primitive,
        lambda x: reference(x, targets, *weights),
        (x,),
        lambda dloss, x: (x, targets, dloss, *weights),
    )


@cases("SigmoidCrossEntropyWithLogitsGrad")
def _sigmoid(draw: Draw) -> Iterator[Case]:
    past_overflow = draw.normal(2, 3, 4, scale=100)
    for logits in draw.normal(4, draw.size(3, 7), scale=10), draw.whole(2, 3, 4), past_overflow:
        targets = draw.uniform(*logits.shape, low=0, high=1)
        primitive = Primitive("SigmoidCrossEntropyWithLogitsGrad")
        yield _paired(primitive, ops.sigmoid_cross_entropy.reference, logits, targets)


@cases("SmoothL1LossGrad")
def _smooth_l1(draw: Draw) -> Iterator[Case]:
    for beta, values in (0.75, draw.normal), (2, draw.whole), (0, draw.whole):
        shape = 4, draw.size(5, 9)
        reference = partial(ops.smooth_l1_loss.reference, beta=beta)
        yield _paired(
            Primitive("SmoothL1LossGrad", beta=beta), reference, values(*shape), values(*shape)
        )


@cases("BinaryCrossEntropyGrad")
def _binary(draw: Draw) -> Iterator[Case]:
    for name, reduction in _REDUCTIONS.items():
        shape = 3, draw.size(4, 7)
        p, targets, weights = (draw.uniform(*shape, low=0.02, high=0.98) for _ in range(3))
        reference = partial(ops.binary_cross_entropy.reference, reduction=reduction)
        primitive = Primitive("BinaryCrossEntropyGrad", reduction=name)
        yield _paired(primitive, reference, p, targets, *[weights] * (reduction != "sum"))


@cases("NLLLossGrad")
def _nll(draw: Draw) -> Iterator[Case]:
    for name, reduction in _REDUCTIONS.items():
        scores = draw.normal(draw.size(4, 8), draw.size(3, 6))
        labels: Any = draw.rng.integers(scores.shape[1], size=len(scores), dtype=np.int32)
        weights = draw.uniform(scores.shape[1], low=0.5, high=2)
        forward = populate(Primitive("NLLLoss", reduction=name))
        yield Case(
            Primitive("NLLLossGrad", reduction=name),
            partial(ops.nll_loss.reference, labels=labels, weights=weights, reduction=reduction),
            (scores,),
            lambda dloss, x, f=forward, rest=(labels, weights): (x, dloss, *rest, f(x, *rest)[1]),
        )
