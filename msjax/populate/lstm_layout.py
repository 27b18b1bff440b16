"""How LSTM primitives pack their weights and their reserve into flat tensors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from msjax.errors import ArgumentError
from msjax.ops import LSTMWeights

STATE_POSITIONS = {4: (1, 2), 6: (4, 5), 7: (4, 5)}  # of h0 and c0, by the number of inputs


class Layout(NamedTuple):
    """The flat weight of the four-input LSTM."""

    layers: int
    directions: int
    inputs: int
    hidden: int
    outputs: int  # below `hidden` with a projection
    biases: int = 0  # vectors per cell

    def fitted(self, size: int) -> Layout:
        """This layout with the number of biases that the weight's length reveals."""
        for biases in range(3):
            if self._replace(biases=biases).size() == size:
                return self._replace(biases=biases)
        raise ArgumentError(f"a weight of {size} elements does not fit {self} with 0 to 2 biases")

    def size(self) -> int:
        return sum(math.prod(shape) for *_, shape in self._parts())

    def unpack(self, flat: Array) -> list[list[LSTMWeights]]:
        parts = self._parts()
        arrays = split(flat.ravel(), [shape for *_, shape in parts])
        cells: Any = [[{} for _ in range(self.directions)] for _ in range(self.layers)]
        for (layer, direction, name, _), array in zip(parts, arrays, strict=True):
            cells[layer][direction][name] = array
        return [[LSTMWeights(**cell) for cell in layer] for layer in cells]

    def pack(self, grid: Any, dtype: Any) -> Array:
        """Flatten `grid[layer][direction]`, with zeros for a bias that is None."""
        arrays = [
            jnp.zeros(shape) if (array := getattr(grid[layer][direction], name)) is None else array
            for layer, direction, name, shape in self._parts()
        ]
        return join(arrays).astype(dtype)

    def _parts(self) -> list[tuple[int, int, str, tuple[int, ...]]]:
        gates, directions = 4 * self.hidden, range(self.directions)
        # MindSpore groups one layer's matrices by kind, unless it keeps both biases.
        grouped = self.layers == 1 and self.biases < 2
        matrices: list[Any] = []
        for layer in range(self.layers):
            features = self.directions * self.outputs if layer else self.inputs
            kinds = ("w_ih", (gates, features)), ("w_hh", (gates, self.outputs))
            both = [(layer, direction, *kind) for direction in directions for kind in kinds]
            matrices += both[::2] + both[1::2] if grouped else both
            if self.outputs != self.hidden:
                matrices += [(layer, d, "w_hr", (self.outputs, self.hidden)) for d in directions]
        return matrices + [
            (layer, direction, name, (gates,))
            for layer in range(self.layers)
            for direction in directions
            for name in ("b_ih", "b_hh")[: self.biases]
        ]


def join(arrays: Any) -> Array:
    """A pytree as one vector. Within one XLA program, `join` and `split` cancel."""
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(arrays)])


def split(flat: Array, shapes: Iterable[Sequence[int]]) -> list[Array]:
    arrays, start = [], 0
    for shape in shapes:
        arrays.append(flat[start : (start := start + math.prod(shape))].reshape(shape))
    return arrays


def unflatten(flat: Array, model: Any) -> Any:
    """The start of `flat` as a pytree with the structure and shapes of `model`."""
    leaves, tree = jax.tree.flatten(model)
    if flat.size < sum(leaf.size for leaf in leaves):
        raise ArgumentError(f"the reserve of {flat.size} elements is not from msjax's LSTM")
    return jax.tree.unflatten(tree, split(flat.ravel(), [leaf.shape for leaf in leaves]))
