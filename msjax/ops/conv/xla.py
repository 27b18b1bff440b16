"""The three passes as XLA's own convolution."""

from typing import Any

from jax import Array, export, lax

from msjax.ops.conv.problem import Problem

_LAYOUT = ("NHWC", "HWIO", "NHWC")
# On a CPU, XLA hands 2-D convolutions of more channels than this to YNNPACK, and others to Eigen.
NARROW = 16


def is_wide_row(problem: Problem) -> bool:
    """Whether it is a 1-D convolution of many channels, which Eigen runs faster than YNNPACK."""
    rows = problem.window.rows
    is_row = (rows.size, rows.kernel, rows.before, rows.out) == (1, 1, 0, 1)
    fewer, more = sorted((problem.inputs, problem.outputs))
    return is_row and fewer > NARROW // 2 and more > NARROW


def _convolve(
    lhs: Array,
    rhs: Array,
    problem: Problem,
    geometry: dict[str, Any],
    layout: tuple[str, str, str] = _LAYOUT,
    **groups: int,
) -> Array:
    """`geometry` holds the arguments of `lax` that have an entry for each spatial axis."""
    options: dict[str, Any] = {"precision": problem.precision, **groups}
    if not is_wide_row(problem):
        return lax.conv_general_dilated(lhs, rhs, **geometry, dimension_numbers=layout, **options)
    left, right, out = layout
    row = lax.conv_general_dilated(
        lhs.squeeze(left.index("H")),
        rhs.squeeze(right.index("H")),
        **{name: value[1:] for name, value in geometry.items()},
        dimension_numbers=(left.replace("H", ""), right.replace("H", ""), out.replace("H", "")),
        **options,
    )
    return lax.expand_dims(row, [out.index("H")])


def forward(x: Array, w: Array, problem: Problem) -> Array:
    window, padding = problem.window, problem.window.padding
    if any(export.is_symbolic_dim(size) for edge in padding for size in edge):
        x, padding = window.pad(x), [(0, 0)] * 2  # lax takes only numbers here
    geometry = {
        "window_strides": window.stride,
        "padding": padding,
        "rhs_dilation": window.dilation,
    }
    return _convolve(x, w, problem, geometry, feature_group_count=x.shape[3] // w.shape[2])


def adjoint_filter(w: Array, groups: int) -> Array:
    """The filter flipped, with each group's inputs and outputs swapped."""
    by_group = w[::-1, ::-1].reshape(*w.shape[:3], groups, w.shape[3] // groups).swapaxes(2, 4)
    return by_group.reshape(*by_group.shape[:3], groups * w.shape[2])


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    window, groups = problem.window, dy.shape[3] // problem.outputs
    geometry = {
        "window_strides": (1, 1),
        "padding": [
            (axis.extent - 1 - axis.before, axis.extent - 1 - axis.overhang) for axis in window
        ],
        "lhs_dilation": window.stride,
        "rhs_dilation": window.dilation,
    }
    return _convolve(dy, adjoint_filter(w, groups), problem, geometry, feature_group_count=groups)


def grad_filter(dy: Array, x: Array, problem: Problem, *, canonical: bool = False) -> Array:
    """Convolve x with dy, summing over the batch as if it were the channels.

    `canonical` moves the axes into NHWC and HWIO first. Inside a loop, XLA's CPU backend
    runs any other layout on a far slower path.
    """
    window = problem.window
    groups = x.shape[3] // problem.inputs
    if canonical:
        x, dy = x.transpose(3, 1, 2, 0), dy.transpose(1, 2, 0, 3)
    geometry = {
        "window_strides": window.dilation,
        "padding": window.edges,
        "rhs_dilation": window.stride,
    }
    layout = _LAYOUT if canonical else ("CHWN", "IHWO", "HWNC")
    dw = _convolve(x, dy, problem, geometry, layout, batch_group_count=groups)
    return dw.transpose(1, 2, 0, 3) if canonical else dw
