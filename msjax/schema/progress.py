"""How far a saved training has come."""

from typing import NamedTuple

import numpy as np

from msjax.errors import FormatError
from msjax.schema.records import MetaGraph, Tensor, code_of

_NAME = "msjax/progress/1"


class Progress(NamedTuple):
    """A file keeps these counts in an int32 constant that no node reads."""

    seed: int = 0
    step: int = 0
    epoch: int = 0

    @classmethod
    def of(cls, file: MetaGraph) -> Progress:
        for tensor in file.tensors or ():
            if tensor.name == _NAME:
                if (
                    not tensor.data
                    or (tensor.shape, tensor.data_type) != ((3,), code_of("int32"))
                    or tensor.array().min() < 0
                ):
                    raise FormatError(f"tensor {_NAME!r} must hold three counts")
                return cls(*tensor.array().tolist())
        return cls()

    def stored_in(self, file: MetaGraph) -> MetaGraph:
        if self == Progress.of(file):
            return file
        tensors = list(file.tensors or ())
        at = next((i for i, tensor in enumerate(tensors) if tensor.name == _NAME), len(tensors))
        tensors[at : at + 1] = [Tensor(name=_NAME).with_array(np.array(self, np.int32))]
        return file._replace(tensors=tuple(tensors))
