"""What a gradient check found."""

import dataclasses
import html
import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import numpy as np

lazy from msjax.check.plot import heat_maps


class Verdict(StrEnum):
    """What a check concludes, from best to worst. The first two are ok."""

    PASS = "pass"
    KINK = "valid at a kink"
    INCONCLUSIVE = "inconclusive"
    NOT_FINITE = "reference not finite"
    FAIL = "fail"

    @property
    def ok(self) -> bool:
        """Whether the gradient can be trusted."""
        return self in (Verdict.PASS, Verdict.KINK)

    @classmethod
    def worst(cls, *verdicts: Verdict) -> Verdict:
        """The worst of them, or inconclusive if there is none."""
        return max(verdicts, key=list(cls).index, default=cls.INCONCLUSIVE)


class Caveat(str):
    """A note that says why a pass may mean little."""


@dataclass(frozen=True)
class Finding:
    """The result for one argument, or one leaf of a pytree.

    `index`, `got`, `want` and `tolerance` are those of the worst element. `error` is the largest
    difference, relative to the element's size plus a typical one's. `count` is how many
    elements the verdict is about, and `excess` is each element's error over its tolerance.
    In a failure by finite differences, `unclear` is the share that was too blurred to judge.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    verdict: Verdict
    error: float = 0.0
    count: int = 0
    index: tuple[int, ...] | None = None
    got: float | None = None
    want: float | None = None
    tolerance: float | None = None
    cause: str | None = None
    excess: np.ndarray | None = field(default=None, repr=False, compare=False)
    unclear: float = field(default=0.0, repr=False, compare=False)

    @property
    def share(self) -> float:
        """The share of the elements that the verdict is about."""
        return self.count / max(math.prod(self.shape), 1)

    def to_dict(self) -> dict[str, Any]:
        """The fields, as JSON can hold them."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        return {name: _plain(value) for name, value in fields.items()} | {"share": self.share}

    def lines(self) -> list[str]:
        """The finding as the report prints it."""
        head = f"{self.name} {self.dtype}{list(self.shape)}: {self.verdict}"
        if self.verdict is Verdict.PASS:
            return [f"{head}, worst error {self.error:.1e}"]
        if self.count:
            head += (
                f", {self.count:,} of {math.prod(self.shape):,} elements ({100 * self.share:.3g}%)"
            )
        lines = [head]
        if self.index is not None:
            place = f"at {list(self.index)}: " if self.index else ""
            # Two digits more than it takes to tell the values apart.
            apart = (n + 2 for n in range(5, 16) if f"{self.got:.{n}g}" != f"{self.want:.{n}g}")
            shown = f".{next(apart, 7)}g"
            lines.append(
                f"  {place}got {self.got:{shown}}, want {self.want:{shown}} ± {self.tolerance:.1e}"
            )
        return lines + ([f"  likely cause: {self.cause}"] if self.cause else [])


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check_gradient`. Print it, assert on `ok`, or save `to_dict()` as JSON.

    `oracle` is what gave the true gradient: "autodiff", finite "differences", or the gradient
    "itself" if no other was given and the reference has no custom rule.
    """

    name: str
    verdict: Verdict
    findings: tuple[Finding, ...]
    seed: int
    cotangents: int
    notes: tuple[str, ...] = ()
    oracle: Literal["autodiff", "differences", "itself"] = "autodiff"

    @property
    def ok(self) -> bool:
        """Whether the verdict is a pass, or valid at a kink."""
        return self.verdict.ok

    @property
    def error(self) -> float:
        """The worst relative error of any argument."""
        return max((finding.error for finding in self.findings), default=0.0)

    def __bool__(self) -> bool:
        return self.ok

    def with_note(self, note: str) -> Report:
        """This report with one more note."""
        return dataclasses.replace(self, notes=(*self.notes, note))

    def to_dict(self) -> dict[str, Any]:
        """The report, as JSON can hold it."""
        return {
            "name": self.name,
            "ok": self.ok,
            "verdict": self.verdict.value,
            "error": _plain(self.error),
            "oracle": self.oracle,
            "seed": self.seed,
            "cotangents": self.cotangents,
            "arguments": [finding.to_dict() for finding in self.findings],
            "notes": list(self.notes),
        }

    def plot(self) -> Any:
        """A matplotlib figure with a heat map of the error, for each argument that has one."""
        return heat_maps(self)

    def _repr_html_(self) -> str:
        colour = "#2a7" if self.ok else "#d33"
        style = f"border-left: 4px solid {colour}; padding-left: 0.8em; white-space: pre-wrap"
        return f'<pre style="{style}">{html.escape(str(self))}</pre>'

    def __repr__(self) -> str:
        head = (
            f"{self.name}: {self.verdict.upper()} (seed {self.seed}, cotangents: {self.cotangents})"
        )
        notes = ("warning: " * isinstance(note, Caveat) + note for note in self.notes)
        body = [*(*finding.lines() for finding in self.findings), *notes]
        return "\n  ".join([head, *body])


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return (
        list(value) if isinstance(value, tuple) else str(value) if isinstance(value, str) else value
    )
