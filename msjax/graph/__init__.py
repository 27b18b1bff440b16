"""A whole graph: the roles of its nodes, and its training step as one pure JAX function."""

from msjax.graph.graph import Graph
from msjax.graph.program import Program, State

__all__ = ["Graph", "Program", "State"]
