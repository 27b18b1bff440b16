import re
import shutil

import pytest

from docs import generate
from tests.helpers import ROOT, model_path, python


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


def test_without_flax_nnx_says_what_to_install():
    result = python("-c", "import sys; sys.modules['flax'] = None; import msjax.nnx")
    assert 'pip install ".[flax]"' in result.stderr


@pytest.mark.parametrize(
    "page", ["README.md", "docs/checking.md", "docs/training.md", "docs/flax.md", "docs/kernels.md"]
)
def test_the_code_in_the_docs_runs(tmp_path, page):
    if "flax" in page:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    shutil.copy(model_path("lenet_momentum"), tmp_path / "lenet.ms")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    result = python("-c", "\n".join(blocks), cwd=tmp_path)
    assert (bool(blocks), result.returncode) == (True, 0), result.stderr
