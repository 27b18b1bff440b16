"""Cases for the gradients of activations and of elementwise arithmetic."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from msjax import ops
from msjax.populate.activation import KINDS
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases


def _activation_inputs(kind: str, forward: Any, dy: Any, x: Any) -> tuple[Any, Any]:
    if kind in ("SIGMOID", "TANH"):
        return forward(x), dy
    return dy, forward(x) if kind in ("RELU", "ELU") else x


@cases("ActivationGrad")
def _activations(draw: Draw) -> Iterator[Case]:
    settings: list[tuple[str, dict[str, Any]]] = [
        (kind, {}) for kind in KINDS if kind != "LEAKY_RELU"
    ]
    settings += [("LEAKY_RELU", {"alpha": 0.25}), ("ELU", {"alpha": 1.5})]
    settings += [("GELU", {"approximate": True}), ("HARD_TANH", {"low": -2, "high": 3})]
    for kind, options in settings:
        primitive = Primitive("ActivationGrad", activation_type=kind, alpha=options.get("alpha"))
        linked = {} if "alpha" in options else options
        forward = partial(getattr(ops, KINDS[kind]).reference, **options)
        x = np.stack([draw.normal(5, 13, scale=3), draw.whole(5, 13, reach=7)])
        yield Case(primitive, forward, (x,), partial(_activation_inputs, kind, forward), linked)


@cases("BiasAddGrad")
def _bias(draw: Draw) -> Iterator[Case]:
    for leading in (), (5,), (2, 3, 4):
        x = draw.normal(*leading, draw.size(2, 7))
        reference = partial(ops.bias_add.reference, x)
        yield Case(
            Primitive("BiasAddGrad"), reference, (draw.normal(x.shape[-1]),), lambda dy, bias: (dy,)
        )
