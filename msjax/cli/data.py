"""The data arguments that `train`, `eval` and `run` share."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from msjax.cli.output import printable
from msjax.errors import ArgumentError, located
lazy from msjax.schema import TensorSpec
lazy from msjax.train.files import Stored, are_scaled, prepare_images, read_arrays


def _number(text: str) -> float:
    try:
        return float(Fraction(text))
    except ValueError, ArithmeticError:
        raise typer.BadParameter(f"{text!r} is not a number, such as 0.5 or 1/255") from None


Data = Annotated[
    list[Path],
    typer.Argument(
        help="A .npz file, a folder of MNIST-format files, or a .npy, IDX or .bin file per input."
    ),
]
Scale = Annotated[
    float | None,
    typer.Option(parser=_number, metavar="FACTOR", help="Multiply the images, say by 1/255."),
]
Pad = Annotated[
    int, typer.Option(min=0, max=1024, help="Add this many zeros on each side of the images.")
]

type _Originals = Sequence[Stored]  # as a field's own annotation, it would load JAX


class Samples(NamedTuple):
    """The arrays for the model, and what they were as stored."""

    arrays: Sequence[Any]
    stored: _Originals

    def __str__(self) -> str:
        return printable(", ".join(f"{s.source} {list(s.array.shape)}" for s in self.stored))


def read(
    paths: Sequence[Path], specs: Sequence[TensorSpec], split: str, scale: float | None, pad: int
) -> Samples:
    stored = read_arrays(paths, specs, split)
    if not stored or not specs:
        raise ArgumentError("there is no array to read, or no input to feed")
    arrays = [each.array for each in stored]
    others = range(1, min(len(arrays), len(specs)))
    scales = {i: scale for i in others if _are_byte_images(arrays[i], specs[i])}
    # Beside targets in bytes, the inputs may need no scale.
    scales[0] = None if scales and are_scaled(arrays[0], specs[0]) else scale
    for position, factor in sorted(scales.items()):
        with located(stored[position].source):
            arrays[position] = prepare_images(arrays[position], specs[position], factor, pad)
    return Samples(tuple(arrays), stored)


def _are_byte_images(array: Any, spec: TensorSpec) -> bool:
    """As an autoencoder's targets are, and unlike masks of classes or of 0 and 1."""
    shape = spec.shape or ()
    fits = len(shape) == 4 and array.ndim > 2 and (*array.shape, 1)[3] == shape[3]
    return fits and spec.dtype.kind == "f" and array.dtype == "uint8" and array.max(initial=0) > 1
