"""Dropout's key for one call."""

from flax import nnx
from jax import Array

type Randomness = nnx.Rngs | nnx.RngStream | Array


def dropout_key(given: Randomness | None, own: nnx.RngStream) -> Array:
    """As in `nnx.Dropout`, what a call is `given` comes before the layer's `own` stream."""
    if isinstance(given, nnx.Rngs):
        return given["dropout"]()
    source = own if given is None else given
    return source() if isinstance(source, nnx.RngStream) else source
