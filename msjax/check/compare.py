"""Judges one set of gradients, for one cotangent, against the oracle."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from msjax.check.kinks import Neighbourhood
from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays
from msjax.check.tolerance import NUDGE, Precision, magnitude, tolerances, without_cover

_NEAR_INFINITY = 1e30


@dataclass
class Comparison:
    """Each field after the cotangents has an array for each argument. The last three are masks."""

    cotangents: Arrays
    got: Arrays
    want: Arrays
    bounds: Arrays
    wrong: Arrays
    alternative: Arrays  # not autodiff's value, but as valid
    undefined: Arrays  # autodiff is not finite, and nothing nearby settles it
    overcounted: bool = False  # each share of a tie is in range, but they do not add up


def compare(
    oracle: Oracle,
    arrays: Arrays,
    cotangents: Arrays,
    got: Arrays,
    precision: Precision,
    rng: np.random.Generator,
    settled: Collection[int] = (),
) -> Comparison:
    """The leaves in `settled` have failed already, and are spared the dear search for excuses."""
    want = oracle.gradient(arrays, cotangents)
    got = [want[leaf] if leaf in settled else gradient for leaf, gradient in enumerate(got)]
    largest = precision.largest
    # Overflowing where the true value is past the dtype's range is the right answer.
    got = [
        np.where((abs(w) > largest) & (g * w == np.inf), w, g)
        for g, w in zip(got, want, strict=True)
    ]
    for bounds, drifts in tolerances(oracle, arrays, cotangents, want, precision, rng):  # noqa: B007
        if not _any(_beyond(got, want, bounds)):
            break
    bounds = without_cover(oracle, arrays, cotangents, got, want, bounds, precision, rng)
    differs = _beyond(got, want, bounds)

    # Autodiff can be wrong at single points, so agreeing with it there is not enough.
    near = Neighbourhood(oracle, arrays, cotangents, bounds, NUDGE)
    near.visit([rng.uniform(-1, 1, array.shape) for array in arrays])
    doubtful = [
        mask & np.isfinite(w) & ~jump & seen
        for mask, w, jump, seen in zip(
            near.outside(want), want, near.jumps(), near.seen(), strict=True
        )
    ]
    nothing = [np.zeros(array.shape, bool) for array in arrays]
    if not _any(differs) and not _any(doubtful):
        return Comparison(cotangents, got, want, bounds, nothing, nothing, nothing)

    wrong = near.explore(got, list(map(np.logical_or, differs, doubtful, strict=True)), rng)
    wrong = [w & (d | ~jump) for w, d, jump in zip(wrong, differs, near.jumps(), strict=True)]
    at_kinks = [d & ~w & jump for d, w, jump in zip(differs, wrong, near.jumps(), strict=True)]
    if _any(at_kinks):
        wrong = [w | (k & s) for w, k, s in zip(wrong, at_kinks, near.steep(), strict=True)]
    overcounted = _any(at_kinks) and not _any(wrong) and not near.shares_add_up(got)
    # Where all points nearby agree against autodiff, the function is smooth and they are right.
    smooth = [d & ~jump for d, jump in zip(doubtful, near.jumps(), strict=True)]
    limits = list(map(np.where, smooth, near.middle(), want, strict=True))
    if overcounted:
        wrong = at_kinks
    elif _any(wrong):
        # Rounding may have carried the kernel across a kink that the exact values just miss.
        # Infinities tie too, which only finite values in their place can show.
        finite = [np.where(np.isinf(a), np.copysign(_NEAR_INFINITY, a), a) for a in arrays]
        rounded = Neighbourhood(
            oracle,
            finite,
            cotangents,
            bounds,
            precision.of_inputs,
            drifts=drifts,
            reach=2**-10,
        )
        left = rounded.explore(got, wrong, rng)
        if not _any(list(map(np.isinf, arrays))) or rounded.shares_add_up(got):
            wrong = [
                w & (o | ~d | ~j)
                for w, o, d, j in zip(wrong, left, differs, rounded.jumps(), strict=True)
            ]

    # Once the true gradient is past the dtype's range, the overflow may spread.
    overflows = _any([magnitude(w) > largest for w in want])
    undefined = [
        mask & (~np.isfinite(w) | (overflows & ~np.isfinite(g)))
        for mask, g, w in zip(wrong, got, want, strict=True)
    ]
    alternative = [d & ~w & ~s for d, w, s in zip(differs, wrong, smooth, strict=True)]
    wrong = [w & ~u for w, u in zip(wrong, undefined, strict=True)]
    return Comparison(cotangents, got, limits, bounds, wrong, alternative, undefined, overcounted)


def _beyond(got: Arrays, want: Arrays, bounds: Arrays) -> Arrays:
    return [~(abs(g - w) <= b) for g, w, b in zip(got, want, bounds, strict=True)]


def _any(masks: Arrays) -> bool:
    return any(mask.any() for mask in masks)
