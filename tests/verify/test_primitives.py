from functools import partial

import numpy as np
import pytest

from msjax import verify
from msjax.populate import REGISTRY, populate

# `.ci/run` also runs `msjax verify`, fully optimised.
pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize("name", verify.select())
def test_primitive(name):
    outcome = verify.verify_primitive(name)
    assert outcome.ok, outcome


def test_every_gradient_primitive_has_cases():
    gradients = {name for name in REGISTRY if "Grad" in name or "Backprop" in name}
    assert gradients <= set(verify.CASES) <= set(REGISTRY)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["BatchNormGrad", "MaxPoolGrad", "PowerGrad"])
def test_other_dtypes(name, dtype):
    outcome = verify.verify_primitive(name, dtype=dtype, seed=1)
    assert outcome.ok, outcome


def test_another_kernel_runs_on_the_same_cases():
    def kernel(divide, primitive, dy, mask):
        return dy * mask / (primitive["keep_prob"] if divide else 1)

    assert verify.verify_primitive("DropoutGrad", partial(kernel, True), rounds=2).ok
    assert "factor of 0.25" in str(verify.verify_primitive("DropoutGrad", partial(kernel, False)))


def test_another_kernel_passes_its_own_reserve_along():
    def kernel(primitive, *inputs):
        result = populate(primitive).run(*inputs)
        for position, value in result.updates.items():
            inputs[position][...] = value
        return result.outputs

    assert verify.verify_primitive("LSTMGradWeight", kernel).ok


def test_an_activation_selects_its_primitive():
    assert verify.select(["sigmoid"]) == ["ActivationGrad", "SigmoidCrossEntropyWithLogitsGrad"]


def test_a_failure_is_false():
    outcome = verify.verify_primitive("SqrtGrad", lambda primitive, dy, y: dy / y / 2)
    assert not outcome
    assert "inputs are y, dy" in str(outcome)
    assert outcome.reports[0].findings[0].name == "x"


def test_a_sigmoid_that_overflows_fails():
    @np.errstate(all="ignore")
    def kernel(primitive, logits, targets, dy):
        return dy * (np.exp(logits) / (1 + np.exp(logits)) - targets)

    outcome = verify.verify_primitive("SigmoidCrossEntropyWithLogitsGrad", kernel)
    assert [report.ok for report in outcome.reports] == [True, True, False]


def test_your_kernel_meets_the_default_bilinear_resize():
    def kernel(primitive, *inputs):
        is_wrong = (primitive["method"], primitive["align_corners"]) == ("LINEAR", False)
        return populate(primitive)(*inputs)[0] * (2 if is_wrong else 1)

    assert not verify.verify_primitive("ResizeGrad", kernel)
