import json

import pytest
from typer.testing import CliRunner

from msjax import MsjaxError, schema
from msjax.cli import app
from msjax.verify import verify_model
from tests.helpers import MODEL_NAMES, MODELS, model_path, outside

pytestmark = pytest.mark.usefixtures("quick_compile")

DIFFERENCES = {
    "mlp_bce": "ELU gradient",
    "conv_variants": "reads the dilation",
    "pools_same": "divides by the whole window",
    "transformer_adam": "epsilon of 1e-12",
    "wired_leaky_softplus": "no gradient kernel for softplus",
}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_sound_files_pass(name):
    audit = verify_model(model_path(name))
    assert audit.ok, audit
    assert DIFFERENCES.get(name, "") in str(audit)
    assert name != "lenet_momentum" or not audit.lite_differences


def test_loss_scale_and_weight_decay_are_allowed_for():
    audit = verify_model(outside("MSJAX_TEST_DATA", "upstream", "mix_lenet_tod.ms"))
    assert (audit.ok, audit.loss_scale) == (True, pytest.approx(128))
    assert max(parameter.weight_decay for parameter in audit.parameters) == pytest.approx(4e-5)


def attributes(**changes):
    return lambda node: node._replace(primitive=node.primitive.replace(**changes))


def inputs(*order):
    return lambda node: node._replace(inputs=tuple(node.inputs[i] for i in order))


@pytest.mark.parametrize(
    ("name", "kind", "nth", "change"),
    [
        ("lenet_momentum", "Conv2DBackpropInputFusion", 0, attributes(stride=[1, 1, 2, 2])),
        ("lenet_momentum", "ActivationGrad", 1, inputs(1, 0)),
        (
            "pools_same",
            "Conv2DBackpropFilterFusion",
            1,
            attributes(pad_mode="PAD", pad_list=[2, 0, 1, 1]),
        ),
        ("pools_same", "AvgPoolGrad", 1, attributes(kernel_size=[2, 2])),
        ("resnet_bn", "AddN", 0, inputs(0)),
        ("mlp_bn1d", "BatchNormGrad", 0, attributes(is_training=False)),
        ("mlp_dropout", "DropoutGrad", 0, attributes(keep_prob=1)),
    ],
)
def test_a_planted_fault_is_pinned_on_its_node(tmp_path, name, kind, nth, change):
    file = schema.read(model_path(name))
    victim = [node for node in file.nodes if node.primitive.name == kind][nth]
    nodes = tuple(change(node) if node is victim else node for node in file.nodes)
    schema.write(file._replace(nodes=nodes), tmp_path / "planted.ms")
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "planted.ms"), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["fault"]) == (1, victim.name)


def test_the_table_lists_each_parameter():
    result = CliRunner().invoke(app, ["verify", str(model_path("mlp_bce"))])
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("0.weight", "4 of 4 gradients", "Lite differs"))


def test_an_inference_file_is_refused():
    with pytest.raises(MsjaxError, match="not a training file"):
        verify_model(MODELS / "lenet_momentum" / "infer.ms")
