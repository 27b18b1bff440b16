from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msjax import MsjaxError, ops
from msjax.ops import _window
from tests.helpers import assert_close, normal, torch_value_and_gradients, value_and_gradients

ALGORITHMS = ["taps", "xla"]
nan, inf = np.nan, np.inf


@st.composite
def poolings(draw):
    window = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    shape = 2, *(size + draw(st.integers(0, 6)) for size in window), 3
    return (
        shape,
        window,
        {
            "stride": (draw(st.integers(1, 4)), draw(st.integers(1, 4))),
            "padding": tuple(draw(st.integers(0, size // 2)) for size in window),
            "ceil_mode": draw(st.booleans()),
        },
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("kind", "divisor"),
    [("max", {}), ("avg", {"count_include_pad": False}), ("avg", {"count_include_pad": True})],
)
@settings(max_examples=8)
@given(poolings())
def test_agrees_with_torch(torch, algorithm, kind, divisor, pooling):
    shape, window, options = pooling
    options, rng = options | divisor, np.random.default_rng(0)
    x = normal(rng, *shape).round()  # full of ties

    def theirs(x):
        pool = getattr(torch.nn.functional, f"{kind}_pool2d")
        return pool(x.permute(0, 3, 1, 2), window, **options).permute(0, 2, 3, 1)

    want, dy = torch_value_and_gradients(torch, theirs, (x,), rng)
    pool = getattr(ops, f"{kind}_pool2d")
    for function in partial(pool, algorithm=algorithm), pool.reference:
        assert_close(
            value_and_gradients(partial(function, window=window, **options), (x,), dy), want
        )


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "reference"])
@pytest.mark.parametrize(
    ("pool", "x", "window", "stride", "pad", "options", "dy", "y", "dx"),
    [
        (ops.max_pool2d, [4, 4, 4, 1], 2, 1, 0, {}, [1, 10, 100], [4, 4, 4], [1, 10, 100, 0]),
        (ops.max_pool2d, [2, nan, 7], 3, 1, 0, {}, [1], [nan], [0, 1, 0]),
        (ops.max_pool2d, [-inf, -inf], 3, 1, 1, {}, [1, 10], [-inf, -inf], [11, 0]),
        (
            ops.max_pool2d,
            [-1, -2, -3, -4, -5, -6],
            2,
            3,
            0,
            {"ceil_mode": True},
            [1, 1],
            [-1, -4],
            [1, 0, 0, 1, 0, 0],
        ),
        (
            ops.avg_pool2d,
            [3, 6, 9, 12],
            3,
            2,
            1,
            {"ceil_mode": True, "count_include_pad": True},
            [6, 6, 6],
            [3, 9, 6],
            [2, 4, 2, 5],
        ),
        (
            ops.avg_pool2d,
            [3, 6, 9, 12],
            3,
            2,
            1,
            {"ceil_mode": True},
            [6, 6, 6],
            [4.5, 9, 12],
            [3, 5, 2, 8],
        ),
    ],
    ids=["ties", "nan", "minus infinity", "ceil", "divisor with padding", "divisor without"],
)
def test_conventions(algorithm, pool, x, window, stride, pad, options, dy, y, dx):
    pool = pool.reference if algorithm == "reference" else partial(pool, algorithm=algorithm)
    pool = partial(pool, window=(1, window), stride=(1, stride), padding=(0, pad), **options)
    x, dy, y, dx = (np.float32(values).reshape(1, 1, -1, 1) for values in (x, dy, y, dx))
    assert_close(value_and_gradients(pool, (x,), dy), (y, dx))


@pytest.mark.parametrize("pool", [ops.max_pool2d, ops.avg_pool2d])
@pytest.mark.parametrize(
    "options",
    [
        {"window": None},
        {"window": 11, "stride": 1, "padding": "same"},
        {"window": 3, "stride": 2, "padding": ((2, 0), (1, 2))},
    ],
)
def test_global_large_and_lopsided_windows(monkeypatch, rng, pool, options):
    monkeypatch.setattr(_window, "_MAX_PADDED_COPY", 0)
    x = normal(rng, 2, 17, 18, 2).round()
    reference = partial(pool.reference, **options)
    dy = normal(rng, *jax.eval_shape(reference, x).shape)
    assert_close(
        value_and_gradients(partial(pool, **options), (x,), dy),
        value_and_gradients(reference, (x,), dy),
    )


def test_a_global_window_reduces_the_whole_image(rng):
    x = normal(rng, 2, 5, 7, 3)
    assert_close(ops.max_pool2d(x, None), x.max((1, 2), keepdims=True))
    assert_close(ops.avg_pool2d(x, None), x.mean((1, 2), keepdims=True))


def test_a_window_of_nothing_but_padding_is_refused(rng):
    with pytest.raises(MsjaxError, match="no real cell"):
        ops.max_pool2d(normal(rng, 1, 4, 4, 1), 2, padding=2)
