"""A function and its arguments, seen as flat lists of floating-point arrays."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.tree_util import keystr
from numpy.lib.array_utils import byte_bounds

from msjax.check.numpy_forward import NumpyForward, is_sparse
from msjax.errors import ArgumentError

type Arrays = list[np.ndarray]

OPAQUE = (
    "it is no pytree, so the arrays in it cannot be checked: pass them in a dict, or use "
    "jax.tree_util.register_dataclass; for a PyTorch module, see torch_backward"
)


def is_float(value: Any) -> bool:
    if is_sparse(value):  # a constant, such as a graph's adjacency
        return False
    dtype = getattr(value, "dtype", None)
    return isinstance(value, float) if dtype is None else jnp.issubdtype(dtype, jnp.floating)


def to_numpy(value: Any) -> np.ndarray:
    """Also from a sparse matrix or a PyTorch tensor, which does not hand bfloat16 to NumPy."""
    if not hasattr(value, "detach"):
        return np.asarray(value.toarray() if is_sparse(value) else value)
    if str(value.dtype).endswith("bfloat16"):
        return to_numpy(value.float()).astype(jnp.bfloat16)
    return np.asarray(value.detach().cpu().to_dense())


class Problem:
    """Only floating-point leaves are differentiated. All other leaves are passed as they are."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        names: Sequence[str] = (),
        numbers_are_constants: bool = False,
    ) -> None:
        if not isinstance(args, tuple | list):
            raise ArgumentError(f"args must be a tuple of arguments, got {type(args).__name__}")
        paths, self._tree = jax.tree.flatten_with_path(tuple(args))
        self._leaves = [to_numpy(leaf) if hasattr(leaf, "detach") else leaf for _, leaf in paths]
        self.function, self.args = function, jax.tree.unflatten(self._tree, self._leaves)
        _refuse_complex(self._leaves)
        self._numbers_are_constants = numbers_are_constants
        self.positions = [
            i
            for i, leaf in enumerate(self._leaves)
            if is_float(leaf) and not (numbers_are_constants and type(leaf) is float)
        ]
        floats = [self._leaves[i] for i in self.positions]
        # A Python number is a float64, unless it stands beside narrower arrays alone.
        dtypes = [leaf.dtype for leaf in floats if type(leaf) is not float]
        is_wide = not dtypes or np.float64 in dtypes
        number = np.float64 if is_wide else jnp.result_type(float)
        # Views, since JAX remembers by its identity in which dtype it last took an array.
        self.arrays = [np.asarray(a, number if type(a) is float else None).view() for a in floats]
        self._argument_names = names = names or parameter_names(function, len(self.args))
        self._leaf_names = [names[path[0].idx] + keystr(path[1:]) for path, _ in paths]
        self.names = [self._leaf_names[i] for i in self.positions]
        self._outputs: Any = None  # their structure, once `flat` has seen it
        self.unchecked: list[str] = []  # the constants that a backward gave a gradient for
        self.uses_jax_arrays = any(isinstance(self._leaves[i], jax.Array) for i in self.positions)
        self.needs_x64 = jnp.result_type(float) == "float64" or any(
            a.dtype == "float64" for a in self.arrays
        )

    def named_leaves(self) -> list[tuple[str, Any]]:
        return list(zip(self._leaf_names, self._leaves, strict=True))

    @property
    def opaque(self) -> list[str]:
        """The names of objects that hold arrays, and that JAX cannot look into."""
        return [name for name, leaf in self.named_leaves() if _hides_arrays(leaf)]

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments, with `arrays` in place of their floating-point leaves."""
        leaves = list(self._leaves)
        for position, array in zip(self.positions, arrays, strict=True):
            leaves[position] = array
        return jax.tree.unflatten(self._tree, leaves)

    def narrowed(self) -> Problem:
        """The problem as JAX sees it, which is in float32 unless its x64 mode is on."""
        arrays = [a.astype(jax.dtypes.canonicalize_dtype(a.dtype)) for a in self.arrays]
        return self.with_arrays(arrays)

    def with_arrays(self, arrays: Arrays) -> Problem:
        args = self.arguments([self.native(array) for array in arrays])
        other = Problem(self.function, args, self._argument_names, self._numbers_are_constants)
        other._outputs = self._outputs
        return other

    def native(self, array: Any) -> Any:
        """A fresh array of the kind that the user passed: a kernel may write into its inputs."""
        return (
            jnp.asarray(array)
            if self.uses_jax_arrays or isinstance(array, jax.Array)
            else copy_with_strides(np.asarray(array))
        )

    def flat(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        """`function` from the floating-point leaves to its floating-point outputs."""

        def run(*arrays: Any) -> list[Any]:
            outputs, tree = jax.tree.flatten(function(*self.arguments(arrays)))
            _refuse_complex(outputs)
            self._outputs = tree, [None if is_float(o) else np.shape(o) for o in outputs]
            return [output for output in outputs if is_float(output)]

        return run

    def trace(self, function: Callable[..., Any]) -> Jaxpr:
        """The jaxpr of `flat(function)`, in the arguments' own dtypes."""
        errors: list[Exception] = []

        # JAX never frees a trace that raised, nor the float64 form of the arrays that it met.
        def finishing(*arrays: Any) -> list[Any]:
            try:
                return self.flat(function)(*arrays)
            except Exception as error:
                errors.append(error)
                return []

        with jax.enable_x64(self.needs_x64):
            jaxpr = jax.make_jaxpr(finishing)(*self.arrays)
        if errors:
            raise errors.pop()
        return jaxpr

    def output_types(self) -> list[Any]:
        if isinstance(self.function, NumpyForward):
            return self.flat(self.function)(*self.arrays)
        return self.trace(self.function).out_avals

    def cotangent(self, cotangents: Arrays) -> Any:
        """The cotangents in the structure of the outputs, which `flat` has seen by now."""
        (tree, shapes), floats = self._outputs, map(self.native, cotangents)
        leaves = [next(floats) if s is None else np.zeros(s, jax.dtypes.float0) for s in shapes]
        return jax.tree.unflatten(tree, leaves)

    def flat_gradients(self, gradients: Any) -> list[np.ndarray | None]:
        return [g if g is None else to_numpy(g).copy() for g in self.gradient_leaves(gradients)]

    def gradient_leaves(self, gradients: Any) -> list[Any]:
        """One gradient per floating-point leaf, from a tuple with one per argument."""
        if gradients is None:
            raise MalformedGradients("the backward returns nothing")
        if len(self.args) == 1 and type(gradients) not in (tuple, list):
            gradients = (gradients,)
        expected = f"expected {len(self.args)} gradients, one per argument"
        if not isinstance(gradients, tuple | list):
            raise MalformedGradients(f"{expected}, in a tuple; got {type(gradients).__name__}")
        if len(gradients) != len(self.args):
            raise MalformedGradients(f"{expected}; got {len(gradients)}")
        pairs = zip(self._argument_names, self.args, gradients, strict=True)
        leaves = [*_leaves_like(*each) for each in pairs]
        for (name, value), gradient in zip(self.named_leaves(), leaves, strict=True):
            if gradient is not None and _hides_arrays(value):
                raise ArgumentError(f"{name} got a gradient, but {OPAQUE}")
        differentiated = set(self.positions)
        self.unchecked = [
            name
            for position, name in enumerate(self._leaf_names)
            if position not in differentiated and _is_nonzero(leaves[position])
        ]
        return [leaves[position] for position in self.positions]


class MalformedGradients(Exception):
    """What a backward returned does not have the structure of the arguments."""


def _leaves_like(name: str, argument: Any, gradient: Any) -> list[Any]:
    """Leaves are matched by their paths, so a dict may stand for an OrderedDict."""
    wanted = [keystr(path) for path, _ in jax.tree.leaves_with_path(argument)]
    if gradient is None or wanted in ([], [""]):
        return [gradient] * len(wanted)
    given = {keystr(p): g for p, g in jax.tree.leaves_with_path(gradient, lambda g: g is None)}
    if hasattr(gradient, "shape") and isinstance(argument, list | tuple):
        raise MalformedGradients(f"the gradient is one array, so pass np.array({name}) as one too")
    odd = [f"it lacks {name}{p}" for p in wanted if p not in given][:1]
    odd += [f"it has {name}{p}" for p, g in given.items() if p not in wanted and g is not None][:1]
    if odd:
        raise MalformedGradients(
            f"the gradient is not structured like {name}: {', and '.join(odd)}"
        )
    return [given[path] for path in wanted]


def _hides_arrays(leaf: Any, depth: int = 3) -> bool:
    if hasattr(leaf, "shape") or not depth:
        return False
    attributes = jax.tree.leaves(object.__getstate__(leaf))
    return any(hasattr(each, "shape") or _hides_arrays(each, depth - 1) for each in attributes)


def _is_nonzero(gradient: Any) -> bool:
    if gradient is None or isinstance(gradient, jax.core.Tracer):
        return False
    return is_float(array := to_numpy(gradient)) and bool(array.any())


def copy_with_strides(array: np.ndarray) -> np.ndarray:
    """A dense copy would hide a kernel that misreads a slice."""
    low, high = byte_bounds(array)
    memory, offset = np.zeros(high - low, np.uint8), array.ctypes.data - low
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, memory.data, offset, array.strides)
    copy[...] = array
    return copy


def _refuse_complex(leaves: list[Any]) -> None:
    if any(jnp.issubdtype(getattr(leaf, "dtype", int), jnp.complexfloating) for leaf in leaves):
        raise ArgumentError("complex arrays are not supported; use real and imaginary parts")


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = signature(function).parameters.values()
    except TypeError, ValueError:  # a built-in may have no signature
        return [f"args[{i}]" for i in range(count)]
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
