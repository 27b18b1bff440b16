"""Cases for the gradients of the losses."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from msjax import ops
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases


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
