"""Joins a reference, a fast forward and a hand-written backward into one public op."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from msjax.ops._arguments import has_symbolic_size
from msjax.ops._linear import LinearMap, partial_jvp
from msjax.ops._sharding import call_sharded

type _Options = tuple[tuple[str, Any], ...]
_USING_REFERENCES = ContextVar("using_references", default=False)


@contextmanager
def using_references() -> Iterator[None]:
    """In this block, every op that is called runs as its reference."""
    token = _USING_REFERENCES.set(True)
    try:
        yield
    finally:
        _USING_REFERENCES.reset(token)


class Kernel[**P, R]:
    """A function of arrays and static options, compiled once per shape and setting.

    Positional parameters are arrays (or pytrees of them) and keyword-only ones are options,
    except those named in `static` and `traced`. `check` sees the arguments before tracing,
    so it can refuse bad values. `unbatched` lists the outputs that have no batch axis.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        static: Collection[str] = (),
        traced: Collection[str] = (),
        unbatched: Collection[int] = (),
        check: Callable[..., None] | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._check = function, check
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        self._positional = [n for n, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
        self._arrays = [name for name in (*self._positional, *traced) if name not in static]

        def run(arrays: tuple[Any, ...], options: _Options) -> R:
            return call_sharded(lambda arrays: self._run(arrays, options), arrays, unbatched)

        run.__name__ = function.__name__  # what profiles and jaxprs show
        self._compiled = jax.jit(run, static_argnums=1)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _USING_REFERENCES.get():
            return self._call(self._function, *self._split(args, kwargs))
        return self._compiled(*self._split(args, kwargs))

    def __repr__(self) -> str:
        return f"<msjax op {self._function.__name__}>"

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def _split(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], _Options]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            keywords = list(self._signature.parameters)[len(self._positional) :]
            names = ", ".join([*self._positional, "*", *keywords]).removesuffix(", *")
            raise TypeError(f"{self._function.__name__}({names}): {error}") from None
        bound.apply_defaults()
        arguments = bound.arguments
        arrays = tuple(_as_array(arguments.pop(name)) for name in self._arrays)
        options = tuple((name, _hashable(value)) for name, value in arguments.items())
        if self._check:
            self._call(self._check, arrays, options)
        return arrays, options

    def _call(
        self, function: Callable[..., Any], arrays: Any, options: _Options, *first: Any
    ) -> Any:
        named = dict(zip(self._arrays, arrays, strict=True), **dict(options))
        return function(*first, *[named.pop(name) for name in self._positional], **named)

    def _run(self, arrays: tuple[Any, ...], options: _Options) -> R:
        return self._call(self._function, arrays, options)


class Op[**P, R](Kernel[P, R]):
    """A kernel with a hand-written backward. The decorated function is its `reference`.

    That has no custom rule, so it is what autodiff is asked in a check.
    `forward` is a faster function with the reference's signature. `record` is like it, but
    returns `(output, saved)`. `backward(cotangent, *arguments)` gives one gradient for each
    positional array; a gradient may be a thunk, which is called only if it is wanted. With
    `record` or `saves_output`, what was saved comes right after the cotangent.
    """

    def __init__(
        self,
        reference: Callable[P, R],
        *,
        backward: Callable[..., tuple[Any, ...]],
        forward: Callable[..., R] | None = None,
        record: Callable[..., tuple[R, Any]] | None = None,
        saves_output: bool = False,
        **kernel_options: Any,
    ) -> None:
        super().__init__(reference, **kernel_options)
        self._forward, self._backward = forward or reference, backward
        self._record, self._saves_output = record, saves_output

        @functools.wraps(reference)  # a check's report takes the parameters' names from it
        def plain(*args: P.args, **kwargs: P.kwargs) -> R:
            return self._call(reference, *self._split(args, kwargs))

        plain.__qualname__ += ".reference"  # where pickle finds it
        self.reference = plain

    def _run(self, arrays: tuple[Any, ...], options: _Options) -> R:
        leaves, tree = jax.tree.flatten(arrays)
        if has_symbolic_size(*leaves):  # the fast kernels plan their work by the sizes
            return super()._run(arrays, options)

        def call(function: Callable[..., Any], leaves: Any, *first: Any) -> Any:
            return self._call(function, jax.tree.unflatten(tree, leaves), options, *first)

        @jax.custom_jvp
        def wired(*leaves: Array) -> R:
            return call(self._forward, leaves)

        def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[R, R]:
            if self._record:
                output, *saved = call(self._record, primals)
            else:
                output = wired(*primals)
                saved = [output] if self._saves_output else []
            wanted = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
            outputs, output_tree = jax.tree.flatten(output)
            constants, constant_tree = jax.tree.flatten((primals, saved))

            def push(constants: list[Array], vectors: list[Array]) -> list[Array]:
                reference = functools.partial(call, self._function)
                along = dict(zip(wanted, vectors, strict=True))
                return jax.tree.leaves(partial_jvp(reference, constants[: len(leaves)], along)[1])

            def pull(constants: list[Array], cotangents: list[Array]) -> list[Array]:
                primals, saved = jax.tree.unflatten(constant_tree, constants)
                gradients = call(
                    self._backward, primals, jax.tree.unflatten(output_tree, cotangents), *saved
                )
                picked = _pick(gradients, jax.tree_util.treedef_children(tree), wanted)
                return [picked[i].astype(primals[i].dtype) for i in wanted]

            linear = LinearMap(self._function.__name__, push, pull)
            pushed = linear(constants, [tangents[i] for i in wanted], like=outputs)
            return output, jax.tree.unflatten(output_tree, pushed)

        wired.defjvp(rule, symbolic_zeros=True)
        return wired(*leaves)


def kernel[**P, R](**options: Any) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Decorator form of `Kernel`."""
    return lambda function: Kernel(function, **options)


def op[**P, R](**options: Any) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Decorator form of `Op`."""
    return lambda reference: Op(reference, **options)


def _pick(gradients: tuple[Any, ...], arguments: list[Any], wanted: list[int]) -> dict[int, Array]:
    """The gradients of the arguments that have a wanted leaf, by flat position."""
    picked: dict[int, Array] = {}
    start = 0
    for gradient, argument in zip(gradients, arguments, strict=False):
        span = range(start, start + argument.num_leaves)
        start = span.stop
        if any(position in wanted for position in span):
            leaves = argument.flatten_up_to(gradient() if callable(gradient) else gradient)
            picked.update(zip(span, leaves, strict=True))
    return picked


def _as_array(value: Any) -> Any:
    """Read a list of numbers as one array, not as a pytree of scalars, and unwrap a parameter."""
    if hasattr(type(value), "__jax_array__") and not isinstance(value, jax.Array):
        return value.__jax_array__()
    leaves = jax.tree.leaves(value) if type(value) in (list, tuple) else []
    if leaves and all(map(np.isscalar, leaves)):
        return np.asarray(value)
    return value


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if hasattr(value, "_make"):  # a named tuple, such as `lax.ConvDimensionNumbers`
        return value._make(map(_hashable, value))
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
