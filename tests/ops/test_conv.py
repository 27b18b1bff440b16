import re
from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from msjax import MsjaxError, ops
from msjax.ops import _window
from msjax.ops.conv import problem, products, select
from tests.helpers import assert_close, normal, torch_value_and_gradients, value_and_gradients


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def convolutions(draw, algorithm=None):
    winograd = str(algorithm).startswith("winograd")
    sides = [3, 5] if algorithm == "winograd2" else [3]
    kernel = (draw(st.sampled_from(sides)),) * 2 if winograd else draw(pairs(1, 4))
    stride = (1, 1) if winograd or algorithm == "adjoint" else draw(pairs(1, 3))
    dilation = (1, 1) if winograd else draw(pairs(1, 2))
    groups, outputs = draw(st.sampled_from([1, 2, 3, 9])), draw(st.integers(1, 3))
    inputs = draw(st.integers(1, 3))
    size = [(k - 1) * d + draw(st.integers(1, 7)) for k, d in zip(kernel, dilation, strict=True)]
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = draw(st.tuples(pairs(0, 3), pairs(0, 3)))
    return (
        (draw(st.integers(1, 3)), *size, inputs * groups),
        (*kernel, inputs, outputs * groups),
        options,
    )


def torch_conv(torch, x, w, padding, **options):
    padded = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (*padding[1], *padding[0]))
    return torch.nn.functional.conv2d(padded, w.permute(3, 2, 0, 1), **options).permute(0, 2, 3, 1)


@pytest.mark.parametrize("algorithm", [None, *select.ALGORITHMS])
@settings(max_examples=7)
@given(data=st.data())
def test_agrees_with_torch(torch, algorithm, data):
    x_shape, w_shape, options = data.draw(convolutions(algorithm))
    rng = np.random.default_rng(0)
    arguments = normal(rng, *x_shape), normal(rng, *w_shape)
    want, dy = torch_value_and_gradients(
        torch, partial(torch_conv, torch, **options), arguments, rng
    )
    ours = partial(ops.conv2d, algorithm=algorithm, **options)
    assert_close(value_and_gradients(ours, arguments, dy), want, 5e-5)
    assert_close(jax.jit(partial(ops.conv2d.reference, **options))(*arguments), want[0])


@settings(max_examples=10)
@given(convolutions(), pairs(0, 2))
def test_transposed_agrees_with_torch(torch, convolution, extra):
    (*leading, _), w_shape, options = convolution
    rng = np.random.default_rng(0)
    arguments = normal(rng, *leading, w_shape[3]), normal(rng, *w_shape)
    (top, bottom), (left, right) = options["padding"]
    assume(top + bottom < leading[1] and left + right < leading[2])

    def theirs(x, w):
        shared = {name: options[name] for name in ("stride", "dilation", "groups")}
        full = torch.nn.functional.conv_transpose2d(
            x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), **shared
        )
        cropped = torch.nn.functional.pad(full, (-left, extra[1] - right, -top, extra[0] - bottom))
        return cropped.permute(0, 2, 3, 1)

    want, dy = torch_value_and_gradients(torch, theirs, arguments, rng)
    ours = partial(ops.conv2d_transpose, output_padding=extra, **options)
    assert_close(value_and_gradients(ours, arguments, dy), want, 2e-5)


@pytest.mark.parametrize(
    ("algorithm", "groups", "stride"),
    [
        ("products", 2, 2),
        ("winograd4", 1, 1),
        ("pixels", 1, 1),
        ("xla", 2, 1),
        ("depthwise", 4, 1),
        ("depthwise", 4, 2),
        ("depthwise", 2, 1),
    ],
)
def test_the_paths_for_large_inputs(monkeypatch, rng, algorithm, groups, stride):
    """Blocks that overlap at the end of the batch, and borders computed apart."""
    monkeypatch.setattr(problem, "MAX_WORKSPACE_BYTES", 60_000)
    monkeypatch.setattr(_window, "_MAX_PADDED_COPY", 0)
    arguments = normal(rng, 13, 11, 19, 4), normal(rng, 3, 3, 4 // groups, 4)
    options = {"padding": ((4, 1), (0, 2)), "groups": groups, "stride": stride}
    dy = normal(rng, *ops.conv2d.reference(*arguments, **options).shape)
    ours = partial(ops.conv2d, algorithm=algorithm, **options)
    assert "scan" in str(jax.make_jaxpr(jax.vjp(ours, *arguments)[1])(dy))
    want = value_and_gradients(partial(ops.conv2d.reference, **options), arguments, dy)
    assert_close(value_and_gradients(ours, arguments, dy), want, 1e-4)


@pytest.mark.parametrize(("groups", "stride", "top"), [(1, 1, 0), (2, 2, 0), (1, 2, 1)])
def test_wide_rows_run_in_one_dimension_unless_padding_is_above(rng, groups, stride, top):
    arguments = normal(rng, 2, 1, 15, 18 * groups), normal(rng, 1, 3, 18, 10 * groups)
    options = {"padding": ((top, 0), (3, 1)), "groups": groups, "stride": stride, "dilation": 2}
    dy = normal(rng, *ops.conv2d.reference(*arguments, **options).shape)
    want = value_and_gradients(partial(ops.conv2d.reference, **options), arguments, dy)
    step = jax.jit(partial(value_and_gradients, partial(ops.conv2d, **options)))
    assert_close(step(arguments, dy), want, 1e-4)
    assert ("[b, 0, f]x[0, i, o]" in step.lower(arguments, dy).as_text()) == (top == 0)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_filter_gradient_whose_patches_would_not_fit(rng, groups):
    x, dy = normal(rng, 1, 21, 23, 24), normal(rng, 1, 7, 23, 2)
    options = {"stride": (2, 1), "dilation": (2, 1), "padding": (2, 3), "groups": groups}
    arguments = dy, x, (7, 7, 24 // groups, 2)
    assert not products.fits(problem.Problem.of(x.shape, arguments[2], precision=None, **options))
    got = ops.conv2d_grad_filter(*arguments, algorithm="products", **options)
    assert_close(got, ops.conv2d_grad_filter.reference(*arguments, **options))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "chosen"),
    [
        ((8, 16, 16, 64), (3, 3, 64, 64), {"winograd4"}),
        ((16, 32, 32, 1), (5, 5, 1, 6), {"depthwise", "pixels"}),
        ((2, 9, 9, 1), (3, 3, 1, 1), {"depthwise", "xla"}),
        ((8, 24, 24, 16), (3, 3, 16, 4), {"adjoint"}),
        ((4, 8, 8, 8), (3, 3, 8, 8), {"xla"}),
        ((2, 9, 9, 32), (3, 3, 4, 32), {"depthwise"}),
    ],
)
def test_the_default_choices_are_right(rng, x_shape, w_shape, chosen):
    options = {"padding": "same", "groups": x_shape[3] // w_shape[2]}
    sizes = problem.Problem.of(x_shape, w_shape, 1, dilation=1, precision=None, **options)
    assert {
        select.fastest_on_cpu(which, sizes) for which in get_args(select.Pass.__value__)
    } == chosen
    arguments, dy = (normal(rng, *x_shape), normal(rng, *w_shape)), normal(rng, *sizes.y_shape)
    got, want = (
        value_and_gradients(partial(conv, **options), arguments, dy)
        for conv in (ops.conv2d, ops.conv2d.reference)
    )
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.abs(ours - theirs).max() < 1e-5 * np.abs(theirs).max()


@pytest.mark.parametrize("algorithm", select.ALGORITHMS)
def test_an_infinity_spreads_no_further_than_in_the_direct_sum(rng, algorithm):
    x, w, dy = normal(rng, 1, 9, 9, 2), normal(rng, 3, 3, 1, 2), normal(rng, 1, 7, 7, 2)
    x[0, 4, 4, 0], dy[0, 2, 3, 0] = np.inf, np.nan
    got = value_and_gradients(partial(ops.conv2d, groups=2, algorithm=algorithm), (x, w), dy)
    assert [int((~np.isfinite(leaf)).sum()) for leaf in jax.tree.leaves(got)] == [9, 9, 9]


@pytest.mark.parametrize("algorithm", select.ALGORITHMS)
def test_every_product_gets_the_precision(algorithm):
    conv = partial(ops.conv2d, precision="high", algorithm=algorithm)
    x, w, dy = np.ones((1, 9, 9, 2), "f"), np.ones((3, 3, 2, 2), "f"), np.ones((1, 7, 7, 2), "f")
    text = jax.jit(lambda x, w, dy: (jax.vjp(conv, x, w)[1](dy), conv(x, w))).lower(x, w, dy)
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text.as_text())
    assert lines or algorithm == "depthwise"
    assert [line for line in lines if not re.search(r"\bHIGH\b", line)] == []


def test_groups_with_stride_and_dilation():
    x = np.float32([range(1, 7), range(10, 70, 10)]).T[None, None]
    w = np.float32([[1, 2], [3, 4]]).T[None, :, None]
    conv = partial(ops.conv2d, stride=(1, 2), dilation=(1, 2), groups=2)
    y, (dx, dw) = value_and_gradients(conv, (x, w), np.float32([[1, -1], [2, 5]]).T[None, None])
    assert y[0, 0].T.tolist() == [[7, 13], [150, 290]]
    assert dw[0, :, 0].T.tolist() == [[-2, -2], [170, 310]]
    assert dx[0, 0].T.tolist() == [[1, 0, 1, 0, -2, 0], [6, 0, 23, 0, 20, 0]]


def test_strided_transpose():
    x, w, dy = (np.float32(v).reshape(1, 1, -1, 1) for v in ([1, 2], [5], [1, 2, 3, 4]))
    y, (dx, dw) = value_and_gradients(partial(ops.conv2d_transpose, stride=(1, 3)), (x, w), dy)
    assert (y.ravel().tolist(), dx.ravel().tolist(), dw.item()) == ([5, 0, 0, 10], [5, 20], 9)


@pytest.mark.parametrize(
    ("padding", "explicit"),
    [("SAME", ((0, 1), (1, 1))), ("Valid", 0), (1, ((1, 1), (1, 1))), ([0, 2], ((0, 0), (2, 2)))],
)
def test_spellings_of_padding(rng, padding, explicit):
    conv = partial(ops.conv2d, normal(rng, 1, 6, 5, 2), normal(rng, 3, 3, 2, 2), stride=2)
    assert_close(conv(padding=padding), conv(padding=explicit), 0)


def test_an_empty_batch(rng):
    x, w = np.zeros((0, 5, 5, 2), np.float32), normal(rng, 3, 3, 2, 4)
    y, (dx, dw) = value_and_gradients(ops.conv2d, (x, w), np.zeros((0, 3, 3, 4), np.float32))
    assert (y.shape, dx.shape, dw.any()) == ((0, 3, 3, 4), x.shape, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride must be"),
        ({"padding": "full"}, "padding must be"),
        ({"padding": -1}, "padding must be"),
        ({"groups": 2}, "has 2 channels"),
        ({"groups": 3}, "groups must divide"),
        ({"dilation": 3}, "does not fit"),
        ({"algorithm": "winograd4", "stride": 2}, "does not apply"),
        ({"algorithm": "fft"}, "must be one of"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(MsjaxError, match=message):
        ops.conv2d(jnp.ones((1, 5, 5, 2)), jnp.ones((3, 3, 2, 4)), **options)


def test_a_cotangent_of_the_wrong_shape_is_refused():
    with pytest.raises(MsjaxError, match=r"dy must have shape \(1, 3, 3, 4\)"):
        ops.conv2d_grad_input(jnp.ones((1, 4, 3, 4)), jnp.ones((3, 3, 2, 4)), (1, 5, 5, 2))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups", "stride"),
    [
        ((16, 56, 56, 96), (3, 3, 1, 96), 96, 1),
        ((1, 90, 90, 32), (7, 7, 1, 32), 32, 1),
        ((1, 112, 112, 64), (3, 3, 2, 64), 32, 1),
        ((1, 64, 64, 128), (3, 3, 128, 128), 1, 1),
        ((3, 7, 7, 512), (3, 3, 512, 512), 1, 1),
        ((32, 32, 32, 1), (5, 5, 1, 6), 1, 1),
        ((1, 224, 224, 3), (7, 7, 3, 16), 1, 2),
    ],
)
def test_temporary_memory_is_bounded(x_shape, w_shape, groups, stride):
    def memory(conv):
        conv = partial(conv, padding="same", groups=groups, stride=stride)
        arguments = tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in (x_shape, w_shape))
        step = jax.jit(partial(value_and_gradients, conv))
        return step.lower(arguments, jax.eval_shape(conv, *arguments)).compile().memory_analysis()

    ours, stock = memory(ops.conv2d), memory(ops.conv2d.reference)
    operands = ours.argument_size_in_bytes + ours.output_size_in_bytes
    assert ours.temp_size_in_bytes <= max(4 * operands, stock.temp_size_in_bytes)


def test_convolutions_in_a_loop_keep_the_layout_of_the_fast_path(rng):
    def step(w, x):
        return w - jax.grad(lambda w, x: ops.conv2d(ops.conv2d(x, w), w).sum())(w, x), None

    run = jax.jit(partial(jax.lax.scan, step))
    text = run.lower(normal(rng, 3, 3, 16, 16), normal(rng, 2, 4, 8, 8, 16)).compile().as_text()
    if jax.default_backend() == "cpu":
        assert text.count("dim_labels=") == text.count("dim_labels=b01f_01io->b01f") > 0


def test_a_pass_keeps_its_memory_limit_when_another_reads_its_result():
    def loss(x, w):
        return (ops.conv2d_transpose(x, w, stride=2, padding="same") ** 2).sum()

    x, w = np.zeros((32, 4, 4, 256), "float32"), np.zeros((4, 4, 128, 256), "float32")
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 2 * (x.nbytes + w.nbytes)


@pytest.mark.parametrize("odd", [0, np.nan])
def test_under_vmap_one_branch_runs_and_a_nan_stays_in_its_place(rng, odd):
    x, w = normal(rng, 3, 1, 8, 8, 4), normal(rng, 3, 3, 4, 4)
    x[1, 0, 0, 0, 0] = odd
    mapped = jax.vmap(partial(ops.conv2d, w=w, algorithm="winograd2"))
    assert re.search(r"is_finite.*cond\[.*conv_general", str(jax.make_jaxpr(mapped)(x)), re.S)
    np.testing.assert_allclose(mapped(x)[:, 0], ops.conv2d.reference(x[:, 0], w), atol=2e-5)
