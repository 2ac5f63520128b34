"""Reads and resizes the private `GridMapping` and `BlockMapping`s of a `pallas_call`."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._support.lazy import jax, jnp


class BlockMapping:
    """Maps grid indices to the blocks of one operand or result."""

    def __init__(self, mapping: Any) -> None:
        self._mapping = mapping

    def list_dependencies(self) -> list[set[int]]:
        """Per dimension, the index map arguments that its block index uses; grid indices first."""
        jaxpr = self._mapping.index_map_jaxpr.jaxpr
        dependencies = {id(x): {i} for i, x in enumerate(jaxpr.invars)}
        for equation in jaxpr.eqns:
            used = set().union(*(dependencies.get(id(x), ()) for x in equation.invars))
            dependencies.update((id(y), used) for y in equation.outvars)
        return [dependencies.get(id(y), set()) for y in jaxpr.outvars]

    def count_blocks(self, dim: int) -> int | None:
        """Returns the block count along `dim`, or None if blocks may overlap or be padded."""
        blocks = self._mapping.block_shape
        if not {type(block).__name__ for block in blocks} <= {"Blocked", "Squeezed"}:
            return None
        length = getattr(blocks[dim], "block_size", 1)
        count, remainder = divmod(self._mapping.array_aval.shape[dim], length)
        return None if remainder else count

    def compute_indices(self, dim: int, axis: int, program_count: int) -> np.ndarray | None:
        """Returns the block index in `dim` of each program along grid `axis`, if it is static."""
        jaxpr, core = self._mapping.index_map_jaxpr, _import_jax_core()
        if jaxpr.outvars[dim] is jaxpr.invars[axis]:
            return np.arange(program_count)
        if not all(isinstance(aval, core.ShapedArray) for aval in jaxpr.in_avals):
            return None  # The index map may read prefetched scalars, which are run-time values.

        def compute_index(program: Any) -> Any:
            zeros = [jnp.zeros((), aval.dtype) for aval in jaxpr.in_avals]
            arguments = [*zeros[:axis], program, *zeros[axis + 1 :]]
            return core.eval_jaxpr(jaxpr, jaxpr.consts, *arguments)[dim]

        with core.eval_context():
            programs = np.arange(program_count, dtype="int32")
            return np.asarray(jax.jit(jax.vmap(compute_index))(programs))


class Grid(NamedTuple):
    sizes: tuple[Any, ...]  # A dynamic bound is not an int.
    prefetch_count: int  # Prefetched scalar operands.
    input_count: int  # Blocked operands.
    mappings: list[BlockMapping]  # Of the blocked operands, then of the results.


def read_grid(params: Mapping[str, Any]) -> Grid:
    grid = params["grid_mapping"]
    mappings = list(map(BlockMapping, grid.block_mappings))
    return Grid(grid.grid, grid.num_index_operands, grid.num_inputs, mappings)


def resize_grid(
    params: Mapping[str, Any], sizes: Sequence[Any], shapes: Sequence[tuple[int, ...]]
) -> dict[str, Any]:
    """Returns the changed `params` for a grid of `sizes`. `shapes` has one per block mapping."""
    grid = params["grid_mapping"]
    mappings = tuple(
        mapping.replace(array_aval=_resize_aval(mapping.array_aval, shape))
        for mapping, shape in zip(grid.block_mappings, shapes)
    )
    return {
        "grid_mapping": grid.replace(grid=tuple(sizes), block_mappings=mappings),
        "out_avals": tuple(map(_resize_aval, params["out_avals"], shapes[grid.num_inputs :])),
    }


def _resize_aval(aval: Any, shape: tuple[int, ...]) -> Any:
    """Returns `aval` with `shape`, and without any sharding over the caller's mesh."""
    unsharded = _import_jax_core().ShapedArray(shape, aval.dtype)
    return aval.update(shape=shape, sharding=unsharded.sharding)


def _import_jax_core() -> Any:
    return importlib.import_module("jax.core")
