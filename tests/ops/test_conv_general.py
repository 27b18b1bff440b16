from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from msjax import ops
from tests.helpers import assert_close, normal, value_and_gradients

pytestmark = pytest.mark.usefixtures("quick_compile")


@settings(max_examples=30)
@given(st.data())
def test_agrees_with_lax(data):
    rank, groups = data.draw(st.sampled_from([1, 2, 2, 3])), data.draw(st.integers(1, 2))

    def per_axis(values):
        return data.draw(st.tuples(*[values] * rank))

    space = "HWD"[:rank]
    layouts = tuple(
        "".join(data.draw(st.permutations(ends + space))) for ends in ("NC", "IO", "NC")
    )
    sizes = {"N": 2, "C": 2 * groups, "I": 2, "O": 3 * groups}
    x_sizes, w_sizes = (
        sizes | dict(zip(space, per_axis(st.integers(*r)), strict=True)) for r in ((5, 7), (1, 3))
    )
    options = {
        "window_strides": per_axis(st.sampled_from([1, 1, 2])),
        "rhs_dilation": per_axis(st.integers(1, 2)),
        "dimension_numbers": layouts,
        "feature_group_count": groups,
        "padding": data.draw(st.sampled_from([None, None, "SAME", "valid", "SAME_LOWER"])),
    }
    if options["padding"] is None:
        options["padding"] = per_axis(st.tuples(st.integers(0, 2), st.integers(-1, 1)))
        options["lhs_dilation"] = per_axis(st.integers(1, 2))
    rng = np.random.default_rng(0)
    arguments = (
        normal(rng, *map(x_sizes.get, layouts[0])),
        normal(rng, *map(w_sizes.get, layouts[1])),
    )
    ours, stock = (partial(module.conv_general_dilated, **options) for module in (ops, lax))
    dy = normal(rng, *jax.eval_shape(stock, *arguments).shape)
    assert_close(
        value_and_gradients(ours, arguments, dy), value_and_gradients(stock, arguments, dy), 1e-4
    )


def test_a_grouped_transposed_convolution_skips_the_zeros(rng):
    arguments = normal(rng, 2, 4, 5, 3), normal(rng, 6, 2, 3, 2)
    options = {
        "window_strides": (1, 1),
        "padding": [(2, 1), (0, 1)],
        "lhs_dilation": (2, 3),
        "feature_group_count": 2,
    }
    ours = partial(ops.conv_general_dilated, **options)
    assert_close(ours(*arguments), lax.conv_general_dilated(*arguments, **options))
    assert "conv2d_grad_input" in str(jax.make_jaxpr(ours)(*arguments))


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("int32", None), ("complex64", None), ("float16", "float32")]
)
def test_other_types_go_to_lax(dtype, preferred):
    x = jax.numpy.ones((1, 1, 4), dtype)
    y = ops.conv_general_dilated(x, x, (1,), "VALID", preferred_element_type=preferred)
    assert (y.dtype, y.item()) == (preferred or dtype, 4)
