"""Grid analysis of a Pallas kernel's jaxpr. Axis indices include the axes that `vmap` added."""

import math
from collections.abc import Iterator
from typing import Any


def find_queried_axes(body: Any, grid: Any) -> set[int]:
    """Returns the axes whose index or size `body` reads, since sharding would change those."""
    user_axes, names = _list_user_axes(grid), grid.grid_names or ()
    queried = set()
    for equation, _ in _walk_equations(body):
        if equation.primitive.name in ("program_id", "num_programs"):
            queried.add(user_axes[equation.params["axis"]])
        elif equation.primitive.name == "axis_index" and any(names):
            queried.update(user_axes)
    return queried


def find_scratch_independent_axes(body: Any, grid: Any, compiler_params: Any) -> set[int]:
    """Returns the axes along which no program can read scratch data of an earlier program."""
    user_axes = _list_user_axes(grid)
    scratch = body.invars[len(body.invars) - len(grid.scratch_avals) :]
    outer = min((_count_axes_outside_reset(body, ref) for ref in scratch), default=math.inf)
    declared = getattr(compiler_params, "dimension_semantics", None) or ()
    parallel = [str(getattr(kind, "value", kind)) == "parallel" for kind in declared]
    independent = {
        axis for i, axis in enumerate(user_axes) if i < outer or parallel[i : i + 1] == [True]
    }
    return independent | {*grid.vmapped_dims}


def count_matmul_flops(body: Any) -> float:
    """Returns the matmul FLOPs of one program. A loop of unknown length counts as one iteration."""
    total = 0
    for equation, iteration_count in _walk_equations(body):
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[dim] for dim in contracted)
            total += 2 * iteration_count * depth * equation.outvars[0].aval.size
    return total


def _list_user_axes(grid: Any) -> list[int]:
    return [axis for axis in range(len(grid.grid)) if axis not in grid.vmapped_dims]


def _walk_equations(jaxpr: Any, iteration_count: int = 1) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        yield equation, iteration_count
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _walk_equations(
                        inner, iteration_count * equation.params.get("length", 1)
                    )


def _count_axes_outside_reset(body: Any, ref: Any) -> float:
    """Returns the number of leading axes along which `ref` is overwritten before it is read.

    The result is infinite if every program overwrites `ref`, and k if the write is under
    `pl.when(pl.program_id(k) == 0)`.
    """
    first = _find_first_use(body, ref)
    if first is None or _is_full_overwrite(body, first, ref):
        return math.inf
    if first.primitive.name != "cond" or len(first.params["branches"]) != 2:
        return 0
    true_branch = first.params["branches"][1]
    inner = true_branch.invars[[x is ref for x in first.invars[1:]].index(True)]
    if not _is_full_overwrite(true_branch, _find_first_use(true_branch, inner), inner):
        return 0
    predicate = _find_producer(body, first.invars[0])
    if (
        predicate is None
        or predicate.primitive.name != "eq"
        or getattr(predicate.invars[1], "val", 1) != 0
    ):
        return 0
    index = _find_producer(body, predicate.invars[0])
    return index.params["axis"] if index and index.primitive.name == "program_id" else 0


def _find_first_use(jaxpr: Any, ref: Any) -> Any:
    return next((e for e in jaxpr.eqns if any(x is ref for x in e.invars)), None)


def _is_full_overwrite(jaxpr: Any, equation: Any, ref: Any) -> bool:
    if equation is None or equation.primitive.name != "swap" or len(equation.invars) != 2:
        return False
    is_old_value_read = _find_first_use(jaxpr, equation.outvars[0]) is not None
    return equation.invars[1].aval.size == math.prod(ref.aval.shape) and not is_old_value_read


def _find_producer(jaxpr: Any, var: Any) -> Any:
    """Returns the equation that defines `var`, skipping casts."""
    equation = next((e for e in jaxpr.eqns if any(y is var for y in e.outvars)), None)
    if equation and equation.primitive.name == "convert_element_type":
        return _find_producer(jaxpr, equation.invars[0])
    return equation
