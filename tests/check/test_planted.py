"""The benchmark's kernels: every bug is caught, and no correct kernel is blamed."""

import pytest

from benchmarks.planted import kernels
from msjax import check_gradient

CAUSES = {
    "sign": "sign is flipped",
    "0.1% off": "factor of 1.001",
    "cotangent ignored": "cotangent is ignored",
    "one element": "one element alone",
    "transposed": "transposed",
    "mean for sum": "a sum and a mean",
    "last row only": "overwritten instead of accumulated",
    "overwritten": "overwritten instead of accumulated",
    "border": "only the border",
    "dw flipped": "flipped along the axes [0, 1]",
    "equality mask": "they must share it",
    "one gate": "one gate only: block 2 of 4",
    "results swapped": "swapped",
}


@pytest.mark.parametrize(
    "kernel", list(kernels()), ids=lambda kernel: f"{kernel.name}: {kernel.bug}"
)
def test_verdict_and_cause(kernel):
    report = check_gradient(kernel.forward, kernel.args, backward=kernel.backward)
    assert report.verdict == "fail" if kernel.bug else report.ok, report
    assert CAUSES.get(kernel.bug, "") in str(report)
