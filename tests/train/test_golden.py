"""Real files reproduce what MindSpore computed."""

import jax
import numpy as np
import pytest

import msjax
from msjax import schema
from tests.helpers import (
    MODEL_NAMES,
    MODELS,
    about,
    assert_close,
    golden,
    golden_batches,
    model_path,
    outside,
    run_in_lite,
)


@pytest.mark.parametrize("name", [n for n in MODEL_NAMES if about(MODELS / n)["deterministic"]])
@pytest.mark.usefixtures("quick_compile")
def test_three_steps(name):
    model, want, tolerance = (
        msjax.load(model_path(name)),
        golden(name),
        about(MODELS / name)["tolerance"],
    )
    losses = [np.mean(model.train_step(*batch)) for batch in golden_batches(name)]
    assert_close(np.array(losses), want["loss"], tolerance)
    after = {key.removeprefix("after/"): value for key, value in want.items() if "after/" in key}
    assert_close({key: model.variables[key] for key in after}, after, tolerance)


@pytest.mark.parametrize("name", [n for n in MODEL_NAMES if (MODELS / n / "infer.ms").exists()])
@pytest.mark.usefixtures("quick_compile")
def test_both_kinds_of_file_predict(name):
    with np.load(MODELS / name / "infer.npz") as want:
        for file in "infer.ms", "model.ms":
            got = msjax.load(MODELS / name / file).predict(want["in0"])
            assert_close(got, want["out0"], about(MODELS / name)["tolerance"])


@pytest.mark.parametrize("name", ["lenet5", "resnet20", "mobilenetv2_035"])
def test_full_size_models(name):
    folder = outside("MSJAX_TEST_DATA", "large", name)
    model, rng, want = msjax.load(folder / "model.ms"), np.random.RandomState(0), about(folder)
    batch, height, width, channels = model.inputs[0].shape
    batches = [
        (rng.randn(batch, channels, height, width).transpose(0, 2, 3, 1), rng.randint(0, 10, batch))
        for _ in range(3)
    ]
    with np.load(folder / "infer.npz") as inference:
        got = msjax.load(folder / "infer.ms").predict(batches[0][0])
        assert_close(got, inference["out0"], want["tolerance"])
    losses = [np.mean(model.train_step(*batch)) for batch in batches]
    if name == "mobilenetv2_035":
        # A change of one ulp in the input moves its third loss by three times the tolerance,
        # by tipping ReLU6 units over their kinks. So that loss is taken in float64.
        with jax.enable_x64(True):
            state, step = model.program.init(), jax.jit(model.program.train_step)
            state = state._replace(variables=jax.tree.map(np.float64, state.variables))
            for x, labels in batches:
                state, loss = step(state, (np.float64(np.float32(x)), np.eye(10)[labels]))
            losses[2] = loss.item()
    assert_close(np.array(losses), np.array(want["losses"]), want["tolerance"])


@pytest.mark.parametrize(
    "name", ["conv_train_model", "lenet_tod", "lenet_train_1_2", "lenet_train_2_1", "mix_lenet_tod"]
)
def test_lites_own_samples_train_and_survive_a_round_trip(rng, name):
    path = outside("MSJAX_TEST_DATA", "upstream", f"{name}.ms")
    assert schema.read(schema.to_bytes(schema.read(path))) == schema.read(path)
    model = msjax.load(path)
    x = rng.random(model.inputs[0].shape)
    labels = np.full(len(x), 3)
    losses = [np.mean(model.train_step(x, labels)) for _ in range(12)]
    assert losses[-1] < losses[0]


def test_lites_own_inference_sample(tmp_path, rng):
    path = outside("MSJAX_TEST_DATA", "upstream", "lenet_tod_infer.ms")
    x = rng.random((2, 32, 32, 1), np.float32)
    want = run_in_lite(tmp_path, {"lenet": (schema.to_bytes(schema.read(path)), [x])})
    assert_close(msjax.load(path).predict(x), want["lenet"])
