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
type Variables = Mapping[str, np.ndarray]
type Predict = Callable[[Variables, Sequence[np.ndarray]], Sequence[np.ndarray]]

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
    predict: Predict, variables: Variables, specs: Sequence[TensorSpec], given: Sequence[int | None]
) -> BatchAxes | None:
    """None if no axis keeps the samples apart. `given` has any axes that the user has set."""
    shapes = [spec.shape or () for spec in specs]
    if not shapes or any(min(shape, default=0) < 1 for shape in shapes):
        return None
    for index in range(len(shapes[0])) if given[0] is None else [given[0]]:
        size, axes = shapes[0][index], [Axis(index)]
        for shape, axis in zip(shapes[1:], given[1:], strict=True):
            options = _candidates(shape, size)
            options.sort(key=lambda option: option.position != (index if axis is None else axis))
            axes += options[:1]
        if len(axes) == len(specs):
            found = output_axes(predict, variables, specs, axes, size)
            if None not in found:
                return BatchAxes(size, tuple(axes), tuple(filter(None, found)))
    return None


def output_axes(
    predict: Predict,
    variables: Variables,
    specs: Sequence[TensorSpec],
    axes: Sequence[Axis],
    size: int,
) -> list[Axis | None]:
    """For each output, the axis that keeps apart the `size` samples along the inputs' `axes`."""
    rng = np.random.default_rng(0)
    variables = {name: enlivened(value, rng) for name, value in variables.items()}
    base, other = ([random_input(spec, rng, flip) for spec in specs] for flip in (False, True))
    before = [np.asarray(output) for output in predict(variables, base)]
    allowed = [_candidates(output.shape, size) for output in before]
    for sample in {0, size - 1}:
        mixed = [
            np.where(_is_sample(a.shape, axis, sample), b, a)
            for a, b, axis in zip(base, other, axes, strict=True)
        ]
        for options, old, new in zip(allowed, before, predict(variables, mixed), strict=True):
            changed = ~np.isclose(old, new, rtol=1e-6, atol=0, equal_nan=True)
            options[:] = [o for o in options if _confined(changed, o, sample)]
    return [options[0] if options else None for options in allowed]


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
