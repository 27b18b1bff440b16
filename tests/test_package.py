import re

import pytest

from docs import generate
from tests.helpers import ROOT, python


def test_importing_is_lazy():
    code = "import sys, msjax, msjax.schema, msjax.cli; print({'jax', 'flax'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_the_generated_files_are_current():
    for path, text in generate.contents().items():
        assert path.read_text() == text, "run python docs/generate.py"


@pytest.mark.parametrize(
    ("name", "printed"), [("find_a_bug", "overwritten.*PASS"), ("train_lenet", "export: (9.|100)%")]
)
def test_examples(name, printed):
    result = python(ROOT / "examples" / f"{name}.py")
    assert re.search(printed, result.stdout, re.DOTALL), result.stderr
