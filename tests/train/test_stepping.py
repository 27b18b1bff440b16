import jax
import pytest

import msjax
from msjax.train import stepping
from tests.helpers import assert_close, golden, golden_batches, model_path


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU recycles activations")
def test_a_step_takes_over_the_activations_of_the_one_before(monkeypatch):
    monkeypatch.setattr(stepping, "_MIN_TOTAL_BYTES", 0)
    monkeypatch.setattr(stepping, "_MIN_BYTES", 0)
    model, batches = msjax.load(model_path("conv_variants")), golden_batches("conv_variants")
    step, state, losses = stepping.Stepper(model.program, model.placement), model.state, []
    for batch in batches:
        state, loss = step(state, batch)
        losses.append(loss.mean())
    assert_close(losses, list(golden("conv_variants")["loss"]), 1e-4)
    recycled = step.compile(state, batch).memory_analysis().alias_size_in_bytes
    assert recycled > sum(leaf.nbytes for leaf in jax.tree.leaves(state))
