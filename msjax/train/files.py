"""Reads samples from `.npz`, `.npy`, IDX and MindSpore Lite's raw `.bin` files."""

import gzip
import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msjax.errors import DataError, FormatError, located
from msjax.schema import TensorSpec

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# What each split may be called, in order of preference.
_TEST, _VALIDATION = ("t10k", "test"), ("val", "valid", "validation", "dev")
_SPLITS = {"train": ("train",), "test": _TEST + _VALIDATION, "val": _VALIDATION + _TEST}
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")


def read_arrays(
    paths: Sequence[str | os.PathLike[str]], specs: Sequence[TensorSpec], split: str = "train"
) -> list[np.ndarray]:
    """The arrays in `paths`, in the order of `specs`, which also say what a `.bin` file holds.

    A path may also be a folder of MNIST-format files, of which the `split` ("train", "test" or
    "val") is read, or the prefix of Lite's `PREFIX1.bin`, `PREFIX2.bin` and so on.
    """
    arrays: list[np.ndarray] = []
    for path in (file for given in paths for file in _files(Path(given), split)):
        with located(str(path)):
            try:
                arrays += _read(path, specs[len(arrays) :], split)
            except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
                raise FormatError(f"it is truncated or corrupt: {error}") from None
    return arrays


def prepare_images(
    images: np.ndarray, spec: TensorSpec, scale: float | None, pad: int
) -> np.ndarray:
    """Scale and zero-pad the data, and give grey images their channel axis."""
    if images.dtype == np.uint8 and images.ndim > 1 and spec.dtype.kind == "f" and scale is None:
        raise DataError(
            f"input {spec.name!r} takes floats, and these are bytes: "
            "pass --scale 1/255 for 0..1, or --scale 1"
        )
    shape = spec.shape or ()
    if images.ndim == 3 and len(shape) == 4 and images.shape != shape[1:]:
        images = images[..., None]
    if pad:
        if images.ndim != 4:
            raise DataError(
                f"only images can be padded, and the first array, for {spec.name!r}, "
                f"has shape {list(images.shape)}"
            )
        images = np.pad(images, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    is_ready = scale is None or (scale == 1 and images.dtype != np.uint8)
    return images if is_ready else images * np.float32(scale)


def _files(path: Path, split: str) -> list[Path]:
    if path.is_dir():
        return [_mnist_file(path, split, kind) for kind in ("images", "labels")]
    numbered = (Path(f"{path}{number}.bin") for number in itertools.count(1))
    return [path] if path.exists() else list(itertools.takewhile(Path.exists, numbered)) or [path]


def _mnist_file(folder: Path, split: str, kind: str) -> Path:
    for prefix in _SPLITS[split]:
        matches = folder.glob(f"*{prefix}-{kind}[-.]idx*")
        if found := sorted(file for file in matches if file.is_file() and file.name[0] != "."):
            break
    # A file and its own archive are the same data.
    if len({file.name.removesuffix(".gz").replace(".", "-") for file in found}) != 1:
        names = ", ".join(file.name for file in found) or "none"
        example = "train" if split == "train" else "t10k"
        raise DataError(
            f"{folder}: expected one file like {example}-{kind}-idx*-ubyte, found {names}"
        )
    return found[0]


def _read(path: Path, specs: Sequence[TensorSpec], split: str) -> list[np.ndarray]:
    if path.suffix.lower() == ".bin":
        return [_read_raw(path, specs)]
    with path.open("rb") as file:
        head = file.read(6)
    if head.startswith((b"PK", b"\x93NUMPY")):
        try:
            if head.startswith(b"PK"):
                with path.open("rb") as file, np.load(file) as archive:
                    return [
                        np.asarray(archive[key]) for key in _ordered(list(archive), specs, split)
                    ]
            return [np.load(path, mmap_mode="r")]
        except ValueError as error:
            raise DataError(str(error)) from None
    with (gzip.open if head.startswith(b"\x1f\x8b") else open)(path, "rb") as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise FormatError("expected a .npz, .npy, IDX or .bin file")
        shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
        dtype, content = np.dtype(_IDX_DTYPES[magic[2]]), stream.read()
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"its header says {shape}, but it holds {len(content):,} bytes of data")
    return [
        np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    ]


def _ordered(keys: list[str], specs: Sequence[TensorSpec], split: str) -> list[str]:
    """An archive's arrays by the inputs' names; or else in its own order, with labels last."""
    if named := [str(spec.name) for spec in itertools.takewhile(lambda s: s.name in keys, specs)]:
        return named + [key for key in keys if key not in named][: len(specs) - len(named)]
    lower = {key.lower(): key for key in keys}
    for part in _SPLITS[split]:
        if {f"x_{part}", f"y_{part}"} <= set(lower):
            return [lower[f"x_{part}"], lower[f"y_{part}"]]
    # To evaluate on training data is a choice, but these two would be a slip that nothing shows.
    if split != "test" and any(f"x_{part}" in lower for part in ("train", *_TEST, *_VALIDATION)):
        raise DataError(f"it holds {', '.join(keys)}, but not x_{split} and y_{split}")
    if len(keys) > max(len(specs), 2):
        raise DataError(
            f"it holds {', '.join(keys)}; name the arrays {', '.join(str(s.name) for s in specs)}"
            f", or x_{split} and y_{split}"
        )
    return sorted(keys, key=lambda key: key.lower() in _TARGET_NAMES)


def _read_raw(path: Path, specs: Sequence[TensorSpec]) -> np.ndarray:
    if not specs or not specs[0].shape:
        raise DataError("no input is left to say what this raw file holds")
    spec, size, (_, *rest) = specs[0], path.stat().st_size, specs[0].shape
    row = math.prod(rest) * spec.dtype.itemsize
    if not size or row < 1 or size % row:
        raise DataError(
            f"{size:,} bytes are no whole number of {spec.dtype} samples {rest} for {spec.name!r}"
        )
    values = np.memmap(path, spec.dtype, "r").reshape(-1, *rest)
    if np.isnan(values.max()):
        raise DataError(f"read as the {spec.dtype} that {spec.name!r} takes, it holds NaN")
    return values
