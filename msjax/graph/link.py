"""Gives backward nodes what only their forward nodes, or their tensors' metadata, say."""

import collections
from collections.abc import Sequence

from msjax.errors import FormatError, UnsupportedError
from msjax.graph.steps import Step
from msjax.schema import Tensor

_POOL_GEOMETRY = ("window", "stride", "padding", "ceil_mode")
# For each backward primitive: its forward one, and the kwargs that its own table lacks.
_INHERITED = {
    "ActivationGrad": ("Activation", ("alpha", "approximate", "low", "high")),
    "MaxPoolGrad": ("MaxPoolFusion", _POOL_GEOMETRY),
    "AvgPoolGrad": ("AvgPoolFusion", _POOL_GEOMETRY),
    "LayerNormGrad": ("LayerNormFusion", ("epsilon",)),
    "ResizeGrad": ("Resize", ("coordinates", "rounding", "cubic_coefficient")),
}
_CONV_GRADIENTS = ("Conv2DBackpropInputFusion", "Conv2DBackpropFilterFusion")
CARRIERS = ("Transpose", "Cast", "Reshape")


class _Linker:
    def __init__(self, steps: Sequence[Step], tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._producers = {tensor: step for step in steps for tensor in step.outputs}
        self._resizes = [step for step in steps if step.kind == "Resize" and step.outputs]
        self._sources: dict[int, int] = {}
        self._readers = collections.defaultdict(list)
        for step in steps:
            if step.kind in CARRIERS and step.outputs:
                self._sources[step.outputs[0]] = self._source(step.inputs[0])
            elif step.inputs:
                self._readers[self._source(step.inputs[0]), step.kind].append(step)

    def link(self, step: Step) -> Step:
        if step.kind in _INHERITED:
            return self._inherit(step)
        if step.kind in _CONV_GRADIENTS and self._shape_is_channels_first(step):
            return step._replace(op=step.op.with_kwargs(channels_first=True))
        if step.kind == "FusedBatchNorm" and len(step.outputs) < 5:
            return step._replace(op=step.op.with_kwargs(batch_statistics=False))
        if step.kind == "BatchNormGrad" and "FusedBatchNormGradCPU" in step.name:
            dy, x, scale, bias, mean, variance = step.inputs
            return step._replace(inputs=(dy, x, scale, mean, variance, bias))
        if step.kind == "ArgMaxFusion" and len(step.outputs) == 2:
            return step._replace(op=step.op.with_kwargs(both=True))
        if step.kind == "InstanceNorm" and self._tensors[step.inputs[0]].format == "NCHW":
            return step._replace(op=step.op.with_kwargs(channels_first=True))
        if step.kind == "LSTMGradData":
            return step._replace(handed_on={7: self._used_reserve(step.inputs[7])})
        if step.kind == "LSTMGradWeight":
            x, h0, y, reserve, state = step.inputs[:5]
            forward = self._producers.get(reserve)
            if forward is None or forward.kind != "LSTM":
                raise FormatError(f"the reserve of node {step.name!r} is not from an LSTM")
            used = self._used_reserve(reserve)
            return step._replace(inputs=(x, h0, y, used, state, forward.inputs[3]))
        return step

    def _source(self, tensor: int) -> int:
        """The tensor that this one is only a rearrangement of."""
        return self._sources.get(tensor, tensor)

    def _used_reserve(self, reserve: int) -> int:
        """A tensor beyond the file's own, for the reserve as LSTMGradData leaves it."""
        return len(self._tensors) + reserve

    def _inherit(self, step: Step) -> Step:
        own, names = step.op.kwargs, _INHERITED[step.kind][1]
        for forward in self._forward_candidates(step):
            theirs = forward.op.kwargs
            # What the backward node does state stands, so that an audit can find it wrong.
            stated = (
                ("kind", "window", "stride", "alpha", "method") if theirs.get("window", 1) else ()
            )
            same_mode = not stated or (own.get("padding") == "same") == (
                theirs.get("padding") == "same"
            )
            if same_mode and all(own[name] == theirs.get(name) for name in stated if name in own):
                taken = {name: theirs[name] for name in names if name in theirs}
                return step._replace(op=step.op.with_kwargs(**taken))
        return step

    def _forward_candidates(self, step: Step) -> list[Step]:
        """Forward nodes whose output the step reads, and those whose input it reads."""
        kind = _INHERITED[step.kind][0]
        sources = [self._source(tensor) for tensor in step.inputs[1:] + step.inputs[:1]]
        makers = [self._producers[source] for source in sources if source in self._producers]
        makers = [maker for maker in makers if maker.kind == kind]
        readers = [*self._readers[source, kind] for source in sources]
        if step.kind == "ActivationGrad":
            return makers if step.op.kwargs["kind"] == "elu" else readers
        if step.kind == "ResizeGrad" and step.inputs[1] not in self._producers:
            readers = readers or self._resizes_like(step)
        return [reader for reader in readers if reader in makers] or readers

    def _resizes_like(self, step: Step) -> list[Step]:
        """This form shares no tensor with its forward node, so only the sizes can tell."""
        dy, size = (self._tensors[tensor] for tensor in step.inputs)
        found = [
            forward
            for forward in self._resizes
            if forward.op.kwargs["method"] == step.op.kwargs["method"]
            and (forward.op.kwargs["coordinates"] == "align_corners")
            == step.op.primitive["align_corners"]
            and self._tensors[forward.inputs[0]].shape[1:3]
            in ((), size.data and tuple(size.array().flat))
            and self._tensors[forward.outputs[0]].shape in ((), dy.shape or ())
        ]
        if len({tuple(f.op.kwargs[name] for name in _INHERITED[step.kind][1]) for f in found}) > 1:
            raise UnsupportedError(f"node {step.name!r} fits several Resize nodes that differ")
        return found

    def _shape_is_channels_first(self, step: Step) -> bool:
        layout = self._tensors[step.inputs[2]].format
        if layout not in ("NCHW", "KCHW", "NHWC", "KHWC"):
            raise UnsupportedError(f"node {step.name!r}: its shape input has format={layout!r}")
        return layout.endswith("CHW")


def link(steps: Sequence[Step], tensors: Sequence[Tensor]) -> list[Step]:
    linker = _Linker(steps, tensors)
    return [linker.link(step) for step in steps]
