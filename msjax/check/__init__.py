"""Compares any backward pass with autodiff of its forward. It knows no op and no file."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from msjax.check.judge import judge, random_cotangents
from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays, Problem
from msjax.check.report import Finding, Report, Verdict

__all__ = ["Finding", "Report", "Verdict", "assert_gradient", "check_gradient"]


def check_gradient(
    reference: Callable[..., Any],
    args: Sequence[Any],
    *,
    backward: Callable[..., Any],
    seed: int = 0,
) -> Report:
    """Compare `backward(cotangent, *args)` with float64 autodiff of `reference(*args)`."""
    problem = Problem(reference, args)
    oracle = Oracle(problem, reference)
    tree = jax.tree.structure(jax.eval_shape(lambda: reference(*args)))

    def run(cotangents: Arrays) -> Any:
        with jax.default_matmul_precision("highest"):
            return problem.flat_gradients(backward(jax.tree.unflatten(tree, cotangents), *args))

    cotangents = list(random_cotangents(oracle, 2, np.random.default_rng(seed)))
    return judge(getattr(reference, "__name__", "function"), problem, oracle, run, cotangents, seed)


def assert_gradient(*args: Any, **options: Any) -> None:
    """As `check_gradient`, but raise an AssertionError with the report unless it is ok."""
    if not (report := check_gradient(*args, **options)).ok:
        raise AssertionError(str(report))
