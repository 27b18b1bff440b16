"""The three passes as XLA's own convolution."""

from jax import Array, export, lax

from msjax.ops.conv.problem import Problem

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def forward(x: Array, w: Array, problem: Problem) -> Array:
    window, padding = problem.window, problem.window.padding
    if any(export.is_symbolic_dim(size) for edge in padding for size in edge):
        x, padding = window.pad(x), [(0, 0)] * 2  # lax takes only numbers here
    return lax.conv_general_dilated(
        x,
        w,
        window.stride,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[3] // w.shape[2],
        precision=problem.precision,
    )


def adjoint_filter(w: Array, groups: int) -> Array:
    """The filter flipped, with each group's inputs and outputs swapped."""
    by_group = w[::-1, ::-1].reshape(*w.shape[:3], groups, w.shape[3] // groups).swapaxes(2, 4)
    return by_group.reshape(*by_group.shape[:3], groups * w.shape[2])


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    window, groups = problem.window, dy.shape[3] // problem.outputs
    return lax.conv_general_dilated(
        dy,
        adjoint_filter(w, groups),
        (1, 1),
        [(axis.extent - 1 - axis.before, axis.extent - 1 - axis.overhang) for axis in window],
        lhs_dilation=window.stride,
        rhs_dilation=window.dilation,
        dimension_numbers=_LAYOUT,
        feature_group_count=groups,
        precision=problem.precision,
    )


def grad_filter(dy: Array, x: Array, problem: Problem, *, canonical: bool = False) -> Array:
    """Convolve x with dy, summing over the batch as if it were the channels.

    `canonical` moves the axes into NHWC and HWIO first. Inside a loop, XLA's CPU backend
    runs any other layout on a far slower path.
    """
    window = problem.window
    groups = x.shape[3] // problem.inputs
    if canonical:
        x, dy = x.transpose(3, 1, 2, 0), dy.transpose(1, 2, 0, 3)
    dw = lax.conv_general_dilated(
        x,
        dy,
        window.dilation,
        window.edges,
        rhs_dilation=window.stride,
        dimension_numbers=_LAYOUT if canonical else ("CHWN", "IHWO", "HWNC"),
        batch_group_count=groups,
        precision=problem.precision,
    )
    return dw.transpose(1, 2, 0, 3) if canonical else dw
