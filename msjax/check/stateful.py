"""A forward may store its arguments in a layer, which must not end up with a probe's values."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

from msjax.check.numpy_forward import NumpyForward
from msjax.check.problem import Problem, copy_with_strides, is_float
from msjax.check.subject import Subject


@contextmanager
def restoring(subject: Subject) -> Iterator[Subject]:
    """The subject with arrays of its own. At the end, its forwards get the arguments once more."""
    forwards = [subject.reference] * isinstance(subject.reference, NumpyForward)
    forwards += [subject.forward] if subject.forward else []
    if not forwards:
        yield subject
        return
    # They may be the layer's own arrays, which its forward writes into.
    args, recorded = jax.tree.map(_copied, (subject.args, subject.recorded))
    try:
        yield subject._replace(args=args, recorded=recorded)
    finally:
        for forward in forwards:
            with suppress(Exception), np.errstate(all="ignore"):  # the check has shown any error
                forward(*Problem(subject.reference, args).args)


def _copied(leaf: Any) -> Any:
    if hasattr(leaf, "detach"):
        return leaf.detach().clone()
    return copy_with_strides(leaf) if isinstance(leaf, np.ndarray) and is_float(leaf) else leaf
