"""Every transformation gives the same for an op as for its reference."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from msjax import ops
from msjax.ops.conv import problem
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compile")


def lstm(op, x, w):
    y, (h, c) = op(x.swapaxes(0, 1), ops.LSTMWeights(w, w[:, :2]))
    return y.swapaxes(0, 1) + (h * c).swapaxes(0, 1)


def batch_norm(op, x, w):
    y, mean, variance = op(x, w, w * w)
    return y + mean * variance


# An op, how to call it on a batch and a parameter, and the shapes of those two.
SUBJECTS = {
    "dense": (
        ops.conv2d,
        lambda op, x, w: op(x, w, stride=2, padding=1),
        (8, 5, 4, 2),
        (3, 2, 2, 3),
    ),
    "depthwise": (ops.conv2d, lambda op, x, w: op(x, w, groups=2), (8, 4, 4, 2), (2, 2, 1, 2)),
    "winograd": (
        ops.conv2d,
        lambda op, x, w: op(x, w, algorithm="winograd2"),
        (8, 4, 4, 2),
        (3, 3, 2, 2),
    ),
    "max pool": (ops.max_pool2d, lambda op, x, w: op(x * w, 2, stride=1), (8, 3, 4, 2), (2,)),
    "avg pool": (ops.avg_pool2d, lambda op, x, w: op(x * w, 2, padding="same"), (8, 3, 4, 2), (2,)),
    "batch norm": (ops.batch_norm, batch_norm, (8, 3, 2), (2,)),
    "layer norm": (
        ops.layer_norm,
        lambda op, x, w: (lambda y, m, v: y + (m * v)[..., None])(*op(x, w, w * w)),
        (8, 3, 4),
        (4,),
    ),
    "loss": (ops.softmax_cross_entropy, lambda op, x, w: op(x, x * w), (8, 3), (3,)),
    "lstm": (ops.lstm, lstm, (8, 3, 3), (8, 3)),
}


@pytest.fixture(params=SUBJECTS)
def subject(request, rng):
    op, call, *shapes = SUBJECTS[request.param]

    def loss(op):
        return lambda x, w: jnp.sin(call(op, x, w)).sum()

    return loss(op), loss(op.reference), *(normal(rng, *shape) for shape in shapes)


def grad(function):
    return jax.grad(function, (0, 1))


def stacked(array):
    return jnp.stack([array, array / 2, -array])


TRANSFORMATIONS = {
    "jvp": lambda f, x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w))),
    "forward over reverse": lambda f, x, w: jax.hessian(f, 1)(x, w),
    "reverse over reverse": lambda f, x, w: grad(lambda x, w: jnp.sin(grad(f)(x, w)[1]).sum())(
        x, w
    ),
    "reverse over forward": lambda f, x, w: grad(lambda x, w: jax.jvp(f, (x, w), (x, w))[1])(x, w),
    "vmap of grad": lambda f, x, w: jax.vmap(grad(f), (0, None))(stacked(x), w),
    "grad of vmap": lambda f, x, w: grad(lambda x, w: jax.vmap(f, (None, 0))(x, w).sum())(
        x, stacked(w)
    ),
    "checkpoint in scan": lambda f, x, w: grad(
        lambda x, w: jax.lax.map(lambda x: jax.checkpoint(f)(x, w), x).sum()
    )(stacked(x), w),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(subject, name):
    ours, reference, x, w = subject
    got, want = (jax.jit(partial(TRANSFORMATIONS[name], f))(x, w) for f in (ours, reference))
    assert_close(got, want, 2e-4)


def test_eager(subject):
    ours, reference, x, w = subject
    assert_close(
        jax.value_and_grad(ours, (0, 1))(x, w),
        jax.jit(jax.value_and_grad(reference, (0, 1)))(x, w),
        1e-4,
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float64", 1e-12)]
)
@pytest.mark.parametrize("name", ["dense", "depthwise", "max pool", "lstm"])
def test_dtypes(rng, name, dtype, tolerance):
    op, call, *shapes = SUBJECTS[name]

    @partial(jax.jit, static_argnums=0)
    def run(op, x, w):
        y, pull = jax.vjp(partial(call, op), x, w)
        return y, *pull(jnp.ones_like(y))

    with jax.enable_x64(dtype == "float64"):
        arguments = [jnp.asarray(normal(rng, *shape), dtype) for shape in shapes]
        got = run(op, *arguments)
        assert {leaf.dtype.name for leaf in got} == {dtype}
        assert_close(got, run(op.reference, *arguments), tolerance)


def test_lowers_for_accelerators(subject):
    ours, _, x, w = subject
    exported = jax.export.export(jax.jit(grad(ours)), platforms=("cpu", "cuda", "tpu"))(x, w)
    assert_close(exported.call(x, w), jax.jit(grad(ours))(x, w))


def test_exports_for_any_batch_size(subject):
    ours, reference, x, w = subject
    spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(grad(ours)))(spec, w)
    assert_close(exported.call(x, w), jax.jit(grad(reference))(x, w), 1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_xlas_own_convolution(rng, platform):
    step = jax.jit(jax.value_and_grad(lambda x, w: ops.conv2d(x, w, groups=2).sum(), (0, 1)))
    exported = jax.export.export(step, platforms=[platform])(
        normal(rng, 2, 4, 4, 2), normal(rng, 2, 2, 1, 2)
    )
    assert exported.mlir_module().count("stablehlo.convolution") == 3


@pytest.mark.parametrize("axes", ["auto", "explicit", "manual"])
def test_a_sharded_batch_is_not_gathered(monkeypatch, subject, axes):
    monkeypatch.setattr(problem, "MAX_WORKSPACE_BYTES", 1)  # one sample per device in a block
    ours, reference, x, w = subject
    x = np.concatenate([x, x[:4] + 1])
    kind = AxisType.Explicit if axes == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    if axes == "manual":
        local, whole = ours, reference
        ours = jax.shard_map(
            lambda x, w: jax.lax.psum(local(x, w), "batch"),
            mesh=mesh,
            in_specs=(P("batch"), P()),
            out_specs=P(),
        )
        reference = lambda x, w: jax.vmap(whole, (0, None))(x.reshape(4, 3, *x.shape[1:]), w).sum()  # noqa: E731
    want = jax.jit(grad(reference))(x, w)
    with jax.set_mesh(mesh):
        placed = jax.device_put((x, w), (NamedSharding(mesh, P("batch")), NamedSharding(mesh, P())))
        compiled = jax.jit(grad(ours)).lower(*placed).compile()
        assert_close(compiled(*placed), want, 1e-4)
    assert "all-gather" not in compiled.as_text()


def test_an_output_that_ignores_the_mapped_argument_is_counted_once(rng):
    x = normal(rng, 5, 2)

    def total(op, x):
        return sum(leaf.sum() for leaf in jax.vmap(lambda w: op(x, w, w))(jnp.ones((3, 2))))

    assert_close(
        jax.grad(total, 1)(ops.batch_norm, x), jax.grad(total, 1)(ops.batch_norm.reference, x)
    )


def test_only_the_wanted_gradients_are_traced(rng):
    x, w = normal(rng, 1, 4, 4, 2), normal(rng, 3, 3, 2, 2)
    text = str(jax.make_jaxpr(jax.grad(lambda w: ops.conv2d(x, w).sum()))(w))
    assert "conv2d_grad_filter" in text
    assert "conv2d_grad_input" not in text


def test_a_reference_has_no_rule_of_ours(subject):
    _, reference, x, w = subject
    assert "custom_jvp" not in str(jax.make_jaxpr(reference)(x, w))


def test_ops_can_be_pickled():
    assert pickle.loads(pickle.dumps(ops.conv2d)) is ops.conv2d
