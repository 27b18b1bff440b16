"""What a check could not see, because of what it was given."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from msjax.check.problem import OPAQUE, Problem, is_float, to_numpy
from msjax.check.pytorch import TorchBackward
from msjax.check.report import Caveat, Report, Verdict


def blind_spots(problem: Problem, backward: Any, cotangent: Any, report: Report) -> Iterator[str]:
    """Notes for a report. `cotangent` is the recorded one, if there is one."""
    for leaf in map(to_numpy, jax.tree.leaves(cotangent)):
        if leaf.size > 1 and is_float(leaf) and leaf.min() == leaf.max() != 0:
            yield Caveat(
                "a constant cotangent hides a forgotten or permuted one: record a random one"
            )
            break
    for name in problem.opaque:
        yield Caveat(f"{name} counts as a constant: {OPAQUE}")
    for name in problem.unchecked:
        yield (
            f"{name} is a constant, so its gradient cannot be checked: "
            "pass it as an array of floats, or return None for it"
        )
    failed = {finding.name for finding in report.findings if finding.verdict is Verdict.FAIL}
    for name, array in zip(problem.names, problem.arrays, strict=True):
        if name in failed and _is_symmetric(array):
            yield (
                f"{name} is symmetric, and each element was moved alone; if the function needs "
                "the symmetry, as Cholesky's does, let it take the mean of the matrix and its "
                "transpose"
            )
    if not report.ok:
        return
    if isinstance(backward, TorchBackward) and backward.closes_over_parameters:
        yield Caveat(
            "a module's parameters were not checked; pass dict(module.named_parameters()) to "
            "lambda params, x: torch.func.functional_call(module, params, x)"
        )
    for name, array in zip(problem.names, problem.arrays, strict=True):
        if array.size > 1 and (array == 1).all():
            yield Caveat(f"{name} is all ones, which hides a forgotten factor")
        elif _is_symmetric(array):
            yield f"{name} is symmetric, which hides a forgotten transposition"


def _is_symmetric(array: np.ndarray) -> bool:
    """Whether it is a symmetric matrix, or a stack of them, and not merely constant."""
    is_varied = array.ndim > 1 and array.size > 1 and array.min() < array.max()
    return bool(is_varied) and np.array_equal(array, array.mT)
