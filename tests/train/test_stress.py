import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import msjax
from tests.helpers import assert_close, golden_batches, model_path, normal

PATH, BATCH = model_path("mlp_bn1d"), golden_batches("mlp_bn1d")[0]


def live_arrays():
    gc.collect()
    return len(jax.live_arrays())


def test_ten_thousand_steps_keep_no_arrays():
    model = msjax.load(PATH)
    model.train_step(*BATCH)
    before = live_arrays()
    for _ in range(10_000):
        model.train_step(*BATCH)
    assert live_arrays() <= before


def test_a_dropped_model_leaves_nothing_behind():
    model = msjax.load(PATH)
    model.train_step(*BATCH), model.fit(BATCH), model.evaluate(BATCH), model.predict(BATCH[0])
    graph, weight = map(weakref.ref, (model.program.graph, jax.tree.leaves(model.state)[0]))
    del model
    live_arrays(), live_arrays()
    assert (graph(), weight()) == (None, None)


def test_variables_that_were_read_outlast_later_steps():
    model = msjax.load(PATH)
    model.train_step(*BATCH)
    held = dict(model.variables)
    copies = jax.tree.map(np.array, held)
    model.train_step(*BATCH), model.fit(BATCH)
    assert_close(held, copies, 0)
    assert any((model.variables[name] != copies[name]).any() for name in copies)


def test_float64_strided_and_empty_inputs(rng):
    model, x = msjax.load(PATH), normal(rng, 23, 7)
    want = model.predict(x)
    assert_close(model.predict(np.float64(x)), want, 0)
    assert_close(model.predict(np.repeat(x[::-1], 2, 1)[::-1, ::2]), want, 0)
    assert model.predict(x[:0]).shape == (0, *want.shape[1:])


def test_two_threads_predict_from_the_first_call_on(rng):
    inputs = [normal(rng, count, 7) for count in rng.integers(1, 40, 100)]
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(msjax.load(PATH).predict, inputs))
    assert_close(got, list(map(msjax.load(PATH).predict, inputs)), 0)
