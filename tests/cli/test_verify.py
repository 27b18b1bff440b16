import json

import jax
import pytest
from typer.testing import CliRunner

from msjax import ops
from msjax.cli import app
from tests.helpers import python

pytestmark = pytest.mark.usefixtures("quick_compile")


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *arguments])


def test_table_and_progress():
    result = verify("biasadd")
    assert result.exit_code == 0
    header, row = (line.split() for line in result.stdout.splitlines()[:2])
    assert header == ["primitive", "cases", "worst", "error", "verdict"]
    assert (row[0], row[1], row[3]) == ("BiasAddGrad", "3", "pass")
    assert "checked BiasAddGrad" in result.stderr


PLANTED = {
    "a factor": ("BiasAddGrad", "bias_add_grad", lambda f: lambda dy: f(dy) * 1.001),
    "a flipped filter": (
        "BackpropInput",
        "conv2d_grad_input",
        lambda f: lambda dy, w, *a, **k: f(dy, w[::-1], *a, **k),
    ),
    "the full window as divisor": (
        "AvgPoolGrad",
        "avg_pool2d_grad",
        lambda f: lambda *a, **k: f(*a, **k, count_include_pad=True),
    ),
    "frozen statistics": (
        "BatchNormGrad",
        "batch_norm_grad",
        lambda f: lambda *a, **k: f(*a, **k | {"training": False}),
    ),
    "lost final states": (
        "LSTMGradData",
        "lstm_grad_data",
        lambda f: lambda dy, dstate, *a, **k: f(dy, None, *a, **k),
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_fails(monkeypatch, bug):
    primitive, kernel, plant = PLANTED[bug]
    monkeypatch.setattr(ops, kernel, plant(getattr(ops, kernel)))
    result = verify(primitive, "--json")
    (outcome,) = json.loads(result.stdout)["primitives"]
    assert (result.exit_code, outcome["verdict"]) == (1, "fail")
    assert outcome["failures"][0]["arguments"]


def test_an_unknown_name_gives_one_line():
    result = python("-m", "msjax", "verify", "MaxPoolGard")
    assert result.returncode == 2
    assert result.stderr.startswith("error: no gradient primitive matches 'MaxPoolGard'; did you")
    assert len(result.stderr.splitlines()) == 1


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout.split(", ")[1]) == (0, f"jax {jax.__version__}\n")
