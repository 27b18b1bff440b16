"""A populated primitive: its kernel bound to validated kwargs."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.errors import ArgumentError, MsjaxError, UnsupportedError, located
from msjax.populate import inference
from msjax.populate.registry import REGISTRY, Attributes, Entry, Result
from msjax.schema import Primitive, TensorSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A populated primitive. Called with the inputs in schema order, it gives a tuple."""

    primitive: Primitive
    entry: Entry = dataclasses.field(repr=False)
    kwargs: Mapping[str, Any]

    def __call__(
        self, *inputs: Any, training: bool = True, key: Array | None = None
    ) -> tuple[Array, ...]:
        return self.run(*inputs, training=training, key=key).outputs

    def updates(
        self, *inputs: Any, training: bool = True, key: Array | None = None
    ) -> dict[int, Array]:
        """New values for the inputs that Lite writes in place, by their position."""
        return dict(self.run(*inputs, training=training, key=key).updates)

    def run(self, *inputs: Any, training: bool = True, key: Array | None = None) -> Result:
        """The outputs and the updates together. Dropout draws a fresh `key` if given none."""
        with located(self.primitive.kind):
            self.require_count(len(inputs))
            mode: dict[str, Any] = {}
            if "training" in self.entry.parameters:
                mode["training"] = training
            if "key" in self.entry.parameters:
                mode["key"] = _fresh_key(inputs) if key is None and training else key
            try:
                arrays = [self._array(position, value) for position, value in enumerate(inputs)]
                result = self.entry.kernel(*arrays, **self.kwargs, **mode)
            except MsjaxError:
                raise
            except (TypeError, ValueError, IndexError, ArithmeticError) as error:
                shapes = ", ".join(str(np.shape(value)) for value in inputs)
                cause = str(error).partition("\n")[0]
                raise ArgumentError(f"cannot take inputs of shapes {shapes}: {cause}") from error
        if isinstance(result, Result):
            return result
        return Result(tuple(result) if isinstance(result, tuple | list) else (result,), {})

    def infer(self, *specs: TensorSpec) -> tuple[TensorSpec, ...]:
        """The outputs' shapes and dtypes, with no data. Unknown sizes and ranks carry over."""
        with located(self.primitive.kind):
            self.require_count(len(specs))
            ruled = self.entry.infer(*specs, **self.kwargs) if self.entry.infer else None
        return ruled or inference.infer(self, specs)

    def with_kwargs(self, **kwargs: Any) -> Op:
        """A copy with some of the kernel's kwargs changed."""
        return dataclasses.replace(self, kwargs={**self.kwargs, **kwargs})

    def require_count(self, count: int) -> None:
        """Refuse any number of inputs that the primitive does not take."""
        if not self.entry.accepts(count):
            raise ArgumentError(f"takes the inputs {self.entry.describe_inputs()}; got {count}")

    def _array(self, position: int, value: Any) -> Any:
        value = value if hasattr(value, "dtype") else np.asarray(value)
        if not self.entry.is_static(position, value.dtype):
            return value if isinstance(value, Array) else jnp.asarray(value)
        if isinstance(value, jax.core.Tracer):
            raise ArgumentError(f"input {position} decides a shape, so it cannot be traced")
        return np.asarray(value)


def populate(primitive: Primitive) -> Op:
    """Validate a primitive's attributes, and bind its kernel to them."""
    if primitive.kind not in REGISTRY:
        raise UnsupportedError(f"{primitive.kind} is not supported")
    entry, attributes = REGISTRY[primitive.kind], Attributes(primitive)
    with located(primitive.kind):
        if entry.kwargs:
            kwargs = entry.kwargs(attributes)
        else:
            kwargs = {name: attributes[name] for name in entry.parameters if name in attributes}
        for name in sorted(attributes.unread.difference(entry.ignores)):
            attributes.refuse(name, "is not supported")
    return Op(primitive, entry, kwargs)


def _fresh_key(inputs: tuple[Any, ...]) -> Array | None:
    """None under a transformation, where a key drawn now would repeat in every call."""
    if any(isinstance(value, jax.core.Tracer) for value in inputs):
        return None
    return jax.random.key(secrets.randbits(31))
