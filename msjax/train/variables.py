"""A model's variables as a mapping of NumPy arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from msjax.errors import ArgumentError
from msjax.graph.graph import UnknownVariable
lazy from msjax.train.model import Model


class Variables(Mapping[str, np.ndarray]):
    """Reading gives a read-only copy, which later steps leave alone. Assign to change one."""

    def __init__(self, model: Model) -> None:
        self._model, self._names = model, model.program.graph.variables

    def __getitem__(self, name: str) -> np.ndarray:
        copy = np.array(self._current(name))
        copy.flags.writeable = False  # a write to the copy would be lost without a word
        return copy

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several variables: all of them, or none if one does not fit."""
        changed = {}
        for name, value in values.items():
            old, new = self._current(name), np.asarray(value)
            if new.shape != old.shape and not new.size == old.size == 1:
                raise ArgumentError(f"variable {name!r} has shape {old.shape}, got {new.shape}")
            changed[name] = np.array(new, old.dtype).reshape(old.shape)
        state = self._model.state
        variables = state.variables | self._model.placement.replicate(changed)
        self._model.state = state._replace(variables=variables)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Variables({', '.join(map(repr, self))})"

    def _current(self, name: str) -> jax.Array:
        if name not in self._names:
            raise UnknownVariable.among(self._names, name)
        return self._model.state.variables[name]
