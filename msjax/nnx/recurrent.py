"""An LSTM layer with everything in one call."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from msjax import ops
from msjax.errors import ArgumentError
from msjax.nnx._inputs import require_features
from msjax.nnx._keys import Randomness, dropout_key

_TORCH_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_hr": "weight_hr",
}


def _torch_name(field: str, layer: int, direction: int) -> str:
    return f"{_TORCH_NAMES[field]}_l{layer}{'_reverse' * direction}"


def _copied(value: Any) -> Array:
    """A PyTorch tensor goes by DLPack, since NumPy takes neither bfloat16 nor a parameter."""
    return jnp.array(
        jnp.from_dlpack(value.detach().contiguous()) if hasattr(value, "detach") else value
    )


def _transposed(parameter: nnx.Param[Array]) -> nnx.Param[Array]:
    """Its sharding, from an initialiser of `nnx.with_partitioning`, turns with it."""
    metadata = dict(parameter.get_metadata())
    if axes := metadata.get("out_sharding"):
        metadata["out_sharding"] = (*axes, *[None] * (parameter.ndim - len(axes)))[::-1]
    return nnx.Param(parameter[...].T, **metadata)


class LSTM(nnx.Module):
    """L layers in D directions, with PyTorch's parameter names, shapes and initial values.

    `layer(x)` takes `[..., T, in_features]`, or `[T, ..., in_features]` if `time_major`, and
    returns `(y, (h, c))`. y is laid out like x with `D * R` features, where R is `proj_size` or
    else `hidden_features`. h is `[L * D, ..., R]` and c is `[L * D, ..., hidden_features]`.
    An initialiser gets `(key, shape, dtype)` with the shape in Flax's order, `[in, out]`, and a
    sharding annotation has that order too. With a `dtype`, the final state has that dtype too.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        use_bias: bool = True,
        proj_size: int = 0,
        dropout: float = 0.0,
        zoneout_cell: float = 0.0,
        zoneout_hidden: float = 0.0,
        time_major: bool = False,
        deterministic: bool = False,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Any = None,
        recurrent_kernel_init: Any = None,
        bias_init: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        if min(in_features, hidden_features, num_layers, proj_size + 1) < 1:
            raise ArgumentError("the LSTM's sizes and its number of layers must be positive")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, and this LSTM has one", stacklevel=4)
        self.num_layers, self.directions, self.time_major = (
            num_layers,
            1 + bidirectional,
            time_major,
        )
        self.in_features = in_features
        self.dropout, self.zoneout_cell, self.zoneout_hidden = dropout, zoneout_cell, zoneout_hidden
        self.deterministic, self.dtype, self.precision = deterministic, dtype, precision
        self.rngs = nnx.data(rngs["dropout"].fork() if dropout else None)

        def uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            return jax.random.uniform(key, shape, dtype, -1, 1) * hidden_features**-0.5

        gates, output = 4 * hidden_features, proj_size or hidden_features
        for layer, direction in np.ndindex(num_layers, self.directions):
            features = self.directions * output if layer else in_features
            parts: Any = {
                "w_ih": (kernel_init, features, gates),
                "w_hh": (recurrent_kernel_init, output, gates),
            }
            parts |= dict.fromkeys(("b_ih", "b_hh") * use_bias, (bias_init, gates))
            parts |= {"w_hr": (kernel_init, hidden_features, output)} if proj_size else {}
            for field, (init, *shape) in parts.items():
                value = (init or uniform)(rngs.params(), tuple(shape), param_dtype)
                setattr(self, _torch_name(field, layer, direction), _transposed(nnx.Param(value)))

    @classmethod
    def from_torch(
        cls,
        state_dict: Mapping[str, Any],
        *,
        time_major: bool,
        prefix: str = "",
        **options: Any,
    ) -> LSTM:
        """From the `state_dict` of a `torch.nn.LSTM`, as arrays or CPU tensors.

        A `state_dict` does not hold the layout, so give `time_major`: it is `not batch_first`, and
        True for PyTorch's default. A `prefix` such as "rnn" picks the LSTM out of
        a whole model's.
        """
        if not isinstance(state_dict, Mapping):
            raise ArgumentError(f"expected `lstm.state_dict()`, got {type(state_dict).__name__}")
        prefix = prefix and prefix.removesuffix(".") + "."
        arrays = {
            name.removeprefix(prefix): _copied(value)
            for name, value in state_dict.items()
            if name.startswith(prefix)
        }
        if "weight_ih_l0" not in arrays:
            found = [n.rpartition(".")[0] for n in state_dict if n.endswith("weight_ih_l0")]
            hint = f"the prefix is one of {found}" if found else f"got {list(state_dict)}"
            raise ArgumentError(f"expected an LSTM's keys after the prefix {prefix!r}; {hint}")
        gates, features = arrays["weight_ih_l0"].shape
        directions = 1 + ("weight_ih_l0_reverse" in arrays)
        options.setdefault("rngs", nnx.Rngs(0))
        options.setdefault("param_dtype", arrays["weight_ih_l0"].dtype)
        layer = cls(
            features,
            gates // 4,
            num_layers=sum(name.startswith("weight_ih") for name in arrays) // directions,
            bidirectional=directions == 2,
            use_bias="bias_ih_l0" in arrays,
            proj_size=len(arrays.get("weight_hr_l0", ())),
            time_major=time_major,
            **options,
        )
        expected = {name: array.shape for name, array in layer._parameters().items()}
        if expected != (got := {name: array.shape for name, array in arrays.items()}):
            raise ArgumentError(
                "this is no torch.nn.LSTM's state_dict (a GRU's or an RNN's has fewer gates): "
                f"one with that weight_ih_l0 has {expected}, and this has {got}"
            )
        for name, array in arrays.items():
            getattr(layer, name)[...] = array.astype(getattr(layer, name)[...].dtype)
        return layer

    def to_torch(self) -> dict[str, np.ndarray]:
        """The `state_dict` of the same `torch.nn.LSTM`, as NumPy arrays."""
        return {name: np.array(array) for name, array in self._parameters().items()}

    def _parameters(self) -> dict[str, Array]:
        return {name: p[...] for name, p in vars(self).items() if isinstance(p, nnx.Param)}

    @property
    def num_feature_axes(self) -> NoReturn:
        """Raises, to tell `nnx.RNN` that this is no cell."""
        raise AttributeError("this LSTM is no cell: call it on whole sequences, without nnx.RNN")

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        self.deterministic = self.deterministic if deterministic is None else deterministic

    def __call__(
        self,
        x: Array,
        state: tuple[Array, Array] | None = None,
        *,
        lengths: Any = None,
        deterministic: bool | None = None,
        rngs: Randomness | None = None,
    ) -> tuple[Array, tuple[Array, Array]]:
        """`state` is the initial `(h, c)`, shaped like the final one, and zero by default.

        `lengths` has the shape of the batch axes. Past a length, y is 0 and the state stays. One
        outside `[0, T]` is an error where its value is known, and is clipped under `jit`.
        `deterministic` and `rngs` override the layer's own for this call.
        """
        if isinstance(x, tuple):
            raise ArgumentError("the layer is no cell: it takes the whole sequence, then (h, c)")
        require_features(x, "in_features", self.in_features)
        x = x if self.time_major else jnp.moveaxis(x, -2, 0)
        batch = x.shape[1:-1]
        leading = self.num_layers * self.directions, *batch
        for part in jax.tree.leaves(state):
            if part.shape[:-1] != leading:
                raise ArgumentError(
                    f"the state's h and c must start with the axes {leading}, got {part.shape}; "
                    f"x has {len(x)} steps and the batch axes {batch}"
                    + ", and lengths go by keyword" * (part.ndim == len(batch))
                    + "; one step keeps its time axis" * (part.ndim == len(batch) + 3)
                )

        def merged(array: Array) -> Array:
            return array.reshape(array.shape[0], math.prod(batch), array.shape[-1])

        def cell(layer: int, direction: int) -> ops.LSTMWeights:
            found = (getattr(self, _torch_name(f, layer, direction), None) for f in _TORCH_NAMES)
            return ops.LSTMWeights._make(None if p is None else p[...] for p in found)

        weights = [
            [cell(layer, d) for d in range(self.directions)] for layer in range(self.num_layers)
        ]
        operands = merged(x), weights, jax.tree.map(merged, state)
        if self.dtype is not None:
            operands = jax.tree.map(lambda array: array.astype(self.dtype), operands)
        deterministic = self.deterministic if deterministic is None else deterministic
        key = None if deterministic or self.rngs is None else dropout_key(rngs, self.rngs)
        lengths = lengths if isinstance(lengths, Array | None) else np.asarray(lengths)
        outputs = ops.lstm(
            *operands,
            lengths=None if lengths is None else lengths.ravel(),
            key=key,
            dropout=0.0 if key is None else self.dropout,
            zoneout_cell=self.zoneout_cell,
            zoneout_hidden=self.zoneout_hidden,
            precision=self.precision,
        )
        y, final = jax.tree.map(
            lambda array: array.reshape(array.shape[0], *batch, array.shape[-1]), outputs
        )
        return y if self.time_major else jnp.moveaxis(y, 0, -2), final
