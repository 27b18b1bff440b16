"""A JAX primitive for a linear map whose transpose is written by hand.

`jax.custom_vjp` forbids forward mode. A `custom_jvp` whose tangent is this primitive does not:
forward mode evaluates the map, and reverse mode transposes it into the backward kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type _Function = Callable[[list[Array], list[Array]], list[Array]]


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A map and its transpose, each called as `f(constants, vectors)`."""

    name: str
    apply: _Function
    transpose: _Function

    def __repr__(self) -> str:
        return self.name

    def __call__(
        self, constants: Sequence[Array], vectors: Sequence[Array], like: Sequence[Array]
    ) -> list[Array]:
        """Apply the map. Its outputs have the types of `like`."""
        types = tuple(jax.typeof(output).to_tangent_aval() for output in like)
        return _linear_p.bind(*constants, *vectors, map=self, split=len(constants), types=types)


def partial_jvp(
    function: Callable[[list[Array]], Any], primals: Sequence[Array], tangents: Mapping[int, Array]
) -> tuple[Any, Any]:
    """`jax.jvp` along only the primals that `tangents` has a position for."""

    def of_varied(varied: dict[int, Array]) -> Any:
        return function([varied.get(i, primal) for i, primal in enumerate(primals)])

    return jax.jvp(of_varied, ({i: primals[i] for i in tangents},), (dict(tangents),))


def _evaluate(*operands: Array, map: LinearMap, split: int, types: Any) -> list[Array]:
    return map.apply(list(operands[:split]), list(operands[split:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    nonzero = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return partial_jvp(lambda operands: _evaluate(*operands, **params), primals, nonzero)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, map: LinearMap, split: int, types: Any
) -> list[Array | None]:
    gradients = map.transpose(list(operands[:split]), [ad.instantiate_zeros(c) for c in cotangents])
    pairs = zip(operands[split:], gradients, strict=True)
    return [None] * split + [g if ad.is_undefined_primal(v) else None for v, g in pairs]


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        outputs = _linear_p.bind(*operands, **params)
        return outputs, [None] * len(outputs)
    inner, split = params["map"], params["split"]
    constant_dims, vector_dims = list(dims[:split]), list(dims[split:])

    constants, vectors = list(operands[:split]), list(operands[split:])

    def mapped(out_dims: list[int | None]) -> _Function:
        return jax.vmap(inner.apply, (constant_dims, vector_dims), out_dims)

    def dim_of(output: int) -> int | None:
        """An output that ignores the mapped operands must stay unbatched, as its primal does."""
        try:
            jax.eval_shape(
                mapped([None if i == output else 0 for i in range(count)]), constants, vectors
            )
        except ValueError:
            return 0
        return None

    count = len(params["types"])
    out_dims = [dim_of(output) for output in range(count)]

    def transpose(constants: list[Array], cotangents: list[Array]) -> list[Array]:
        shared = [
            c / axis.size if dim is None else c for c, dim in zip(cotangents, out_dims, strict=True)
        ]
        pull = jax.vmap(inner.transpose, (constant_dims, out_dims), axis_size=axis.size)
        # Summing here is far cheaper than broadcasting an unbatched operand on the way in.
        return [
            gradient.sum(0) if dim is None else jnp.moveaxis(gradient, 0, dim)
            for gradient, dim in zip(pull(constants, shared), vector_dims, strict=True)
        ]

    batched = LinearMap(inner.name, mapped(out_dims), transpose)
    types = tuple(jax.make_jaxpr(batched.apply)(constants, vectors).out_avals)
    return _linear_p.bind(*operands, map=batched, split=split, types=types), out_dims


_linear_p = Primitive("msjax_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *operands, types, **params: types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
