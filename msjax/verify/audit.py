"""Audits a training file: do its backward nodes compute the gradient of its loss?"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from msjax import schema
from msjax.check import Verdict
from msjax.errors import ArgumentError, UnsupportedError
from msjax.graph.steps import Step, downstream, needed_for, upstream
from msjax.populate.optimizer import OPTIMIZERS, position_of
from msjax.schema.file import Source
from msjax.verify.blame import TOLERANCE, first_fault, proportion
from msjax.verify.lite import Difference, lite_differences
from msjax.verify.replay import Replay

# What may stand between a weight's gradient and its optimizer: decay, scaling and layout changes.
_ADJUSTMENTS = (
    "AddN",
    "AddFusion",
    "SubFusion",
    "MulFusion",
    "RealDiv",
    "Transpose",
    "Reshape",
    "Cast",
)


@dataclass(frozen=True)
class Parameter:
    """`error` is the largest difference, relative to the largest true gradient."""

    name: str
    verdict: Verdict
    error: float
    weight_decay: float


@dataclass(frozen=True, repr=False)
class Audit:
    """What `verify_model` found.

    `loss_scale` is the factor between the file's gradients and the true ones.
    `fault` is the name of the first node at fault, and `detail` says what is wrong with it.
    """

    verdict: Verdict
    parameters: tuple[Parameter, ...]
    loss_scale: float
    fault: str | None
    detail: str | None
    lite_differences: tuple[Difference, ...]

    @property
    def ok(self) -> bool:
        """Whether every gradient matches."""
        return self.verdict.ok

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The audit, as JSON can hold it."""
        parameters = [
            asdict(p) | {"error": p.error if np.isfinite(p.error) else None}
            for p in self.parameters
        ]
        return asdict(self) | {"ok": self.ok, "parameters": parameters}

    def summary(self) -> list[str]:
        """The conclusion, the fault and the differences from Lite, as lines of text."""
        passed = sum(parameter.verdict.ok for parameter in self.parameters)
        lines = [
            f"{self.verdict.upper()}: {passed} of {len(self.parameters)} gradients match autodiff"
        ]
        if self.loss_scale != 1:
            lines.append(
                f"allowing for a common factor of {self.loss_scale:.6g} "
                "(a loss scale or a step size)"
            )
        if self.fault:
            lines.append(f"first node at fault: {self.fault!r}: {self.detail}")
        return lines + [
            f"MindSpore Lite differs at {d.node!r}: {d.effect}" for d in self.lite_differences
        ]

    def __repr__(self) -> str:
        wrong = [
            f"{p.name!r}: {p.verdict}, error {p.error:.1e}"
            for p in self.parameters
            if not p.verdict.ok
        ]
        return "\n  ".join(self.summary() + wrong)


class _Update(NamedTuple):
    weight: int
    gradient: int
    sign: int  # an Assign stores the weight less a multiple of the gradient


def verify_model(source: Source, batch: Sequence[Any] | None = None, *, seed: int = 0) -> Audit:
    """Compare each weight's gradient, as the file computes it, with autodiff of the file's loss.

    Both run in float64 on `batch`, or on random inputs. Weight decay in the graph, dropout and
    one common scale are allowed for.
    """
    replay = Replay(schema.read(source), seed)
    varying = downstream(replay.steps, replay.inputs)
    updates = [u for step in replay.roles.writers if (u := _update(step, varying, replay))]
    if replay.roles.loss is None or not updates:
        raise UnsupportedError("it is not a training file: no weight is updated from a gradient")
    replay.feed(batch)
    weights, tensors = [u.weight for u in updates], [u.gradient for u in updates]
    truths = replay.true_gradients(weights)
    try:
        given = replay.computed(tensors)
    except ArgumentError as refusal:  # the forward nodes ran, so this is a backward node's doing
        assert replay.current is not None
        detail = str(refusal).removeprefix(f"node {replay.current.name!r}: ")
        return Audit(Verdict.FAIL, (), 1, replay.current.name, detail, ())

    adjusted = upstream(replay.steps, tensors, lambda step: _adjusts(step, varying))
    raw = [*step.outputs for step in replay.steps if not _adjusts(step, varying)]
    decays = replay.computed(tensors, zeroed=sorted(adjusted.intersection(raw, varying)))
    floor = 1e-4 * max(np.abs(truth).max() for truth in truths)  # some are zero but for rounding
    readings = [
        _readings(
            u.sign * g.ravel(),
            u.sign * d.ravel(),
            np.float64(replay.values[u.weight]).ravel(),
            u.sign,
        )
        for u, g, d in zip(updates, given, decays, strict=True)
    ]
    scale = _common_scale(replay, tensors, readings, truths)

    parameters = []
    for update, options, truth in zip(updates, readings, truths, strict=True):
        size = max(np.abs(truth).max(), floor)
        with np.errstate(all="ignore"):
            error, decay = min(
                (
                    float(np.abs(g / scale - truth.ravel()).max() / size)
                    if g.size == truth.size
                    else np.inf,
                    decay,
                )
                for g, decay in options
            )
        verdict = Verdict.PASS if error <= TOLERANCE else Verdict.FAIL
        verdict = verdict if np.isfinite(truth).all() else Verdict.NOT_FINITE
        verdict = verdict if size else Verdict.INCONCLUSIVE
        parameters.append(Parameter(replay.names[update.weight], verdict, error, decay))

    verdict = Verdict.worst(*(parameter.verdict for parameter in parameters))
    fault: tuple[str | None, str | None] = None, None
    if verdict is Verdict.FAIL:
        # A gradient that is always zero, like that of a bias before batch norm, clears no node.
        telling = zip(tensors, parameters, truths, strict=True)
        passed = {
            t: p.verdict.ok
            for t, p, truth in telling
            if not p.verdict.ok or np.abs(truth).max() > floor
        }
        fault = first_fault(replay, weights, passed, scale)
    return Audit(verdict, tuple(parameters), scale, *fault, lite_differences(replay))


def _update(step: Step, varying: set[int], replay: Replay) -> _Update | None:
    if step.kind in OPTIMIZERS:
        return _Update(step.inputs[0], step.inputs[position_of(step.kind, "gradient")], 1)
    is_weight = any(step.inputs[0] in other.inputs for other in replay.forward)
    forward = {*other.outputs for other in replay.forward}
    if step.kind in ("Assign", "AssignAdd") and is_weight and step.inputs[1] in varying - forward:
        return _Update(step.inputs[0], step.inputs[1], -1)
    return None


def _adjusts(step: Step, varying: set[int]) -> bool:
    """Whether the step is linear in what depends on the data."""
    if step.kind == "MulFusion":
        return not varying.issuperset(step.inputs)
    return step.kind in _ADJUSTMENTS and not (step.kind == "RealDiv" and step.inputs[1] in varying)


def _readings(
    gradient: np.ndarray, rest: np.ndarray, weight: np.ndarray, sign: int
) -> list[tuple[np.ndarray, float]]:
    """The gradient as it is, and without the part that is weight decay, with that decay."""
    decay = proportion(rest, weight)
    return [(gradient, 0.0), *([(gradient - rest, decay + (sign < 0))] if decay else [])]


def _common_scale(
    replay: Replay, tensors: list[int], readings: list[Any], truths: list[np.ndarray]
) -> float:
    """1 if any gradient is right as it is; else the factor of the one nearest to the loss."""
    found = [
        (len(needed_for(replay.steps, [tensor])), factor)
        for tensor, options, truth in zip(tensors, readings, truths, strict=True)
        for gradient, _ in options[::-1]
        if (factor := proportion(gradient, truth.ravel())) and factor > 0
    ]
    if not found or any(abs(factor - 1) <= TOLERANCE for _, factor in found):
        return 1.0
    return min(found, key=lambda pair: pair[0])[1]
