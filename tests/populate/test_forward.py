"""The forward primitives, against MindSpore Lite's runtime and against their own inference."""

import numpy as np
import pytest

import msjax
from msjax.populate import populate
from msjax.schema import TensorSpec
from tests.helpers import Builder, assert_close, run_in_lite
from tests.populate.forward_cases import CASES, WANTED

pytestmark = pytest.mark.usefixtures("quick_compile")


def one_node(primitive, inputs, outputs):
    graph = Builder()
    tensors = graph.input("x", inputs[0].shape, inputs[0].dtype), *map(graph.constant, inputs[1:])
    count = 5 if primitive.name == "LSTM" and len(inputs) == 4 else outputs
    made = graph.node(primitive.name, *tensors, outputs=count, **primitive.explicit())
    return graph.bytes(*np.atleast_1d(made).tolist()[:outputs])


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    jobs = {
        name: (one_node(*case), case[1][:1]) for name, case in CASES.items() if name not in WANTED
    }
    # On more threads, Lite's LayerNormFusion leaves out rows.
    return run_in_lite(tmp_path_factory.mktemp("lite"), jobs, threads=1)


def predicted(name):
    return msjax.load(one_node(*CASES[name])).predict(CASES[name][1][0])


@pytest.mark.parametrize("name", [name for name in CASES if name not in WANTED])
def test_agrees_with_lite(lite, name):
    assert lite[name] is not None
    assert_close(predicted(name), lite[name], 2e-4)


def test_the_exports_agree_with_lite_on_several_threads(tmp_path):
    jobs = {}
    for name in [name for name in CASES if "Norm" in name and name not in WANTED]:
        msjax.load(one_node(*CASES[name])).save(tmp_path / "export", inference=True)
        jobs[name] = (tmp_path / "export").read_bytes(), CASES[name][1][:1]
    for name, outputs in run_in_lite(tmp_path, jobs).items():
        assert_close(predicted(name), outputs, 2e-4)


@pytest.mark.parametrize("name", WANTED)
def test_agrees_with_its_definition(name):
    assert_close(predicted(name), WANTED[name])


@pytest.mark.parametrize("name", CASES)
def test_inference_describes_the_outputs(name):
    primitive, inputs, _ = CASES[name]
    op = populate(primitive)
    specs = [TensorSpec(array.shape, array.dtype, value=array) for array in inputs]
    actual = [TensorSpec(output.shape, output.dtype) for output in op(*inputs)]
    assert list(op.infer(*specs)) == actual

    for shape in (-1, *inputs[0].shape[1:]), None:
        if shape is None and primitive.name == "Unstack":
            continue
        vague = op.infer(TensorSpec(shape, inputs[0].dtype), *specs[1:])
        assert all(spec.may_equal(output) for spec, output in zip(vague, actual, strict=True))
        assert shape is None or [spec.dtype for spec in vague] == [spec.dtype for spec in actual]
