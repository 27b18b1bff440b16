"""Cases for the LSTM gradients. The reserve comes from the forward primitive, as in a graph."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from msjax import ops
from msjax.populate import populate
from msjax.populate.lstm_layout import Layout
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases

# Attributes, the number of bias vectors, and the projection's size.
_SETTINGS: list[tuple[dict[str, Any], int, int]] = [
    ({"num_layers": 1, "bidirectional": True}, 2, 0),
    ({"num_layers": 1, "zoneout_cell": 0.25, "zoneout_hidden": 0.5}, 0, 2),
    ({"num_layers": 2, "dropout": 0.25}, 2, 0),
]


def _settings(draw: Draw) -> list[tuple[dict[str, Any], int, int]]:
    """Another kernel cannot draw the same dropout masks."""
    return [setting for setting in _SETTINGS if not (draw.kernel and "dropout" in setting[0])]


class _Setting:
    def __init__(
        self, draw: Draw, attributes: dict[str, Any], biases: int, projection: int
    ) -> None:
        inputs, hidden = draw.size(2, 5), draw.size(3, 5)
        self.attributes = attributes | {
            "input_size": inputs,
            "hidden_size": hidden,
            "has_bias": biases > 0,
        }
        self._run = draw.run
        self.forward = populate(Primitive("LSTM", **self.attributes, proj_size=projection))
        layers, directions = self.forward.kwargs["layers"], self.forward.kwargs["directions"]
        self.layout = Layout(layers, directions, inputs, hidden, projection or hidden, biases)
        cells, batch = layers * directions, draw.size(2, 3)
        self.x = draw.normal(draw.size(3, 6), batch, inputs)
        self.state = (
            draw.normal(cells, batch, self.layout.outputs),
            draw.normal(cells, batch, hidden),
        )
        self.w = draw.normal(self.layout.size(), 1, 1, scale=0.5)

    def reference(self, x: Any, h0: Any, c0: Any, w: Any) -> tuple[Any, ...]:
        options = {n: self.forward.kwargs[n] for n in ("dropout", "zoneout_cell", "zoneout_hidden")}
        y, state = ops.lstm.reference(
            x, self.layout.unpack(w), (h0, c0), key=jax.random.key(0), **options
        )
        return y, *state

    def whole_inputs(self, cotangents: Any, *args: Any) -> tuple[Any, ...]:
        *outputs, reserve, _ = self._run(self.forward.primitive, args).outputs
        return *args, *outputs, *cotangents, reserve

    def data_inputs(self, cotangents: Any, x: Any, h0: Any, c0: Any, w: Any) -> tuple[Any, ...]:
        y, _, _, reserve, state = self._run(self.forward.primitive, (x, h0, c0, w)).outputs
        return y, *cotangents, w, h0, c0, reserve, state

    def weight_inputs(self, cotangents: Any, w: Any) -> tuple[Any, ...]:
        inputs = self.data_inputs(cotangents, self.x, *self.state, w)
        reserve = self._run(Primitive("LSTMGradData", **self.attributes), inputs).updates[7]
        return self.x, self.state[0], inputs[0], reserve, inputs[8]


@cases("LSTMGrad")
def _whole(draw: Draw) -> Iterator[Case]:
    for attributes, biases, projection in _settings(draw):
        s = _Setting(draw, attributes, min(biases, 1), projection)
        yield Case(
            Primitive("LSTMGrad", **s.attributes), s.reference, (s.x, *s.state, s.w), s.whole_inputs
        )


@cases("LSTMGradData")
def _data(draw: Draw) -> Iterator[Case]:
    for s in (_Setting(draw, *setting) for setting in _settings(draw)):
        primitive = Primitive("LSTMGradData", **s.attributes)
        yield Case(
            primitive, partial(s.reference, w=s.w), (s.x, *s.state), partial(s.data_inputs, w=s.w)
        )


@cases("LSTMGradWeight")
def _weight(draw: Draw) -> Iterator[Case]:
    for s in (_Setting(draw, *setting) for setting in _settings(draw)):
        primitive = Primitive("LSTMGradWeight", **s.attributes)
        yield Case(primitive, partial(s.reference, s.x, *s.state), (s.w,), s.weight_inputs)
