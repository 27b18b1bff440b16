"""Reads samples from `.npz`, `.npy`, IDX and MindSpore Lite's raw `.bin` files."""

import gzip
import itertools
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msjax.errors import DataError, FormatError, located
from msjax.graph.values import holds_bytes
from msjax.schema import TensorSpec

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# What each split may be called, in order of preference.
_TEST, _VALIDATION = ("t10k", "test"), ("val", "valid", "validation", "dev")
_SPLITS = {"train": ("train",), "test": _TEST + _VALIDATION, "val": _VALIDATION + _TEST}
_PARTS = ("train", *_TEST, *_VALIDATION)
_SAMPLES_SEEN = 256  # so that a memory-mapped file stays unread
_MAX_SCALED_PIXEL = 16
_IMAGE_NAMES = ("image", "images", "img", "imgs")
_MASK_NAMES = ("mask", "masks")
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")


class Stored(NamedTuple):
    """An array, and the file or the archive's entry that it came from."""

    source: str
    array: np.ndarray


def read_arrays(
    paths: Sequence[str | os.PathLike[str]], specs: Sequence[TensorSpec], split: str = "train"
) -> list[Stored]:
    """The arrays in `paths`, in the order of `specs`, which also say what a `.bin` file holds.

    A path may also be a folder of MNIST-format files, of which the `split` ("train", "test" or
    "val") is read, or the prefix of Lite's `PREFIX1.bin`, `PREFIX2.bin` and so on.
    """
    arrays: list[Stored] = []
    for path in (*_files(Path(given), split) for given in paths):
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
    _require_fitting_scale(images, spec, scale)
    shape = spec.shape or ()
    padded = tuple(size + 2 * pad for size in images.shape[:2])
    if len(shape) == 4 and (*padded, *(images.shape[2:] or (1,))) == shape[1:]:
        images = images[None]  # a single one
    if images.ndim == 3 and len(shape) == 4:
        images = images[..., None]
    if pad:
        if images.ndim != 4:
            raise DataError(
                f"only images can be padded, and the first array, for {spec.name!r}, "
                f"has shape {list(images.shape)}"
            )
        # Channels-first images keep their channels, so that the error can name their layout.
        is_planar = images.shape[1:2] == shape[3:] != images.shape[3:]
        images = np.pad(images, dict.fromkeys((2, 3) if is_planar else (1, 2), pad))
    is_ready = scale is None or (scale == 1 and images.dtype.kind == "f")
    return images if is_ready else images * np.float32(scale)


def _require_fitting_scale(images: np.ndarray, spec: TensorSpec, scale: float | None) -> None:
    if spec.dtype.kind != "f" or images.dtype.kind not in "fiu" or images.ndim < 2:
        return
    is_image = len(spec.shape or ()) == 4
    if images.dtype == np.uint8 or (is_image and holds_bytes(images[:_SAMPLES_SEEN])):
        if scale is None:
            raise DataError(
                f"input {spec.name!r} takes floats, and these run up to 255: "
                "pass --scale 1/255 for 0..1, or --scale 1 if the model expects 0..255"
            )
        if scale > 1:
            raise DataError(f"--scale multiplies, and these reach 255; did you mean 1/{scale:g}?")
    elif scale and scale < 0.01 and are_scaled(images, spec):
        raise DataError(
            f"these images are scaled already, with no value above {images.max(initial=0):.3g}, "
            "and --scale would shrink them again; it applies to all the data"
        )


def are_scaled(images: np.ndarray, spec: TensorSpec) -> bool:
    """Whether these are images in 0..1 or standardised ones."""
    is_image = len(spec.shape or ()) == 4 and images.dtype.kind in "fiu"
    return is_image and bool(images.max(initial=0) <= _MAX_SCALED_PIXEL)


def _files(path: Path, split: str) -> list[Path]:
    if path.is_dir():
        return _mnist_pair(path, split)
    numbered = (Path(f"{path}{number}.bin") for number in itertools.count(1))
    return [path] if path.exists() else list(itertools.takewhile(Path.exists, numbered)) or [path]


def _mnist_pair(folder: Path, split: str) -> list[Path]:
    """The images and the labels of the first split that has either."""

    def named(prefix: str, kind: str) -> list[Path]:
        matches = folder.glob(f"*{prefix}-{kind}[-.]idx*")
        return sorted(file for file in matches if file.is_file() and file.name[0] != ".")

    kinds, usual = ("images", "labels"), "train" if split == "train" else "t10k"
    prefix = next((p for p in _SPLITS[split] for kind in kinds if named(p, kind)), usual)
    pair = []
    for kind in kinds:
        found = named(prefix, kind)
        # A file and its own archive are the same data.
        if len({file.name.removesuffix(".gz").replace(".", "-") for file in found}) != 1:
            names = ", ".join(file.name for file in found) or "none"
            raise DataError(
                f"{folder}: expected one file like {prefix}-{kind}-idx*-ubyte, found {names}"
            )
        pair.append(found[0])
    return pair


def _read(path: Path, specs: Sequence[TensorSpec], split: str) -> list[Stored]:
    if path.suffix.lower() == ".bin":
        return [Stored(path.name, _read_raw(path, specs))]
    with path.open("rb") as file:
        head = file.read(6)
    if not head.startswith((b"PK", b"\x93NUMPY")):
        return [Stored(path.name, _read_idx(path, gzipped=head.startswith(b"\x1f\x8b")))]
    if not head.startswith(b"PK"):
        return [Stored(path.name, _numbers("it", partial(np.load, path, mmap_mode="r")))]
    with path.open("rb") as file, np.load(file) as archive:
        return [
            Stored(f"{path.name}[{key}]", _numbers(repr(key), partial(archive.get, key)))
            for key in _ordered(list(archive), specs, split)
        ]


def _numbers(name: str, load: Callable[[], Any]) -> np.ndarray:
    try:
        return np.asanyarray(load())
    except ValueError as error:
        if "object" not in str(error).lower():
            raise DataError(str(error)) from None
        raise DataError(
            f"{name} holds Python objects, as from a table of mixed types or rows of several "
            "lengths; store numbers, such as frame.to_numpy('float32')"
        ) from None


def _read_idx(path: Path, gzipped: bool) -> np.ndarray:
    with (gzip.open if gzipped else open)(path, "rb") as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise FormatError(
                "expected a .npz, .npy, IDX or .bin file; read a table or pictures in Python, "
                "and store them with np.savez('data.npz', x=inputs, y=targets)"
            )
        shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
        dtype, content = np.dtype(_IDX_DTYPES[magic[2]]), stream.read()
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"its header says {shape}, but it holds {len(content):,} bytes of data")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _ordered(keys: list[str], specs: Sequence[TensorSpec], split: str) -> list[str]:
    """An archive's arrays by the inputs' names; or else in its own order, with labels last."""
    if named := [str(spec.name) for spec in itertools.takewhile(lambda s: s.name in keys, specs)]:
        return named + [key for key in keys if key not in named][: len(specs) - len(named)]
    chosen = _of_split(keys, split)
    by_name = {name: key for key, name in chosen.items()}
    if len(chosen) > max(len(specs), 2):
        if len(specs) <= 2 and {"x", "y"} <= set(by_name):
            return [by_name["x"], by_name["y"]]
        raise DataError(
            f"it holds {', '.join(keys)}; name the arrays {', '.join(str(s.name) for s in specs)}"
            f", or x_{split} and y_{split}"
        )

    def place(key: str) -> int:
        name = chosen[key]
        # Among more arrays, a mask may well be an input.
        if len(chosen) == 2 and name in (*_IMAGE_NAMES, *_MASK_NAMES):
            return -1 if name in _IMAGE_NAMES else 1
        return 2 if name in _TARGET_NAMES else 0

    return sorted(chosen, key=place)


def _of_split(keys: list[str], split: str) -> dict[str, str]:
    """The keys that belong to `split`, as x_train and train_images do, and what else they say."""
    words = {key: re.split(r"[-_ ]", key.lower()) for key in keys}
    # To evaluate on training data is a choice, but any other stand-in is a slip that nothing shows.
    for part in _SPLITS[split] + ("train",) * (split == "test"):
        if found := [key for key in keys if part in words[key]]:
            return {key: "_".join(w for w in words[key] if w != part) for key in found}
    if any(part in each for each in words.values() for part in _PARTS):
        raise DataError(f"it holds {', '.join(keys)}, but not x_{split} and y_{split}")
    return {key: key.lower() for key in keys}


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
