from tests.helpers import python


def test_importing_is_lazy():
    code = "import sys, msjax, msjax.schema, msjax.cli; print({'jax', 'flax'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
