"""Arrays in, arrays out: forward ops, hand-written backward kernels and optimizer updates.

Activations are NHWC and filters HWIO. An op `NAME` has `NAME_grad` as its reverse rule, and
`NAME.reference` is its plain definition with no custom rule.
"""

from msjax.ops.activation import (
    elu,
    elu_grad,
    gelu,
    gelu_grad,
    hard_sigmoid,
    hard_sigmoid_grad,
    hard_swish,
    hard_swish_grad,
    hard_tanh,
    hard_tanh_grad,
    leaky_relu,
    leaky_relu_grad,
    relu,
    relu6,
    relu6_grad,
    relu_grad,
    sigmoid,
    sigmoid_grad,
    softplus,
    softplus_grad,
    swish,
    swish_grad,
    tanh,
    tanh_grad,
)
from msjax.ops.bias import bias_add, bias_add_grad
from msjax.ops.conv import conv2d, conv2d_grad_filter, conv2d_grad_input
from msjax.ops.conv.transpose import conv2d_transpose, conv2d_transpose_grad_filter
from msjax.ops.loss import (
    softmax_cross_entropy,
    softmax_cross_entropy_grad,
    sparse_softmax_cross_entropy,
    sparse_softmax_cross_entropy_grad,
)
from msjax.ops.norm import batch_norm, batch_norm_grad, batch_norm_inference
from msjax.ops.optimizer import adam, apply_momentum, sgd
from msjax.ops.pool import avg_pool2d, avg_pool2d_grad, max_pool2d, max_pool2d_grad
from msjax.ops.recurrent import (
    lstm,
    lstm_grad,
    lstm_grad_data,
    lstm_grad_weights,
    lstm_with_reserve,
)
from msjax.ops.recurrent.weights import LSTMWeights

__all__ = [
    "LSTMWeights",
    "adam",
    "apply_momentum",
    "avg_pool2d",
    "avg_pool2d_grad",
    "batch_norm",
    "batch_norm_grad",
    "batch_norm_inference",
    "bias_add",
    "bias_add_grad",
    "conv2d",
    "conv2d_grad_filter",
    "conv2d_grad_input",
    "conv2d_transpose",
    "conv2d_transpose_grad_filter",
    "elu",
    "elu_grad",
    "gelu",
    "gelu_grad",
    "hard_sigmoid",
    "hard_sigmoid_grad",
    "hard_swish",
    "hard_swish_grad",
    "hard_tanh",
    "hard_tanh_grad",
    "leaky_relu",
    "leaky_relu_grad",
    "lstm",
    "lstm_grad",
    "lstm_grad_data",
    "lstm_grad_weights",
    "lstm_with_reserve",
    "max_pool2d",
    "max_pool2d_grad",
    "relu",
    "relu6",
    "relu6_grad",
    "relu_grad",
    "sgd",
    "sigmoid",
    "sigmoid_grad",
    "softmax_cross_entropy",
    "softmax_cross_entropy_grad",
    "softplus",
    "softplus_grad",
    "sparse_softmax_cross_entropy",
    "sparse_softmax_cross_entropy_grad",
    "swish",
    "swish_grad",
    "tanh",
    "tanh_grad",
]
