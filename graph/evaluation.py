"""Evaluates blocks, loops and branches as JAX code, ignoring layouts."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from ..layouts import Array
from .ir import Block, ControlFlowKind, ControlFlowNode, Node, Value
from .sources import restore_source_context

RunNode = Callable[..., Any]  # Accepts a node and its inputs; returns one or more arrays.


def apply_node(node: Node, *inputs: Array) -> Any:
    return node.op.apply(*inputs)


def run_block(block: Block, arguments: Sequence[Array], run: RunNode = apply_node) -> list[Array]:
    bindings = dict(zip(block.arguments, arguments, strict=True))
    return run_ops(block.ops, bindings, [slot.operand for slot in block.results], run)


def run_ops(
    ops: Sequence[Node | ControlFlowNode],
    bindings: dict[Value, Array],
    results: Sequence[Value],
    run: RunNode = apply_node,
) -> list[Array]:
    """`bindings` must have every non-constant value that `ops` use but do not define."""
    arrays = dict(bindings)

    def get_array(value: Value) -> Array:
        return arrays.get(value, value.constant)

    for operation in ops:
        if isinstance(operation, Node):
            with restore_source_context(operation.source), operation.op.context():
                outputs = run(operation, *map(get_array, operation.inputs))
        else:
            blocks = [
                lambda *xs, block=block: run_block(block, xs, run) for block in operation.blocks
            ]
            outputs = run_control_flow(
                operation, [get_array(slot.operand) for slot in operation.inputs], blocks
            )
        arrays.update(
            zip(operation.outputs, outputs if isinstance(outputs, list | tuple) else [outputs])
        )
    return list(map(get_array, results))


def run_control_flow(
    control: ControlFlowNode, inputs: list[Array], blocks: Sequence[Callable[..., list[Array]]]
) -> Sequence[Array]:
    """`blocks` has one function for each block of `control`."""
    params = control.params
    match control.kind:
        case ControlFlowKind.BARRIER:
            return lax.optimization_barrier(inputs)
        case ControlFlowKind.SCAN:
            start, carry_count = params["constants"], params["carried"]

            def run_iteration(carry: list[Array], slices: list[Array]) -> Any:
                results = blocks[0](*inputs[:start], *carry, *slices)
                return results[:carry_count], results[carry_count:]

            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            final, stacked = lax.scan(
                run_iteration,
                inputs[start : start + carry_count],
                inputs[start + carry_count :],
                **options,
            )
            return [*final, *stacked]
        case ControlFlowKind.WHILE:
            middle, start = params["for_test"], params["for_test"] + params["for_body"]
            return lax.while_loop(
                lambda carry: blocks[0](*inputs[:middle], *carry)[0],
                lambda carry: blocks[1](*inputs[middle:start], *carry),
                inputs[start:],
            )
        case ControlFlowKind.COND:
            if platforms := params["platforms"]:  # Only this platform's branch may be compiled.
                by_name = {
                    n: b for names, b in zip(platforms, blocks) for n in names or ["default"]
                }
                return lax.platform_dependent(*inputs[1:], **by_name)
            return lax.switch(inputs[0], blocks, *inputs[1:])
        case ControlFlowKind.TASK:
            raise AssertionError("a pipeline's tasks are compiled as separate programs")
