"""The true gradient: autodiff in float64, on the CPU, whatever the default device is."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from msjax.check import rewrite
from msjax.check.jitter import Jitter
from msjax.check.problem import Arrays, Problem

# The oracle runs a few times on each problem, so compiling it costs more than running it.
_QUICK_COMPILE = {"xla_backend_optimization_level": 0}


@contextmanager
def on_cpu(x64: bool) -> Iterator[None]:
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.enable_x64(x64):
        yield


def _closes_over(jaxpr: Jaxpr, dtype: type, *, only_inside: bool = False) -> bool:
    """Whether it holds a NumPy array of that dtype, or else a jaxpr inside it does."""
    inner = (*jaxprs_in_params(equation.params) for equation in jaxpr.eqns)
    is_held = any(isinstance(c, np.ndarray) and c.dtype == dtype for c in jaxpr.consts)
    return (is_held and not only_inside) or any(_closes_over(each, dtype) for each in inner)


class Oracle:
    def __init__(self, problem: Problem, reference: Callable[..., Any]) -> None:
        self._problem, self._function = problem, problem.flat(reference)
        widens = problem.needs_x64 and jax.dtypes.canonicalize_dtype(float) != np.float64
        with on_cpu(problem.needs_x64):
            self._forward = problem.trace(reference)
            # While JAX has a converted copy of a NumPy array, it uses that in either x64 mode.
            if widens and _closes_over(self._forward, np.float32):
                del self._forward
                jax.clear_caches()
                gc.collect()
                self._forward = problem.trace(reference)
            self.outputs = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in self._forward.out_avals]
            self._backward = jax.make_jaxpr(self._pull)(problem.arrays, self.outputs)
        if widens and _closes_over(self._forward, np.float64, only_inside=True):
            jax.clear_caches()  # or the caller's own `jit` would keep the float64 copy
        self._compiled: dict[tuple[int, bool, bool], Callable[..., Any]] = {}

    @property
    def rules(self) -> set[str]:
        """The kinds of custom rule that this oracle takes on trust."""
        return rewrite.rules_in(self._forward)

    def value(self, arrays: Arrays) -> Arrays:
        """The outputs, in float64."""
        return self._run(self._forward, arrays, wide=True)

    def gradient(self, arrays: Arrays, cotangents: Arrays) -> Arrays:
        return self._run(self._backward, [*arrays, *cotangents], wide=True)

    def rounded_gradient(self, cotangents: Arrays) -> Arrays:
        """What autodiff itself gets in the arguments' own dtypes."""
        pairs = zip(cotangents, self.outputs, strict=True)
        operands = [*self._problem.arrays, *(c.astype(output.dtype) for c, output in pairs)]
        return self._run(self._backward, operands, wide=False)

    def jittered_gradient(
        self, arrays: Arrays, cotangents: Arrays, amplitude: float, growth: float, seed: int
    ) -> Arrays:
        """The gradient with the terms of its sums shaken: see `Jitter`."""
        jitter = amplitude, growth, np.uint32(seed)
        return self._run(self._backward, [*arrays, *cotangents], wide=True, jitter=jitter)

    def _pull(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        return jax.vjp(self._function, *arrays)[1](list(cotangents))

    def _run(self, traced: Any, operands: Arrays, *, wide: bool, jitter: Any = None) -> Arrays:
        def run(operands: Arrays, jitter: Any) -> list[Any]:
            return rewrite.evaluate(traced, operands, wide=wide, jitter=jitter and Jitter(*jitter))

        key = id(traced), wide, jitter is None
        if key not in self._compiled:
            small = sum(operand.size for operand in operands) < 100_000
            self._compiled[key] = jax.jit(run, compiler_options=_QUICK_COMPILE if small else None)
        with on_cpu(wide or self._problem.needs_x64):
            operands = [np.asarray(a, np.float64) for a in operands] if wide else operands
            return [np.asarray(a, np.float64) for a in self._compiled[key](operands, jitter)]
