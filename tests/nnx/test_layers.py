import copy
import pickle
import re
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import msjax
from msjax import MsjaxError, ops
from msjax.graph import Graph
from tests.helpers import MODELS, ROOT, assert_close, golden_batches, model_path, normal, python

pytestmark = pytest.mark.usefixtures("quick_compile")

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
layers = msjax.nnx


@nnx.jit
def output_and_gradients(model, x):
    def loss(model):
        y = jax.tree.leaves(model(x))[0]
        return jnp.sin(y).sum(), y

    return nnx.grad(loss, has_aux=True)(model)


def test_accelerate_changes_the_kernels_and_nothing_else(rng):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(2, 4, (3, 3), padding="REFLECT", rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.LayerNorm(4, rngs=rngs),
            nnx.Conv(4, 4, 3, 2, feature_group_count=4, rngs=rngs),
        )

    stock, fast, x = build(), layers.accelerate(build()), normal(rng, 2, 5, 6, 2)
    assert jax.tree.structure(nnx.state(fast)) == jax.tree.structure(nnx.state(stock))
    assert_close(output_and_gradients(fast, x), output_and_gradients(stock, x), 1e-4)
    assert_close(nnx.state(fast), nnx.state(stock))
    traced = str(jax.make_jaxpr(lambda model: model(x))(fast))
    assert all(name in traced for name in ("conv2d", "batch_norm", "layer_norm"))


def test_layers_export_for_any_batch_size(rng):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        layers.Conv(2, 4, (3, 3), rngs=rngs),
        layers.BatchNorm(4, use_running_average=True, rngs=rngs),
        layers.MaxPool((2, 2)),
        layers.ConvTranspose(4, 1, (3, 3), 4, rngs=rngs),
        layers.AvgPool((2, 2)),
        layers.load(model_path("lenet_momentum")),
    )
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 28, 20, 2"), "float32")
    run, x = jax.jit(lambda x: model(x)), normal(rng, 11, 28, 20, 2)
    assert_close(jax.export.export(run)(spec).call(x), run(x), 1e-4)


@pytest.mark.parametrize("name", ["mlp_dropout", "text_lstm"])
def test_a_file_loads_as_an_abstract_module(name):
    graph, abstract = nnx.split(nnx.eval_shape(lambda: layers.load(model_path(name))))
    real, x = layers.load(model_path(name)), golden_batches(name)[0][0][:3]
    assert jax.tree.structure(abstract) == jax.tree.structure(nnx.state(real))
    assert_close(nnx.merge(graph, nnx.state(real))(x), real(x))


def test_a_loaded_module_refuses_ids_that_are_none():
    module = layers.load(model_path("text_lstm"))
    for value, message in (99, "from -30 to 29"), (1.7, "cannot hold"):
        with pytest.raises(MsjaxError, match=message):
            module(np.full((1, 7), value))
    with pytest.raises(MsjaxError, match="takes int32, got float32"):
        jax.jit(lambda x: module(x))(np.full((1, 7), 1.7))


def test_batch_norm_has_the_dtype_of_flax():
    x, options = jnp.ones((2, 3), "bfloat16"), {"param_dtype": "bfloat16", "rngs": nnx.Rngs(0)}
    assert layers.BatchNorm(3, **options)(x).dtype == nnx.BatchNorm(3, **options)(x).dtype


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Conv", (3, 4, (2, 3), 2), {}),
        ("ConvTranspose", (3, 4, (3, 3), (2, 2)), {"padding": "VALID"}),
        ("ConvTranspose", (3, 4, 3, 2), {"padding": "SAME", "use_bias": False}),
        ("BatchNorm", (3,), {"momentum": 0.5}),
        ("LayerNorm", (3,), {"use_bias": False}),
    ],
)
def test_layers_agree_with_flax_on_two_batch_axes(rng, name, args, options):
    ours, x = getattr(layers, name)(*args, **options, rngs=nnx.Rngs(0)), normal(rng, 2, 2, 5, 4, 3)
    options = options | ({"transpose_kernel": True} if name == "ConvTranspose" else {})
    stock = getattr(nnx, name)(*args, **options, rngs=nnx.Rngs(1))
    nnx.update(stock, nnx.state(ours))
    got, want = ((output_and_gradients(m, x), nnx.state(m)) for m in (ours, stock))
    assert_close(got, want, 1e-4)
    ours.eval(), stock.eval()
    assert_close(ours(x), stock(x), 1e-4)


def test_groups_output_padding_and_dtypes():
    layer = layers.ConvTranspose(
        4,
        6,
        (3, 3),
        2,
        padding=1,
        output_padding=1,
        feature_group_count=2,
        dtype="bfloat16",
        rngs=nnx.Rngs(0),
    )
    y = layer(jnp.ones((5, 5, 4)))
    assert (y.shape, y.dtype, layer.kernel[...].dtype) == ((10, 10, 6), "bfloat16", "float32")


def test_pools():
    x = np.float32([3, 6, 9, 12])[:, None]
    assert layers.MaxPool(3, ceil_mode=True)(x).tolist() == [[9], [12]]
    assert_close(
        layers.AvgPool(3, 2, 1, ceil_mode=True, count_include_pad=True)(x),
        np.array([[3], [9], [6]]),
    )
    assert layers.AvgPool((2, 2))(jnp.ones((2, 3, 4, 6, 1))).shape == (2, 3, 2, 3, 1)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((2, 5, 6, 3), [(2, 3)]),
        ((2, 2, 5, 6, 3), [(3, 2), (2, 3), "SAME"]),
        ((5, 6, 3), [(3, 3), (2, 2), [(1, 2), (0, 1)]]),
        ((2, 7, 3), [(3,), (2,), [(1, 1)]]),
        ((2, 4, 4, 4, 3), [(2, 2, 2), (2, 2, 2)]),
    ],
)
def test_the_pooling_functions_are_flaxs(rng, name, shape, arguments):
    def results(package):
        y, pull = jax.vjp(lambda x: getattr(package, name)(x, *arguments), x)
        return y, pull(jnp.cos(y))

    x = normal(rng, *shape).round()  # with ties
    assert_close(jax.jit(lambda: results(layers))(), jax.jit(lambda: results(nnx))())


def test_accelerate_reaches_the_pools_that_a_model_stores(rng):
    pools = (partial(pool, window_shape=(2, 2)) for pool in (nnx.max_pool, nnx.avg_pool))
    model, x = nnx.Sequential(*pools), normal(rng, 2, 5, 6, 3)
    want = model(x)
    assert_close(layers.accelerate(model)(x), want)
    traced = str(jax.make_jaxpr(model.__call__)(x))
    assert all(name in traced for name in ("max_pool2d", "avg_pool2d"))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstm_to_and_from_torch(torch, rng):
    module = torch.nn.LSTM(
        3, 5, 2, batch_first=True, bidirectional=True, proj_size=4
    ).requires_grad_(False)
    layer, x = layers.LSTM.from_torch(module.state_dict(), time_major=False), normal(rng, 2, 6, 3)
    assert_close(layer(x), jax.tree.map(np.asarray, module(torch.tensor(x))))
    assert_close(layer.to_torch(), {n: t.numpy() for n, t in module.state_dict().items()}, 0)
    with pytest.raises(MsjaxError, match="this is no torch"):
        layers.LSTM.from_torch(dict(module.state_dict(), extra=x), time_major=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_lstm_follows_the_conventions(rng, tmp_path):
    def build(seed):
        return layers.LSTM(3, 4, num_layers=2, dropout=0.5, rngs=nnx.Rngs(seed))

    layer, x, lengths = build(0), normal(rng, 2, 3, 6, 3), np.array([[6, 2, 0], [1, 3, 5]])
    assert (output_and_gradients(layer, x)[1] != output_and_gradients(layer, x)[1]).any()
    layer.eval()
    y, (h, _) = layer(x, lengths=lengths)
    assert (y.shape, h.shape) == ((2, 3, 6, 4), (2, 2, 3, 4))
    assert_close(
        nnx.vmap(lambda m, x, n: m(x, lengths=n)[0], in_axes=(None, 0, 0))(layer, x, lengths), y
    )

    orbax, other = pytest.importorskip("orbax.checkpoint"), build(1)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(layer, nnx.Param))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "saved", nnx.state(other, nnx.Param)))
    other.eval()
    assert_close(other(x, lengths=lengths)[0], y, 0)


@pytest.mark.parametrize(
    ("path", "axis"), [(MODELS / "resnet_bn" / "infer.ms", 0), (model_path("lstm_raw_bidir"), 1)]
)
def test_an_imported_file_takes_any_number_of_samples(rng, path, axis):
    model = msjax.load(path)
    x = normal(rng, *model.inputs[0].shape)
    x = np.concatenate([x, x + 1], axis).take(range(5), axis)
    assert_close(nnx.jit(lambda module: module(x))(layers.load(path)), model.predict(x))


def test_an_imported_file_trains_as_its_own_nodes_do(tmp_path):
    path, (x, targets) = model_path("mlp_bn1d"), golden_batches("mlp_bn1d")[0]
    module, model = layers.load(path), msjax.load(path)
    assert isinstance(module.variables["1.moving_mean"], nnx.BatchStat)
    module.train()
    gradients = nnx.grad(lambda m: ops.softmax_cross_entropy(m(x), targets).mean())(module)
    assert_close(gradients, model.gradients(x, targets))
    model.train_step(x, targets)
    module.save(tmp_path / "saved.ms")
    name = "1.moving_variance"
    assert_close(msjax.load(tmp_path / "saved.ms").variables[name], model.variables[name])


@pytest.mark.parametrize("name", ["flax_models", "flax_linen", "flax_fine_tune"])
def test_examples(name, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # these train for real
    result = python(ROOT / "examples" / f"{name}.py")
    assert min(map(int, re.findall(r"(\d+)%", result.stdout)), default=0) >= 90, result.stderr
    assert result.returncode == 0, result.stderr


def test_accelerated_norms_survive_a_large_mean_on_any_axis(rng):
    layer = layers.accelerate(nnx.BatchNorm(6, axis=1, rngs=nnx.Rngs(0)))
    assert_close(layer(normal(rng, 4, 6, 6, 8) + 1e4).std(), 1, 1e-3)


def test_an_imported_module_can_be_pickled_and_copied():
    module, x = layers.load(model_path("mlp_bn1d")), golden_batches("mlp_bn1d")[0][0]
    for twin in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert_close(twin(x), module(x), 0)


def test_mistakes_are_named():
    rngs, x = nnx.Rngs(0), jnp.ones((2, 5, 3))
    for call, message in (
        (lambda: layers.accelerate(nnx.Conv), "takes an instance"),
        (lambda: layers.accelerate("lenet.ms"), "takes an nnx.Module"),
        (lambda: layers.load(model_path("mlp_bce")).variables["0.wieght"], "mean '0.weight'"),
        (lambda: layers.LSTM(3, 4, rngs=rngs)(x[0], (jnp.ones((1, 5, 4)),) * 2), "its time axis"),
        (lambda: layers.max_pool(x, 2), r"such as \(2, 2\)"),
        (lambda: ops.softmax_cross_entropy(x, x[..., 0]), "use sparse_softmax"),
        (lambda: ops.sparse_softmax_cross_entropy(x, x), "for rows, use softmax"),
        (lambda: layers.LSTM(4, 4, rngs=rngs)(x), "in_features=4"),
        (lambda: layers.ConvTranspose(4, 4, 2, rngs=rngs)(x), "in_features=4"),
        (lambda: layers.LayerNorm(4, rngs=rngs)(x), "num_features=4"),
        (lambda: layers.LSTM(3, 4, rngs=rngs)(x, (jnp.ones((2, 4)),) * 2), r"axes \(1, 2\)"),
    ):
        with pytest.raises(MsjaxError, match=message):
            call()


@pytest.mark.parametrize("sizes", ["b, t, 4", "b, h + 4, w + 4, 4"])
def test_layers_export_for_any_length_or_image(rng, sizes):
    rngs, spec = nnx.Rngs(0), jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), "float32")
    lstm = layers.LSTM(4, 3, bidirectional=True, rngs=rngs)
    windows = (
        lambda x: ops.conv2d(x, jnp.ones((3, 3, 4, 2)), stride=2, padding="same"),
        layers.MaxPool((2, 2)),
        layers.MaxPool((3, 3), 2, "SAME"),
        layers.AvgPool((3, 2), 2, 1, count_include_pad=True),
        layers.AvgPool((3, 3), 1, "SAME"),
    )

    @jax.jit
    def run(x):
        return (
            lstm(x, lengths=jnp.arange(x.shape[0]) + 2) if x.ndim == 3 else [f(x) for f in windows]
        )

    x = normal(rng, *(2, 7, 6)[: spec.ndim - 1], 4)
    assert_close(jax.export.export(run)(spec).call(x), run(x), 1e-5)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("running", [True, False])
def test_a_loaded_module_has_a_mode_for_dropout_and_one_for_batch_norm(rng, deterministic, running):
    modes = {"deterministic": deterministic, "use_running_average": running}
    normed, x = layers.load(model_path("mlp_bn1d")), normal(rng, 20, 7)
    before, stored = jax.tree.leaves(nnx.state(normed, nnx.BatchStat)), normed(x)
    assert np.allclose(nnx.view(normed, **modes)(x), stored) == running
    after = jax.tree.leaves(nnx.state(normed, nnx.BatchStat))
    assert all(map(np.array_equal, before, after, strict=True)) == running
    dropping, x = layers.load(model_path("mlp_dropout")), golden_batches("mlp_dropout")[0][0]
    dropping.set_attributes(**modes)
    assert np.array_equal(dropping(x), dropping(x)) == deterministic


def test_a_loaded_module_can_be_tabulated():
    assert "float32[10,3]" in re.sub(
        r"\x1b.*?m",
        "",
        nnx.tabulate(
            layers.load(model_path("mlp_bn1d")), jnp.ones((10, 7)), console_kwargs={"width": 300}
        ),
    )


def test_a_resized_head_is_saved_only_for_inference(tmp_path, rng):
    module, path, x = (
        layers.load(model_path("lenet_momentum")),
        tmp_path / "m.ms",
        normal(rng, 8, 28, 20, 1),
    )
    module.variables["9.weight"] = nnx.Param(jnp.asarray(normal(rng, 3, 32)))
    module.variables["9.bias"].set_value(jnp.zeros(3))
    module.save(path, inference=True)
    with pytest.raises(MsjaxError, match=r"has shape \(10, 32\) in the file"):
        module.save(path)
    assert_close(msjax.load(path).predict(x), module(x))
    module.variables["9.bais"] = nnx.Param(jnp.zeros(3))
    with pytest.raises(MsjaxError, match=r"did you mean '9\.bias'"):
        module.save(path, inference=True)


def test_an_op_takes_a_parameter_as_it_is(rng):
    x, w = normal(rng, 1, 4, 4, 2), jnp.asarray(normal(rng, 3, 3, 2, 2))
    assert_close(ops.conv2d(x, nnx.Param(w)), ops.conv2d(x, w))


def test_a_resized_table_has_its_own_bounds():
    module, name = layers.load(model_path("text_lstm")), "emb.embedding_table"
    module.variables[name] = nnx.Param(jnp.ones((40, 8)))
    assert np.isfinite(module(np.full((1, 7), 35))).all()
    module.variables[name] = nnx.Param(jnp.ones((20, 8)))
    with pytest.raises(MsjaxError, match="from -20 to 19"):
        module(np.full((1, 7), 25))
    module.variables[name] = jnp.ones((20, 8))
    with pytest.raises(MsjaxError, match="bare array"):
        module(np.full((1, 7), 5))


def test_a_loaded_module_refuses_images_in_bytes():
    with pytest.raises(MsjaxError, match="x / 255"):
        jax.jit(layers.load(model_path("lenet_momentum")).__call__)(
            np.ones((8, 28, 20, 1), "uint8")
        )


def test_modules_from_one_file_are_one_kind_of_pytree():
    first, other = layers.load(model_path("mlp_bn1d")), layers.load(model_path("mlp_bce"))
    for second in copy.deepcopy(first), layers.load(model_path("mlp_bn1d")):
        assert nnx.graphdef(first) == nnx.graphdef(second) != nnx.graphdef(other)
        mean, x = jax.tree.map(lambda a, b: (a + b) / 2, first, second), jnp.ones((3, 7))
        assert_close(mean(x), first(x))
    assert first(jnp.ones((0, 7))).shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "copies"), [("mlp_bn1d", 2), ("mlp_dropout", 2), ("text_lstm", 1)]
)
def test_a_loaded_module_trains_on_a_sharded_batch(name, copies):
    x, mesh = (
        np.concatenate([golden_batches(name)[0][0]] * copies),
        jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2]),
    )

    def step(x):
        module = layers.load(model_path(name))
        module.train()
        return nnx.jit(nnx.grad(lambda m, x: (m(x) ** 2).sum()))(module, x), nnx.state(
            module, nnx.BatchStat
        )

    assert_close(step(jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))), step(x), 1e-4)


def test_an_lstm_from_torch_can_be_abstract():
    weights = layers.LSTM(3, 4, rngs=nnx.Rngs(0)).to_torch()
    assert nnx.eval_shape(
        lambda: layers.LSTM.from_torch(weights, time_major=True)
    ).weight_ih_l0.shape == (16, 3)


def test_a_loaded_module_can_end_at_its_features(tmp_path, rng):
    path, x = model_path("lenet_momentum"), normal(rng, 5, 28, 20, 1)
    whole, module = layers.load(path), layers.load(path, outputs=["ReLU-op17", "MaxPool-op5"])
    features, maps = pickle.loads(pickle.dumps(module))(x)
    weight, bias = (whole.variables[name][...] for name in ("9.weight", "9.bias"))
    assert_close(features @ weight.T + bias, whole(x))
    assert (maps.shape, "9.bias" in module.variables) == ((5, 12, 8, 4), False)
    assert [spec.shape for spec in module.predictions] == [(8, 32), (8, 12, 8, 4)]
    module.save(tmp_path / "features.ms", inference=True)
    assert_close(msjax.load(tmp_path / "features.ms").predict(x), (features, maps))
    assert nnx.graphdef(whole) != nnx.graphdef(module)
    assert len(str(whole).splitlines()) < 60
    with pytest.raises(MsjaxError, match=r"named 'ReluGrad-op33'; the last .*BiasAdd-op20"):
        layers.load(path, outputs="ReluGrad-op33")


@pytest.mark.parametrize("inference", [False, True])
def test_half_precision_parameters_are_saved_as_the_files(tmp_path, inference):
    module, x = layers.load(model_path("resnet_bn")), golden_batches("resnet_bn")[0][0]
    narrow = jax.tree.map(lambda p: p.astype("bfloat16"), nnx.state(module))
    nnx.update(module, narrow)
    module.save(tmp_path / "narrow.ms", inference=inference)
    nnx.update(module, jax.tree.map(lambda p: p.astype("float32"), narrow))
    assert_close(msjax.load(tmp_path / "narrow.ms").predict(x), module(x))


def test_one_number_is_no_window_for_images():
    assert layers.MaxPool(2)(jnp.ones((2, 8, 3))).shape == (2, 4, 3)
    with pytest.raises(MsjaxError, match=r"give \(2, 2\) for images"):
        layers.MaxPool(2)(jnp.ones((2, 8, 8, 3)))


@pytest.mark.parametrize("prefix", ["rnn", "rnn."])
def test_an_lstm_from_a_whole_model_and_its_dropout(prefix):
    lstm, x = layers.LSTM(3, 4, num_layers=2, rngs=nnx.Rngs(0)), jnp.ones((2, 5, 3))
    whole = {f"rnn.{name}": value for name, value in lstm.to_torch().items()} | {"fc.bias": x}
    dropping = layers.LSTM.from_torch(whole, time_major=False, prefix=prefix, dropout=0.5)
    assert_close(dropping(x, deterministic=True), lstm(x))
    assert not np.allclose(dropping(x)[0], lstm(x)[0])
    with pytest.warns(UserWarning, match="between layers"):
        layers.LSTM(3, 4, dropout=0.5, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR"])
@pytest.mark.parametrize(
    ("window", "strides", "options"),
    [
        ((4, 3), 2, {}),
        ((2, 1), (3, 2), {"transpose_kernel": True, "use_bias": False}),
        ((3, 2), None, {"kernel_dilation": (2, 1)}),
        (5, 3, {"transpose_kernel": True, "kernel_dilation": 2}),
    ],
)
def test_an_accelerated_transposed_convolution_is_flaxs(rng, window, strides, options, padding):
    options = options | {
        "padding": padding,
        "bias_init": nnx.initializers.normal(),
        "rngs": nnx.Rngs(0),
    }
    stock, x = nnx.ConvTranspose(2, 3, window, strides, **options), normal(rng, 2, 5, 4, 2)
    fast = layers.accelerate(copy.deepcopy(stock))
    assert_close(output_and_gradients(fast, x), output_and_gradients(stock, x), 1e-4)
    assert ("conv2d" in str(jax.make_jaxpr(fast.__call__)(x))) == (padding != "CIRCULAR")


def test_mistakes_in_layout_and_in_wiring_are_named():
    module = layers.load(model_path("lenet_momentum"))
    module.variables["0.weight"].set_value(jnp.ones((5, 5, 1, 4)))
    with pytest.raises(MsjaxError, match=r"'0.weight' has shape .* in place of \(4, 5, 5, 1\)"):
        module(jnp.ones((8, 28, 20, 1)))
    with pytest.raises(TypeError, match=r"use `msjax\.nnx\.load`"):
        nnx.Sequential(msjax.load(model_path("mlp_bce")))(jnp.ones((2, 3)))
    with pytest.raises(AttributeError, match="is no cell"):
        nnx.RNN(layers.LSTM(3, 4, rngs=nnx.Rngs(0)))(jnp.ones((2, 5, 3)))
    with pytest.raises(TypeError, match=r"max_pool2d\(x, .*stride, .*'strides'"):
        ops.max_pool2d(jnp.ones((1, 4, 4, 1)), 2, strides=2)


def test_saving_nan_warns(tmp_path):
    module = layers.load(model_path("lenet_momentum"))
    module.variables["9.bias"][...] *= jnp.nan
    with pytest.warns(UserWarning, match=r"NaN, first in '9\.bias'"):
        module.save(tmp_path / "nan.ms")


@pytest.mark.parametrize("axes", [(None, "model"), ("model",)])
def test_an_lstm_takes_flaxs_sharding_annotations(axes):
    def build(init):
        return layers.LSTM(4, 8, kernel_init=init, rngs=nnx.Rngs(0))

    init, x = nnx.initializers.lecun_normal(), jnp.ones((2, 5, 4))
    want = build(init)(x)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))):
        lstm = build(nnx.with_partitioning(init, axes))
        assert lstm.weight_ih_l0[...].sharding.spec[1 if axes[0] else 0] == "model"
        assert_close(nnx.jit(lambda lstm: lstm(np.asarray(x)))(lstm), want)


def test_a_files_own_output_can_be_named():
    path, x = MODELS / "lenet_momentum" / "infer.ms", jnp.ones((8, 28, 20, 1))
    whole = msjax.load(path)
    assert_close(layers.load(path, outputs=whole.outputs[0].name)(x), whole.predict(x))


def test_accelerate_says_that_it_cannot_reach_linen():
    linen = pytest.importorskip("flax.linen")
    with pytest.warns(UserWarning, match="inside ToNNX"):
        layers.accelerate(nnx.bridge.ToNNX(linen.Conv(4, (3, 3)), rngs=nnx.Rngs(0)))


def test_outside_jit_a_module_frees_its_activations(monkeypatch):
    module, run_step, alive = layers.load(model_path("lenet_momentum")), Graph.run_step, []
    made = weakref.WeakValueDictionary()

    def counting(*arguments):
        result = run_step(*arguments)
        made.update({id(output): output for output in result.outputs})
        alive.append(len(made))
        return result

    monkeypatch.setattr(Graph, "run_step", counting)
    module(jnp.ones(module.inputs[0].shape))
    assert max(alive) <= 4 < len(alive) / 2


def test_an_imported_module_computes_in_bfloat16_also_after_pickling(rng):
    path, x = model_path("mlp_bn1d"), normal(rng, 10, 7)
    narrow = pickle.loads(pickle.dumps(msjax.nnx.load(path, compute_dtype=jnp.bfloat16)))
    assert_close(narrow(x), msjax.load(path, compute_dtype="bfloat16").predict(x), 1e-2)
    assert 1e-5 < abs(narrow(x) - msjax.nnx.load(path)(x)).max() < 0.1
    assert nnx.graphdef(narrow) != nnx.graphdef(msjax.nnx.load(path))


@pytest.mark.parametrize("name", ["mlp_bn1d", "mlp_dropout"])
def test_an_imported_module_takes_its_modes_for_one_call(name, rng):
    once, always = (msjax.nnx.load(model_path(name)) for _ in range(2))
    x = normal(rng, *once.inputs[0].shape)
    always.train()
    trained = once(x, deterministic=False, use_running_average=False)
    assert_close(trained, always(x))
    assert_close(once(x), always(x, deterministic=True, use_running_average=True))
    assert not np.allclose(trained, once(x))


def test_eval_leaves_a_freshly_loaded_module_as_it_is():
    first, second = (layers.load(model_path("mlp_bn1d")) for _ in range(2))
    first.eval()
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_flaxs_kernels_go_into_a_file_as_the_manual_says(rng):
    rngs, module = nnx.Rngs(0), layers.load(model_path("lenet_momentum"), outputs="MatMul-op13")
    first = nnx.Conv(1, 4, (5, 5), padding="VALID", rngs=rngs)
    second, dense = (
        nnx.Conv(4, 8, (5, 3), padding="VALID", rngs=rngs),
        nnx.Linear(96, 32, rngs=rngs),
    )
    for name, value in {
        "0.weight": first.kernel[...].transpose(3, 0, 1, 2),
        "3.weight": second.kernel[...].transpose(3, 0, 1, 2),
        "3.bias": second.bias[...],
        "7.weight": dense.kernel[...].reshape(4, 3, 8, -1).transpose(3, 2, 0, 1).reshape(-1, 96),
    }.items():
        module.variables[name].set_value(value)
    x, pool = normal(rng, 8, 28, 20, 1), layers.MaxPool((2, 2))
    features = nnx.Sequential(first, nnx.relu, pool, second, nnx.relu, pool)(x)
    assert_close(module(x), dense(features.reshape(8, -1)), 1e-4)


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_calls_rngs_decide_the_dropout(is_imported):
    if is_imported:
        layer, x = layers.load(model_path("mlp_dropout")), jnp.ones((16, 12))
    else:
        layer = layers.LSTM(4, 8, num_layers=2, dropout=0.3, rngs=nnx.Rngs(0))
        x = jnp.ones((2, 3, 4))
    layer.train()
    first, again, other = (
        jax.tree.leaves(nnx.Sequential(layer)(x, rngs=nnx.Rngs(seed)))[0] for seed in (1, 1, 2)
    )
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)
    assert_close(jax.tree.leaves(layer(x, rngs=nnx.Rngs(1).dropout()))[0], first, 0)
