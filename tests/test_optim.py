import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from msjax import MsjaxError, optim
from tests.helpers import assert_close, normal


def trained(optimizer, steps):
    params = {"w": np.float32([1, -2, 3])}
    state = optimizer.init(params)
    for gradient in steps:
        updates, state = jax.jit(optimizer.update)({"w": gradient}, state, params)
        params = optax.apply_updates(params, updates)
    return params["w"]


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (optim.momentum(0.1, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
        (
            optim.sgd(0.1, 0.5, dampening=0.3, weight_decay=0.1),
            "SGD",
            {"momentum": 0.5, "dampening": 0.3, "weight_decay": 0.1},
        ),
        (optim.adam(optax.constant_schedule(0.1)), "Adam", {}),
    ],
)
def test_agrees_with_torch(torch, rng, ours, name, options):
    w, steps = torch.tensor([1.0, -2, 3]), normal(rng, 4, 3)
    theirs = getattr(torch.optim, name)([w], 0.1, **options)
    for gradient in steps:
        w.grad = torch.tensor(gradient)
        theirs.step()
    assert_close(trained(ours, steps), w.numpy())


def test_adam_weight_decay_has_no_bias_correction():
    optimizer = optim.adam_weight_decay(0.1, beta1=0.5, beta2=0.96, epsilon=0, weight_decay=0.5)
    assert_close(
        trained(optimizer, np.ones((1, 3), np.float32)), np.array([1, -2, 3]) * 0.95 - 0.25
    )
    with pytest.raises(MsjaxError, match="needs the parameters"):
        optimizer.update(np.ones(1), optimizer.init(np.ones(1)))


@pytest.mark.parametrize("name", optim.__all__)
def test_hyper_parameters_can_be_injected(name):
    options = {"learning_rate": 0.1} | ({"momentum": 0.5} if name in ("sgd", "momentum") else {})
    plain, w = getattr(optim, name)(**options), np.float32([1, -2])
    injected = optax.inject_hyperparams(getattr(optim, name))(**options)
    got = jax.jit(injected.update)(w, injected.init(w), w)[0]
    assert_close(got, plain.update(w, plain.init(w), w)[0], 1e-4)


def test_updates_have_the_dtype_that_optax_wrappers_expect():
    w, guarded = jnp.ones(2, "bfloat16"), optax.apply_if_finite(optim.momentum(0.5, 0.9), 3)
    update, _ = guarded.update(w, guarded.init(w), w)
    assert (update.dtype, update.tolist()) == (w.dtype, [-0.5, -0.5])
