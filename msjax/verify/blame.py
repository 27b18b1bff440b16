"""Finds the first backward node at fault, by matching tensors with the true cotangents."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from msjax.graph.steps import Step, downstream, needed_for, upstream
from msjax.verify.replay import Replay

# Both sides run in float64, but the file's constants were rounded to float32.
TOLERANCE = 1e-4

_LAYOUTS = (0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2)
_SUMS = ("AddN", "AddFusion")
_PRODUCTS = (
    "MatMulFusion",
    "Conv2DFusion",
    "UnsortedSegmentSum",
    "SliceFusion",
    "Split",
    "Transpose",
)


def proportion(array: np.ndarray, base: np.ndarray) -> float | None:
    """The factor that makes `base` into `array`, if there is one."""
    if array.size != base.size or not base.any() or not np.isfinite(array + base).all():
        return None
    factor = float(array @ base / (base @ base))
    return (
        factor if np.abs(array - factor * base).max() <= TOLERANCE * np.abs(array).max() else None
    )


def first_fault(
    replay: Replay, weights: Sequence[int], passed: Mapping[int, bool], scale: float
) -> tuple[str, str]:
    """The node's name and what is wrong. `passed` says which gradient tensors were right."""
    forward = {step.node for step in replay.forward}
    backward = [step for step in needed_for(replay.steps, passed) if step.node not in forward]
    factors = _factors(replay, weights, backward)
    right = [tensor for tensor, ok in passed.items() if ok]
    accepted = [
        1,
        scale,
        *(*factors.get(tensor, [])[:1] for tensor in upstream(backward, right)),
    ]
    sound = {
        t
        for t, found in factors.items()
        if np.isclose(np.c_[found], accepted, rtol=1e-3, atol=0).any()
    }
    sound = (sound - passed.keys()).union(right)

    # Whatever goes into a right result is right, though it may be no cotangent itself.
    wrong = (tensor for tensor, ok in passed.items() if not ok)
    doubtful = upstream(backward, wrong, lambda step: not sound.issuperset(step.outputs))
    doubtful -= upstream(backward, sound)
    carrying = downstream(backward, [*sound, *replay.roles.targets, *replay.roles.predictions])
    suspects = [s for s in backward if not doubtful.isdisjoint(s.outputs)] or backward
    suspects = [s for s in suspects if not carrying.isdisjoint(s.outputs)] or suspects
    suspects = [s for s in suspects if s.kind != "Transpose" or s.inputs[0] in sound] or suspects

    # A chain of plain arithmetic has inner results that match nothing, so its end is blamed.
    step = next((s for s in suspects if _should_match(s, factors)), suspects[0])
    detail = f"this {step.kind} gives no gradient of the loss"
    if found := next(
        (factors[tensor] for tensor in step.outputs if tensor in doubtful and tensor in factors),
        None,
    ):
        detail = f"this {step.kind} gives {found[0] / scale:.6g} times the true gradient"
    chain = [s.name for s in needed_for(suspects, step.inputs)]
    if chain:
        return step.name, f"{detail}; the fault is there or in {', '.join(map(repr, chain))}"
    return step.name, f"{detail}, though nothing before it is wrong"


def _should_match(step: Step, factors: Mapping[int, list[float]]) -> bool:
    is_gradient = "Grad" in step.kind or "Backprop" in step.kind
    return is_gradient or step.kind in _SUMS + _PRODUCTS or any(t in factors for t in step.outputs)


def _factors(
    replay: Replay, weights: Sequence[int], backward: list[Step]
) -> dict[int, list[float]]:
    """For each tensor that is a multiple of some true cotangents, those multiples."""
    steps = {step.node: step for step in replay.forward}
    readers = collections.Counter[int]()
    shares, totals = collections.defaultdict(list), dict[int, np.ndarray]()
    for (node, position), cotangent in replay.true_cotangents(weights).items():
        tensor = steps[node].inputs[position]
        readers[tensor] += 1
        shares[cotangent.size].append(cotangent)
        totals[tensor] = totals.get(tensor, 0) + cotangent
    sums = collections.defaultdict[int, list[np.ndarray]](list)
    for tensor, cotangent in totals.items():
        sums[cotangent.size] += [cotangent] * (readers[tensor] > 1)

    makers = {
        tensor: step for step in backward for tensor in step.outputs if tensor in replay.shapes
    }
    factors = {}
    for (tensor, step), value in zip(makers.items(), replay.computed(list(makers)), strict=True):
        # A sum that equals only one of its terms has lost the others.
        candidates = sums[value.size] + ([] if step.kind in _SUMS else shares[value.size])
        layouts = (
            [value.transpose(order).ravel() for order in _LAYOUTS]
            if value.ndim == 4
            else [value.ravel()]
        )
        found = [f for c in candidates for flat in layouts if (f := proportion(flat, c.ravel()))]
        if found:
            factors[tensor] = found
    return factors
