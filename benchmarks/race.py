"""Interleaved timing, so that a change in the machine's load hits every contender alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

ROUNDS = 5


@dataclass
class Contender:
    """`run` does `calls` units of work and waits for them.

    `peak_bytes` is the most that one unit holds at a time, besides its arguments.
    """

    run: Callable
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    calls: int = 1


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def race(contenders, seconds=0.1):
    """Each contender's figures. Its `ms` is the median of the best of several rounds."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            # The thread pool of the one before spins for a while after its last job.
            time.sleep(0.03)
            times, deadline = [], time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                times.append(timed(contender.run)[1] / contender.calls)
            best[name] = min(best[name], 1e3 * statistics.median(times))
    return {
        name: {"ms": best[name], "compile_s": each.compile_seconds, "peak_bytes": each.peak_bytes}
        for name, each in contenders.items()
    }


def require_agreement(results, tolerance):
    """Every contender's arrays must lie near the first one's, in relative norm.

    Not element by element, since a tie in a pool of half precision may go either way.
    """
    (first, wanted), *others = results.items()
    for name, result in others:
        for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(wanted), strict=False):
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.1e}")
