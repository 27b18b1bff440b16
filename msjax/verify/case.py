"""Sample cases for a gradient primitive, and the registry of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from msjax.populate import Result, populate
from msjax.schema import Primitive

type Kernel = Callable[..., Any]


class Case(NamedTuple):
    """One setting of a gradient primitive.

    Attributes:
        primitive: The gradient primitive with its attributes.
        reference: The plain forward, which autodiff differentiates at `args`.
        inputs: From `(cotangent, *args)` to the primitive's inputs in schema order.
        linked: Kwargs that a graph would take over from the forward node.
        gradients: From `(cotangent, *outputs)` to the gradients for `args`, if the primitive's
            outputs are not just those.
    """

    primitive: Primitive
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    inputs: Callable[..., Sequence[Any]]
    linked: dict[str, Any] = {}  # noqa: RUF012
    gradients: Callable[..., Sequence[Any]] = lambda cotangent, *outputs: outputs


class Draw:
    """Random arrays in the dtype under test, random sizes, and the kernel under test."""

    def __init__(self, seed: Sequence[int], dtype: Any, kernel: Kernel | None = None) -> None:
        self.rng, self.dtype, self.kernel = np.random.default_rng(seed), dtype, kernel

    def run(self, primitive: Primitive, inputs: Sequence[Any], **linked: Any) -> Result:
        """Run a primitive by the kernel under test, which is msjax's own unless one was given."""
        op = populate(primitive).with_kwargs(**linked)
        if self.kernel is None:
            return op.run(*inputs, key=jax.random.key(0))
        arrays = [np.array(array) for array in inputs]
        outputs = self.kernel(primitive, *arrays)
        outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
        updates: dict[int, Any] = {position: arrays[position] for position in op.entry.writes}
        return Result(outputs, updates)

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        """An array of `shape`, with mean 0."""
        return np.asarray(self.rng.normal(0, scale, shape), self.dtype)

    def uniform(self, *shape: int, low: float, high: float) -> Any:
        """An array of `shape`, between the bounds."""
        return np.asarray(self.rng.uniform(low, high, shape), self.dtype)

    def whole(self, *shape: int, reach: int = 3) -> Any:
        """Small whole numbers, which tie with each other and sit on kinks."""
        return np.asarray(self.rng.integers(-reach, reach + 1, shape), self.dtype)

    def size(self, low: int, high: int) -> int:
        """A whole number from `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))


type Cases = Callable[[Draw], Iterable[Case]]
CASES: dict[str, Cases] = {}


def cases(name: str) -> Callable[[Cases], Cases]:
    """Register the decorated generator as the cases of a primitive."""

    def add(generator: Cases) -> Cases:
        CASES[name] = generator
        return generator

    return add
