import jax
import numpy as np
import pytest

import msjax
from msjax import MsjaxError, ops, schema
from msjax.graph import Graph, Program
from tests.helpers import MODEL_NAMES, Builder, assert_close, golden_batches, model_path, normal

POOL = {"kernel_size": [3, 3], "strides": [2, 2]}
RESIZE = {"new_height": 4, "new_width": 9, "coordinate_transform_mode": "HALF_PIXEL"}

# A forward node, its backward node and that one's inputs, and the forward as a function.
PAIRS = {
    "elu": (
        ("Activation", {"activation_type": "ELU", "alpha": 2}),
        ("ActivationGrad", {"activation_type": "ELU"}, "dy y"),
        lambda x: ops.elu(x, alpha=2),
    ),
    "gelu": (
        ("Activation", {"activation_type": "GELU", "approximate": True}),
        ("ActivationGrad", {"activation_type": "GELU"}, "dy x y"),
        lambda x: ops.gelu(x, approximate=True),
    ),
    "padded pool": (
        ("AvgPoolFusion", POOL | {"pad": [1, 1, 1, 0], "round_mode": "CEIL"}),
        ("AvgPoolGrad", POOL, "x y dy"),
        lambda x: ops.avg_pool2d(x, 3, stride=2, padding=((1, 1), (1, 0)), ceil_mode=True),
    ),
    "global pool": (
        ("MaxPoolFusion", {"global": True}),
        ("MaxPoolGrad", POOL, "x y dy"),
        lambda x: ops.max_pool2d(x, None),
    ),
    "linear resize": (
        ("Resize", RESIZE),
        ("ResizeGrad", {}, "dy x"),
        lambda x: ops.resize(x, (4, 9), coordinates="half_pixel"),
    ),
    "nearest resize": (
        ("Resize", RESIZE | {"method": "NEAREST"}),
        ("ResizeGrad", {"method": "NEAREST"}, "dy size"),
        lambda x: ops.resize(x, (4, 9), method="nearest", coordinates="half_pixel"),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_backward_node_takes_what_it_lacks_from_its_forward_node(rng, name):
    (forward, attributes), (backward, stated, order), function = PAIRS[name]
    x = normal(rng, 1, 6, 5, 2)
    y, pull = jax.vjp(function, x)
    dy, graph = normal(rng, *y.shape), Builder()
    tensors = {
        "x": graph.input("x", x.shape),
        "dy": graph.constant(dy),
        "size": graph.constant([6, 5]),
    }
    tensors["y"] = graph.node(forward, tensors["x"], **attributes)
    dx = graph.node(backward, *map(tensors.get, order.split()), **stated)
    assert_close(msjax.load(graph.bytes(dx)).predict(x), pull(dy))


def test_layer_norm_grad_takes_the_forward_epsilon(rng):
    x, dy, scale, graph = normal(rng, 2, 4), normal(rng, 2, 4), normal(rng, 4), Builder()
    axes = {"begin_norm_axis": -1, "begin_params_axis": -1}
    fed, gain = graph.input("x", x.shape), graph.constant(scale)
    _, mean, variance = graph.node(
        "LayerNormFusion", fed, gain, gain, outputs=3, epsilon=0.5, **axes
    )
    dx, *_ = graph.node(
        "LayerNormGrad", fed, graph.constant(dy), variance, mean, gain, outputs=3, **axes
    )
    want = jax.vjp(lambda x: ops.layer_norm(x, scale, scale, epsilon=0.5)[0], x)[1](dy)
    assert_close(msjax.load(graph.bytes(dx)).predict(x), want)


def test_a_shape_may_be_computed_by_the_graph(rng):
    graph, x = Builder(), normal(rng, 2, 3, 4)
    fed = graph.input("x", x.shape)
    batch = graph.node(
        "StridedSlice", graph.node("Shape", fed), *map(graph.constant, ([0], [1], [1]))
    )
    flat = graph.node("Reshape", fed, graph.node("Concat", batch, graph.constant([-1])))
    assert_close(msjax.load(graph.bytes(flat)).predict(x), x.reshape(2, 12))


def test_a_six_input_lstm_needs_no_sizes_in_its_attributes(rng):
    graph = Builder()
    constants = [normal(rng, *shape) for shape in ((1, 8, 3), (1, 8, 2), (1, 16), (4, 2), (4, 2))]
    y, *_ = graph.node(
        "LSTM", graph.input("x", (5, 4, 3)), *map(graph.constant, constants), outputs=3
    )
    assert msjax.load(graph.bytes(y)).predict(normal(rng, 5, 4, 3)).shape == (5, 1, 4, 2)


def test_nodes_read_old_values_and_no_update_is_lost():
    graph = Builder()
    x, a, b = graph.input("x", (1,)), graph.constant([1.0], "a"), graph.constant([10.0], "b")
    graph.node("Assign", a, b)
    graph.node("AssignAdd", b, a)
    graph.node("AssignAdd", b, x)
    model = msjax.load(graph.bytes(graph.node("MulFusion", a, x)))
    assert model.train_step([100]).item() == 100
    assert (model.variables["a"].item(), model.variables["b"].item()) == (10, 111)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_roles_need_neither_names_nor_node_order(name):
    file = schema.read(model_path(name))
    nodes = tuple(node._replace(name=None) for node in reversed(file.nodes))
    named, nameless = (Program(Graph(f)).roles for f in (file, file._replace(nodes=nodes)))
    assert (
        (named.data, named.targets)
        == (nameless.data, nameless.targets)
        == (file.inputs[:1], file.inputs[1:])
    )
    assert named.loss == nameless.loss
    # Only its name says that a log-softmax belongs to the loss and not to the network.
    assert named.predictions == nameless.predictions or name == "wired_nll"


def test_the_pure_step_can_be_scanned():
    program, batches = (
        Program(Graph(schema.read(model_path("mlp_bn1d")))),
        golden_batches("mlp_bn1d"),
    )
    state, losses = jax.lax.scan(
        program.train_step, program.init(), list(map(np.stack, zip(*batches, strict=True)))
    )
    model = msjax.load(model_path("mlp_bn1d"))
    assert_close(losses, np.stack([model.train_step(*batch) for batch in batches]))
    assert_close(state.variables, dict(model.variables))


def test_dropout_draws_a_fresh_mask_in_each_step():
    graph = Builder()
    x, kept = graph.input("x", (4000,)), graph.constant(np.zeros(4000), "mask")
    y, mask = graph.node("Dropout", x, outputs=2, keep_prob=0.75)
    graph.node("Assign", kept, mask)
    model, masks = msjax.load(graph.bytes(y)), []
    for _ in range(2):
        y = model.train_step(np.ones(4000))
        masks.append(model.variables["mask"])
        assert_close(y, masks[-1] / 0.75)
        assert masks[-1].mean() == pytest.approx(0.75, abs=0.03)
    assert (masks[0] == masks[1]).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.03)
    assert_close(model.predict(np.ones(4000)), np.ones(4000))


def test_an_error_names_the_node():
    graph = Builder()
    product = graph.node(
        "MatMulFusion", graph.input("x", (2, 3)), graph.constant(np.ones((4, 5))), name="fc"
    )
    with pytest.raises(MsjaxError, match="node 'fc': MatMulFusion: cannot take"):
        msjax.load(graph.bytes(product)).predict(np.ones((2, 3)))
