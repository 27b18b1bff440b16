import numpy as np
import pytest

import msjax
from msjax import schema
from tests.helpers import (
    MODEL_NAMES,
    Builder,
    assert_close,
    golden_batches,
    model_path,
    run_in_lite,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_lite_runs_the_export_and_agrees_with_predict(tmp_path, rng, name):
    model, (x, _) = msjax.load(model_path(name)), golden_batches(name)[0]
    model.variables.update(
        {n: v * rng.uniform(0.8, 1.2, v.shape) + 0.01 for n, v in model.variables.items()}
    )
    path, want = tmp_path / "export", model.predict(x)
    model.save(path, inference=True)
    kinds = " ".join(node.primitive.name for node in schema.read(path).nodes)
    assert not any(word in kinds for word in ("Grad", "BatchNorm", "Dropout", "Entropy", "Assign"))
    assert_close(msjax.load(path).predict(x), want)
    assert_close(run_in_lite(tmp_path, {name: (path.read_bytes(), [x])})[name], want, 1e-4)


@pytest.mark.parametrize("name", ["resnet_bn", "mobilenetv2_adam", "transformer_adam", "mlp_bn1d"])
def test_an_export_names_its_variables_by_their_layers(tmp_path, name):
    def layers(model):
        return {variable.rpartition(".")[0] for variable in model.variables}

    model = msjax.load(model_path(name))
    model.save(tmp_path / "export", inference=True)
    assert layers(msjax.load(tmp_path / "export")) <= layers(model)


@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize(
    "name", ["transformer_adam", "text_lstm", "lstm_raw_bidir", "regression_math"]
)
def test_an_export_can_have_another_batch_size(tmp_path, rng, name, size):
    model, (x, _) = msjax.load(model_path(name)), golden_batches(name)[0]
    axis = int(name == "lstm_raw_bidir")
    x, path = x.take(rng.integers(x.shape[axis], size=size), axis), tmp_path / "export"
    model.save(path, inference=True, batch_size=size)
    assert msjax.load(path).inputs[0].shape == x.shape
    got = run_in_lite(tmp_path, {name: (path.read_bytes(), [x])})[name]
    assert_close(got, model.predict(x), 1e-4)


@pytest.mark.parametrize("name", ["text_lstm", "lstm_raw_bidir"])
def test_an_lstm_exported_for_one_sample_can_get_its_batch_back(tmp_path, name):
    model, (x, _) = msjax.load(model_path(name)), golden_batches(name)[0]
    path, size = tmp_path / "export", x.shape[name == "lstm_raw_bidir"]
    model.save(path, inference=True, batch_size=1)
    msjax.load(path).save(path, inference=True, batch_size=size)
    got = run_in_lite(tmp_path, {name: (path.read_bytes(), [x])})[name]
    assert_close(got, model.predict(x), 1e-4)


def test_a_batch_size_that_cannot_change_is_refused(tmp_path):
    graph = Builder()
    by_position = graph.constant(np.arange(4.0).reshape(4, 1))
    model = msjax.load(graph.bytes(graph.node("AddFusion", graph.input("x", (4, 3)), by_position)))
    for size in 1, 2:
        with pytest.raises(msjax.MsjaxError, match="batch size of 4 built in"):
            model.save(tmp_path / "export", inference=True, batch_size=size)
    with pytest.raises(msjax.MsjaxError, match="only a save with inference=True"):
        msjax.load(model_path("mlp_bce")).save(tmp_path / "export", batch_size=1)
    assert not list(tmp_path.iterdir())


def test_a_reshape_that_counts_the_samples_and_leaves_the_rest_open_is_rewritten(tmp_path, rng):
    graph = Builder()
    flat = graph.node("Reshape", graph.input("x", (4, 2, 6)), graph.constant([4, -1]))
    msjax.load(graph.bytes(flat)).save(tmp_path / "export", inference=True, batch_size=3)
    x = rng.random((3, 2, 6))
    assert_close(msjax.load(tmp_path / "export").predict(x), x.reshape(3, 12))
