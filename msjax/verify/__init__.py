"""The gradient checker, applied to every gradient primitive and to whole training files."""

from msjax.verify import samples  # noqa: F401
from msjax.verify.audit import Audit, verify_model
from msjax.verify.case import CASES, Case, Draw, cases
from msjax.verify.primitives import Outcome, select, verify_primitive, verify_primitives

__all__ = [
    "CASES",
    "Audit",
    "Case",
    "Draw",
    "Outcome",
    "cases",
    "select",
    "verify_model",
    "verify_primitive",
    "verify_primitives",
]
