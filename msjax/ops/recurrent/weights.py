"""The weights and settings of an LSTM, and their validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError, located
from msjax.ops._arguments import require_fraction, require_rank, require_shape


class LSTMWeights(NamedTuple):
    """One direction of one layer, in PyTorch's shapes and gate order (i, f, g, o).

    With input size I, hidden size H and output size R: `w_ih [4H, I]`, `w_hh [4H, R]`, the
    biases `[4H]`, and the projection `w_hr [R, H]`. Without a projection R is H.
    """

    w_ih: Array
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None
    w_hr: Array | None = None


type Weights = LSTMWeights | Sequence[Sequence[LSTMWeights]]
type Grid = list[list[LSTMWeights]]
type State = tuple[Array, Array]


class Settings(NamedTuple):
    zoneout_cell: float = 0.0
    zoneout_hidden: float = 0.0
    dropout: float = 0.0
    precision: lax.PrecisionLike = None


def as_grid(weights: Weights) -> Grid:
    """The weights as `[layer][direction]`."""
    if isinstance(weights, LSTMWeights):
        return [[weights]]
    grid = [list(layer) for layer in weights]
    if {len(layer) for layer in grid} not in ({1}, {2}) or not all(
        isinstance(cell, LSTMWeights) for layer in grid for cell in layer
    ):
        raise ArgumentError(
            "weights must be one LSTMWeights, or weights[layer][direction] with the same "
            "one or two directions in every layer"
        )
    return grid


def validate(x_shape: Sequence[int], grid: Grid, settings: Settings) -> None:
    require_rank("x", x_shape, "time, batch, features")
    require_rank("w_hh", grid[0][0].w_hh.shape, "4 * hidden, output")
    for name in ("zoneout_cell", "zoneout_hidden", "dropout"):
        require_fraction(name, getattr(settings, name))
    hidden, output = sizes(grid)
    for depth, layer in enumerate(grid):
        features = output * len(layer) if depth else x_shape[2]
        for direction, cell in enumerate(layer):
            gates = 4 * hidden
            recurrent = hidden if cell.w_hr is None else output
            shapes = (gates, features), (gates, recurrent), (gates,), (gates,), (output, hidden)
            with located(f"layer {depth}, direction {direction}"):
                require_shape("w_hh", cell.w_hh, (gates, output))
                for name, array, shape in zip(cell._fields, cell, shapes, strict=True):
                    if array is not None:
                        require_shape(name, array, shape)


def sizes(grid: Grid) -> tuple[int, int]:
    """The hidden size H and the output size R."""
    gates, output = grid[0][0].w_hh.shape
    return gates // 4, output


def stacked_state(state: Any, like: Array, grid: Grid) -> State:
    """`(h, c)` as `[layers * directions, B, size]`, with zeros for what is None.

    `like` is a sequence `[T, B, ...]` in the dtype to compute in.
    """
    hidden, output = sizes(grid)
    count, batch = len(grid) * len(grid[0]), like.shape[1]

    def stacked(name: str, part: Array | None, size: int) -> Array:
        if part is None:
            return jnp.zeros_like(like, shape=(count, batch, size))
        part = part[None] if count == 1 and part.ndim == 2 else part
        require_shape(name, part, (count, batch, size))
        return jnp.asarray(part, like.dtype)

    if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
        raise ArgumentError("state must be a pair (h, c)")
    h, c = state or (None, None)
    return stacked("h", h, output), stacked("c", c, hidden)


def shaped_like(given: Any, state: State) -> State:
    """`state` without its first axis where the caller's `given` state had none."""
    h, c = (
        part if model is None else part.reshape(model.shape)
        for model, part in zip(given or (None, None), state, strict=True)
    )
    return h, c


def live_steps(lengths: Array | None, shape: Sequence[int]) -> Array | None:
    """Which steps of a `[T, B, ...]` sequence lie inside their sample's length, as `[T, B, 1]`."""
    if lengths is None:
        return None
    require_shape("lengths", lengths, (shape[1],))
    return (jnp.arange(shape[0])[:, None] < lengths)[:, :, None]


def dropout_scales(key: Array | None, rate: float, depth: int, like: Array) -> Array:
    """What the input of layer `depth` is multiplied by."""
    if key is None:
        raise ArgumentError(f"dropout={rate} needs a key; pass dropout=0 to evaluate")
    kept = jax.random.bernoulli(jax.random.fold_in(key, depth), jnp.float32(1 - rate), like.shape)
    return kept.astype(like.dtype) * (1 / (1 - rate) if rate < 1 else 0)
