import pytest

import msjax
from msjax import schema
from tests.helpers import MODEL_NAMES, assert_close, golden_batches, model_path, run_in_lite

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
