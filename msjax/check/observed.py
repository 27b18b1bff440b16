"""What a backward gives at its arguments and near them, and how much of that is rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from msjax.check.differences import scales
from msjax.check.judge import dense
from msjax.check.problem import Arrays, Problem, copy_with_strides
from msjax.check.tolerance import Precision, magnitude, neighbouring, units

type Backward = Callable[[Problem, Arrays], Sequence[np.ndarray | None]]

SINGLE = float(np.finfo(np.float32).eps)
_FACTORS = 0.57, 0.63, 0.71, 0.77, 0.83, 0.91
_NUDGES, _ZERO_RISE = 6, 16


class Observed:
    """Each list has an entry for each argument. A recorded backward has only one result.

    `largest` has the largest gradient whose rounding may reach each element, and `floor` is the
    most that rounding may leave of any.
    """

    def __init__(
        self,
        problem: Problem,
        backward: Backward,
        cotangents: Arrays,
        results: Sequence[np.ndarray | None],
        precision: Precision,
        rng: np.random.Generator,
        is_recorded: bool,
    ) -> None:
        self.problem, self.cotangents, self.precision = problem, cotangents, precision
        self._backward, self.is_recorded = backward, is_recorded
        self.results = results
        self.gots = [np.asarray(got, np.float64) for got in dense(problem.arrays, results)]
        self.units = list(map(units, problem.arrays))
        self.largest = _largest_beside(self.gots, self.units)
        share = Precision.of([precision.dtype], least=SINGLE).of_terms
        self.floor = share * max(magnitude(got).max(initial=0) for got in self.gots)
        self._scaled = [
            self._run(problem, [np.asarray(c * factor, c.dtype) for c in cotangents])
            for factor in _FACTORS
        ]
        self.noises = self._noises(rng)

    def at(self, leaf: int, index: Any, value: float) -> float:
        """One element's gradient when it has another value, or NaN outside the domain."""
        moved = list(map(copy_with_strides, self.problem.arrays))
        moved[leaf][index] = value
        with suppress(Exception):
            return float(self._run(self.problem.with_arrays(moved), self.cotangents)[leaf][index])
        return np.nan

    def ignores_cotangent(self, leaf: int) -> bool:
        got = self.gots[leaf]
        is_constant = all(np.array_equal(other[leaf], got) for other in self._scaled)
        return is_constant and bool(got.any()) and not self.is_recorded

    def _run(self, problem: Problem, cotangents: Arrays) -> Arrays:
        return dense(self.gots, self._backward(problem, cotangents))

    def _noises(self, rng: np.random.Generator) -> Arrays:
        noises = _rounding(self.gots, self._scaled, self.precision, self.floor)
        if self.is_recorded:  # its rounding cannot be measured
            pairs = zip(noises, self.largest, strict=True)
            return [np.minimum(noise, self.precision.of_inputs * size) for noise, size in pairs]
        for near in _nudged(self.problem, rng):
            with suppress(Exception):  # a nudge may leave the domain
                each = zip(noises, self._run(near, self.cotangents), self.gots, strict=True)
                noises = [np.maximum(noise, magnitude(other - got)) for noise, other, got in each]
        return noises


def _largest_beside(gradients: Arrays, per: Arrays) -> Arrays:
    """For each element, the largest gradient of any argument whose rounding may reach it."""
    sizes, flat = (np.concatenate(each, axis=None) for each in (gradients, per))
    largest = neighbouring(magnitude(sizes), flat, np.max)
    parts = np.split(largest, np.cumsum([gradient.size for gradient in gradients[:-1]], dtype=int))
    return [part.reshape(g.shape) for part, g in zip(parts, gradients, strict=True)]


def _nudged(problem: Problem, rng: np.random.Generator) -> Iterator[Problem]:
    """With arguments that differ in their last bits, which moves a gradient at a tie or a pole."""

    def near(array: np.ndarray) -> np.ndarray:
        epsilon = Precision.of([array.dtype]).epsilon
        shares = epsilon * rng.integers(-2, 3, array.shape)
        # Zeros tie too, as on a black background. They only rise, since a domain may end there.
        risen = _ZERO_RISE * min(epsilon, SINGLE) * scales(array) * rng.random(array.shape)
        copy = copy_with_strides(array)  # or a backward that ignores them would seem noisy
        copy[...] = np.where(array == 0, risen, array * (1 + shares))
        return copy

    for _ in range(_NUDGES):
        yield problem.with_arrays(list(map(near, problem.arrays)))


def _rounding(got: Arrays, scaled: list[Arrays], precision: Precision, limit: float) -> Arrays:
    """The backward's own rounding, which is large where its terms cancel.

    A gradient is linear in the cotangents, so scaling those changes nothing else. The limit
    is for a backward that is not.
    """
    noises = list(map(np.zeros_like, got))
    for factor, others in zip(_FACTORS, scaled, strict=True):
        for noise, each, other in zip(noises, got, others, strict=True):
            np.maximum(noise, magnitude(np.float64(other) / factor - each), out=noise)
    largest = [magnitude(each).max(initial=0) for each in got]
    # In half precision the saved activations are rounded too, and alike in every call.
    saved = precision.epsilon * (precision.dtype.itemsize <= 2)
    return [n.clip(saved * size, limit) for n, size in zip(noises, largest, strict=True)]
