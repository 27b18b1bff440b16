"""Suggests why a gradient is wrong, from the pattern of its errors."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from msjax.check.compare import Comparison
from msjax.check.differences import Differences
from msjax.check.oracle import Oracle
from msjax.check.problem import Problem
from msjax.check.report import Finding, Verdict
from msjax.check.tolerance import magnitude, neighbouring, typical, units

_DIFFUSE = (
    "look for a missing term, as at a loop's end, an approximate formula or a lower precision"
)
NO_GRADIENT = "no gradient was returned, as for an unused argument; close over a constant"
UNSHARED = "tied elements each take the whole gradient or none, where they must share it"
IGNORED_COTANGENT = "the cotangent is ignored: the result is the same for every one"


def explain(
    finding: Finding,
    leaf: int,
    comparisons: list[Comparison],
    oracle: Oracle,
    problem: Problem,
    results: list[np.ndarray | None],
) -> Finding:
    """Add a likely cause to a failure, after asking finite differences for a second opinion."""
    if finding.verdict is Verdict.NOT_FINITE:
        return dataclasses.replace(
            finding, cause="the reference has no finite gradient at these arguments, in this dtype"
        )
    if finding.verdict is not Verdict.FAIL:
        return finding
    worst = max(comparisons, key=lambda comparison: comparison.wrong[leaf].sum())
    arrays = [np.array(array, np.float64) for array in problem.arrays]
    differences = Differences(oracle.value, arrays, worst.cotangents, leaf)
    value, _, doubt = differences.at(finding.index)
    got, want, bound = (
        float(field[leaf][finding.index]) for field in (worst.got, worst.want, worst.bounds)
    )
    if abs(value - want) > 2 * bound + 20 * (doubt + abs(value - got)):
        cause = (
            "finite differences side with the kernel against autodiff: the kernel ignores a "
            "stop_gradient or a custom rule in the reference, or that is a mistake there"
        )
        return dataclasses.replace(finding, verdict=Verdict.INCONCLUSIVE, cause=cause)

    terms = differences.terms(finding.index)
    largest = neighbouring(magnitude(worst.want[leaf]), units(arrays[leaf]), np.max)
    causes = itertools.chain(
        [NO_GRADIENT] * (results[0] is None),
        [UNSHARED] * worst.overcounted,
        Evidence(worst, leaf, finding, largest).causes(
            terms, bound + doubt, results, problem.names
        ),
    )
    return dataclasses.replace(finding, cause=next(causes, None))


class Evidence:
    """The comparison may hold a flat sample of the gradient, which shows no places.

    `largest` has, for each element, the largest gradient whose rounding may reach it.
    """

    def __init__(
        self, comparison: Comparison, leaf: int, finding: Finding, largest: np.ndarray
    ) -> None:
        self._comparison, self._finding, self._largest = comparison, finding, largest
        self._got, self._want = comparison.got[leaf], comparison.want[leaf]
        self._bounds, self._wrong = comparison.bounds[leaf], comparison.wrong[leaf]
        self._relative = typical(self._bounds) / (typical(magnitude(self._want)) or 1)

    def causes(
        self, terms: np.ndarray, bound: float, results: list[Any], names: list[str]
    ) -> Iterator[str]:
        """The likeliest first. `terms` add up to the worst element, within `bound`."""
        finding, is_whole = self._finding, self._got.shape == self._finding.shape
        yield from self._of_values(results, names)
        yield from self._of_order() if is_whole else ()
        yield from _lost_terms(terms, finding.got or 0, bound, self._comparison)
        yield from self._of_size(finding.dtype)
        yield from self._of_place(finding.count) if is_whole else ()

    def _is(self, guess: np.ndarray) -> bool:
        """Whether the kernel computed `guess`."""
        if guess.shape != self._got.shape or self._relative > 0.5:  # or any guess would fit
            return False
        allowed = self._bounds + self._relative * abs(guess)
        return bool((abs(self._got - guess) <= allowed).all())

    def _is_within(self, share: float) -> bool:
        size = magnitude(self._want)
        scale = size + np.minimum(typical(size), self._largest)
        return bool((abs(self._got - self._want) <= share * scale).all())

    def _of_values(self, results: list[Any], names: list[str]) -> Iterator[str]:
        got, want = self._got, self._want
        if not np.isfinite(got[self._wrong]).all():
            yield (
                "it is NaN or infinite where the true gradient "
                "is finite: look for 0 / 0 or overflow"
            )
        if not got.any():
            yield "it is zero everywhere: a path to this argument is missing"
        if (size := magnitude(got)).any() and (size[size > 0] < 1e-300).mean() > 0.5:
            yield "its values are denormal: float32 bits may have been read as float64"
        if size.max() > 1e200 and magnitude(want).max() < 1e100:
            yield "its values are absurdly large: C code may have got another dtype than its own"
        if len(results) > 1 and all(np.array_equal(result, results[0]) for result in results):
            yield IGNORED_COTANGENT
        if self._is(-want):
            yield "the sign is flipped"
        factor = best_factor(got, want)
        fits = abs(got - factor * want) <= max(abs(factor), 1) * self._bounds
        if fits.all() and _explains(factor, got, want):
            if got.size > 1:
                yield f"it is off by a constant factor of {factor:.6g}{self._named(factor)}"
            yield (
                f"it is {factor:.6g} times the true value{self._named(factor)}; "
                "with one element, a missing term looks like a factor too"
            )
        offset = np.median(got - want)
        if got.size > 2 and self._wrong.mean() > 0.9 and self._is(want + offset):
            yield f"a constant {offset:.6g} is added: look for a buffer that is not zeroed"
        for name, other in zip(names, self._comparison.want, strict=True):
            if other is not want and self._is(other):
                yield f"it is the gradient for {name}: the results are swapped"

    def _named(self, factor: float) -> str:
        shapes = [self._finding.shape, *(c.shape for c in self._comparison.cotangents)]
        counts = {n for shape in shapes for n in (*shape, int(np.prod(shape))) if n > 2}
        if any(np.isclose(abs(factor), [n, 1 / n], rtol=2e-3).any() for n in counts):
            return ", the size of an axis or an array: a sum and a mean may be mixed up"
        return ""

    def _of_order(self) -> Iterator[str]:
        want, axes = self._want, range(self._want.ndim)
        for order in itertools.islice(itertools.permutations(axes), 1, 24):
            if self._is(want.transpose(order).reshape(want.shape)):
                yield f"it is transposed, with its axes in the order {order}"
        for flipped in (*itertools.combinations(axes, 1), *itertools.combinations(axes, 2)):
            if self._is(np.flip(want, flipped)):
                yield f"it is flipped along the axes {list(flipped)}"
        for axis, shift in itertools.product(axes, (1, -1)):
            if want.shape[axis] > 3 and self._is(np.roll(want, shift, axis)):
                yield f"it is shifted by one along axis {axis}"

    def _of_size(self, dtype: str) -> Iterator[str]:
        share = (abs(self._got - self._want) / self._largest).max()
        if dtype == "float32" and share < 16 * np.finfo(dtype).eps:
            yield (
                f"probably lost digits, as in a total minus a prefix: no error exceeds {share:.0e} "
                "of the largest gradient. If float64 arguments pass, the formula is right"
            )

    def _of_place(self, count: int) -> Iterator[str]:
        """`count` elements were wrong under some cotangent."""
        wrong, got, want = self._wrong, self._got[self._wrong], self._want[self._wrong]
        excess = abs(self._got - self._want) / self._bounds
        if self._relative < 1e-7 and self._is_within(1e-5) and wrong.mean() > 0.3:
            yield "the errors are those of float32: look for a float variable, constant or function"
        if np.median(excess[wrong]) < 3 and (excess[~wrong] > 1 / 3).sum() > wrong.sum() / 2:
            yield f"errors are widespread, and only the largest exceed the tolerance: {_DIFFUSE}"
        factor = best_factor(got, want)
        how = ""
        if not got.any():
            how = ", where it is zero"
        elif (
            got.size > 2
            and _explains(factor, got, want)
            and np.median(abs(want) / self._bounds[wrong]) > 1
            and (abs(got - factor * want) <= (1 + abs(factor)) * self._bounds[wrong]).all()
        ):
            how = f", by a factor of {factor:.4g}"
        if count == 1 < wrong.size:
            how = how or f", by a factor of {factor:.4g}" * bool(np.isfinite(factor))
            yield f"one element alone is wrong{how}: look at its formula, or the indexing there"

        if not want.any():
            yield "it is not zero where the true gradient is: look for a missing mask or branch"

        for rows, where in (wrong.reshape(1, -1), ""), (np.atleast_2d(wrong), " of each row"):
            if tail := _tail(rows):
                yield f"only the last {tail} elements{where} are wrong{how}: a loop's remainder"

        inner = wrong
        for axis, size in enumerate(wrong.shape):
            hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(1))
            for gates, cell in (4, "an LSTM (i, f, g, o)"), (3, "a GRU"):
                block = size // gates
                if (
                    size % gates == 0
                    and len(hit) > max(0.75 * block, 1)
                    and hit[0] // block == hit[-1] // block
                ):
                    yield (
                        f"only block {hit[0] // block + 1} of {gates} along axis {axis} is "
                        f"wrong{how}; in {cell} that would be one gate"
                    )
            if size > 2 and len(hit) == 1:
                place = {0: "the first index, a border,", size - 1: "the last index, a border,"}
                yield f"only {place.get(hit[0], f'index {hit[0]}')} along axis {axis} is wrong{how}"
            margin = min(max(size // 4, 1), 3) * (size > 2)
            inner = inner.take(range(margin, size - margin), axis)
        if not inner.any() and wrong.sum() > 2 * wrong.ndim:
            yield f"only the border is wrong{how}: look at the padding, or a divisor there"
        if (
            magnitude(got - want).max() < 0.02 * np.sqrt(np.mean(magnitude(self._want) ** 2))
            and wrong.mean() > 0.3
            and got.any()
        ):
            yield f"small errors everywhere: {_DIFFUSE}"
        if how and wrong.mean() > 0.9:
            yield f"nearly every element is wrong{how}"
        if how:
            yield f"some elements are wrong{how}: look at a mask or a branch"


def _tail(wrong: np.ndarray) -> int:
    """How many elements at the end of each row are wrong, if a loop over vectors leaves those."""
    size = wrong.shape[-1]
    tails = {size % width for width in (4, 8, 16, 32, 64) if size > 2 * width} - {0, 1}
    return next((n for n in tails if (wrong == (np.arange(size) >= size - n)).all()), 0)


def best_factor(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.sum(got * want) / np.sum(want * want))


def _explains(factor: float, got: np.ndarray, want: np.ndarray) -> bool:
    """Whether the factor accounts for most of the error, and does not just fit a wide tolerance."""
    return bool(np.linalg.norm(got - factor * want) < np.linalg.norm(got - want) / 2)


def _lost_terms(
    terms: np.ndarray, got: float, bound: float, comparison: Comparison
) -> Iterator[str]:
    """Whether the worst element holds only the first or the last of what it should add up."""
    real = terms[abs(terms) > bound]
    parts = [real[0], real[-1]] if len(real) > 1 else []
    first = terms[: comparison.cotangents[0].size].reshape(comparison.cotangents[0].shape)
    for axis in range(first.ndim):
        sums = np.moveaxis(first, axis, 0).reshape(first.shape[axis], -1).sum(1)
        sums = sums[abs(sums) > bound]
        parts += [sums[0], sums[-1]] if len(sums) > 1 else []
    # A loose bound would match one of them by chance.
    if (
        20 * bound < abs(got - terms.sum())
        and got
        and any(abs(got - part) <= bound for part in parts)
    ):
        yield "it holds one contribution of several: overwritten instead of accumulated"
