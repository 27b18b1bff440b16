"""Each small op's rule, for all of its arguments, against autodiff of its reference."""

from functools import partial

import jax
import numpy as np
import pytest

from msjax import ops
from tests.helpers import assert_close, normal, value_and_gradients

rng = np.random.default_rng(0)
x, y = normal(rng, 2, 4, 5)
p, q = rng.uniform(0.1, 0.9, (2, 4, 5)).astype(np.float32)
labels = np.int32([0, 4, 2, 2])

UNARY = "abs elu gelu hard_sigmoid hard_swish hard_tanh leaky_relu neg relu relu6 "
UNARY += "sigmoid softplus swish tanh"
CASES = [
    *((getattr(ops, name), (3 * x,), {}) for name in UNARY.split()),
    *((op, (p,), {}) for op in (ops.log, ops.rsqrt, ops.sqrt)),
    *(
        (op, (x[:, :1], p[0]), {})
        for op in (ops.add, ops.sub, ops.mul, ops.div, ops.maximum, ops.minimum)
    ),
    *((ops.binary_cross_entropy, (p, q, y), {"reduction": r}) for r in ("none", "sum", "mean")),
    *((ops.nll_loss, (x, labels, p[0]), {"reduction": r}) for r in ("none", "sum", "mean")),
    (ops.binary_cross_entropy, (p, q, np.float32(2)), {}),
    (ops.power, (p, x[0]), {"scale": 2, "shift": 0.5}),
    (ops.bias_add, (x, y[0]), {}),
    (ops.softmax_cross_entropy, (x, p), {}),
    (ops.sparse_softmax_cross_entropy, (x, labels), {}),
    (ops.sigmoid_cross_entropy, (x, p), {}),
    (ops.smooth_l1_loss, (x, y), {"beta": 0.5}),
    (ops.layer_norm, (x, p[0], q[0]), {"begin_norm_axis": 0}),
    (ops.dropout, (x,), {"key": jax.random.key(0), "keep_prob": 0.6}),
    (ops.resize, (x[None, :, :, None],), {"size": (7, 2), "method": "cubic"}),
]


@pytest.mark.parametrize(
    ("op", "arguments", "options"), CASES, ids=[case[0].__name__ for case in CASES]
)
def test_rule(op, arguments, options):
    outputs = jax.eval_shape(partial(op, **options), *arguments)
    cotangent = jax.tree.map(
        lambda output: normal(np.random.default_rng(1), *output.shape), outputs
    )
    got, want = (
        [
            leaf
            for leaf in jax.tree.leaves(
                value_and_gradients(partial(f, **options), arguments, cotangent)
            )
            if leaf.dtype == "float32"
        ]
        for f in (op, op.reference)
    )
    assert_close(got, want)
