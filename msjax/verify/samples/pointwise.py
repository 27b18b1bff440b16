"""Cases for the gradients of activations and of elementwise arithmetic."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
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


@cases("BiasGrad")
def _old_bias(draw: Draw) -> Iterator[Case]:
    for leading in (5,), (2, 3, 4):
        x = draw.normal(*leading, draw.size(2, 7))
        bias = draw.normal(*[1] * len(leading), x.shape[-1])
        yield Case(
            Primitive("BiasGrad", axis=[0]),
            partial(ops.add.reference, x),
            (bias,),
            lambda dy, bias: (dy,),
        )


def _unary(name: str, op: Any, order: str, draw: Draw) -> Iterator[Case]:
    """`order` names the primitive's inputs."""

    def inputs(dy: Any, x: Any) -> list[Any]:
        return [{"dy": dy, "x": x, "y": op.reference(x)}[role] for role in order.split()]

    signed = op in (ops.abs, ops.neg)
    for shape in (draw.size(3, 9),), (2, 3, draw.size(3, 5)):
        x = (
            draw.whole(*shape, reach=2 * len(shape))
            if signed
            else draw.uniform(*shape, low=0.05, high=9)
        )
        yield Case(Primitive(name), op.reference, (x,), inputs)


def _binary(name: str, op: Any, draw: Draw) -> Iterator[Case]:
    chooses = op in (ops.maximum, ops.minimum)
    n, m = draw.size(2, 4), draw.size(5, 7)
    for shapes in ((n, m), (n, m)), ((n, 1), (1, m)), ((m,), (2, n, m)):
        a, b = (draw.whole(*s) if chooses else draw.uniform(*s, low=0.5, high=3) for s in shapes)
        inputs = (lambda dy, a, b: (a, b, dy)) if chooses else (lambda dy, a, b: (dy, a, b))
        yield Case(Primitive(name), op.reference, (a, b), inputs)


for _name, _op, _order in (
    ("AbsGrad", ops.abs, "x dy"),
    ("LogGrad", ops.log, "dy x"),
    ("NegGrad", ops.neg, "dy x"),
    ("RsqrtGrad", ops.rsqrt, "y dy"),
    ("SqrtGrad", ops.sqrt, "y dy"),
):
    cases(_name)(partial(_unary, _name, _op, _order))
for _name in "Add", "Sub", "Mul", "Div", "Maximum", "Minimum":
    cases(f"{_name}Grad")(partial(_binary, f"{_name}Grad", getattr(ops, _name.lower())))


@cases("PowerGrad")
def _power(draw: Draw) -> Iterator[Case]:
    for power, scale, shift in (2.5, 1, 0), (-1.5, 0.5, 2), (3, -2, 1):
        x = draw.uniform(3, draw.size(4, 8), low=0.25, high=3)
        exponent: Any = np.asarray(power, draw.dtype)
        reference = partial(ops.power.reference, exponent=exponent, scale=scale, shift=shift)
        primitive = Primitive("PowerGrad", power=power, scale=scale, shift=shift)
        yield Case(primitive, reference, (x,), lambda dy, x: (dy, x))


@cases("DropoutGrad")
def _dropout(draw: Draw) -> Iterator[Case]:
    for keep_prob in 0.25, 0.75, 1:
        forward = partial(ops.dropout.reference, key=jax.random.key(0), keep_prob=keep_prob)
        yield Case(
            Primitive("DropoutGrad", keep_prob=keep_prob),
            lambda x, f=forward: f(x)[0],
            (draw.normal(6, draw.size(7, 11)),),
            lambda dy, x, f=forward: (dy, f(x)[1]),
        )
