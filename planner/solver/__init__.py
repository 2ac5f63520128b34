"""Selects one choice per node at minimum cost within a memory limit. Independent of JAX."""

from .problem import Edge, LiveRange, Problem, Solution
from .solve import solve

__all__ = ["Edge", "LiveRange", "Problem", "Solution", "solve"]
