import pytest

from msjax import verify
from msjax.populate import REGISTRY


@pytest.mark.parametrize("name", verify.select())
def test_primitive(name):
    outcome = verify.verify_primitive(name)
    assert outcome.ok, outcome


def test_every_gradient_primitive_has_cases():
    gradients = {name for name in REGISTRY if "Grad" in name or "Backprop" in name}
    assert gradients <= set(verify.CASES) <= set(REGISTRY)
