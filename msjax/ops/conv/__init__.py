"""Two-dimensional convolution, and its two gradients.

A convolution's three passes are bilinear, and the gradients of each are the other two.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from msjax.ops._arguments import float_dtype, require_shape, widen
from msjax.ops._op import op
from msjax.ops._window import Padding, Size
from msjax.ops.conv import passes, xla
from msjax.ops.conv.problem import Problem


def _plain(function: Callable[..., Array], a: Array, b: Array, problem: Problem) -> Array:
    return function(*widen(a, b), problem).astype(float_dtype(a, b))


def _forward(x: Array, w: Array, *, algorithm: str | None, **options: Any) -> Array:
    return passes.run("forward", x, w, Problem.of(x.shape, w.shape, **options), algorithm)


def _backward(dy: Array, x: Array, w: Array, **options: Any) -> tuple[Any, ...]:
    return (
        lambda: conv2d_grad_input(dy, w, x.shape, **options),
        lambda: conv2d_grad_filter(dy, x, w.shape, **options),
    )


@op(forward=_forward, backward=_backward)
def conv2d(
    x: Array,
    w: Array,
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    algorithm: str | None = None,
) -> Array:
    """Convolve `x [N, H, W, I]` with `w [kh, kw, I / groups, O]`, giving `[N, Ho, Wo, O]`.

    Sizes are an int or `(h, w)`. `padding` is "same", "valid", an int, `(h, w)` or
    `((top, bottom), (left, right))`. `algorithm` forces "xla", "products", "adjoint",
    "pixels", "depthwise", "winograd2" or "winograd4"; by default each pass takes the fastest.
    """
    problem = Problem.of(x.shape, w.shape, stride, padding, dilation, groups, precision)
    return _plain(xla.forward, x, w, problem)


def _grad_input(
    dy: Array, w: Array, x_shape: Sequence[int], *, algorithm: str | None, **options: Any
) -> Array:
    problem = Problem.of(x_shape, w.shape, **options)
    require_shape("dy", dy, problem.y_shape)
    return passes.run("grad_input", dy, w, problem, algorithm)


def _grad_input_backward(
    ddx: Array, dy: Array, w: Array, x_shape: Sequence[int], **options: Any
) -> tuple[Any, ...]:
    return (
        lambda: conv2d(ddx, w, **options),
        lambda: conv2d_grad_filter(dy, ddx, w.shape, **options),
    )


@op(forward=_grad_input, backward=_grad_input_backward, static=["x_shape"])
def conv2d_grad_input(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv2d` for x, of shape `x_shape`, from `dy [N, Ho, Wo, O]`."""
    problem = Problem.of(x_shape, w.shape, stride, padding, dilation, groups, precision)
    return _plain(xla.grad_input, dy, w, problem)


def _grad_filter(
    dy: Array, x: Array, w_shape: Sequence[int], *, algorithm: str | None, **options: Any
) -> Array:
    problem = Problem.of(x.shape, w_shape, **options)
    require_shape("dy", dy, problem.y_shape)
    return passes.run("grad_filter", dy, x, problem, algorithm)


def _grad_filter_backward(
    ddw: Array, dy: Array, x: Array, w_shape: Sequence[int], **options: Any
) -> tuple[Any, ...]:
    return (
        lambda: conv2d(x, ddw, **options),
        lambda: conv2d_grad_input(dy, ddw, x.shape, **options),
    )


@op(forward=_grad_filter, backward=_grad_filter_backward, static=["w_shape"], unbatched=[0])
def conv2d_grad_filter(
    dy: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `conv2d` for w, of shape `w_shape`, from `dy [N, Ho, Wo, O]`."""
    problem = Problem.of(x.shape, w_shape, stride, padding, dilation, groups, precision)
    return _plain(xla.grad_filter, dy, x, problem)
