"""The gradient checker, applied to every gradient primitive."""

from msjax.verify import samples  # noqa: F401
from msjax.verify.case import CASES, Case, Draw, cases
from msjax.verify.primitives import Outcome, select, verify_primitive, verify_primitives

__all__ = [
    "CASES",
    "Case",
    "Draw",
    "Outcome",
    "cases",
    "select",
    "verify_primitive",
    "verify_primitives",
]
