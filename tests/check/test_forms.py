import dataclasses
import json
from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from msjax import MsjaxError, assert_gradient, check_gradient, ops
from msjax.check import torch_backward
from tests.helpers import normal

pytestmark = pytest.mark.usefixtures("quick_compile")

X = normal(np.random.default_rng(0), 6, 5)


def with_rule(forward, slope):
    function = jax.custom_vjp(lambda x: forward(x))
    function.defvjp(lambda x: (function(x), x), lambda x, dy: (dy * slope(x),))
    return function


def by_callback(x):
    return jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
    )


def by_loop(x):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]


def by_stopped_gradient(x):
    return lax.stop_gradient(jnp.sin(x))


def nested(function):
    def step(carry, row):
        return carry + lax.cond(row[0] > 0, function, jnp.cos, row), carry

    return jax.jit(lambda x: lax.scan(jax.checkpoint(step), jnp.zeros(5, "float32"), x))


FORMS = {
    "backward": lambda slope: check_gradient(
        jnp.sin, (X,), backward=lambda dy, x: (dy * slope(x),)
    ),
    "candidate": lambda slope: check_gradient(jnp.sin, (X,), candidate=with_rule(jnp.sin, slope)),
    "own rules": lambda slope: check_gradient(with_rule(jnp.sin, slope), (X,)),
    "nested rules": lambda slope: check_gradient(nested(with_rule(jnp.sin, slope)), (X,)),
    "callback": lambda slope: check_gradient(with_rule(by_callback, slope), (X[0],)),
    "while loop": lambda slope: check_gradient(with_rule(by_loop, slope), (X[0, :2],)),
    "stopped gradient": lambda slope: check_gradient(
        with_rule(by_stopped_gradient, slope), (X[0],)
    ),
    "recorded": lambda slope: check_gradient(
        jnp.sin, (X,), recorded=(X[::-1], [X[::-1] * slope(X)])
    ),
    "residuals": lambda slope: check_gradient(
        jnp.sin,
        (X,),
        forward=lambda x: (np.sin(x), slope(x)),
        backward=lambda dy, saved, x: (dy * saved,),
    ),
    "float64 for JAX": lambda slope: check_gradient(
        jnp.sin, (np.float64(X) / 3,), backward=lambda dy, x: (slope(x) * dy,)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_the_right_rule_and_fails_a_wrong_one(form):
    assert FORMS[form](jnp.cos).verdict == "pass"
    assert FORMS[form](lambda x: 1.001 * jnp.cos(x)).verdict == "fail"
    assert (jnp.ones(1).dtype, jax.config.jax_default_device) == ("float32", None)


@pytest.mark.parametrize("forward", [by_callback, by_loop])
def test_finite_differences_go_with_every_variant(forward):
    options = {"under": ["jit", "vmap", "second_order"], "edges": True}
    assert_gradient(with_rule(forward, jnp.cos), (X[0],), **options)
    first_order_only = with_rule(forward, lambda x: lax.stop_gradient(jnp.cos(x)))
    assert "second order: FAIL" in str(check_gradient(first_order_only, (X[0],), **options))


def test_finite_differences_do_not_trace_the_forward_for_each_element():
    calls = []
    assert_gradient(with_rule(lambda x: calls.append(1) or by_loop(x), jnp.cos), (X,))
    assert len(calls) < X.size


def test_finite_differences_take_a_forward_that_cannot_be_traced():
    assert_gradient(with_rule(lambda x: jnp.asarray(np.sin(np.asarray(x))), jnp.cos), (X[0],))


def test_a_float64_numpy_kernel_is_held_to_float64():
    for factor, ok in (1, True), (1 + 1e-7, False):
        backward = partial(lambda k, dy, x: (0.1 * k * dy * np.cos(x),), factor)
        assert (
            check_gradient(lambda x: 0.1 * jnp.sin(x), (np.float64(X),), backward=backward).ok == ok
        )


def test_a_torch_kernel_that_writes_into_its_inputs(torch):
    def backward(dy, x):
        return (torch.from_numpy(x).cos_().mul_(torch.from_numpy(dy)).requires_grad_(),)

    assert_gradient(jnp.sin, (X,), backward=backward)


def test_pytrees_with_integers_keys_strings_and_empty_arrays():
    def layer(params, rows, key, mode, unused):
        kept = jax.random.bernoulli(key, 0.5, (3, 5))
        return {
            "y": getattr(jnp, mode)(params["w"][rows]) * kept + params["none"].sum(),
            "rows": rows,
        }

    args = {"w": X, "none": X[:0]}, np.int32([0, 2, 2]), jax.random.key(0), "sin", 2.0

    def backward(factor, cotangent, params, *others):
        y = jax.vjp(lambda params: layer(params, *others)["y"], params)[1](cotangent["y"] * factor)
        return y[0], None, None, None, None

    assert_gradient(layer, args, candidate=layer)
    assert_gradient(layer, args, backward=partial(backward, 1))
    with pytest.raises(AssertionError, match=r"params\['w'\] float32\[6, 5\]: fail"):
        assert_gradient(layer, args, backward=partial(backward, 2))


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (lambda dy: (dy.T,), "has shape (5, 6)"),
        (lambda dy: (dy.astype("float16"),), "has dtype float16"),
        (lambda dy: (dy, dy), "expected 1 gradients"),
        (lambda dy: (None,), "no gradient was returned"),
        (lambda dy: (dy * np.nan,), "NaN or infinite"),
    ],
)
def test_malformed_gradients_fail(gradients, message):
    report = check_gradient(lambda x: x, (X,), backward=lambda dy, x: gradients(dy))
    assert report.verdict == "fail"
    assert message in str(report)


def max_abs_formula(z):
    return jnp.maximum(z, 0) - z + jnp.log1p(jnp.exp(-abs(z)))


@pytest.mark.parametrize(
    ("function", "x", "slope", "verdict"),
    [
        (abs, [0, 1], [0.3, 1], "valid at a kink"),
        (abs, [0, 1], [1.1, 1], "fail"),
        (jnp.max, [2, 2, 2, 1], [0, 0.25, 0.75, 0], "valid at a kink"),
        (jnp.max, [2, 2, 2, 1], [0, 0.25, 0.5, 0], "fail"),
        (jnp.linalg.norm, [0, 0], [0, 0], "inconclusive"),
        (max_abs_formula, [0, 0], [-0.5, -0.5], "pass"),
        (max_abs_formula, [0, 0], [-1, -1], "fail"),
        (jnp.sqrt, [-1, 4], [np.nan, 0.25], "reference not finite"),
        (jnp.floor, [0.5, 1.5], [0, 0], "inconclusive"),
        (lambda x: x * lax.stop_gradient(x), [1, 2], [2, 4], "inconclusive"),
        (lambda x: x * jnp.array([1, 1, 1e-12]), [1, 2, 3], [1, 1, 1e-12], "pass"),
    ],
)
def test_verdicts(function, x, slope, verdict):
    report = check_gradient(
        function, (np.float32(x),), backward=lambda dy, x: (dy * np.float32(slope),)
    )
    assert report.verdict == verdict, report


@pytest.mark.parametrize(("factor", "ok"), [(1, True), (1.01, False), (0, False)])
def test_tiny_elements_do_not_hide_among_large_ones(factor, ok):
    scales = np.float32([1, 1, 1, 1, 1e-12])
    slopes = scales * np.float32([1, 1, 1, 1, factor])
    assert (
        check_gradient(lambda x: x * scales, (X,), backward=lambda dy, x: (dy * slopes,)).ok == ok
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.linalg.inv(x[:5]),
        lambda x: jnp.linalg.svd(x, compute_uv=False),
        lambda x: jnp.fft.rfft(x).real,
        jnp.sort,
        jax.nn.softplus,
    ],
)
def test_jaxs_own_functions_pass(function):
    assert_gradient(function, (X,), candidate=function)


def test_another_tie_rule_in_overlapping_windows_is_valid(rng):
    def last_wins(x):
        return ops.max_pool2d(x[:, ::-1, ::-1], 3, stride=1)[:, ::-1, ::-1]

    reference = partial(ops.max_pool2d.reference, window=3, stride=1)
    report = check_gradient(reference, (normal(rng, 2, 9, 9, 3).round(),), candidate=last_wins)
    assert report.verdict == "valid at a kink", report


def test_a_plain_running_sum_of_a_million_terms_passes():
    def backward(dy, bias):
        return (np.cumsum(dy, 0, np.float32)[-1],)

    assert_gradient(
        lambda bias: jnp.broadcast_to(bias, (1_000_000, 2)), (X[0, :2],), backward=backward
    )


def test_edge_inputs_find_a_variance_that_cancels():
    def one_pass(x):
        return (x - x.mean()) * lax.rsqrt((x * x).mean() - x.mean() ** 2)

    def two_pass(x):
        return (x - x.mean()) / x.std()

    assert check_gradient(two_pass, (X,), candidate=one_pass).ok
    assert check_gradient(two_pass, (X,), candidate=two_pass, edges=True).ok
    assert "with a large offset: FAIL" in str(
        check_gradient(two_pass, (X,), candidate=one_pass, edges=True)
    )


def test_transformations():
    everything = "jit", "vmap", "second_order"
    right = check_gradient(
        jnp.multiply, (X, X[0]), backward=lambda dy, a, b: ops.mul_grad(dy, a, b), under=everything
    )
    assert (right.ok, len(right.notes)) == (True, 5)
    frozen = with_rule(jnp.sin, lambda x: lax.stop_gradient(jnp.cos(x)))
    assert "at second order: FAIL" in str(check_gradient(frozen, (X,), under=everything))


def test_shrinking_keeps_what_shows_the_bug():
    def backward(dy, x):
        return (np.where(np.arange(len(x))[:, None] < 2, dy, 0),)

    assert "still fail: x[:3, :3]" in str(
        check_gradient(lambda x: x, (X,), backward=backward, shrink=True)
    )


def test_a_report_as_json_html_and_figure():
    pyplot = pytest.importorskip("matplotlib.pyplot")

    def backward(dy, x):
        dy[4, 1] = np.inf
        return (dy,)

    report = check_gradient(lambda x: x, (X,), backward=backward, seed=7)
    saved = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (saved["ok"], saved["seed"]) == (False, 7)
    assert (
        saved["arguments"][0].items()
        >= {"name": "x", "index": [4, 1], "got": "inf", "count": 1}.items()
    )
    assert "&lt;lambda&gt;: FAIL" in report._repr_html_()
    figure = report.plot()
    assert figure.axes[0].images[0].get_array().argmax() == 21
    pyplot.close(figure)


@pytest.mark.parametrize(
    "options",
    [
        {"backward": max, "candidate": max},
        {"under": ["reverse"]},
        {"cotangents": 0},
        {"forward": max},
    ],
)
def test_misuse_is_refused(options):
    with pytest.raises(MsjaxError):
        check_gradient(jnp.sin, (X,), **options)


@pytest.mark.parametrize(("dtype", "gain"), [("bfloat16", 1), ("float32", 3)])
def test_a_layer_with_saturated_units_passes(dtype, gain):
    def backward(dy, x, w):
        y = jnp.tanh(x @ w)
        inner = dy * (1 - y * y)
        return inner @ w.T, x.T @ inner

    for seed in range(4):
        rng = np.random.default_rng(seed)
        x, w = (
            jnp.asarray(rng.normal(size=(2, 8)), dtype),
            jnp.asarray(rng.normal(size=(8, 8)), dtype),
        )
        assert_gradient(lambda x, w: jnp.tanh(x @ w), (x, gain * w), backward=backward)


def test_a_rule_is_not_its_own_oracle():
    wrong = with_rule(jnp.sin, jnp.sin)
    assert check_gradient(wrong, (X,), candidate=wrong).verdict == "fail"
    same = check_gradient(wrong, (X,), backward=lambda dy, x: (dy * np.sin(x),))
    assert "taken as true" in str(same)


def test_a_rule_that_changes_the_output_fails():
    drifted = jax.custom_vjp(lambda x: jnp.sin(x))
    drifted.defvjp(lambda x: (jnp.cos(x), x), lambda x, dy: (dy * jnp.cos(x),))
    for report in check_gradient(drifted, (X,)), check_gradient(jnp.sin, (X,), candidate=drifted):
        assert (report.verdict, "changes under differentiation" in str(report)) == ("fail", True)


def test_a_torch_reference_is_named(torch):
    with pytest.raises(MsjaxError, match="or else wrapped"):
        check_gradient(torch.sin, (X,), backward=lambda dy, x: (dy * np.cos(x),))
    for reference in torch.sin, torch.nn.Linear(5, 2), torch.autograd.Function:
        with pytest.raises(MsjaxError, match="backward=torch_backward"):
            check_gradient(reference, (torch.tensor(X),))


def test_notes_on_a_passing_gradient():
    assert check_gradient(jnp.sin, (X,), candidate=with_rule(jnp.sin, jnp.cos)).notes == ()
    assert check_gradient(nested(with_rule(jnp.sin, jnp.cos)), (X,)).notes == ()
    with pytest.warns(UserWarning, match="sin has no custom rule"):
        assert check_gradient(jnp.sin, (X,)).oracle == "itself"
    with pytest.warns(UserWarning, match="no custom rule of yours"):
        check_gradient(lambda x: jax.nn.relu(x) * jax.nn.softplus(x), (X,))
    shifted = check_gradient(jnp.sin, (X,), candidate=lambda x: jnp.sin(x) + 1)
    assert "forward results differ" in str(shifted)
    assert "goes in as backward" in str(check_gradient(jnp.sin, (X,), candidate=jnp.cos))
    mixed = check_gradient(jnp.multiply, (X, jnp.bfloat16(X)), candidate=jnp.multiply)
    assert "those of bfloat16" in str(mixed)


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        (np.sin, {}, "written in jax.numpy"),
        (lambda x: x[x > 0], {}, "must work under jax.jit"),
        (lambda x: x if x.sum() > 0 else -x, {}, "must work under jax.jit"),
        (jnp.sin, {"under": ["jit"]}, "with `under` must be JAX"),
        (jnp.sin, {"forward": np.sin}, "must return a pair"),
    ],
)
def test_mistakes_in_the_call_are_named(reference, options, message):
    with pytest.raises(MsjaxError, match=message):
        check_gradient(reference, (X,), backward=lambda dy, x: (dy * np.cos(x),), **options)


def test_edges_can_be_chosen():
    x = np.linspace(-2, 2, 12, dtype="float32")
    report = check_gradient(jnp.sin, (x,), backward=lambda dy, x: dy * np.cos(x), edges=["zeros"])
    assert report.notes == ("with zeros: pass",)
    with pytest.raises(MsjaxError, match="edges takes ties"):
        check_gradient(jnp.sin, (x,), edges="tie")


@pytest.mark.parametrize(
    ("size", "shift", "verdict"),
    [(200, 0, "valid at a kink"), (512, 0, "valid at a kink"), (28, 1, "fail"), (512, 1, "fail")],
)
def test_a_grid_that_rounds_onto_its_kinks(rng, size, shift, verdict):
    table = jnp.asarray(rng.normal(size=size), "float32")

    def sample(x, table=table):
        return jax.scipy.ndimage.map_coordinates(table, [(x + 1) / 2 * (size - 1)], 1)

    def backward(dy, x):
        return jax.vjp(partial(sample, table=jnp.roll(table, shift)), x)[1](dy)

    grid = np.arange(size, dtype="float32") * np.float32(2 / (size - 1)) - 1
    assert check_gradient(sample, (grid,), backward=backward).verdict == verdict


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float64_reaches_a_float32_kernel_as_it_is(dtype):
    def backward(dy, x, w):
        return np.float32(dy * w * (1 if x.dtype == "float32" else np.nan)), np.float32(dy * x)

    args = np.ones(8), np.ones(8, dtype)
    assert check_gradient(jnp.multiply, args, backward=backward).verdict == "fail"


@pytest.mark.parametrize("view", [np.s_[:, :3], np.s_[::-1, ::2], np.s_[1, 2, ...]])
def test_a_slice_keeps_its_strides(rng, view):
    x, seen = rng.normal(size=(4, 6)).astype("float32")[view], set()

    def backward(dy, x):
        seen.add(x.strides)
        return dy * np.cos(x)

    assert check_gradient(jnp.sin, (x,), backward=backward).ok
    assert seen == {x.strides}


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_pytorchs_autograd_on_pytrees_with_shrinking(torch, dtype):
    def layer(library, params, rows, mode):
        return getattr(library, mode)(params["w"][rows]), rows

    params = {name: torch.tensor(X).to(getattr(torch, dtype)) for name in ("w", "unused")}
    check = partial(check_gradient, partial(layer, jnp), (params, torch.tensor([0, 2]), "sin"))
    assert check(backward=torch_backward(partial(layer, torch))).ok
    wrong = torch_backward(lambda params, rows, mode: layer(torch, params, rows, "cos"))
    assert "still fail" in str(check(backward=wrong, shrink=True))


def test_gradients_are_matched_by_their_keys():
    params = OrderedDict(w=X, b=X[0])
    check = partial(check_gradient, lambda params: params["w"] + params["b"], (params,))
    assert check(backward=lambda dy, _: {"b": dy.sum(0), "w": dy}).ok
    assert "it lacks params['b'], and it has params['db']" in str(
        check(backward=lambda dy, _: {"w": dy, "db": dy.sum(0)})
    )


@pytest.mark.parametrize("integers", [2, np.arange(5)])
def test_a_gradient_for_integers_is_no_pass(integers):
    check = partial(check_gradient, lambda n, w: n * w, (integers, X[0]))
    report = check(backward=lambda dy, n, w: (dy * w, dy * n))
    assert (report.verdict, "n is a constant" in str(report)) == ("inconclusive", True)
    report = check(backward=lambda dy, n, w: (None, dy * n))
    assert (report.ok, report.notes) == (True, ())


def test_a_list_for_an_array_and_a_loss_with_its_gradient_are_named():
    report = check_gradient(lambda v: v[0] * v[1], ([1.0, 2.0],), recorded=(1.0, (np.ones(2),)))
    assert "pass np.array(v)" in str(report)
    with pytest.raises(MsjaxError, match="must return the loss alone"):
        check_gradient(lambda x: (x.sum(), x**0), (X,), recorded=(1.0, (X**0,)))


def test_a_pytorch_functions_forward_is_compared_too(torch):
    class Shifted(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 5)
        backward = staticmethod(lambda context, dy: dy)

    report = check_gradient(lambda x: x, (X,), backward=torch_backward(Shifted))
    assert "forward results differ" in str(report)
    assert check_gradient(lambda x: x + 5, (X,), backward=torch_backward(Shifted)).notes == ()
    with pytest.raises(MsjaxError, match="or by torch_backward"):
        check_gradient(jnp.sin, (X,), candidate=lambda x: x.sin())


def test_a_failed_argument_does_not_hide_anothers_failure_under_a_later_cotangent(rng):
    calls = []

    def backward(dy, a, b):
        calls.append(dy)
        return -dy, dy * (len(calls) != 3)

    report = check_gradient(jnp.add, tuple(normal(rng, 2, 2000)), backward=backward)
    assert [(f.verdict, f.count) for f in report.findings] == [("fail", 2000)] * 2


def test_pytorchs_named_results_and_writes_in_place(torch):
    top = partial(check_gradient, lambda x: lax.top_k(x, 2), (X,))
    assert top(backward=torch_backward(lambda x: x.topk(2))).ok
    assert "shapes [(6, 3)], the reference's [(6, 2)]" in str(
        top(backward=torch_backward(lambda x: x.topk(3)))
    )
    assert_gradient(jax.nn.relu, (X,), backward=torch_backward(torch.nn.ReLU(inplace=True)))


@pytest.mark.parametrize(("factor", "ok"), [(1, True), (1 + 1e-7, False)])
def test_a_python_number_leaves_a_check_in_float64(factor, ok):
    def backward(dy, x, gain):
        return dy * gain * factor, (dy * x).sum()

    assert check_gradient(jnp.multiply, (np.float64(X), 0.1), backward=backward).ok == ok


@pytest.mark.parametrize(("factor", "ok"), [(1, True), (1.05, False)])
def test_python_numbers_alone_are_float64(factor, ok):
    def backward(dy, p):
        return (-factor * dy / (1 - p),)

    assert check_gradient(lambda p: jnp.log(1 - p), (1 - 1e-8,), backward=backward).ok == ok
    assert check_gradient(jnp.sin, (0.3,), backward=lambda dy, x: factor * dy * jnp.cos(x)).ok == ok


def test_shrinking_names_the_labels_that_it_cut_too():
    def backward(dy, z, labels):
        return -dy[:, None] * (labels[:, None] == np.arange(z.shape[1])), None

    args = X, np.zeros(6, int)
    report = check_gradient(
        lambda z, y: z[np.arange(len(y)), y], args, backward=backward, shrink=True
    )
    assert "still fail: z[:1, :1], y[:1]" in str(report)


def test_a_closed_over_tensor_and_a_missing_parameter_are_named(torch):
    target = torch.tensor(X)
    with pytest.raises(MsjaxError, match=r"closes over with \.numpy"):
        check_gradient(lambda x: x - target, (X,), backward=lambda dy, x: dy)
    with pytest.raises(TypeError, match=r"the call is backward\(cotangent, x\)"):
        check_gradient(jnp.sin, (X,), backward=lambda dy: dy)


def test_a_recorded_cotangent_of_ones_is_noted():
    assert "record a random" in str(check_gradient(jnp.sin, (X,), recorded=(X * 0 + 1, np.cos(X))))
    assert not check_gradient(jnp.sin, (X,), recorded=(X, X * np.cos(X))).notes


@pytest.mark.parametrize(("sign", "edge"), [(1, "large offset"), (-1, "large negative offset")])
def test_an_offset_finds_an_overflow_on_either_side(sign, edge):
    @np.errstate(all="ignore")
    def backward(dy, x):
        return dy * np.exp(sign * x) / (1 + np.exp(sign * x)) ** 2

    report = check_gradient(jax.nn.sigmoid, (X,), backward=backward, edges="offset")
    assert f"{edge}: FAIL" in str(report)


def test_an_argument_of_ones_is_noted():
    report = check_gradient(lambda x, g: x * g, (X, X * 0 + 1), backward=lambda d, x, g: (d, d * x))
    assert report.notes == ("g is all ones, which hides a forgotten factor",)
    with pytest.warns(UserWarning, match="all ones"):
        assert_gradient(jnp.multiply, (X, X * 0 + 1), backward=lambda d, x, g: (d, d * x))


def test_one_element_shows_no_constant_factor():
    report = check_gradient(lambda a: a**3 + a, (1.0,), backward=lambda dy, a: dy * 3 * a * a)
    assert "0.75 times the true value; with one element" in str(report)


def test_under_autocast_the_tolerances_are_those_of_the_output(torch, rng):
    def check(factor):
        def linear(x, w):
            with torch.autocast("cpu", torch.bfloat16):
                return torch.nn.functional.linear(factor * x, w)

        arguments = normal(rng, 8, 16), normal(rng, 4, 16)
        return check_gradient(lambda x, w: x @ w.T, arguments, backward=torch_backward(linear))

    assert check(1).ok
    assert "the tolerances are those of bfloat16" in str(check(1))
    assert not check(1.25).ok


@pytest.mark.parametrize(
    ("factor", "note"), [(2, "right for a cotangent of 1"), (-2, "of 1 too: the sign is flipped")]
)
def test_a_scalar_loss_without_its_cotangent_is_judged_for_one(factor, note):
    x = np.linspace(-1, 1, 15, dtype="float32")
    report = check_gradient(lambda x: (x * x).sum(), (x,), backward=lambda dy, x: factor * x)
    assert not report.ok
    assert note in str(report)


@pytest.mark.parametrize(
    ("backward", "ok", "note"),
    [
        (lambda dy: 2 * dy.as_strided(dy.shape, (dy.shape[1], 1)), False, "strided cotangent"),
        (lambda dy: 2 * dy.view(-1).view(dy.shape), False, "strided cotangent"),
        (lambda dy: dy.mul_(2), True, "writes into its cotangent"),
    ],
)
def test_a_pytorch_backward_that_mishandles_its_cotangent(torch, backward, ok, note):
    methods = {"forward": lambda _, x: 2 * x, "backward": lambda _, dy: backward(dy)}
    double = type("Double", (torch.autograd.Function,), jax.tree.map(staticmethod, methods))
    report = check_gradient(lambda x: 2 * x, (X,), backward=torch_backward(double))
    assert (report.ok, note in str(report)) == (ok, True)


def test_a_small_error_under_a_strided_cotangent_shows_in_half_precision(torch):
    def backward(_, dy):
        return 2 * dy if dy.is_contiguous() else 2.4 * dy

    methods = jax.tree.map(staticmethod, {"forward": lambda _, x: 2 * x, "backward": backward})
    double = torch_backward(type("Double", (torch.autograd.Function,), methods))
    report = check_gradient(lambda x: 2 * x, (X.astype(jnp.bfloat16),), backward=double)
    assert (report.ok, "strided cotangent" in str(report)) == (False, True)


def test_a_small_error_beside_a_long_half_precision_axis_gets_a_warning(rng):
    x = normal(rng, 2, 4096).astype(jnp.bfloat16)
    assert_gradient(lambda x: 3 * x, (x,), backward=lambda dy, x: 3 * dy)
    with pytest.warns(UserWarning, match="hide a whole missing term"):
        assert_gradient(lambda x: 3 * x, (x,), backward=lambda dy, x: 3.1 * np.float32(dy))


@pytest.mark.parametrize("flag", [0, 1])
def test_a_pytorch_backward_runs_for_each_argument_alone(torch, flag):
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, dy):
            return dy, dy if ctx.needs_input_grad[flag] else None

    report = check_gradient(lambda a, b: a + b, (X, X), backward=torch_backward(Add))
    assert (report.ok, "needs_input_grad" in str(report)) == (flag == 1, flag == 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shares", "ok"), [([1, 1, 1, 0], False), ([0, 1, 0, 0], True)])
def test_a_tie_before_a_curved_function_is_counted_once(dtype, shares, ok):
    def backward(dy, x):
        return dy * np.exp(x) * np.array(shares, dtype)

    x = np.array([3, 3, 3, 0.5], dtype)
    assert check_gradient(lambda x: jnp.exp(x.max()), (x,), backward=backward).ok == ok


def test_annotations_may_name_what_only_a_type_checker_imports():
    def forward(x: Absent):  # noqa: F821
        return jnp.sin(x)

    def backward(dy: Absent, x: Absent):  # noqa: F821
        return (dy * np.cos(x),)

    x = np.linspace(-1, 1, 5, dtype="float32")
    assert check_gradient(forward, (x,), backward=backward).ok
    assert not check_gradient(forward, (x,), backward=lambda dy, x: (-backward(dy, x)[0],)).ok


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_edge_that_a_stored_activation_misses_is_explained(dtype):
    x, stored = X.astype(dtype), {}

    def forward(x):
        stored["y"] = np.tanh(x)
        return stored["y"], None

    def backward(dy, *_):
        assert dy.dtype == dtype
        return dy * (1 - stored["y"] ** 2)

    forward(x)
    assert "did not change" in str(check_gradient(jnp.tanh, (x,), backward=backward, edges="ties"))
    assert_gradient(jnp.tanh, (x,), forward=forward, backward=backward, edges="ties")


def test_a_reference_that_returns_residuals_is_explained():
    def check(backward):
        return check_gradient(
            lambda x: (jnp.exp(x),) * 2, (X,), forward=lambda x: (np.exp(x),) * 2, backward=backward
        )

    assert "without the residuals" in str(check(lambda dy, y, x: dy * y))
    with pytest.raises(AttributeError, match="without the residuals"):
        check(lambda dy, y, x: dy.T.T * y)


@pytest.mark.parametrize("earlier", ["jit", "mistake"])
@pytest.mark.parametrize("is_closed_over", [True, False])
def test_float64_data_that_jax_has_seen_stays_float64(rng, earlier, is_closed_over):
    data, w = rng.normal(size=(8, 5)), rng.normal(size=5)

    def backward(dy, w, *given):
        dz = dy / np.cosh(data @ w) ** 2
        return data.T @ dz, *[np.outer(dz, w) for _ in given]

    def forward(w, x=data):
        return jnp.tanh(x @ w)

    jitted = jax.jit(forward)
    if earlier == "jit":
        jitted(w)
    else:
        with pytest.raises(MsjaxError, match=r"jax\.numpy"):
            check_gradient(lambda w: np.tanh(data @ w), (w,), backward=backward)
    assert_gradient(forward, (w,) if is_closed_over else (w, data), backward=backward)
    assert jitted(w, data).dtype == jitted(w).dtype == "float32"


def test_a_closed_over_parameter_keeps_its_gradient(torch):
    gain = torch.nn.Parameter(torch.tensor(2.0))
    with pytest.warns(UserWarning, match="parameters were not checked"):
        assert_gradient(lambda x: 2 * x, (X,), backward=torch_backward(lambda x: gain * x))
    assert gain.grad is None


def test_a_reentrant_checkpoint_can_be_checked(torch):
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    backward = torch_backward(partial(checkpoint, torch.sin, use_reentrant=True))
    assert_gradient(jnp.sin, (X,), backward=backward)


def root_by_callback(x):
    return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def root_by_loop(x):
    def newton(state):
        count, root = state
        return count + 1, (root + x / root) / 2

    return lax.while_loop(lambda state: state[0] < 12, newton, (0, x))[1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("root", [root_by_callback, root_by_loop])
def test_differences_judge_a_backward_where_autodiff_cannot(root, dtype):
    x = np.linspace(1, 4, 6, dtype=dtype)

    def backward(factor, dy, x):
        assert dy.dtype == dtype
        return factor * dy / np.sqrt(x)

    assert check_gradient(root, (x,), backward=partial(backward, 0.5)).oracle == "differences"
    assert_gradient(root, (x,), backward=partial(backward, 0.5))
    assert_gradient(root, (x,), candidate=jnp.sqrt)
    assert check_gradient(root, (x,), backward=partial(backward, 0.505)).verdict == "fail"
    assert_gradient(root, (x,), recorded=(x, (backward(0.5, x, x),)))
    assert not check_gradient(root, (x,), recorded=(x, (x,))).ok
    assert "has shape (2,)" in str(check_gradient(root, (x,), backward=lambda dy, x: dy[:2]))
    assert "returns nothing" in str(check_gradient(root, (x,), backward=lambda dy, x: None))


@pytest.mark.parametrize("root", [root_by_callback, root_by_loop])
def test_differences_find_one_wrong_element_among_thousands(root):
    x = np.linspace(1, 4, 20_000, dtype="float32").reshape(-1, 8)

    def backward(factor, dy, x):
        dx = dy / 2 / np.sqrt(x)
        dx[1234, 3] *= factor
        return dx

    assert_gradient(root, (x,), backward=partial(backward, 1))
    for factor in 0, 1.01, np.nan:
        (found,) = check_gradient(root, (x,), backward=partial(backward, factor)).findings
        assert (found.verdict, found.index, found.count) == ("fail", (1234, 3), 1)


def test_differences_warn_where_kinks_leave_only_their_sample(rng):
    x = rng.standard_normal(20_000) * (rng.random(20_000) > 0.3)
    with pytest.warns(UserWarning, match=r"only 400 elements of x|about \d+% of x could not be"):
        assert_gradient(
            lambda x: abs(x) * root_by_loop(jnp.ones_like(x) + 0 * x),
            (x,),
            backward=lambda dy, x: dy * np.sign(x),
        )


def test_a_reference_that_indexes_by_a_tensor_is_told_to_convert_it(torch):
    rows = torch.tensor([0, 2])
    for reference in lambda x: x[rows, 0], lambda x: jnp.take_along_axis(x, rows[:, None], 0):
        with pytest.raises(MsjaxError, match=r"closes over with \.numpy"):
            check_gradient(reference, (X,), backward=lambda dy, x: x)


@pytest.mark.parametrize("slots", [False, True])
def test_arrays_in_an_object_that_is_no_pytree_never_pass_silently(slots):
    layer = dataclasses.make_dataclass("Layer", ["w"], slots=slots)
    check = partial(assert_gradient, lambda layer, x: x * layer.w, (layer(X), X))
    with pytest.raises(MsjaxError, match="layer got a gradient, but it is no pytree"):
        check(backward=lambda dy, each, x: (layer(dy), dy * each.w))
    with pytest.warns(UserWarning, match="layer counts as a constant"):
        check(backward=lambda dy, each, x: (None, dy * each.w))


def test_a_rule_that_is_compared_with_itself_gets_a_warning():
    wrong = jax.custom_vjp(jnp.sin)
    wrong.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (-dy * jnp.cos(x),))
    with pytest.warns(UserWarning, match="taken as true"):
        assert_gradient(wrong, (X,), backward=lambda dy, x: -dy * jnp.cos(x))


def test_a_gradient_that_is_zero_only_at_these_arguments_gets_a_warning(rng):
    def backward(dy, a, b, unused):
        return None, a.T @ dy, None

    args = rng.standard_normal((3, 2)), np.zeros((2, 4)), rng.standard_normal(2)
    with pytest.warns(UserWarning, match="the true gradient of a is zero") as caught:
        assert_gradient(lambda a, b, unused: a @ b, args, backward=backward)
    assert len(caught) == 1


def test_recorded_gradients_need_their_cotangent():
    with pytest.raises(MsjaxError, match="for a loss, the cotangent is"):
        check_gradient(jnp.sum, (np.ones(3),), recorded={"w": np.ones(3)})


def test_a_recorded_cotangent_for_no_float_output_is_refused():
    with pytest.raises(MsjaxError, match="in the outputs' shapes"):
        check_gradient(jnp.argmax, (X,), recorded=(1.0, (X,)))
