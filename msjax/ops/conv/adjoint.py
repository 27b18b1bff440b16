"""One group's convolution at stride 1 as the products of its adjoint, for few output channels.

The patches are then those of y, which is the narrower side.
"""

from jax import Array

from msjax.ops.conv import products
from msjax.ops.conv.problem import Problem
from msjax.ops.conv.xla import adjoint_filter


def forward(x: Array, w: Array, problem: Problem) -> Array:
    return products.grad_input(x, adjoint_filter(w, 1), problem.reversed())


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    return products.forward(dy, adjoint_filter(w, 1), problem.reversed())


def grad_filter(dy: Array, x: Array, problem: Problem) -> Array:
    return adjoint_filter(products.grad_filter(x, dy, problem.reversed()), 1)
