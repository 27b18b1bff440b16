import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import generate
from tests.helpers import ROOT, model_path, outside, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(folder)}
    result = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_generated_files_are_current():
    for path, text in generate.contents().items():
        assert path.read_text() == text, "run python docs/generate.py"


def test_the_api_page_is_current():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    assert (ROOT / "docs" / "api.md").read_text() == generate.api(), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
@pytest.mark.usefixtures("quick_compile")
def test_the_python_runs(tmp_path, page):
    code = "\n".join(blocks(page, "python"))
    if "flax" in code:
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    shutil.copy(model_path("lenet_momentum"), tmp_path / "lenet.ms")
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_verify_command_runs(tmp_path):
    (script,) = blocks(ROOT / "docs" / "checking.md", "sh")
    assert '"ok": true' in shell(script, tmp_path)


def test_the_way_from_fashion_mnist_to_lite(tmp_path):
    page = ROOT / "docs" / "command-line.md"
    shutil.copy(outside("MSJAX_TEST_DATA", "upstream", "lenet_tod.ms"), tmp_path)
    (script,), (in_lite,) = blocks(page, "sh"), blocks(page, "py")
    script = re.sub(r"data=\S+", f"data='{outside('MSJAX_FASHION_MNIST')}'", script)
    assert float(re.search(r"accuracy (\S+)", shell(script, tmp_path))[1]) > 0.8
    (tmp_path / "run.py").write_text(in_lite)
    classes = shell(f"'{outside('MSJAX_LITE_PYTHON')}' run.py", tmp_path)
    assert len(re.findall(r"\d", classes)) == 32


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("find_a_bug", "overwritten.*PASS"),
        ("train_lenet", "export: (9.|100)%"),
        ("check_torch", "PASS.*bfloat16"),
    ],
)
def test_examples(name, printed):
    if "torch" in name:
        pytest.importorskip("torch")
    result = python(ROOT / "examples" / f"{name}.py")
    assert re.search(printed, result.stdout, re.DOTALL), result.stderr
