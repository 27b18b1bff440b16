"""Adds a primitive from outside the package."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from msjax.errors import PrimitiveError
from msjax.ops._op import Op
from msjax.populate import REGISTRY, Attributes, register
from msjax.schema import Primitive
from msjax.schema.tables import PRIMITIVE_CODES
from msjax.verify import Case, Draw, cases

_BUILT_IN = frozenset(REGISTRY)


def register_primitive(
    name: str,
    forward: Callable[..., Array],
    backward: Callable[..., tuple[Any, ...]],
    *,
    attributes: Mapping[str, Callable[[Any], Any]] | None = None,
    samples: Sequence[tuple[Sequence[Sequence[int]], Mapping[str, Any]]],
) -> Op[..., Array]:
    """Make `name` and `name + "Grad"` load from files, and have `verify` check the second.

    A name that the schema lacks is the `type` of a `Custom` node, whose attributes are text.
    The gradient node takes `dy` and then the forward's inputs. Returns the differentiable op.
    Registering a name again replaces it, in the models that are loaded from then on.

    Args:
        forward: `forward(*arrays, **attributes)`, in plain JAX, with keyword-only attributes.
        backward: `backward(dy, *arrays, **attributes)`, in JAX too, giving one gradient per array.
        attributes: For each attribute, a function that converts it, such as `float`.
        samples: Pairs of input shapes and attribute values, for `verify`.
    """
    op, parsers, gradient = Op(forward, backward=backward), dict(attributes or {}), f"{name}Grad"
    if _BUILT_IN.intersection((name, gradient)):
        raise PrimitiveError(f"msjax has its own {name} or {gradient}; choose another name")
    if not samples or any(np.ndim(shape) != 1 for shapes, _ in samples for shape in shapes):
        raise PrimitiveError(f"{name} needs samples to be verified on, such as [([(3, 4)], {{}})]")
    for earlier in name, gradient:
        REGISTRY.pop(earlier, None)
    defaults = {n: p.default for n, p in inspect.signature(forward).parameters.items()}

    def kwargs(given: Attributes) -> dict[str, Any]:
        return {key: _parsed(given, key, parse, defaults[key]) for key, parse in parsers.items()}

    def drawn(draw: Draw) -> Iterator[Case]:
        for shapes, values in samples:
            args = tuple(draw.normal(*shape) for shape in shapes)
            reference = partial(op.reference, **kwargs(Attributes(_primitive(gradient, values))))
            yield Case(_primitive(gradient, values), reference, args, lambda *inputs: inputs)

    register(name, kwargs=kwargs)(lambda *arrays, **options: op(*arrays, **options))
    register(gradient, kwargs=kwargs)(
        lambda *arrays, **options: tuple(jax.tree.leaves(backward(*arrays, **options)))
    )
    cases(gradient)(drawn)
    return op


def _parsed(given: Attributes, key: str, parse: Callable[[Any], Any], default: Any) -> Any:
    value = given[key]
    if value is None:
        return given.refuse(key, "must be given") if default is inspect.Parameter.empty else default
    try:
        return parse(value.decode() if isinstance(value, bytes) else value)
    except (ValueError, TypeError) as error:
        given.refuse(key, f"cannot be read: {error}")


def _primitive(name: str, values: Mapping[str, Any]) -> Primitive:
    if name in PRIMITIVE_CODES:
        return Primitive(name, **values)
    return Primitive(
        "Custom", type=name, attr=[{"name": k, "data": str(v).encode()} for k, v in values.items()]
    )
