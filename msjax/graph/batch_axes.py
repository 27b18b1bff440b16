"""Finds the axis along which each input and prediction holds its samples.

No file says so, and it is not always the first. An axis is the batch axis if changing one
sample along it changes nothing in the other samples' predictions, and that can be tried.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import DataError
from msjax.schema import TensorSpec

type Shape = tuple[int, ...]
_MAX_INDEX = 2  # any table of embeddings has this many rows


class Axis(NamedTuple):
    """A batch axis. `rows` is above 1 where each sample fills several consecutive rows."""

    position: int
    rows: int = 1


class BatchAxes(NamedTuple):
    size: int
    data: tuple[Axis, ...]
    predictions: tuple[Axis, ...]

    def of_target(self, shape: Shape, predictions: Shape) -> Axis:
        """A target follows the prediction where it can, since the loss pairs them."""
        usual = self.predictions[0]
        if shape[: usual.position + 1] == predictions[: usual.position + 1]:
            return usual
        for axis in _candidates(shape, self.size):
            return axis
        raise DataError(f"a target of shape {shape} has no axis for a batch of {self.size}")


def find_batch_axes(
    predict: Callable[[Mapping[str, np.ndarray], Sequence[np.ndarray]], Sequence[np.ndarray]],
    variables: Mapping[str, np.ndarray],
    specs: Sequence[TensorSpec],
    given: Sequence[int | None],
) -> BatchAxes | None:
    """None if no axis keeps the samples apart. `given` has any axes that the user has set."""
    if not specs or any(not spec.shape or min(spec.shape) < 1 for spec in specs):
        return None
    rng = np.random.default_rng(0)
    variables = {name: enlivened(value, rng) for name, value in variables.items()}
    base, other = ([random_input(spec, rng, flip) for spec in specs] for flip in (False, True))
    before = [np.asarray(output) for output in predict(variables, base)]
    first = base[0].shape

    for index in range(len(first)) if given[0] is None else [given[0]]:
        size = first[index]
        axes = [Axis(index)]
        for array, axis in zip(base[1:], given[1:], strict=True):
            options = _candidates(array.shape, size)
            options.sort(key=lambda option: option.position != (index if axis is None else axis))
            axes += options[:1]
        if len(axes) < len(base):
            continue
        allowed = [_candidates(output.shape, size) for output in before]
        for sample in {0, size - 1}:
            mixed = [
                np.where(_is_sample(a.shape, axis, sample), b, a)
                for a, b, axis in zip(base, other, axes, strict=True)
            ]
            for options, old, new in zip(allowed, before, predict(variables, mixed), strict=True):
                changed = ~np.isclose(old, new, rtol=1e-6, atol=0, equal_nan=True)
                options[:] = [o for o in options if _confined(changed, o, sample)]
        if all(allowed):
            return BatchAxes(size, tuple(axes), tuple(options[0] for options in allowed))
    return None


def joined(batches: Array, axis: Axis) -> Array:
    """Batches that are stacked along a first axis, as one batch."""
    stacked = jnp.moveaxis(batches, 0, axis.position)
    return lax.collapse(stacked, axis.position, axis.position + 2)


def _candidates(shape: Shape, size: int) -> list[Axis]:
    fitting = [Axis(i, length // size) for i, length in enumerate(shape) if length % size == 0]
    return sorted(fitting, key=lambda axis: axis.rows > 1)


def _is_sample(shape: Shape, axis: Axis, sample: int) -> np.ndarray:
    rows = np.arange(shape[axis.position]) // axis.rows == sample
    return rows.reshape(-1, *[1] * (len(shape) - axis.position - 1))


def _confined(changed: np.ndarray, axis: Axis, sample: int) -> bool:
    inside = _is_sample(changed.shape, axis, sample)
    return not (changed & ~inside).any()


def random_input(spec: TensorSpec, rng: np.random.Generator, flip: bool = False) -> np.ndarray:
    shape = spec.shape or ()
    if np.issubdtype(spec.dtype, np.floating):
        return rng.uniform(0.1, 1, shape).astype(spec.dtype)
    return ((np.indices(shape).sum(0) + flip) % _MAX_INDEX).astype(spec.dtype)


def enlivened(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A layer that starts at zero would hide what depends on what, so it gets random values."""
    if value.any() or not np.issubdtype(value.dtype, np.floating):
        return value
    return rng.uniform(0.01, 0.1, value.shape).astype(value.dtype)
