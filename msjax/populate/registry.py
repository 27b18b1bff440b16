"""The table of supported primitives. Everything else about a primitive follows from its entry."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax import Array

from msjax.errors import PrimitiveError
from msjax.schema import Primitive, TensorSpec


class Result(NamedTuple):
    """The schema's outputs, and new values for the inputs that Lite writes in place."""

    outputs: tuple[Array, ...]
    updates: Mapping[int, Array]


class Attributes:
    """A primitive's attributes. It notes which ones are read, so that none is silently dropped."""

    def __init__(self, primitive: Primitive) -> None:
        self._values, self.unread = primitive.attributes, set(primitive.explicit())
        if primitive.name == "Custom":  # its attributes are named byte strings
            self._values = {
                each["name"]: bytes(each["data"] or b"") for each in primitive["attr"] or ()
            }
            self.unread = set(map(str, self._values))

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return self._values.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def refuse(self, name: str, reason: str) -> NoReturn:
        """Raise an error that names the attribute and its value."""
        raise PrimitiveError(f"{name}={self[name]!r} {reason}")

    def choice(self, name: str, choices: Mapping[Any, Any]) -> Any:
        """What `choices` maps the attribute to."""
        if self[name] not in choices:
            self.refuse(name, f"is not one of {', '.join(map(str, choices))}")
        return choices[self[name]]

    def number(self, name: str, lowest: float, highest: float = math.inf) -> Any:
        """The attribute, which must lie in `[lowest, highest]`."""
        if not lowest <= self[name] <= highest:
            self.refuse(name, f"must lie in [{lowest}, {highest}]")
        return self[name]

    def numbers(
        self, name: str, lengths: Collection[int], lowest: int, highest: int = 2**31 - 1
    ) -> tuple[int, ...]:
        """The attribute, a list with one of these lengths and with entries in range."""
        values = self[name] or ()
        if len(values) not in lengths:
            self.refuse(name, f"must have {' or '.join(map(str, lengths))} entries")
        if not all(lowest <= value <= highest for value in values):
            self.refuse(name, f"must have entries in [{lowest}, {highest}]")
        return values


@dataclass(frozen=True)
class Entry:
    """How one schema primitive runs.

    Attributes:
        kernel: Takes the inputs in schema order and the kwargs, plus `training` and `key` if it
            names them. Returns an array, a tuple of them, or a `Result`.
        kwargs: Validates the attributes and gives the kernel's kwargs. By default, each
            attribute that the kernel names is passed as it is.
        ignores: Attributes that say nothing about the result.
        static: Positions of inputs whose values decide a shape. They arrive as NumPy arrays.
        static_if_integer: Positions that are static only when they hold integers.
        writes: Positions of inputs that the primitive updates in place.
        like: For each output, the input whose shape it has (or whose value, if static), or None.
            Inference consults it only where it cannot run the kernel abstractly.
        dtype: The outputs' dtype in that case, or the position of the input that has it.
        infer: Checks or replaces inference, for rules that are stricter than the kernel.
    """

    kernel: Callable[..., Any]
    kwargs: Callable[[Attributes], dict[str, Any]] | None = None
    ignores: Collection[str] = ()
    static: Collection[int] = ()
    static_if_integer: Collection[int] = ()
    writes: Sequence[int] = ()
    like: Sequence[int | None] = (None,)
    dtype: str | int = 0
    infer: Callable[..., tuple[TensorSpec, ...] | None] | None = None

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.kernel).parameters

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind < p.KEYWORD_ONLY]

    def is_static(self, position: int, dtype: Any) -> bool:
        if position in self.static_if_integer:
            return np.issubdtype(dtype, np.integer)
        return position in self.static

    def accepts(self, count: int) -> bool:
        """Whether the kernel takes this many inputs."""
        if any(p.kind is p.VAR_POSITIONAL for p in self.inputs):
            return count >= len(self.inputs)
        return sum(p.default is p.empty for p in self.inputs) <= count <= len(self.inputs)

    def describe_inputs(self) -> str:
        return ", ".join(
            f"{p.name}..."
            if p.kind is p.VAR_POSITIONAL
            else p.name
            if p.default is p.empty
            else f"[{p.name}]"
            for p in self.inputs
        )


REGISTRY: dict[str, Entry] = {}


def register[F: Callable[..., Any]](name: str, **fields: Any) -> Callable[[F], F]:
    """Register the decorated kernel for a primitive. `fields` are those of `Entry`."""

    def add(kernel: F) -> F:
        if name in REGISTRY:
            raise PrimitiveError(f"{name} is already registered")
        REGISTRY[name] = Entry(kernel, **fields)
        return kernel

    return add
