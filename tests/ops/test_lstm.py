from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msjax import MsjaxError, ops
from tests.helpers import assert_close, normal, torch_value_and_gradients, value_and_gradients


def network(
    rng, layers=1, directions=1, bias=True, projection=0, steps=5, batch=3, inputs=4, hidden=6
):
    output = projection or hidden

    def cell(features):
        shapes = [
            (4 * hidden, features),
            (4 * hidden, output),
            *[(4 * hidden,) if bias else None] * 2,
        ]
        shapes.append((output, hidden) if projection else None)
        return ops.LSTMWeights(*(shape and normal(rng, *shape) / 2 for shape in shapes))

    widths = [inputs] + [directions * output] * (layers - 1)
    weights = [[cell(width) for _ in range(directions)] for width in widths]
    state = tuple(normal(rng, layers * directions, batch, size) for size in (output, hidden))
    return normal(rng, steps, batch, inputs), weights, state


def uniform_cell(hidden, projection=None):
    half = partial(jnp.full, fill_value=0.5)
    w_hr = projection and half((projection, hidden))
    return ops.LSTMWeights(
        half((4 * hidden, 1)), half((4 * hidden, projection or hidden)), w_hr=w_hr
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=10)
@given(
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from([0, 2]),
    st.none() | st.lists(st.integers(1, 5), min_size=3, max_size=3),
)
def test_agrees_with_torch(torch, layers, directions, bias, projection, lengths):
    rng = np.random.default_rng(0)
    arguments = network(rng, layers, directions, bias, projection)
    module = torch.nn.LSTM(
        4, 6, layers, bias, bidirectional=directions == 2, proj_size=projection
    ).double()

    def theirs(x, weights, state):
        named = dict(zip(module.state_dict(), jax.tree.leaves(weights), strict=True))
        if lengths is None:
            return torch.func.functional_call(module, named, (x, state))
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        y, state = torch.func.functional_call(module, named, (packed, state))
        return torch.nn.utils.rnn.pad_packed_sequence(y, total_length=5)[0], state

    want, cotangent = torch_value_and_gradients(torch, theirs, arguments, rng)
    assert_close(
        value_and_gradients(partial(ops.lstm, lengths=lengths), arguments, cotangent), want
    )


def test_all_options_together_as_a_whole_and_split(rng):
    x, weights, _ = arguments = network(rng, 3, 2, projection=4)
    shared = {"lengths": np.array([5, 0, 3])}
    zoneout = {"zoneout_cell": 0.2, "zoneout_hidden": 0.3}
    options = {"dropout": 0.4, "key": jax.random.key(1), **zoneout, **shared}
    outputs, reserve = ops.lstm_with_reserve(*arguments, **options)
    cotangent = jax.tree.map(lambda output: normal(rng, *output.shape), outputs)
    want = value_and_gradients(partial(ops.lstm.reference, **options), arguments, cotangent)
    assert_close(value_and_gradients(partial(ops.lstm, **options), arguments, cotangent), want)

    dx, dstate, used = ops.lstm_grad_data(*cotangent, weights, reserve, **zoneout, **shared)
    assert_close((outputs, (dx, ops.lstm_grad_weights(x, used, **shared), dstate)), want)
    with pytest.raises(MsjaxError, match="lstm_grad_data returns"):
        ops.lstm_grad_weights(x, reserve)


def test_zoneout_blends_the_state_but_not_the_output(rng):
    x, weights, (h0, c0) = network(rng, steps=1)
    y, (h, c) = ops.lstm(x, weights, (h0, c0))
    zoned = ops.lstm(x, weights, (h0, c0), zoneout_cell=0.25, zoneout_hidden=0.5)
    assert_close(zoned, (y, (0.5 * h0 + 0.5 * h, 0.25 * c0 + 0.75 * c)))


def test_dropout_acts_between_layers_only(rng):
    x, weights, _ = network(rng, layers=2)
    y, (h, _) = ops.lstm(x, weights, dropout=1.0, key=jax.random.key(0))
    assert_close(h[0], ops.lstm(x, weights[:1])[1][0][0])
    assert_close(y, ops.lstm(np.zeros((5, 3, 6), np.float32), weights[1:])[0])


@pytest.mark.parametrize("padding", [9, np.nan])
def test_padding_changes_nothing(padding):
    x, weights = np.float32([1, 2, padding]).reshape(3, 1, 1), [[uniform_cell(1)] * 2]
    run = lambda x, weights: ops.lstm(x, weights, lengths=[2])[0]  # noqa: E731
    y, (dx, dweights) = value_and_gradients(run, (x, weights), jnp.ones((3, 1, 2)))
    assert_close(y[:, 0], np.array([[0.174270, 0.428326], [0.500859, 0.369606], [0, 0]]))
    assert_close(dx.ravel(), np.array([0.535002, 0.430547, 0]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(dweights))


def test_length_zero_returns_the_initial_state(rng):
    x, weights, state = network(rng, directions=2)
    assert_close(ops.lstm(x, weights, state, lengths=[0, 0, 0]), (np.zeros((5, 3, 12)), state), 0)


def test_projection():
    x, cell = np.float32([1, 2]).reshape(2, 1, 1), uniform_cell(3, projection=2)
    y, (dx,) = value_and_gradients(lambda x: ops.lstm(x, cell)[0], (x,), jnp.ones((2, 1, 2)))
    assert_close(y[:, 0], np.array([[0.261405] * 2, [0.830198] * 2]))
    assert_close(dx.ravel(), np.array([1.141555, 0.420900]))
    assert [part.shape for part in ops.lstm(x, cell)[1]] == [(1, 1, 2), (1, 1, 3)]


def test_a_float16_cell_state_does_not_stall():
    cell = ops.LSTMWeights(jnp.full((4, 1), 30, "float16"), jnp.zeros((4, 1), "float16"))
    _, (_, c) = ops.lstm(jnp.ones((3000, 1, 1), "float16"), cell)
    assert (c.dtype, c.item()) == ("float16", 3000)


def test_one_cell_takes_a_state_without_the_layer_axis(rng):
    x, weights, (h, c) = network(rng)
    y, state = ops.lstm(x, weights, (h, c))
    assert_close(ops.lstm(x, weights[0][0], (h[0], c[0])), (y, [part[0] for part in state]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [6, 1, 1]}, r"lengths must lie in \[0, 5\], got 6"),
        ({"lengths": [1.0, 1.0, 1.0]}, "must be integers"),
        ({"dropout": 0.5}, "needs a key"),
        ({"zoneout_cell": 2}, "zoneout_cell must lie"),
        ({"x": np.zeros((5, 3, 2))}, "layer 0, direction 0: w_ih must have shape"),
        ({"state": (np.zeros((2, 2, 6)),) * 2}, "h must have shape"),
    ],
)
def test_refusals(rng, change, message):
    arguments = dict(zip(("x", "weights", "state"), network(rng, layers=2), strict=True))
    with pytest.raises(MsjaxError, match=message):
        ops.lstm(**arguments | change)
