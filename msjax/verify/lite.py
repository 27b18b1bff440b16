"""Where MindSpore Lite's own kernels would train a file differently from the true gradient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msjax.graph.steps import Step
from msjax.ops._window import Window
from msjax.populate.optimizer import OPTIMIZERS, position_of
from msjax.verify.replay import Replay

_NOT_LOADED = (
    "AddGrad",
    "SubGrad",
    "MulGrad",
    "DivGrad",
    "DeConv2DGradFilter",
    "RsqrtGrad",
    "AssignAdd",
    "Depend",
)


@dataclass(frozen=True)
class Difference:
    node: str
    effect: str


def lite_differences(replay: Replay) -> tuple[Difference, ...]:
    """`replay` must have run, so that it knows the tensors' shapes."""
    return tuple(
        Difference(step.name, effect)
        for step in replay.steps
        for effect in (*_of_attributes(step), *_of_tensors(step, replay))
    )


def _of_attributes(step: Step) -> Iterator[str]:
    kind, kwargs = step.kind, step.op.kwargs
    if kind in _NOT_LOADED:
        yield f"it cannot load or run {kind}"
    elif kind == "ActivationGrad" and kwargs["kind"] == "elu":
        yield "its ELU gradient is wrong for negative inputs"
    elif kind == "ActivationGrad" and kwargs["kind"] in ("swish", "softplus", "hard_tanh"):
        yield f"it has no gradient kernel for {kwargs['kind']}"
    elif kind == "ActivationGrad" and kwargs.get("approximate"):
        yield "it takes the gradient of the erf GELU, not of the tanh form"
    elif kind == "LayerNormGrad":
        yield f"it uses an epsilon of 1e-12, not the forward's {kwargs.get('epsilon', 1e-5):.3g}"
    elif kind == "ApplyMomentum" and kwargs["gradient_scale"] != 1:
        yield "it ignores gradient_scale"
    elif kind == "AdamWeightDecay":
        yield "it is no optimizer to Lite, so learning rates and virtual batches pass it by"
    elif kind == "StridedSliceGrad" and any(kwargs.values()):
        yield "it ignores the masks, and uses begin and end as they are"
    elif kind == "ResizeGrad" and (
        kwargs["method"] == "cubic" or kwargs["coordinates"] == "half_pixel"
    ):
        yield "it has neither a cubic nor a half-pixel gradient, and takes the plain one"
    elif kind == "Resize" and kwargs["method"] == "nearest" and kwargs["rounding"]:
        yield "it ignores nearest_mode"
    elif kind in ("SubFusion", "DivFusion") and kwargs["activation"]:
        yield "version 2.0.0 ignores the fused activation"
    elif kind == "Dropout" and kwargs["keep_prob"] == 0:
        yield "keep_prob=0 gives NaN"
    elif kind in ("MaxPoolGrad", "AvgPoolGrad") and (
        kwargs.get("ceil_mode") or kwargs["padding"] not in ("same", "valid")
    ):
        yield "it knows nothing of the forward pool's pads and rounding"
    elif (
        kind.startswith("Conv2DBackprop")
        and step.op.primitive["dilation"][:2] != kwargs["dilation"]
    ):
        yield f"it reads the dilation {kwargs['dilation']} as (1, 1)"
    elif (
        kind == "Conv2dTransposeFusion"
        and step.op.primitive["pad_mode"] == "VALID"
        and max(kwargs["dilation"]) > 1
    ):
        yield "it leaves the dilation out of the output's size"
    elif kind.startswith("LSTMGrad") and (
        kwargs["layers"] > 1 or any(kwargs[name] for name in ("zoneout_cell", "zoneout_hidden"))
    ):
        yield "it ignores zoneout, dropout and all layers but the first"


def _of_tensors(step: Step, replay: Replay) -> Iterator[str]:
    kind, kwargs = step.kind, step.op.kwargs
    if (
        kind in OPTIMIZERS
        and step.inputs[position_of(kind, "learning_rate")] not in replay.constants
    ):
        yield "it reads the learning rate once, and does not follow the one that the graph computes"
    if not all(tensor in replay.shapes for tensor in (*step.inputs, *step.outputs[:1])):
        return
    shapes, out = [replay.shapes[tensor] for tensor in step.inputs], replay.shapes[step.outputs[0]]

    def is_zero(tensor: int) -> bool:
        return tensor in replay.constants and not replay.tensors[tensor].array().any()

    if kind == "AvgPoolGrad" and kwargs["padding"] == "same":
        window = Window.over(shapes[0][1:3], kwargs["window"], kwargs["stride"], "same")
        if any(axis.before or axis.after for axis in window):
            yield (
                "it divides by the whole window at the border, where the forward counts real cells"
            )
    elif kind.startswith("Conv2DBackprop") and kwargs["padding"] == "same":
        x, w = (out, shapes[1]) if "Input" in kind else (shapes[1], out)
        window = Window.over(x[1:3], w[1:3], kwargs["stride"], "same", kwargs["dilation"])
        if (step.op.primitive["pad_list"] or (0,) * 4)[::2] != (
            window.rows.before,
            window.columns.before,
        ):
            yield "it ignores pad_mode, and pad_list does not hold SAME's pads"
    elif kind in ("MaximumGrad", "MinimumGrad"):
        first = tuple(np.trim_zeros(np.subtract(shapes[0], 1), "f") + 1)
        if first and shapes[2][-len(first) :] != first:
            yield (
                "it misplaces the gradient of a first operand that is broadcast along an inner axis"
            )
    elif kind == "BinaryCrossEntropy" and np.prod(shapes[0]) == 1 and kwargs["reduction"] != "none":
        yield "it counts a single element twice"
    elif (
        kind == "StridedSlice"
        and kwargs["begin_mask"] | kwargs["end_mask"]
        and step.inputs[-1] in replay.constants
    ):
        if (replay.tensors[step.inputs[-1]].array() < 0).any():
            yield "its masks disregard a negative stride"
    elif kind in ("LSTMGrad", "LSTMGradData"):
        finals, w = (
            (step.inputs[8:10], shapes[3]) if kind == "LSTMGrad" else (step.inputs[2:4], shapes[4])
        )
        if not all(map(is_zero, finals)):
            yield "it drops the gradients that arrive through the final states"
        hidden, one_way = kwargs["hidden_size"], kwargs["directions"] == 1
        biases = np.prod(w) // (4 * hidden * kwargs["directions"]) - kwargs["input_size"] - hidden
        if not one_way and biases != (1 if kind == "LSTMGrad" else 2):
            yield "it assumes another layout of the two directions' weights than the forward has"
