"""PyTorch's autograd as a backward to check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
lazy import torch

from msjax.check.numpy_forward import NumpyForward
from msjax.check.problem import MalformedGradients, is_float, to_numpy


class TorchBackward:
    """A backward that can also give its forward's output, for comparing with the reference's."""

    def __init__(self, function: Callable[..., Any], device: Any) -> None:
        self._function = cast(Any, function).apply if isinstance(function, type) else function
        self._tensor = partial(_as_tensor, device=device)
        self.overwrote_cotangent = self.closes_over_parameters = False
        self.detached: tuple[int, ...] = ()  # the float outputs that have no gradient

    def output(self, *args: Any) -> Any:
        return self._run(self._tensors(args))

    def __call__(self, cotangent: Any, *args: Any) -> Any:
        return self._pull(cotangent, self._tensors(args), torch.clone)

    def variants(self, args: Sequence[Any]) -> Iterator[tuple[Callable[..., Any], str]]:
        """Other ways in which autograd calls a backward, each with what a failure means."""
        yield self._strided, "only a strided cotangent fails: call .contiguous() on it"
        if len(args) > 1:
            yield self._each_alone, "it fails with the other inputs frozen: see needs_input_grad"

    def _strided(self, cotangent: Any, *args: Any) -> Any:
        try:
            return self._pull(cotangent, self._tensors(args), self._spaced)
        except RuntimeError as error:
            raise MalformedGradients(f"the backward raised: {error}") from error

    def _each_alone(self, cotangent: Any, *args: Any) -> Any:
        return [
            self._pull(cotangent, self._tensors(args, np.s_[i : i + 1]), torch.clone)[i]
            for i in range(len(args))
        ]

    def _pull(self, cotangent: Any, args: Any, lay_out: Callable[[Any], Any]) -> Any:
        weights = [self._tensor(leaf) for leaf in jax.tree.leaves(cotangent) if is_float(leaf)]
        outputs = self._floats(self._run(args))
        got, want = ([tuple(each.shape) for each in side] for side in (outputs, weights))
        if got != want:
            raise MalformedGradients(
                f"PyTorch's floating-point outputs have the shapes {got}, the reference's {want}"
            )
        self.detached = tuple(i for i, y in enumerate(outputs) if not y.requires_grad)
        pairs = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
        given = [lay_out(w) for _, w in pairs]
        with _other_gradients_kept([y for y, _ in pairs], self._floats(args)) as others:
            torch.autograd.backward([y for y, _ in pairs], given)
        self.closes_over_parameters |= any(isinstance(t, torch.nn.Parameter) for t in others)
        kept = map(torch.equal, given, (w for _, w in pairs), strict=True)
        self.overwrote_cotangent |= not all(kept)
        return jax.tree.map(lambda leaf: getattr(leaf, "grad", None), args)

    def _spaced(self, tensor: Any) -> Any:
        """The same values with their axes reversed in memory, and a gap after each."""
        axes = list(reversed(range(tensor.ndim)))
        return torch.stack([tensor.permute(axes)] * 2, -1)[..., 0].permute(axes)

    def _run(self, args: Any) -> Any:
        with torch.enable_grad():
            # Autograd lets a function write into a copy, but not into a leaf.
            copies = jax.tree.map(lambda a: a.clone() if torch.is_tensor(a) else a, args)
            outputs = self._function(*copies)
        # JAX takes PyTorch's named results, such as that of `topk`, for leaves.
        return jax.tree.map(lambda y: tuple(y) if isinstance(y, tuple) else y, outputs)

    def _tensors(self, args: Any, trained: slice = np.s_[:]) -> Any:
        args = jax.tree.map(self._tensor, args)
        for leaf in self._floats(args[trained]):
            leaf.requires_grad_()
        return args

    def _floats(self, tree: Any) -> list[Any]:
        tensors = filter(torch.is_tensor, jax.tree.leaves(tree))
        return [tensor for tensor in tensors if tensor.is_floating_point()]


class TorchForward(NumpyForward):
    def half_dtypes(self, *args: Any) -> dict[np.dtype, bool]:
        seen = set[Any]()

        class Watch(torch.overrides.TorchFunctionMode):
            """Halves each tensor of one dtype, to show whether the results depend on it."""

            def __init__(self, spoilt: Any = None) -> None:
                super().__init__()
                self.spoilt = spoilt

            def __torch_function__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                y = func(*args, **kwargs or {})
                seen.update(part.dtype for part in jax.tree.leaves(y) if torch.is_tensor(part))
                return y / 2 if torch.is_tensor(y) and y.dtype == self.spoilt else y

        def results(spoilt: Any = None) -> list[Any]:
            with Watch(spoilt):
                return jax.tree.leaves(self(*args))

        def matters(dtype: Any) -> bool:
            with suppress(Exception):  # it has worked unspoilt
                return not all(map(np.array_equal, results(dtype), usual, strict=True))
            return True

        usual, halves = results(), {torch.float16: "float16", torch.bfloat16: "bfloat16"}
        return {jnp.dtype(halves[dtype]): matters(dtype) for dtype in seen.intersection(halves)}


def _as_tensor(value: Any, device: Any) -> Any:
    if (
        not isinstance(value, np.ndarray | np.generic | jax.Array)
        or value.dtype == jax.dtypes.float0
    ):
        return value
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        return _as_tensor(np.asarray(array, np.float32), device).bfloat16()
    return torch.tensor(array.copy("K"), device=device)


def on_tensors(function: Callable[..., Any] | None, device: Any) -> Callable[..., Any] | None:
    """A user's backward or forward, which gets tensors again in place of the check's arrays."""
    if function is None or isinstance(function, TorchBackward | type):
        return function
    convert = partial(_as_tensor, device=device)
    return wraps(function, updated=())(lambda *args: function(*jax.tree.map(convert, args)))


@contextmanager
def _other_gradients_kept(outputs: list[Any], inputs: list[Any]) -> Iterator[list[Any]]:
    """Spare what the function closes over. `inputs=` would, but reentrant checkpoints refuse it."""
    nodes, seen = {y.grad_fn for y in outputs}, set[Any]([None])
    while nodes := nodes - seen:
        seen |= nodes
        nodes = {node for each in nodes for node, _ in each.next_functions}
    leaves = {node.variable for node in seen if hasattr(node, "variable")}
    kept = {leaf: leaf.grad for leaf in leaves.difference(inputs)}
    for leaf in kept:
        leaf.grad = None
    try:
        yield list(kept)
    finally:
        for leaf, gradient in kept.items():
            leaf.grad = gradient


def torch_backward(function: Callable[..., Any], device: Any = "cpu") -> Callable[..., Any]:
    """The `backward` that PyTorch's autograd gives a function, or an `autograd.Function`.

    `function` gets the check's arguments with their arrays as tensors on `device`. For a module,
    give `lambda params, x: torch.func.functional_call(module, params, x)`, and pass
    `dict(module.named_parameters())` as the first argument.
    """
    return TorchBackward(function, device)


def torch_forward(function: Callable[..., Any], device: Any = "cpu") -> Callable[..., Any]:
    """As `numpy_forward`, for a function that takes tensors as in `torch_backward`."""
    output = TorchBackward(function, device).output

    def forward(*args: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # over thousands of small calls, threads only wait for each other
        try:
            return jax.tree.map(to_numpy, output(*args))
        finally:
            torch.set_num_threads(threads)

    return TorchForward(forward, _named(function))


def _named(function: Any) -> Callable[..., Any]:
    """What has the name and the parameters of a module, an `autograd.Function` or its `apply`."""
    owner = getattr(function, "__self__", function)
    if isinstance(function, torch.nn.Module):
        forward, name = partial(function.forward), type(function).__name__
    elif hasattr(owner, "setup_context"):
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        forward, name = partial(owner.forward, *[None] * takes_context), owner.__name__
    else:
        return function
    vars(forward)["__name__"] = name
    return forward
