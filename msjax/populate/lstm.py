"""LSTM primitives.

LSTMGradData writes the gates' gradients into the reserve, where LSTMGradWeight reads them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import wide
from msjax.populate.lstm_layout import Layout, join, unflatten
from msjax.populate.registry import Attributes, Result, register
from msjax.schema import TensorSpec

MAX_LAYERS = 256


def _kwargs(attributes: Attributes) -> dict[str, Any]:
    directions = 2 if attributes["bidirectional"] else 1
    if attributes["num_directions"] not in (0, directions):
        attributes.refuse("num_directions", f"contradicts bidirectional={directions == 2}")
    return {
        "input_size": attributes.number("input_size", 1),
        "hidden_size": attributes.number("hidden_size", 1),
        "layers": attributes.number("num_layers", 1, MAX_LAYERS),
        "directions": directions,
        "has_bias": attributes["has_bias"],
        **{n: attributes.number(n, 0, 1) for n in ("dropout", "zoneout_cell", "zoneout_hidden")},
    }


class _Network:
    """The kwargs of any LSTM primitive. The initial state's width reveals a projection."""

    def __init__(
        self,
        h0: Array,
        layers: int,
        directions: int,
        input_size: int,
        hidden_size: int,
        has_bias: bool,
        dropout: float,
        **zoneout: Any,
    ) -> None:
        self.layout = Layout(
            layers, directions, input_size, hidden_size, h0.shape[-1], 2 * has_bias
        )
        self.has_bias, self.dropout, self.zoneout = has_bias, dropout, zoneout

    def weights(self, w: Array) -> list[list[ops.LSTMWeights]]:
        self.layout = self.layout.fitted(w.size)
        return self.in_use(self.layout.unpack(w))

    def in_use(self, grid: list[list[ops.LSTMWeights]]) -> list[list[ops.LSTMWeights]]:
        """A flat weight may hold biases that `has_bias` switches off."""
        unused: dict[str, Any] = {} if self.has_bias else {"b_ih": None, "b_hh": None}
        return [[cell._replace(**unused) for cell in layer] for layer in grid]

    def forward(self, x: Array, weights: Any, state: Any, key: Array | None) -> Any:
        return ops.lstm_with_reserve(
            x, weights, state, key=key, dropout=self.dropout, **self.zoneout
        )

    def reserves(self, y: Array) -> tuple[Any, Any]:
        """The shapes of the reserve after the forward pass, and after LSTMGradData."""

        def run(y: Array) -> tuple[Any, Any]:
            x = jnp.zeros((*y.shape[:2], self.layout.inputs), y.dtype)
            weights = self.layout.unpack(jnp.zeros(self.layout.size(), y.dtype))
            _, reserve = self.forward(x, weights, None, jax.random.key(0))
            return reserve, ops.lstm_grad_data(y, None, weights, reserve)[2]

        return jax.eval_shape(run, y)


def _forward_kwargs(attributes: Attributes) -> dict[str, Any]:
    if attributes.number("proj_size", 0) == attributes["hidden_size"] != 0:
        attributes.refuse("proj_size", "must differ from hidden_size")
    return _kwargs(attributes) | {"proj_size": attributes["proj_size"]}


def _inference_form(
    x: Array,
    w: Array,
    u: Array,
    bias: Array,
    h0: Array,
    c0: Array,
    projection: Array | None = None,
    *,
    directions: int,
    layers: int,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The six-input form, from ONNX and others. Its gate order is i, o, f, g.

    As in Lite the bias always counts: converters do not set `has_bias` for this form.
    """
    if layers != 1 or len(w) != directions:
        raise ArgumentError(f"w {w.shape} must be one layer in {directions} directions")

    def reordered(array: Array) -> Array:
        i, o, f, g = jnp.split(array, 4)
        return jnp.concatenate([i, f, g, o])

    def cell(direction: int) -> ops.LSTMWeights:
        biases = jnp.split(bias.reshape(directions, -1)[direction], 2)
        weights = ops.LSTMWeights(*map(reordered, (w[direction], u[direction], *biases)))
        return weights._replace(w_hr=None if projection is None else projection[direction])

    zoneout = {name: kwargs[name] for name in ("zoneout_cell", "zoneout_hidden")}
    y, state = ops.lstm(x, [list(map(cell, range(directions)))], (h0, c0), **zoneout)
    return y.reshape(*y.shape[:2], directions, -1).swapaxes(1, 2), *state


def _infer_forward(*specs: TensorSpec, **kwargs: Any) -> tuple[TensorSpec, ...] | None:
    if len(specs) > 5 and any(spec.shape is None for spec in specs):
        return (TensorSpec(None, specs[0].dtype),) * 3
    return None


@register("LSTM", kwargs=_forward_kwargs, like=[None] * 5, infer=_infer_forward)
def _lstm(
    *inputs: Array,
    keeps_reserve: bool = True,
    proj_size: int,
    training: bool,
    key: Array | None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    if len(inputs) in (6, 7):
        return _inference_form(*inputs, **kwargs)
    if len(inputs) != 4:
        raise ArgumentError(
            f"takes x, h0, c0, w or x, w, u, bias, h0, c0, [p]; got {len(inputs)} inputs"
        )
    x, h0, c0, w = inputs
    kwargs["dropout"] *= training
    network = _Network(h0, **kwargs)
    if h0.shape[-1] != (proj_size or network.layout.hidden):
        raise ArgumentError(f"h0 {h0.shape} must end in {proj_size or network.layout.hidden}")
    if not (training and keeps_reserve):  # this op has the hand-written rule, for `jax.grad`
        options: dict[str, Any] = {"key": key, "dropout": network.dropout, **network.zoneout}
        y, (h, c) = ops.lstm(x, network.weights(w), (h0, c0), **options)
        size = sum(leaf.size for leaf in jax.tree.leaves(network.reserves(y)[0]))
        return y, h, c, jnp.zeros(size, wide(y).dtype), jnp.zeros_like(h)
    (y, (h, c)), reserve = network.forward(x, network.weights(w), (h0, c0), key)
    return y, h, c, join(reserve), jnp.zeros_like(h)


@register("LSTMGrad", kwargs=_kwargs, like=[0, 1, 2, 3])
def _grad(
    x: Array,
    h0: Array,
    c0: Array,
    w: Array,
    y: Array,
    hn: Array,
    cn: Array,
    dy: Array,
    dhn: Array,
    dcn: Array,
    reserve: Array,
    **kwargs: Any,
) -> tuple[Array, ...]:
    network = _Network(h0, **kwargs)
    weights = network.weights(w)
    saved = unflatten(reserve, network.reserves(dy)[0])
    dx, dweights, dstate = ops.lstm_grad(dy, (dhn, dcn), x, weights, saved, **network.zoneout)
    return dx, *dstate, network.layout.pack(dweights, w.dtype).reshape(w.shape)


def _infer_grad_data(
    y: TensorSpec,
    dy: TensorSpec,
    dhn: TensorSpec,
    dcn: TensorSpec,
    *others: TensorSpec,
    input_size: int,
    hidden_size: int,
    layers: int,
    directions: int,
    **kwargs: Any,
) -> tuple[TensorSpec, ...]:
    """MindSpore's graph-level rule. A test is skipped if a tensor in it has an unknown size."""
    if y.dtype not in ("float16", "float32"):
        raise ArgumentError(f"y must be float16 or float32, got {y.dtype}")
    if (
        y.shape is None
        or dy.shape is None
        or dhn.shape is None
        or dcn.shape is None
        or any(spec.shape is None for spec in others)
    ):
        return (TensorSpec(None, y.dtype),) * 3
    h, c, cotangent = dhn.shape, dcn.shape, dy.shape
    for name, shape in ("y", y.shape), ("dy", cotangent), ("dhn", h), ("dcn", c):
        if len(shape) != 3:
            raise ArgumentError(f"{name} must have rank 3, got shape {shape}")
    for involved, name, got, want in (
        (h, "dhn[0]", h[0], layers * directions),
        (h, "dhn[2]", h[2], hidden_size),
        (h + c, "the shape of dcn", c, h),
        (h + cotangent, "dy[1]", cotangent[1], h[1]),
        (cotangent, "dy[2]", cotangent[2], directions * hidden_size),
    ):
        if -1 not in involved and got != want:
            raise ArgumentError(f"{name} must be {want}, got {got}")
    return tuple(TensorSpec(shape, y.dtype) for shape in ((*y.shape[:2], input_size), h, c))


@register("LSTMGradData", kwargs=_kwargs, writes=[7], infer=_infer_grad_data)
def _grad_data(
    y: Array,
    dy: Array,
    dhn: Array,
    dcn: Array,
    w: Array,
    h0: Array,
    c0: Array,
    reserve: Array,
    state: Array,
    **kwargs: Any,
) -> Result:
    network = _Network(h0, **kwargs)
    weights = network.weights(w)
    saved = unflatten(reserve, network.reserves(dy)[0])
    dx, dstate, saved = ops.lstm_grad_data(dy, (dhn, dcn), weights, saved, **network.zoneout)
    used = join(saved)
    return Result((dx, *dstate), {7: jnp.pad(used, (0, max(reserve.size - used.size, 0)))})


@register("LSTMGradWeight", kwargs=_kwargs)
def _grad_weight(
    x: Array,
    h0: Array,
    y: Array,
    reserve: Array,
    state: Array,
    w: Array | None = None,
    **kwargs: Any,
) -> Array:
    """A graph adds the input `w`, so that the result takes the layout of the forward weight."""
    network = _Network(h0, **kwargs)
    layout = network.layout if w is None else network.layout.fitted(w.size)
    gradients = ops.lstm_grad_weights(x, unflatten(reserve, network.reserves(y)[1]))
    return layout.pack(network.in_use(gradients), x.dtype).reshape(-1, 1, 1)
