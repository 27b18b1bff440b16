"""One-node uses of the forward primitives. The first input is fed; the rest are constants.

A case has `want` where Lite 2.0.0 is no guide: it cannot run the node, or contradicts its source.
"""

import numpy as np

from msjax.schema import Primitive

rng = np.random.default_rng(0)
CASES, WANTED = {}, {}


def floats(*shape, low=-3, high=3):
    return rng.uniform(low, high, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def case(name, *inputs, outputs=1, want=None, **attributes):
    count = sum(primitive.name == name for primitive, *_ in CASES.values())
    CASES[f"{name}-{count}"] = Primitive(name, **attributes), inputs, outputs
    if want is not None:
        WANTED[f"{name}-{count}"] = np.asarray(want)


x, y, positive = floats(2, 3, 4), floats(3, 1), floats(2, 3, 4, low=0.1)
image, whole = floats(2, 6, 4, 8), x.round()

for name in [
    "Abs",
    "Ceil",
    "Erf",
    "Floor",
    "Neg",
    "OnesLike",
    "Reciprocal",
    "Round",
    "Shape",
    "Sin",
    "Square",
    "ZerosLike",
]:
    case(name, x)
for name in "Log", "Log1p", "Rsqrt", "Sqrt":
    case(name, positive)
case("Round", np.arange(-8, 9, dtype=np.float32)[:16] + 0.5)
case("Round", np.float32([0.5, 1.5, -2.5]), want=[0, 2, -2])
case("Cos", x, want=np.cos(x))
for name in ["FloorDiv", "FloorMod", "Maximum", "Minimum", "RealDiv", "SquaredDifference"]:
    case(name, x, y)
for name, want in {
    "FloorDiv": [3, -4, -4, 3],
    "FloorMod": None,
    "DivFusion": [3, -3, -3, 3],
}.items():
    case(name, ints(7, -7, 7, -7), ints(2, 2, -2, -2), want=want)
for name in "AddFusion", "MulFusion":
    case(name, 3 * x, y, activation_type="RELU6")
case("SubFusion", x, y, activation_type="RELU", want=(x - y).clip(0))
case("DivFusion", 3 * x, y, activation_type="RELU6", want=(3 * x / y).clip(0, 6))
for name in ["Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"]:
    case(name, whole, y.round())
for mode in "PROD", "SUM", "MAXIMUM":
    case("Eltwise", x, positive, mode=mode)
case("LogicalAnd", x > 0, positive > 1)
case("LogicalOr", x > 0, positive > 1)
case("LogicalNot", x > 0)
case("Select", x > 0, x, positive)
case("AddN", x, positive, whole)
case("Clip", 3 * x, min=0, max=6)
case("Clip", x, min=-1, max=2)
case("ExpFusion", x)
case("ExpFusion", x, base=2, scale=0.5, shift=1, want=2 ** (0.5 * x + 1))
case("PowFusion", positive, np.float32([1.5]), scale=2, shift=1)
case("ScaleFusion", x, floats(3), floats(3), axis=1, activation_type="RELU")
case("Cast", x, ints(34))

for kind in [
    "RELU",
    "RELU6",
    "LEAKY_RELU",
    "ELU",
    "SIGMOID",
    "TANH",
    "HSIGMOID",
    "HSWISH",
    "SWISH",
    "SOFTPLUS",
    "GELU",
]:
    case("Activation", 3 * x, activation_type=kind, alpha=0.5)
case("Activation", x, activation_type="GELU", approximate=True)
case("Activation", x, activation_type="HARD_TANH", min_val=-1, max_val=2)
case("Elu", x, alpha=0.5, want=np.where(x > 0, x, np.expm1(x) / 2))
case("LeakyRelu", x, negative_slope=0.25, want=np.maximum(x, x / 4))
case("PReLUFusion", image, floats(8))
case("PReLUFusion", image, floats(1), channel_shared=True)
case("Softmax", x, axis=[1])
case("LogSoftmax", x, axis=1)

case("BatchNorm", image, floats(8), floats(8, low=1), epsilon=0.1)
case("FusedBatchNorm", image, floats(8), floats(8), floats(8), floats(8, low=1))
case("LayerNormFusion", x, floats(3, 4), floats(3, 4), begin_norm_axis=1, begin_params_axis=1)
case("InstanceNorm", image, floats(8), floats(8), epsilon=0.1)
groups, gain, shift = image.reshape(2, 2, -1), floats(6, 1, 1), floats(6, 1, 1)
unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)
want = unit.reshape(image.shape) * gain + shift
case("GroupNormFusion", image, gain.ravel(), shift.ravel(), num_groups=2, epsilon=0.1, want=want)
case("L2NormalizeFusion", x, axis=[2], epsilon=9)
case("L2NormalizeFusion", x * 1e-4, axis=[-1], activation_type="RELU")

geometry = {"kernel_size": [3, 2], "stride": [2, 1], "dilation": [1, 1], "group": 1}
case(
    "Conv2DFusion",
    image,
    floats(5, 3, 2, 8),
    floats(5),
    pad_mode="SAME",
    activation_type="RELU6",
    **geometry,
)
case("Conv2DFusion", image, floats(8, 3, 2, 1), pad_list=[2, 0, 1, 1], **geometry | {"group": 8})
case("Conv2dTransposeFusion", image, floats(8, 3, 2, 5), floats(5), pad_mode="SAME", **geometry)
case(
    "Conv2dTransposeFusion",
    image,
    floats(8, 3, 2, 5),
    pad_list=[1, 1, 0, 1],
    output_paddings=[1, 0],
    **geometry,
)
for name in "MaxPoolFusion", "AvgPoolFusion":
    case(
        name,
        image,
        kernel_size=[3, 2],
        strides=[2, 2],
        pad=[1, 1, 0, 0],
        round_mode="CEIL",
        activation_type="RELU",
    )
    case(name, image, kernel_size=[1, 1], strides=[1, 1], global_=True)
case("BiasAdd", x, floats(4))
case("MatMulFusion", x, floats(5, 3), floats(5), transpose_a=True, transpose_b=True)
case("FullConnection", x, floats(5, 12), floats(5), has_bias=True, activation_type="RELU")
case("FullConnection", x, floats(5, 4), use_axis=True, axis=2)

sizes = {
    "input_size": 4,
    "hidden_size": 5,
    "num_layers": 1,
    "has_bias": True,
    "bidirectional": True,
}
state = floats(2, 3, 5), floats(2, 3, 5)
case(
    "LSTM",
    x,
    floats(2, 20, 4),
    floats(2, 20, 5),
    floats(2, 40),
    *state,
    outputs=3,
    zoneout_cell=0.25,
    zoneout_hidden=0.5,
    **sizes,
)
case(
    "LSTM",
    x,
    floats(2, 20, 4),
    floats(2, 20, 5),
    floats(2, 40),
    *state,
    outputs=3,
    **sizes | {"has_bias": False},
)
for biases in 1, 2:
    case("LSTM", x, *state, floats(40 * (9 + biases), 1, 1) / 3, outputs=3, **sizes)

for mode in ["Mean", "Max", "Min", "Prod", "Sum", "SumSquare", "ASum", "L2"]:
    case("ReduceFusion", x, ints(-1), mode=f"Reduce{mode}", keep_dims=mode < "N")
case("ReduceFusion", x > -2, ints(1), mode="ReduceAll")
case("ReduceFusion", x, ints(1), mode="ReduceSum", reduce_to_end=True, coeff=2)
for exclusive in False, True:
    for reverse in False, True:
        case("CumSum", x, ints(1), exclusive=exclusive, reverse=reverse)
case("ArgMaxFusion", whole, axis=1)
case("ArgMaxFusion", x, axis=-1, keep_dims=True, out_max_value=True)
case("ArgMaxFusion", x, axis=1, top_k=2, keep_dims=True)
case("ArgMaxFusion", x, axis=2, top_k=2, outputs=2)
case("UnsortedSegmentSum", x, ints(2, -1), ints(3), want=[0 * x[0], 0 * x[0], x[0]])

case("Reshape", x, ints(0, -1, 2))
case("Transpose", x, ints(2, 0, 1))
case("Flatten", image)
case("ExpandDims", x, ints(-1))
case("Squeeze", y[None], axis=[-1])
case("Squeeze", y[None])
case("Unsqueeze", x, axis=[0, 3])
case("TileFusion", x, ints(2, 3))
case("TileFusion", x, ints(2), dims=[2], want=np.tile(x, 2))
case("BroadcastTo", y, shape=[2, -1, 4], want=np.broadcast_to(y, x.shape))
case("BroadcastTo", y, ints(2, 3, 4))
case("Fill", np.float32([2.5]), ints(2, 3))
case("Concat", x, positive, axis=-2)
case("Stack", x, positive, axis=-1)
case("Unstack", x, axis=1, outputs=3)
case("Split", x, axis=2, output_num=2, outputs=2)
case("Split", x, axis=2, output_num=2, size_splits=[1, -1], outputs=2)
case("ReverseV2", x, axis=[0, -1])
for mode in "CONSTANT", "REFLECT", "SYMMETRIC":
    case(
        "PadFusion",
        image,
        ints([0, 0], [2, 1], [0, 3], [0, 0]),
        padding_mode=mode,
        constant_value=7,
    )
case("DepthToSpace", image, block_size=2, format="NHWC")
case("SpaceToDepth", image, block_size=2, format="NHWC")

case("StridedSlice", x, ints(0, 2, -3), ints(0, 0, 4), ints(1, -1, 2), end_mask=1)
case(
    "StridedSlice",
    x,
    ints(1, 0, 0),
    ints(2, 0, 2),
    ints(1, 1, 1),
    shrink_axis_mask=1,
    new_axis_mask=2,
)
case("StridedSlice", x, ints(1), ints(99), ints(2), ints(2))
case("SliceFusion", x, ints(1, 0, 1), ints(2, -1, 1), axes=[2, 0, 1], want=x[:, 1:2, 1:3])
case("SliceFusion", x, ints(1, 0, 1), ints(1, -1, 2), axes=[0, 1, 2])
case("Gather", x, ints([2, -1], [0, 7]), ints(1))
case("GatherNd", x, ints([1, 2], [0, 0], [1, 1]))
case("GatherD", x, ints(1), rng.integers(3, size=(2, 5, 4), dtype=np.int32))
case("OneHot", ints(0, 2, -1, 5), ints(3), np.float32([4]), np.float32([1]), axis=0)
case("OneHot", ints(0, 2, -1), ints(3), np.float32([1, 4]), axis=-1)

for method in "LINEAR", "NEAREST", "CUBIC":
    for mode in "ASYMMETRIC", "ALIGN_CORNERS", "HALF_PIXEL":
        case(
            "Resize",
            image,
            method=method,
            coordinate_transform_mode=mode,
            new_height=11,
            new_width=3,
            cubic_coeff=-0.75,
        )
case("Resize", image, ints(3, 9))
case("Resize", image, np.float32([1, 1.5, 2, 1]), method="NEAREST")
