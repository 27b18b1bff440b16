"""Shape and dtype inference, derived from the kernels by running them abstractly.

Unknown sizes are stood in for by probes: an output size that changes with the probe is unknown.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from msjax.errors import ArgumentError
from msjax.schema import TensorSpec

# Highly divisible, so that they pass through strides, blocks and reshapes.
_PROBES = (1680, 5040)
_MAX_TRIES = 64

type _Axes = list[tuple[int, int]]


def infer(op: Any, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    static = [spec for position, spec in enumerate(specs) if position in op.entry.static]
    if any(spec.value is None for spec in static) or any(spec.shape is None for spec in specs):
        return _declared(op, specs)
    unknown = [
        (position, axis)
        for position, spec in enumerate(specs)
        for axis, size in enumerate(spec.shape or ())
        if size == -1 and position not in op.entry.static
    ]
    if unknown and None not in op.entry.like:
        return _declared(op, specs)

    errors = []
    for pins in itertools.islice(_assignments(specs, unknown), _MAX_TRIES):
        try:
            first, second = (
                _evaluate(op, specs, dict.fromkeys(unknown, probe) | pins) for probe in _PROBES
            )
        except ArgumentError as error:
            errors.append(error)
            continue
        if len(first) != len(second):
            raise ArgumentError(f"{op.primitive.name}: an unknown size decides the output count")
        return tuple(
            TensorSpec(_common(a.shape, b.shape), a.dtype, format=specs[0].format)
            for a, b in zip(first, second, strict=True)
        )
    raise ArgumentError(str(errors[0]).replace(str(_PROBES[0]), "-1")) if unknown else errors[0]


def _common(first: tuple[int, ...], second: tuple[int, ...]) -> list[int] | None:
    if len(first) != len(second):
        return None
    return [a if a == b else -1 for a, b in zip(first, second, strict=True)]


def _assignments(specs: Sequence[TensorSpec], unknown: _Axes) -> Iterator[dict[Any, int]]:
    """Ways to pin unknown sizes to ones that the other inputs may force, fewest pins first."""
    known = {size for spec in specs for size in spec.shape or () if size > 1}
    for count in range(len(unknown) + 1):
        for sizes in itertools.product([*sorted(known), 1], repeat=count):
            for axes in itertools.combinations(unknown, count):
                yield dict(zip(axes, sizes, strict=True))


def _evaluate(op: Any, specs: Sequence[TensorSpec], sizes: dict[tuple[int, int], int]) -> Any:
    abstract = {
        position: jax.ShapeDtypeStruct(
            [sizes.get((position, axis), size) for axis, size in enumerate(spec.shape or ())],
            spec.dtype,
        )
        for position, spec in enumerate(specs)
        if position not in op.entry.static
    }

    def run(arrays: dict[int, jax.Array]) -> Any:
        inputs = (arrays.get(position, spec.value) for position, spec in enumerate(specs))
        return op(*inputs, key=jax.random.key(0))

    # Specs name their dtypes exactly, whatever JAX's own setting is.
    with jax.enable_x64(True):
        return jax.eval_shape(run, abstract)


def _declared(op: Any, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    dtype = specs[op.entry.dtype].dtype if isinstance(op.entry.dtype, int) else op.entry.dtype

    def output(position: int | None) -> TensorSpec:
        shape: Any = None
        if position is not None and position not in op.entry.static:
            shape = specs[position].shape
        elif position is not None and (value := specs[position].value) is not None:
            shape = value.ravel().tolist()
        elif position is not None and (length := specs[position].shape) and length[0] >= 0:
            shape = [-1] * length[0]
        return TensorSpec(shape, dtype, format=specs[0].format)

    return tuple(map(output, op.entry.like))
