"""The gradient under test, in any of the forms that a user can give it."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from msjax.check import widening
from msjax.check.blind_spots import blind_spots
from msjax.check.cotangents import random_cotangents
from msjax.check.judge import dense, judge
from msjax.check.judge_differences import judge_by_differences
from msjax.check.numpy_forward import NumpyForward
from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays, MalformedGradients, Problem, is_float, to_numpy
from msjax.check.pytorch import TorchBackward
from msjax.check.report import Caveat, Report, Verdict
from msjax.check.rewrite import rules_in, without_rules
from msjax.check.tolerance import Precision, magnitude
from msjax.errors import ArgumentError


class Subject(NamedTuple):
    """The first fields are the arguments of `check_gradient`."""

    reference: Callable[..., Any]
    args: Sequence[Any]
    backward: Callable[..., Any] | None = None
    forward: Callable[..., Any] | None = None
    candidate: Callable[..., Any] | None = None
    recorded: tuple[Any, Sequence[Any]] | None = None
    numbers_are_constants: bool = False  # as in PyTorch, which gives a Python float no gradient
    by_differences: bool = False  # skip autodiff's oracle
    names: Sequence[str] = ()  # of the arguments, which a transformed function has lost
    unweighted: Sequence[int] = ()  # the float outputs whose cotangents are zero

    def problem(self) -> Problem:
        return Problem(self.reference, self.args, self.names, self.numbers_are_constants)

    @property
    def tests_own_rules(self) -> bool:
        """Whether the gradient under test is the reference's own, which is then no oracle."""
        return (
            not (self.backward or self.recorded)
            and (self.candidate or self.reference) is self.reference
        )

    def refusal(self) -> str | None:
        """The kind of error that a forward outside JAX raises here, where JAX would give NaN."""
        if isinstance(self.reference, NumpyForward):
            try:
                with np.errstate(all="ignore"):
                    self.problem().output_types()
            except Exception as error:
                return type(error).__name__
        return None

    def check(self, seed: int, count: int) -> Report:
        name = getattr(getattr(self.reference, "func", self.reference), "__name__", "function")
        # A GPU's default precision, TF32, would look like a mistake.
        with jax.default_matmul_precision("highest"):
            problem = self._in_working_dtypes()
            check = self._against_itself if self.tests_own_rules else self._against_reference
            report = check(name, problem, seed, count)
            if report.ok and not (self.backward or self.recorded) and self._rule_drifts(problem):
                note = "the output changes under differentiation: look at what the rule returns"
                return dataclasses.replace(report.with_note(note), verdict=Verdict.FAIL)
        if report.ok and problem.unchecked:
            report = dataclasses.replace(report, verdict=Verdict.INCONCLUSIVE)
        cotangent = self.recorded and self.recorded[0]
        notes = blind_spots(problem, self.backward, cotangent, report)
        return dataclasses.replace(report, notes=(*report.notes, *notes))

    def _against_reference(self, name: str, problem: Problem, seed: int, count: int) -> Report:
        oracle = self._oracle(problem)
        report = self._judge(name, problem, oracle, seed, count)
        if report.ok and isinstance(self.backward, TorchBackward):
            report = self._as_autograd_may_call(self.backward, report, problem, oracle)
        if oracle is None or "custom_vjp" not in oracle.rules:
            return report
        note = "a custom_vjp in the reference was taken as true"
        return report.with_note(Caveat(f"{note}; to check that, give no other gradient"))

    def _as_autograd_may_call(
        self, torch: TorchBackward, passed: Report, problem: Problem, oracle: Oracle | None
    ) -> Report:
        cotangents = self._cotangents(problem.output_types(), passed.seed, 1)[0]
        usual = dense(problem.arrays, self.gradients(problem, cotangents))
        for backward, note in torch.variants(self.args):
            variant = self._replace(backward=backward)
            with suppress(MalformedGradients):  # the judge reports it
                got = dense(usual, variant.gradients(problem, cotangents))
                if all(map(np.array_equal, got, usual, strict=True)):
                    continue
            other = self._judge(passed.name, problem, oracle, passed.seed, 1, variant)
            if other.verdict is Verdict.FAIL:
                return other.with_note(note)
        note = Caveat("the backward writes into its cotangent, which other branches may share")
        return passed.with_note(note) if torch.overwrote_cotangent else passed

    def _against_itself(self, name: str, problem: Problem, seed: int, count: int) -> Report:
        oracle = None if self.by_differences else self._oracle_without_rules(problem)
        report = self._judge(name, problem, oracle, seed, count) if oracle else None
        if report is None or Verdict.INCONCLUSIVE in [
            report.verdict,
            *(f.verdict for f in report.findings),
        ]:
            return self._judge(name, problem, None, seed, count)
        if rules_in(jax.make_jaxpr(problem.flat(self.reference))(*problem.arrays)):
            return report
        note = "there is no custom rule but JAX's own, so autodiff was compared with itself"
        return dataclasses.replace(report.with_note(note), oracle="itself")

    def _rule_drifts(self, problem: Problem) -> bool:
        """Whether a rule's own copy of the forward is another function, and not just rounding."""
        function = problem.flat(self.candidate or self.reference)
        arrays = list(map(jnp.asarray, problem.arrays))
        pairs = zip(jax.vjp(function, *arrays)[0], function(*arrays), strict=True)
        return any(_differs(np.asarray(a), np.asarray(b), 1e-2) for a, b in pairs)

    def gradients(self, problem: Problem, cotangents: Arrays) -> Sequence[np.ndarray | None]:
        if self.backward or self.recorded:
            return problem.flat_gradients(self.given(problem, cotangents))
        function = problem.flat(self.candidate or self.reference)
        outputs, pull = jax.vjp(function, *map(jnp.asarray, problem.arrays))
        if [o.shape for o in outputs] != [c.shape for c in cotangents]:
            raise MalformedGradients(
                "the candidate's outputs are not shaped like the reference's; "
                "a function that gives the gradient goes in as backward"
            )
        pairs = zip(cotangents, outputs, strict=True)
        return list(map(np.asarray, pull([c.astype(o.dtype) for c, o in pairs])))

    def given(self, problem: Problem, cotangents: Arrays) -> Any:
        """The gradients as the backward returns them, or as they were recorded."""
        if self.backward is None:
            return self.recorded and self.recorded[1]
        stores = not (self.forward or isinstance(self.backward, TorchBackward))
        if stores and isinstance(self.reference, NumpyForward):
            problem.output_types()  # a layer's backward reads what its last forward stored
        args = problem.arguments([problem.native(array) for array in problem.arrays])
        return self.backward(problem.cotangent(cotangents), *self.residuals(args), *args)

    def residuals(self, args: Sequence[Any]) -> Sequence[Any]:
        """What the backward takes between the cotangent and the arguments."""
        if self.forward is None:
            return ()
        result = self.forward(*args)
        if not isinstance(result, tuple | list) or len(result) < 2:
            raise ArgumentError("forward must return a pair: (output, residuals)")
        return result[1:]

    def _oracle(self, problem: Problem) -> Oracle | None:
        if isinstance(self.reference, NumpyForward):
            return None
        try:
            return Oracle(problem, self.reference)
        except ValueError, NotImplementedError:  # a callback, or a `while`
            pass
        problem.output_types()  # raises again if the error is the forward's own
        return None

    def _oracle_without_rules(self, problem: Problem) -> Oracle | None:
        try:
            return Oracle(problem, without_rules(self.reference, problem))
        except ValueError, TypeError, NotImplementedError:  # a callback, or a `while`
            return None

    def _in_working_dtypes(self) -> Problem:
        """Float64 arguments count as float32 if the code under test is JAX without x64."""
        problem = self.problem()
        narrow = problem.narrowed()
        if narrow.needs_x64 == problem.needs_x64 or isinstance(self.reference, NumpyForward):
            return problem
        if self.backward or self.recorded:
            given = self.given(problem, [np.ones(y.shape) for y in problem.output_types()])
            # Any other kernel must show what it does with the dtypes that it will really get.
            if not all(
                isinstance(g, jax.Array) and g.dtype != "float64" for g in jax.tree.leaves(given)
            ):
                return problem
        return narrow

    def _cotangents(self, outputs: Sequence[Any], seed: int, count: int) -> list[Arrays]:
        if not self.recorded:
            return [
                [np.zeros_like(c) if i in self.unweighted else c for i, c in enumerate(drawn)]
                for drawn in random_cotangents(outputs, count, seed)
            ]
        leaves = list(filter(is_float, map(to_numpy, jax.tree.leaves(self.recorded[0]))))
        if [leaf.shape for leaf in leaves] != (shapes := [output.shape for output in outputs]):
            raise ArgumentError(
                f"the recorded cotangent must be floats in the outputs' shapes, {shapes}"
                + "; a loss's forward must return the loss alone"
                * (len(shapes) > 1 and shapes[0] == ())
            )
        return [leaves]

    def _judge(
        self,
        name: str,
        problem: Problem,
        oracle: Oracle | None,
        seed: int,
        count: int,
        variant: Subject | None = None,
    ) -> Report:
        """By finite differences if there is no oracle. A `variant` gives the gradients instead."""
        gradients = (variant or self).gradients
        outputs = cache(partial(self.own_outputs, problem))
        draw = partial(self._cotangents, seed=seed, count=count)
        if oracle:
            backward = partial(gradients, problem)
            report = judge(name, problem, oracle, backward, draw(oracle.outputs), seed, outputs)
            value: Callable[[Arrays], Arrays] = oracle.value
        else:
            report = judge_by_differences(name, problem, gradients, draw, seed, bool(self.recorded))
            value = partial(widening.run, widening.reference_of(problem))
        wanted = value(problem.arrays) if outputs() else []
        if not any(map(_differs, outputs(), wanted, strict=False)):
            return report
        note = "the forward results differ from the reference's"
        note += ", although the gradients agree" if report.ok else " too, so look there first"
        if self.candidate and not report.ok:
            note += "; a function that gives the gradient goes in as backward"
        return report.with_note(Caveat(note))

    def own_outputs(self, problem: Problem) -> Arrays:
        """The floats that the forward under test gives, if there is one."""
        forward = self.forward
        function = (lambda *args: forward(*args)[0]) if forward else self.candidate
        if isinstance(self.backward, TorchBackward):
            function = self.backward.output
        if function is None:
            return []
        arrays = list(map(problem.native if self.backward else jnp.asarray, problem.arrays))
        outputs = jax.tree.leaves(function(*problem.arguments(arrays)))
        return list(filter(is_float, map(to_numpy, outputs)))


def _differs(got: np.ndarray, want: np.ndarray, share: float = 1e-4) -> bool:
    share = max(64 * Precision.of([got.dtype, want.dtype]).epsilon, share)
    with np.errstate(invalid="ignore"):
        return got.shape != want.shape or bool(
            (np.isfinite(got) != np.isfinite(want)).any()
            or magnitude(got - want).max(initial=0) > share * magnitude(want).max(initial=0)
        )
