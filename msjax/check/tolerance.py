"""How far a correct kernel may be from the true gradient, element by element.

The bound is a multiple of the dtype's rounding error times the size of what was rounded. It
starts from the gradient itself, and looks harder at the problem only if that is not met.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays

NUDGE = 2.0**-32  # far below float32's resolution, and far above float64's
_SAMPLES = 4
_LIKE_UNITS = 64  # arguments this far apart in size may still be of one kind
_ORACLE_NOISE = 2.0**-40  # against a float64 kernel, the oracle is no better than the kernel


class Precision(NamedTuple):
    """Relative errors that rounding in one dtype explains."""

    dtype: np.dtype
    epsilon: float
    of_terms: float  # of the terms that an element is the sum of
    of_neighbours: float  # of a typical element, since algorithms such as Winograd's mix them
    of_inputs: float  # of each input, and of each intermediate that is as good as one
    tiny: float  # what may be flushed to zero
    largest: float

    @classmethod
    def of(cls, dtypes: Sequence[Any], least: float = _ORACLE_NOISE) -> Precision:
        """That of the coarsest of these dtypes, beside an oracle that rounds by `least`."""
        limits = max((jnp.finfo(dtype) for dtype in dtypes), key=lambda info: info.eps)
        epsilon = max(float(limits.eps), least)
        if limits.bits <= 16:  # sums are expected in float32, so only their results are rounded
            tiny = limits.smallest_subnormal * 4 if limits.nexp < 8 else limits.smallest_normal
            factors = 4, 2, 2
        else:  # admits a plain running sum of a million terms, and is still 16 times below 0.1%
            tiny, factors = limits.smallest_normal, (512, 64, 8)
        terms, neighbours, inputs = (factor * epsilon for factor in factors)
        return cls(limits.dtype, epsilon, terms, neighbours, inputs, float(tiny), float(limits.max))


def magnitude(array: np.ndarray) -> np.ndarray:
    """Absolute values, with 0 for what is not finite."""
    return np.where(np.isfinite(array), np.abs(array), 0)


def length(vector: np.ndarray) -> float:
    """The Euclidean norm. BLAS would wake its threads, which is slow on a busy machine."""
    return np.float64(np.einsum("i,i", vector, vector)) ** 0.5


def typical(sizes: np.ndarray) -> float:
    """The median of the sizes that are not zero."""
    sample = sizes.ravel()[:: 1 + 2 * (sizes.size // 20_000)]
    sample = sample[sample > 0] if sample.any() else sizes[sizes > 0]
    return float(np.median(sample)) if sample.size else 0.0


def units(array: np.ndarray) -> np.ndarray:
    """The size of each element. A zero counts as a typical one."""
    sizes = magnitude(np.asarray(array, np.float64))
    return np.where(sizes, sizes, typical(sizes) or 1)


def neighbouring(
    sizes: np.ndarray, per: np.ndarray, statistic: Callable[[np.ndarray], float] = typical
) -> np.ndarray:
    """A statistic of slopes, as each element may feel it. They are `per` those `units`.

    Among unlike parameters, a tiny one's huge slope says nothing of a large one's rounding.
    """
    return np.minimum(statistic(sizes), _LIKE_UNITS * statistic(sizes * per) / per)


def tolerances(
    oracle: Oracle,
    arrays: Arrays,
    cotangents: Arrays,
    want: Arrays,
    precision: Precision,
    rng: np.random.Generator,
) -> Iterator[tuple[Arrays, Arrays]]:
    """Bounds for each gradient, each at least as wide, and dearer, than the one before.

    With each comes its smooth part. The reference's own rounding may hold part of a kink's jump.
    """

    def bound(size: np.ndarray, unit: np.ndarray) -> np.ndarray:
        return precision.of_terms * size + (
            precision.of_neighbours * neighbouring(size, unit) + precision.tiny
        )

    sizes, per = list(map(magnitude, want)), list(map(units, arrays))
    bounds = list(map(bound, sizes, per, strict=True))
    yield bounds, bounds

    # Terms that cancel under this cotangent add up under others with the same magnitudes.
    flipped = [oracle.gradient(arrays, _flipped(cotangents, rng)) for _ in range(_SAMPLES)]
    sizes = list(map(np.maximum, sizes, _root_mean_square(flipped), strict=True))
    slopes = _root_mean_square(
        [_sensitivity(oracle, arrays, cotangents, rng) for _ in range(_SAMPLES)]
    )
    bounds = [
        bound(size, unit) + precision.of_inputs * np.maximum(slope, neighbouring(slope, unit))
        for size, slope, unit in zip(sizes, slopes, per, strict=True)
    ]
    yield bounds, bounds

    # A saturated function's slope is a small difference of large values, as in 1 - tanh(x)**2.
    # Nearer the origin the gradient shows how large those values are.
    shrunk = [
        oracle.gradient([a * factor for a in arrays], cotangents) for factor in (1 / 4, 1 / 64)
    ]
    widest = []
    for index, rounded in enumerate(oracle.rounded_gradient(cotangents)):
        noise = 4 * magnitude(rounded - want[index])
        nearer = [s[index] for s in shrunk] + [_alone_shrunk(oracle, arrays, cotangents, index)]
        unsaturated = precision.of_inputs * np.max(list(map(magnitude, nearer)), axis=0)
        ceiling = max(precision.of_inputs * sizes[index].max(initial=0), noise.max(initial=0))
        noise = np.maximum(_below_jumps(noise, sizes[index]), neighbouring(noise, per[index]))
        widest.append(bounds[index] + noise + np.minimum(unsaturated, ceiling))
    yield widest, bounds

    terms = _inner_terms(oracle, arrays, cotangents, precision, rng)
    # An element that cancels entirely is made of terms as inexact as the other elements are.
    cancels = [abs(w) < _ORACLE_NOISE * t for w, t in zip(want, terms, strict=True)]
    shares = (typical(magnitude(b / s)[~c]) for b, s, c in zip(bounds, sizes, cancels, strict=True))
    inexact = min(max(precision.of_terms, *shares), 1 / 16)
    widest = [
        np.maximum(b, np.where(c, inexact, precision.of_inputs) * t)
        for b, c, t in zip(widest, cancels, terms, strict=True)
    ]
    yield widest, bounds


def _inner_terms(
    oracle: Oracle,
    arrays: Arrays,
    cotangents: Arrays,
    precision: Precision,
    rng: np.random.Generator,
) -> Arrays:
    """The change in the gradient per relative change in the terms of all sums, kinks aside."""
    growth = 1 / 8 if precision.dtype.itemsize > 2 else 0

    def slope(cotangents: Arrays) -> Arrays:
        seed = int(rng.integers(2**32))
        return _slopes(
            lambda k: oracle.jittered_gradient(arrays, cotangents, k * NUDGE, growth, seed)
        )

    # Another algorithm may compute a sum twice, so one that happens to be small is no guide.
    flipped = [_flipped(cotangents, rng) for _ in range(2 * _SAMPLES)]
    return _root_mean_square(list(map(slope, [cotangents] * _SAMPLES + flipped)))


def _alone_shrunk(oracle: Oracle, arrays: Arrays, cotangents: Arrays, leaf: int) -> np.ndarray:
    """A leaf's gradient with that leaf near 0. In a layer, the other leaves are factors of it."""
    shrunk = [array / 64 if index == leaf else array for index, array in enumerate(arrays)]
    return oracle.gradient(shrunk, cotangents)[leaf]


def _below_jumps(noise: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Where rounding crosses a kink, its effect is the jump, which is no licence for more."""
    return np.minimum(noise, np.maximum(size, typical(size)) / 2)


def _flipped(cotangents: Arrays, rng: np.random.Generator) -> Arrays:
    return [c * _signs(c, rng) for c in cotangents]


def _nudged(arrays: Arrays, rng: np.random.Generator) -> Arrays:
    return [array * (1 + NUDGE * rng.uniform(-1, 1, array.shape)) for array in arrays]


def _signs(like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 2, like.shape, np.int8) * 2.0 - 1


def _sensitivity(
    oracle: Oracle, arrays: Arrays, cotangents: Arrays, rng: np.random.Generator
) -> Arrays:
    """The change in the gradient per relative change in the arguments."""
    steps = [
        magnitude(a) * _signs(a, rng) * rng.uniform(0.75, 1.25, a.shape) * NUDGE for a in arrays
    ]
    pairs = list(zip(arrays, steps, strict=True))
    return _slopes(lambda k: oracle.gradient([a + k * step for a, step in pairs], cotangents))


def _slopes(gradient_after: Callable[[int], Arrays]) -> Arrays:
    """The change per nudge. All points lie to one side, so a kink at the start does not count."""
    near, far = gradient_after(1), gradient_after(2)
    changes = [abs(b - a) for a, b in zip(near, far, strict=True)]
    jumps = [change > 2**-10 * abs(b) for change, b in zip(changes, far, strict=True)]
    if any(jump.any() for jump in jumps):  # a kink lies in one interval, and a slope in both
        triples = zip(changes, far, gradient_after(3), strict=True)
        later = [np.fmin(change, abs(c - b)) for change, b, c in triples]
        changes = list(map(np.where, jumps, later, changes, strict=True))
    return [change / NUDGE for change in changes]


def _root_mean_square(samples: list[Arrays]) -> Arrays:
    return [
        np.asarray(np.sqrt(sum(magnitude(sample) ** 2 for sample in leaf) / len(leaf)))
        for leaf in zip(*samples, strict=True)
    ]


def without_cover(
    oracle: Oracle,
    arrays: Arrays,
    cotangents: Arrays,
    got: Arrays,
    want: Arrays,
    bounds: Arrays,
    precision: Precision,
    rng: np.random.Generator,
) -> Arrays:
    """Tighten the bounds of tiny elements that are all off by one factor, which rounding is not.

    They would hide under the allowance for their larger neighbours' rounding.
    """
    tightened = list(bounds)
    for leaf, (g, w) in enumerate(zip(got, want, strict=True)):
        own = precision.of_terms * abs(w) + precision.tiny
        hidden = (
            (abs(g - w) > 8 * own)
            & (abs(w) < precision.epsilon**0.5 * typical(magnitude(w)))
            & (abs(w) > own)
        )
        if hidden.sum() < _SAMPLES:
            continue
        ratio = np.median(g[hidden] / w[hidden])
        alike = hidden & (abs(g - ratio * w) <= own * max(abs(ratio), 1))
        if alike.sum() < max(_SAMPLES, hidden.sum() / 2):
            continue
        # Saturation and cancellation also make tiny values, and those may rightly be far off.
        nearer = np.maximum(
            abs(oracle.gradient([a / 64 for a in arrays], cotangents)[leaf]),
            abs(_alone_shrunk(oracle, arrays, cotangents, leaf)),
        )
        alike &= nearer <= 64 * abs(w)
        for _ in range(_SAMPLES):
            # The oracle's own noise comes in whole units, so it cannot follow a factor of e.
            shaken = oracle.gradient(
                _nudged(arrays, rng), _nudged([np.e * c for c in cotangents], rng)
            )
            slope = abs(shaken[leaf] / np.e - w) / NUDGE
            alike &= (slope <= 256 * abs(w)) & (abs(g - w) > 8 * precision.of_inputs * slope)
        if alike.sum() >= max(_SAMPLES, hidden.sum() / 2):
            tightened[leaf] = np.where(alike, own, bounds[leaf])
    return tightened
