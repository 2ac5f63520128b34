"""Builds loops, branches and barriers, with their blocks and `BlockArgument` nodes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from ..ops_info.effects import Callback, Print
from .builder import create_block_argument
from .ir import Block, ControlFlowKind, ControlFlowNode, Node, Slot, Value

# A while loop's iteration count is unknown before it runs.
ASSUMED_WHILE_ITERATIONS = 10
# Branches are assumed equally likely, except one that only logs. That branch must not determine the
# layouts around it, but with probability zero the layouts inside it would be arbitrary.
_LOGGING_BRANCH_WEIGHT = 1e-3


class BareBlock(NamedTuple):
    """A block without `BlockArgument` nodes."""

    arguments: list[Value]
    ops: list[Node | ControlFlowNode]
    results: list[Value]


def _copy_values(values: Sequence[Value]) -> list[Value]:
    return [Value(value.type) for value in values]


def _create_boundary_nodes(
    inputs: Sequence[Sequence[Value]],
    outputs: Sequence[Sequence[Value]],
    source: object,
    carries_sums: bool = False,
) -> list[Node]:
    """Node i joins the i-th value of every list."""
    columns = zip(*inputs, *outputs, strict=True)
    count = len(inputs)
    return [
        create_block_argument(column[:count], column[count:], source, carries_sums)
        for column in columns
    ]


def _list_slots(nodes: Sequence[Node], index: int = 0) -> list[Slot]:
    return [Slot(node, index) for node in nodes]


def build_scan(
    body: BareBlock,
    inputs: list[Value],
    params: Mapping[str, Any],
    source: object,
    outputs: list[Value],
) -> ControlFlowNode:
    """The inputs are `params["constants"]` constants, `params["carried"]` carries, and stacks."""
    (arguments, ops, results), length = body, params["length"]
    constant_count, carry_count = params["constants"], params["carried"]
    slice_start = constant_count + carry_count
    slices, final, stacked = arguments[slice_start:], outputs[:carry_count], outputs[carry_count:]
    constant_nodes = _create_boundary_nodes(
        [inputs[:constant_count]], [arguments[:constant_count]], source
    )
    carry_nodes = _create_boundary_nodes(
        [inputs[constant_count:slice_start], results[:carry_count]],
        [arguments[constant_count:slice_start], final],
        source,
        True,
    )
    slice_nodes = _create_boundary_nodes([inputs[slice_start:]], [slices], source)
    stack_nodes = _create_boundary_nodes([results[carry_count:]], [stacked], source, True)
    block = Block(arguments, ops, [*_list_slots(carry_nodes, 1), *_list_slots(stack_nodes)], length)
    inbound = _list_slots([*constant_nodes, *carry_nodes, *slice_nodes])
    return ControlFlowNode(ControlFlowKind.SCAN, inbound, outputs, [block], params, source)


def build_while_loop(
    condition: BareBlock, body: BareBlock, inputs: list[Value], source: object, final: list[Value]
) -> ControlFlowNode:
    """`inputs` are the condition's constants, the body's constants and the carry."""
    (condition_arguments, condition_ops, (predicate,)), (arguments, ops, results) = condition, body
    condition_count, body_count = len(condition_arguments) - len(final), len(arguments) - len(final)
    start = condition_count + body_count
    inner_constants = [*condition_arguments[:condition_count], *arguments[:body_count]]
    constant_nodes = _create_boundary_nodes([inputs[:start]], [inner_constants], source)
    carry_nodes = _create_boundary_nodes(
        [inputs[start:], results],
        [condition_arguments[condition_count:], arguments[body_count:], final],
        source,
        True,
    )
    blocks = [
        Block(
            condition_arguments,
            condition_ops,
            [Slot(create_block_argument([predicate], [], source), 0)],
            ASSUMED_WHILE_ITERATIONS,
        ),
        Block(arguments, ops, _list_slots(carry_nodes, 1), ASSUMED_WHILE_ITERATIONS),
    ]
    params = {"for_test": condition_count, "for_body": body_count}
    return ControlFlowNode(
        ControlFlowKind.WHILE,
        _list_slots([*constant_nodes, *carry_nodes]),
        final,
        blocks,
        params,
        source,
    )


def reduce_while_predicate(equation: Any) -> Any:
    """vmap gives a while loop one predicate per row. Returns a jaxpr that runs until all fail."""
    params = equation.params
    condition, body = jaxpr_as_fun(params["cond_jaxpr"]), jaxpr_as_fun(params["body_jaxpr"])
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run_loop(*inputs: jax.Array) -> list[jax.Array]:
        def run_iteration(carry: list[jax.Array]) -> list[jax.Array]:
            (is_active,) = condition(*inputs[:middle], *carry)
            return [
                lax.select(
                    lax.broadcast_in_dim(is_active, old.shape, range(is_active.ndim)), new, old
                )
                for old, new in zip(carry, body(*inputs[middle:start], *carry))
            ]

        return lax.while_loop(
            lambda c: jnp.any(*condition(*inputs[:middle], *c)), run_iteration, [*inputs[start:]]
        )

    return jax.make_jaxpr(run_loop)(*(atom.aval for atom in equation.invars))


def build_cond(
    branches: Sequence[BareBlock],
    inputs: list[Value],
    params: Mapping[str, Any],
    source: object,
    outputs: list[Value],
) -> ControlFlowNode:
    """`inputs[0]` selects the branch."""
    arguments, ops, results = zip(*branches)
    inbound = [
        create_block_argument(inputs[:1], [], source),
        *_create_boundary_nodes([inputs[1:]], arguments, source),
    ]
    output_nodes = _create_boundary_nodes(results, [outputs], source, True)
    weights = [_LOGGING_BRANCH_WEIGHT if _is_logging_only(branch) else 1 for branch in branches]
    blocks = [
        Block(arguments[i], ops[i], _list_slots(output_nodes, i), weights[i] / sum(weights))
        for i in range(len(branches))
    ]
    return ControlFlowNode(
        ControlFlowKind.COND, _list_slots(inbound), outputs, blocks, params, source
    )


def _is_logging_only(branch: BareBlock) -> bool:
    """Whether `branch` has a host callback and no matmul or control flow, like a log line."""
    ops = [operation.op for operation in branch.ops if isinstance(operation, Node)]
    is_light = len(ops) == len(branch.ops) and not any(op.is_matmul for op in ops)
    return is_light and any(isinstance(op, Callback | Print) for op in ops)


def build_barrier(inputs: list[Value], source: object) -> ControlFlowNode:
    outputs = _copy_values(inputs)
    return ControlFlowNode(
        ControlFlowKind.BARRIER,
        _list_slots(_create_boundary_nodes([inputs], [outputs], source)),
        outputs,
        source=source,
    )
