"""Checks gradient primitives, through populate, on their sample cases."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from msjax.check import Report, Verdict, check_gradient
from msjax.errors import ArgumentError, PrimitiveError
from msjax.populate import REGISTRY
from msjax.populate.activation import KINDS
from msjax.schema.primitive import suggestion
from msjax.verify.case import CASES, Case, Draw, Kernel

DTYPES = ("float32", "float64", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The reports for all cases of one primitive."""

    primitive: str
    reports: tuple[Report, ...]

    @property
    def ok(self) -> bool:
        """Whether every case is ok."""
        return self.verdict.ok

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any case."""
        return Verdict.worst(*(report.verdict for report in self.reports))

    @property
    def error(self) -> float:
        """The worst relative error of any case."""
        return max(report.error for report in self.reports)

    def to_dict(self) -> dict[str, Any]:
        """The outcome, as JSON can hold it."""
        worst = max(self.reports, key=lambda report: report.error)
        return {
            "primitive": self.primitive,
            "cases": len(self.reports),
            "worst_error": worst.to_dict()["error"],
            "verdict": self.verdict.value,
            "ok": self.ok,
            "failures": [report.to_dict() for report in self.reports if not report.ok],
        }

    def __str__(self) -> str:
        failures = [str(report) for report in self.reports if not report.ok]
        detail = (
            f" in {len(failures)} of {len(self.reports)} cases"
            if failures
            else f", worst error {self.error:.1e}"
        )
        if failures:
            inputs = REGISTRY[self.primitive].describe_inputs()
            detail += f"; the kernel's inputs are {inputs}"
        return "\n".join([f"{self.primitive}: {self.verdict}{detail}", *failures])


def select(patterns: Iterable[str] = ()) -> list[str]:
    """The primitives that a pattern names, or else those whose name contains it, in any case.

    The name of an activation, such as "relu", selects ActivationGrad.
    """
    chosen = set()
    for pattern in patterns:
        found = [name for name in CASES if pattern.lower() == name.lower()]
        found = found or [name for name in CASES if pattern.lower() in name.lower()]
        found += ["ActivationGrad"] * _is_activation(pattern)
        if not found:
            raise PrimitiveError(
                f"no gradient primitive matches {pattern!r}{suggestion(pattern, CASES)}"
            )
        chosen.update(found)
    return sorted(chosen or CASES)


def _is_activation(name: str) -> bool:
    return name.upper().removesuffix("GRAD") in KINDS


def verify_primitives(
    names: Sequence[str] = (),
    *,
    dtype: str = "float32",
    seed: int = 0,
    rounds: int = 1,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Check msjax's own kernels for the primitives that `names` select, or for all."""

    def run(name: str) -> Outcome:
        outcome = verify_primitive(name, dtype=dtype, seed=seed, rounds=rounds)
        on_outcome(outcome)
        return outcome

    # Most of the time goes to XLA's compiler, which releases the interpreter lock.
    pool = ThreadPoolExecutor(2)
    try:
        return list(pool.map(run, select(names)))
    finally:
        pool.shutdown(cancel_futures=True)


def verify_primitive(
    name: str,
    kernel: Kernel | None = None,
    *,
    dtype: str = "float32",
    seed: int = 0,
    rounds: int = 1,
) -> Outcome:
    """Check msjax's kernel for one primitive, or your own `kernel(primitive, *inputs)`.

    That gets the `Primitive` and NumPy arrays in schema order, and returns the schema's outputs.
    Each of the `rounds` draws the cases with new sizes and values.
    """
    if name not in CASES:
        hint = "; use 'ActivationGrad'" if _is_activation(name) else suggestion(name, CASES)
        raise PrimitiveError(f"{name!r} is no gradient primitive{hint}")
    if dtype not in DTYPES:
        raise ArgumentError(f"expected a dtype of {', '.join(DTYPES)}; got {dtype!r}")
    if rounds < 1 or seed < 0:
        raise ArgumentError(f"need a round and a seed of 0 or more, got {rounds} and {seed}")
    with jax.enable_x64(dtype == "float64"):
        draw = Draw([seed, zlib.crc32(name.encode())], jnp.dtype(dtype), kernel)
        drawn = [*CASES[name](draw) for _ in range(rounds)]
        # What only a forward node would say is not there for another kernel to see.
        drawn = [case for case in drawn if not (kernel and case.linked.keys() - {"algorithm"})]
        return Outcome(name, tuple(_check(case, draw, seed) for case in drawn))


def _check(case: Case, draw: Draw, seed: int) -> Report:
    def backward(cotangent: Any, *args: Any) -> Sequence[Any]:
        result = draw.run(case.primitive, case.inputs(cotangent, *args), **case.linked)
        return case.gradients(cotangent, *result.outputs)

    run = backward if draw.kernel else jax.jit(backward)
    report = check_gradient(case.reference, case.args, backward=run, seed=seed)
    return dataclasses.replace(report, name=repr(case.primitive))
