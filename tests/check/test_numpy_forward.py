import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import sparse

from msjax import MsjaxError, assert_gradient, check_gradient
from msjax.check import numpy_forward, torch_backward, torch_forward, widening
from msjax.check.problem import Problem

X = np.random.default_rng(0).standard_normal((6, 5)).astype("float32")


def in_place(x):
    return np.sin(x, out=x)


def narrow_inside(x):
    return np.sin(x.astype("float32")).astype(x.dtype)


def partly_narrow(x):
    return (np.sin(x) + np.sin(x).astype("float32")) / 2


def as_float_pointers(x):
    y = np.zeros_like(x)
    y.ravel().view("float32")[: x.size] = np.sin(x.ravel().view("float32")[: x.size])
    return y


def strictly_typed(x):
    return np.sin(x.astype("float32", casting="no"))


@pytest.mark.parametrize(
    "forward", [in_place, narrow_inside, partly_narrow, as_float_pointers, strictly_typed]
)
def test_a_forward_is_judged_at_the_precision_that_it_has(forward):
    def backward(factor, dy, x):
        return factor * dy * np.cos(x)

    assert_gradient(numpy_forward(forward), (X,), backward=partial(backward, 1))
    report = check_gradient(numpy_forward(forward), (X,), backward=partial(backward, 1.005))
    assert (report.name, report.verdict) == (forward.__name__, "fail")


def test_float64_reaches_a_forward_and_a_backward_that_are_given_it():
    def forward(params, rows):
        assert params["w"].dtype == "float64"
        return float(np.sin(params["w"][rows]).sum())

    def backward(accumulate, dy, params, rows):
        assert dy.dtype == "float64"
        dw, terms = np.zeros_like(params["w"]), dy * np.cos(params["w"][rows])
        np.add.at(dw, rows, terms) if accumulate else dw.__setitem__(rows, terms)
        return {"w": dw}, None

    check = partial(check_gradient, numpy_forward(forward), ({"w": np.float64(X)}, [0, 2, 2]))
    assert check(backward=partial(backward, True), edges=["ties", "zeros"]).ok
    assert check(backward=partial(backward, False)).findings[0].index[0] == 2


def test_a_failure_shrinks_and_a_flat_forward_is_named():
    assert "x[:1, :1]" in str(
        check_gradient(numpy_forward(in_place), (X,), candidate=jnp.cos, shrink=True)
    )
    flat = check_gradient(numpy_forward(np.sign), (X,), backward=lambda dy, x: 0 * x)
    assert "flat in this argument" in str(flat)


@pytest.mark.parametrize("options", [{}, {"candidate": jnp.sin, "under": ["jit"]}])
def test_what_needs_jax_is_refused(options):
    with pytest.raises(MsjaxError, match=r"cannot transform|give the gradient"):
        check_gradient(numpy_forward(np.sin), (X,), **options)


def peaked_softmax(x):
    weights = np.exp(8 * (x - x.max(1, keepdims=True)))
    return weights / weights.sum(1, keepdims=True)


def peaked_softmax_grad(dy, x):
    y = peaked_softmax(x)
    return 8 * y * (dy - (dy * y).sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (peaked_softmax, peaked_softmax_grad),
        (lambda x: peaked_softmax(np.float32(x)), peaked_softmax_grad),
        (lambda x: np.cosh(np.float32(x)).mean(), lambda dy, x: dy * np.sinh(x) / x.size),
        (lambda x: np.log(abs(np.float32(x))), lambda dy, x: dy / x),
    ],
)
def test_cancellation_poles_and_long_sums_raise_no_alarm_and_hide_no_error(forward, backward):
    x = np.random.default_rng(0).standard_normal((20, 30)).astype("float32")
    check = partial(check_gradient, numpy_forward(forward), (x,))
    assert check(backward=backward).ok
    assert check(backward=lambda dy, x: 1.02 * backward(dy, x)).verdict == "fail"
    assert check(backward=lambda dy, x: backward(np.ones_like(dy), x)).verdict == "fail"


def test_a_float32_forward_along_a_long_axis_shows_a_small_error_or_warns():
    x = np.random.default_rng(0).standard_normal(500).astype("float32")

    def forward(x):
        return np.cosh(np.float32(x)).sum()

    def backward(factor, dy, x):
        return factor * dy * np.sinh(x)

    report = check_gradient(numpy_forward(forward), (x,), backward=partial(backward, 1.01))
    assert "a constant factor of 1.01" in str(report)
    with pytest.warns(UserWarning, match="in x, errors below about"):
        assert_gradient(numpy_forward(forward), (x,), backward=partial(backward, 1))


def test_a_torch_module_is_its_own_reference(torch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh())
    with pytest.warns(UserWarning, match="parameters were not checked"):
        assert_gradient(torch_forward(module), (X,), backward=torch_backward(module))

    def call(params, x):
        return torch.func.functional_call(module, params, x)

    args = dict(module.named_parameters()), X
    assert_gradient(torch_forward(call), args, backward=torch_backward(call))

    with pytest.warns(UserWarning, match="does not change with w|parameters were not") as caught:
        assert_gradient(
            torch_forward(lambda x, w: module(x)),
            (X, module[0].weight),
            backward=torch_backward(lambda x, w: module(x)),
        )
    assert len(caught) == 2

    def cut(x):
        return module(x) * x[:, :3].detach()

    report = check_gradient(torch_forward(cut), (torch.tensor(X),), backward=torch_backward(cut))
    assert (report.verdict, report.findings[0].name) == ("fail", "x")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("seed", range(3))
def test_a_loss_that_forgets_its_cotangent_is_told_so(dtype, seed):
    reference = numpy_forward(lambda x: (x * x).sum())
    report = check_gradient(
        reference, (X[0].astype(dtype),), backward=lambda dy, x: 2 * x, seed=seed
    )
    assert report.findings[0].cause.startswith("the cotangent is ignored")
    assert "it is right for a cotangent of 1" in str(report)


def test_residuals_among_the_outputs_and_a_missing_gradient_are_named():
    with pytest.raises(ValueError, match="the cotangent holds 3 too"):
        check_gradient(numpy_forward(lambda x: (x, (x, x))), (X,), backward=lambda dy, x: dy * x)
    report = check_gradient(numpy_forward(np.add), (X, X), backward=lambda dy, a, b: (dy, None))
    assert "no gradient was returned" in report.findings[1].cause


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_of_zero_passes_beside_another_and_only_zero_does(dtype):
    def centred(x, bias, unused):
        y = (x + bias).astype(dtype)
        return y - y.mean(0)

    def backward(error, dy, x, bias, unused):
        dx = dy - dy.mean(0)
        return dx, dx.sum(0) + error, None

    check = partial(check_gradient, numpy_forward(centred), (X.astype(dtype), X[0], X[1]))
    assert check(backward=partial(backward, 0), edges=["ties"]).verdict == "pass"
    assert check(backward=partial(backward, 0.01)).verdict == "fail"


def test_integers_alone_leave_nothing_to_check():
    report = check_gradient(numpy_forward(np.square), (np.arange(3),), backward=np.multiply)
    assert "nothing to check" in str(report)


def test_a_forward_that_fills_an_array_is_told_of_the_wrapper():
    def filled(x):
        y = np.zeros(1)
        y[0] = x[0, 0]
        return y

    with pytest.raises(MsjaxError, match="numpy_forward"):
        check_gradient(filled, (X,), backward=lambda dy, x: x)


def test_a_call_in_the_style_of_gradcheck_is_refused(torch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * x

    for function, x in (Square.apply, X), (lambda x: Square.apply(x), torch.tensor(X)):
        with pytest.raises(MsjaxError, match=r"backward=torch_backward"):
            check_gradient(function, (x,))
    with pytest.raises(MsjaxError, match="wrap it in torch_backward"):
        check_gradient(jnp.square, (X,), backward=Square.apply)


def test_a_forward_that_is_random_or_not_finite_is_named(rng):
    check = partial(check_gradient, args=(X,), backward=lambda dy, x: dy)
    assert "fix its seed" in str(check(numpy_forward(lambda x: x * rng.random(x.shape))))
    assert check(numpy_forward(lambda x: x * np.inf)).verdict == "reference not finite"


def test_differences_also_compare_the_forwards_and_try_a_strided_cotangent(torch):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, dy):
            return 2 * dy.as_strided(dy.shape, (dy.shape[1], 1))

    report = check_gradient(torch_forward(Twice), (X,), backward=torch_backward(Twice))
    assert "only a strided cotangent fails" in str(report)
    with pytest.warns(UserWarning, match="forward results differ"):
        assert_gradient(numpy_forward(np.sin), (X,), candidate=lambda x: jnp.sin(x) + 1)


def test_edges_raise_no_alarm_at_ties_or_far_from_zero(rng):
    x, w = rng.standard_normal((2, 6, 6), "float32")

    def hidden(x, w):
        return np.maximum(x @ w, 0).sum()

    def hidden_grad(dy, x, w):
        passed = dy * (x @ w > 0)
        return passed @ w.T, x.T @ passed

    assert check_gradient(numpy_forward(hidden), (x, w), backward=hidden_grad, edges=True).ok
    softmax = numpy_forward(peaked_softmax)
    assert check_gradient(softmax, (x,), backward=peaked_softmax_grad, edges=["offset"]).ok


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tied_maxima_must_share_their_gradient(dtype):
    def backward(shares, dy, x):
        wins = x == x.max(1, keepdims=True)
        return dy[:, None] * (wins / wins.sum(1, keepdims=True) if shares else wins)

    check = partial(check_gradient, numpy_forward(lambda x: x.astype(dtype).max(1)), (X,))
    assert "must share it" in str(check(backward=partial(backward, False), edges=["ties"]))
    report = check(backward=partial(backward, True), edges=["ties"])
    assert (report.ok, "could not be judged" in str(report)) == (True, True)


def test_a_buffer_that_is_never_zeroed_fails_at_once():
    buffer = np.zeros_like(X)
    report = check_gradient(
        numpy_forward(np.array), (X,), backward=lambda dy, x: buffer.__iadd__(dy)
    )
    assert (report.verdict, "not zeroed" in str(report)) == ("fail", True)


@pytest.mark.parametrize("x", [X.T, 1 + 0.01 * np.float64(X.T)])
def test_a_backward_that_ignores_strides_is_not_taken_for_noise(x):
    def backward(dy, x):
        return dy * np.cos(x.ravel("K").reshape(x.shape))

    report = check_gradient(numpy_forward(np.sin), (x,), backward=backward)
    assert (report.verdict, "strides are ignored" in str(report)) == ("fail", True)


@pytest.mark.parametrize(("dtype", "bounds"), [("float64", (0, 1e-14)), ("float32", (1e-11, 1e-7))])
@pytest.mark.parametrize("seed", range(3))
def test_many_kinks_are_not_taken_for_rounding(dtype, bounds, seed):
    rng = np.random.default_rng(seed)
    x, arrays = rng.random((256, 784)), [0.05 * rng.standard_normal((784, 256)), np.zeros(256)]

    def loss(w, bias):
        hidden = np.maximum(x @ np.asarray(w) + np.asarray(bias), 0)
        return [np.float64(hidden.astype(dtype)).mean()]

    problem = Problem(numpy_forward(loss), arrays)
    assert bounds[0] < widening.widest(problem, loss(*arrays), rng).epsilon < bounds[1]


def test_a_python_number_is_a_constant_to_pytorch_and_a_function_has_its_names(torch):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, values, factor):
            assert type(factor) is float
            context.factor = factor
            return values * factor

        @staticmethod
        def backward(context, dy):
            return dy * context.factor, None

    check = partial(check_gradient, args=(X, 0.3), backward=torch_backward(Scale), edges=["ties"])
    assert check(jnp.multiply).ok
    for function in Scale, Scale.apply:
        report = check(torch_forward(function))
        assert (report.ok, report.name) == (True, "Scale")
        assert [finding.name for finding in report.findings] == ["values"]


def test_a_failure_at_a_symmetric_matrix_says_how_to_keep_it_so(torch):
    def check(function):
        matrix = np.float64(X @ X.T + np.eye(6))
        return check_gradient(torch_forward(function), (matrix,), backward=torch_backward(function))

    assert "the mean of the matrix and its transpose" in str(check(torch.linalg.cholesky))
    assert check(lambda a: torch.linalg.cholesky((a + a.T) / 2)).ok


def test_a_python_number_stays_a_constant_when_the_cotangent_is_forgotten(torch):
    methods = {"forward": lambda _, x, k: k * x.sum(), "backward": lambda _, dy: (twos, None)}
    twos = torch.full(X.shape, 2.0)
    total = type(
        "Total", (torch.autograd.Function,), {n: staticmethod(f) for n, f in methods.items()}
    )
    report = check_gradient(torch_forward(total), (X, 2.0), backward=torch_backward(total))
    assert "it is right for a cotangent of 1" in str(report)


def test_a_coarse_check_says_that_float64_was_refused():
    def forward(x):
        return strictly_typed(x).sum() + np.float32(100)

    report = check_gradient(numpy_forward(forward), (X,), backward=lambda dy, x: dy * np.cos(x))
    assert "does not work in float64" in str(report)


@pytest.mark.parametrize("decay", [5e-5, 2e-6])
def test_a_small_missing_term_fails_in_float64(rng, decay):
    x, y, w = rng.normal(size=(50, 20)), rng.normal(size=50), rng.normal(size=20)
    loss = numpy_forward(lambda w: ((x @ w - y) ** 2).mean() + decay / 2 * (w * w).sum())

    def backward(decay, dy, w):
        return dy * (2 * x.T @ (x @ w - y) / len(x) + decay * w)

    assert_gradient(loss, (w,), backward=partial(backward, decay))
    assert check_gradient(loss, (w,), backward=partial(backward, 0)).verdict == "fail"
    assert_gradient(loss, (w,), recorded=(1.0, (backward(decay, 1, w),)))
    assert check_gradient(loss, (w,), recorded=(1.0, (backward(0, 1, w),))).verdict == "fail"


@pytest.mark.parametrize("size", [100, 3000])
def test_elements_beside_the_end_of_the_domain_are_judged(size):
    p = np.linspace(1, 1.1, size) / size
    p[40:43] = 1e-9, 1.3e-9, 1.7e-9

    def backward(least, dy, p):
        return np.where(p < least, 0, -dy * (np.log(p) + 1))

    check = partial(check_gradient, numpy_forward(lambda p: -(p * np.log(p)).sum()), (p,))
    assert check(backward=partial(backward, 0)).ok
    assert check(backward=partial(backward, 1e-6)).findings[0].index[0] in range(40, 43)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_plain_backward_gets_the_tensors_that_were_passed(torch, dtype):
    def backward(factor, dy, y, x, scale):
        assert (x.dtype, type(scale)) == (dy.dtype, float)
        return factor * scale * dy * (1 - y.square()), None

    check = partial(
        check_gradient,
        lambda x, scale: scale * jnp.tanh(x),
        (torch.tensor(X).to(getattr(torch, dtype)), 0.5),
        forward=lambda x, scale: (scale * x.tanh(), x.tanh()),
    )
    assert check(backward=partial(backward, 1), edges=["zeros"]).ok
    assert check(backward=partial(backward, 1.5)).verdict == "fail"


def test_an_edge_that_the_forward_refuses_is_skipped():
    def backward(dy, a):
        return -np.linalg.inv(a).T @ dy @ np.linalg.inv(a).T

    inverse = numpy_forward(np.linalg.inv)
    report = check_gradient(inverse, (X[:5],), backward=backward, edges=["zero_row"])
    assert (report.ok, "skipped, since the forward raises LinAlgError" in str(report)) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("function", "edges"),
    [
        (lambda x: x / x.norm(dim=1, keepdim=True).clamp_min(1e-12), ["zero_row"]),
        (lambda x: x.sort(1)[0], ["zeros"]),
        (lambda x: (30 * x).sigmoid(), []),
    ],
)
def test_fine_epsilons_many_ties_and_saturation_raise_no_alarm(torch, rng, function, edges):
    x = rng.standard_normal((12, 30), "float32")
    backward = torch_backward(function)
    assert check_gradient(torch_forward(function), (x,), backward=backward, edges=edges).ok


@pytest.mark.parametrize("reference", [numpy_forward(np.array), jnp.array])
def test_a_buffer_is_named_however_much_it_holds(reference):
    buffer = 1000 * X
    report = check_gradient(reference, (X,), backward=lambda dy, x: buffer.__iadd__(dy))
    assert (report.verdict, "not zeroed" in str(report)) == ("fail", True)


def test_a_loss_in_place_of_the_recorded_cotangent_is_named():
    loss = numpy_forward(lambda x: (x * x).sum())
    assert "not with the loss" in str(check_gradient(loss, (X,), recorded=(loss(X), (2 * X,))))


@pytest.mark.parametrize("seed", range(3))
def test_ties_behind_a_convolution_of_a_black_background_raise_no_alarm(torch, seed):
    rng = np.random.default_rng(seed)
    x, w = np.zeros((4, 1, 16, 16)), rng.standard_normal((4, 1, 3, 3))
    x[..., 3:13, 3:13] = rng.random((4, 1, 10, 10))

    def reference(x, w):
        return lax.conv(x, w, (1, 1), "SAME").reshape(4, 4, 8, 2, 8, 2).max((3, 5))

    def pooled(x, w):
        return torch.max_pool2d(torch.conv2d(x, w, padding=1), 2)

    def overcounted(x, w):
        windows = torch.conv2d(x, w, padding=1).reshape(4, 4, 8, 2, 8, 2)
        return (windows * (windows == windows.amax((3, 5), True))).sum((3, 5))

    assert check_gradient(reference, (x, w), backward=torch_backward(pooled)).ok
    assert check_gradient(reference, (x, w), backward=torch_backward(overcounted)).verdict == "fail"

    def loss(x):
        return pooled(x, torch.tensor(w)).sin().sum()

    report = check_gradient(torch_forward(loss), (x,), backward=torch_backward(loss))
    assert report.ok or "add a little noise" in str(report)


def test_a_step_past_a_domain_that_raises_is_shortened():
    def forward(p):
        return np.vectorize(math.log)(1 - p)

    def backward(last, dy, p):
        return dy / (p - 1) * [1, 1, last]

    check = partial(check_gradient, numpy_forward(forward), (np.array([0.3, 0.5, 0.99999]),))
    assert check(backward=partial(backward, 1)).ok
    assert check(backward=partial(backward, 1.5)).findings[0].index == (2,)


@pytest.mark.parametrize(
    ("shape", "spoilt", "count", "cause"),
    [((30, 20), np.s_[:, 16:], 120, "a loop's remainder"), ((200, 50), np.s_[-1, -1], 1, "")],
)
def test_a_failure_has_its_count_and_its_pattern(rng, shape, spoilt, count, cause):
    def backward(dy, x):
        dx = dy * np.cos(x)
        dx[spoilt] = 0
        return dx

    report = check_gradient(numpy_forward(np.sin), (rng.random(shape),), backward=backward)
    assert (report.findings[0].count, cause in str(report)) == (count, True)


@pytest.mark.parametrize("size", [6, 2100])
def test_swapped_results_are_named(rng, size):
    args = tuple(rng.standard_normal((2, size)))
    product = numpy_forward(lambda a, b: a * b)
    report = check_gradient(product, args, backward=lambda dy, a, b: (dy * a, dy * b))
    assert [finding.cause for finding in report.findings] == [
        f"its gradient was returned for {name}: the results are swapped" for name in "ba"
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", ["autodiff", "differences", "scalars"])
def test_the_huge_slopes_of_tiny_parameters_hide_nothing(form, dtype):
    times, start = np.linspace(0, 1e5, 20), np.array([9e3, 3e-5, 1e-5], dtype)

    def curve(p, xp=np):
        return (p[0] * xp.exp(-p[1] * times) * xp.cos(p[2] * times)).sum()

    def check(gradient):
        gradient = gradient.astype(dtype)
        if form == "scalars":
            loss = numpy_forward(lambda *p: curve(p))
            return check_gradient(loss, tuple(start), recorded=(1.0, tuple(gradient)))
        loss = partial(curve, xp=jnp) if form == "autodiff" else numpy_forward(curve)
        return check_gradient(loss, (start,), recorded=(1.0, (gradient,)))

    size, rate, pace = np.float64(start)
    waves = np.stack([np.cos(pace * times), np.sin(pace * times)]) * np.exp(-rate * times)
    gradient = np.array([waves[0].sum(), *(-size * waves @ times)])
    assert check(gradient).ok
    wrong = check(gradient * [1.01, 1, 1])
    assert (wrong.verdict, "1.01" in wrong.findings[0].cause) == ("fail", True)


@pytest.mark.parametrize("size", [128, 2048])
def test_steps_shrink_for_a_forward_that_varies_fast(rng, size):
    signal, places = rng.random(size), rng.uniform(0, size - 1, 200).astype("float32")
    sampled = numpy_forward(lambda p: np.float32(np.interp(np.float32(p), range(size), signal)))

    def backward(factor, dy, p):
        return np.float32(factor * dy * np.diff(signal)[p.astype(int)])

    assert check_gradient(sampled, (places,), backward=partial(backward, 1)).ok
    assert "1.01" in str(check_gradient(sampled, (places,), backward=partial(backward, 1.01)))


def test_a_random_scalar_loss_is_called_random(rng):
    loss = numpy_forward(lambda x: ((x + rng.normal(0, 0.1, x.shape)) ** 2).sum())
    report = check_gradient(loss, (X,), backward=lambda dy, x: 2 * dy * x)
    assert "fix its seed" in str(report)


def test_the_many_small_kinks_of_a_sort_raise_no_alarm(rng):
    x, weights = np.float32(rng.standard_normal(300)), np.linspace(0, 1, 300, dtype="float32")
    loss = numpy_forward(lambda x: np.sort(np.float32(x)) @ weights)

    def backward(factor, dy, x):
        return factor * dy * weights[x.argsort().argsort()]

    assert check_gradient(loss, (x,), backward=partial(backward, 1)).ok
    assert check_gradient(loss, (x,), backward=partial(backward, 1.02)).verdict == "fail"


def test_a_backward_reads_what_the_forward_stored_for_its_own_arguments():
    stored = {}

    def forward(x):
        stored["y"] = np.tanh(x)
        return stored["y"]

    def backward(dy, x):
        return dy * (1 - stored["y"] ** 2)

    assert check_gradient(numpy_forward(forward), (np.float64(X),), backward=backward, edges=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail"), (-100, "fail")])
def test_a_zero_bias_before_a_relu_is_judged_beside_its_kink(rng, dtype, factor, verdict):
    x = rng.standard_normal((8, 3)).astype(dtype)
    x[:4] = 0
    report = check_gradient(
        numpy_forward(lambda b: np.maximum(x + b, 0)),
        (np.zeros(3, dtype),),
        backward=lambda dy, b: factor * (dy * (x + b > 0)).sum(0),
    )
    assert (report.verdict, "warning: no clear slope in b" in str(report)) == (verdict, True)


@pytest.mark.parametrize("seed", range(6))
def test_a_statistic_in_float32_is_not_taken_for_a_constant(seed):
    def inverse(x):
        return np.float32(1 / np.sqrt(np.mean(x * x)))

    def right(dy, x):
        return inverse(x) * (dy - x * inverse(x) ** 2 * np.mean(dy * x))

    x = np.random.default_rng(seed).standard_normal(256, "float32")
    forward = numpy_forward(lambda x: x * inverse(x))
    assert check_gradient(forward, (x,), backward=right).ok
    assert check_gradient(forward, (x,), backward=lambda dy, x: dy * inverse(x)).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_statistic_in_half_precision_gives_no_wrong_verdict(torch, rng, dtype):
    def right(x):
        return x * x.to(getattr(torch, dtype)).std()

    def wrong(x):
        return x * x.to(getattr(torch, dtype)).std().detach()

    check = partial(check_gradient, torch_forward(right), (rng.standard_normal(64, "float32"),))
    report = check(backward=torch_backward(right))
    assert report.verdict != "fail"
    assert f"computes in {dtype} inside" in str(report)
    assert not check(backward=torch_backward(wrong)).ok


@pytest.mark.parametrize("in_place", [False, True])
def test_a_layer_keeps_its_weights(rng, in_place):
    x, weights = rng.standard_normal((2, 3, 3), "float32")
    layer = {"w": weights.copy()}

    def forward(x, w):
        if in_place:
            layer["w"][...] = w
        else:
            layer["w"] = w
        return x @ layer["w"]

    def backward(dy, x, _):
        return dy @ layer["w"].T, x.T @ dy

    assert check_gradient(numpy_forward(forward), (x, layer["w"]), backward=backward, edges=True).ok
    np.testing.assert_array_equal(layer["w"], weights, strict=True)


def test_an_output_without_a_gradient_is_skipped_if_pytorch_detaches_it(torch):
    def centred(x):
        return x - x.mean(0), x.mean(0).detach()

    forward = torch_forward(centred)
    report = check_gradient(forward, (X,), backward=torch_backward(centred), edges=["zeros"])
    assert (report.ok, "warning: float output 1 is detached" in str(report)) == (True, True)
    wrong = torch_backward(lambda x: (x - x.mean(0).detach(), x.mean(0).detach()))
    assert not check_gradient(forward, (X,), backward=wrong).ok
    report = check_gradient(forward, (X,), backward=lambda dy, x: dy[0] - dy[0].mean(0))
    assert (report.ok, "ignores float output 1 and is right" in str(report)) == (False, True)


def test_a_long_float32_axis_asks_for_a_small_shape(rng):
    forward, x = numpy_forward(lambda x: np.sin(np.float32(x))), rng.random(300, "float32")
    report = check_gradient(forward, (x,), backward=lambda dy, x: dy * np.cos(x))
    assert (report.ok, "1 part in 300" in str(report)) == (True, True)


def test_a_sparse_matrix_is_a_constant_or_a_gradient(rng):
    adjacency = sparse.csr_array(np.triu(rng.random((4, 4))))
    forward = numpy_forward(lambda a, h: a @ h)

    def check(backward):
        return check_gradient(forward, (adjacency, np.float64(X[:1, :4].T)), backward=backward)

    assert check(lambda dy, a, h: (None, sparse.csr_array(a.T @ dy))).ok
    assert check(lambda dy, a, h: (None, a @ dy)).verdict == "fail"


@pytest.mark.parametrize("factor", [1.05, 2])
def test_a_noisy_failure_is_counted_with_the_best_step(rng, factor):
    x = rng.standard_normal(400, "float32")
    report = check_gradient(
        numpy_forward(lambda x: np.sin(np.float32(x)).mean() + np.float32(2)),
        (x,),
        backward=lambda dy, x: factor * dy * np.cos(x) / x.size,
    )
    assert report.findings[0].share > 0.5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_activations_saved_in_half_precision_widen_the_tolerance_alone(torch, rng, dtype):
    def check(factor):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x.to(getattr(torch, dtype)))
                return x * x

            @staticmethod
            def backward(context, dy):
                return factor * dy * context.saved_tensors[0]

        return check_gradient(torch_forward(Square), (x,), backward=torch_backward(Square))

    x = rng.standard_normal(40, "float32")
    report = check(2)
    assert (report.ok, f"stores {dtype}" in str(report)) == (True, True)
    assert check(2.3).verdict == "fail"


def test_a_backward_that_varies_a_little_fails(rng):
    def racing(dy, x):
        return dy * np.cos(x) * rng.normal(1, 0.002, x.shape)

    report = check_gradient(numpy_forward(np.sin), (np.float64(X),), backward=racing)
    assert (report.verdict, "gives other results" in str(report)) == ("fail", True)


def test_recorded_gradients_are_kept_from_a_forward_that_adds_to_their_buffer():
    buffer = np.zeros_like(X)

    def step(x):
        buffer[:] += np.cos(x)
        return np.sin(x).sum()

    step(X)
    assert check_gradient(numpy_forward(step), (X,), recorded=(1.0, (buffer,))).ok


def test_a_little_randomness_beside_a_large_loss_is_named(rng):
    loss = numpy_forward(lambda x: 500 + np.sin(x).sum() + 1e-3 * rng.random())
    report = check_gradient(loss, (np.float64(X),), recorded=(1.0, (np.cos(np.float64(X)),)))
    assert (report.ok, "fix its seed" in str(report)) == (False, True)


@pytest.mark.parametrize("seed", range(4))
def test_a_gradient_that_is_all_wrong_on_kinks_is_not_blamed_on_one_element(seed):
    table = np.random.default_rng(seed).random(50)
    report = check_gradient(
        numpy_forward(lambda q: np.interp(q, np.arange(50), table)),
        (np.arange(2.0, 42),),
        backward=lambda dy, q: -dy * np.diff(table)[q.astype(int)],
    )
    assert (report.verdict, "the sign is flipped" in str(report)) == ("fail", True)


def test_differences_take_over_where_autodiff_of_a_rules_forward_is_nan():
    def plain(a):
        values, vectors = jnp.linalg.eigh(a)
        return vectors * jnp.sqrt(values) @ vectors.T

    def at_identity(_, dy):
        return ((dy + dy.T) / 4,)

    root, identity = jax.custom_vjp(plain), np.eye(3, dtype="float32")
    root.defvjp(lambda a: (plain(a), None), at_identity)
    assert check_gradient(root, (identity,)).ok
    report = check_gradient(plain, (identity,), backward=lambda dy, a: at_identity(a, dy))
    assert "autodiff gives NaN" in str(report)


def test_a_cache_in_the_shape_of_the_output_is_named():
    forward = numpy_forward(lambda x: (np.maximum(x, 0), x))
    report = check_gradient(forward, (X,), backward=lambda dy, x: dy * (x > 0))
    assert "return the output alone" in str(report)
