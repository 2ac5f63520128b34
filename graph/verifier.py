"""Checks the invariants that every pass must preserve. The tests run it on every graph."""

from collections.abc import Sequence

from ..layouts import TensorType
from ..ops_info.structural import BlockArgument
from .ir import Block, ControlFlowKind, ControlFlowNode, Graph, LoopKind, Node, Slot, Value


class InvariantError(AssertionError):
    """A graph or a schedule is malformed. It is a bug in shardplan, never in the user's input."""


def require_invariant(condition: object, source: object, message: str) -> None:
    """Raises InvariantError for the op at `source` unless `condition` holds."""
    if not condition:
        raise InvariantError(f"{source or 'unknown source'}: {message}")


def verify_graph(graph: Graph) -> None:
    """Checks types, def-use order, region boundaries and loop markers.

    Raises:
        InvariantError: Names the first op that violates an invariant.
    """
    body = graph.body
    argument_count, name_count = len(body.arguments), len(graph.argument_names)
    require_invariant(
        argument_count == name_count, "graph", f"{argument_count} arguments, {name_count} names"
    )
    _verify_block(body, set(), "graph")
    _verify_loop_markers(graph)


def _verify_loop_markers(graph: Graph) -> None:
    """A graph in microbatches has exactly one marked loop, unless it is a pipeline."""
    controls = [operation for operation in graph.body.ops if isinstance(operation, ControlFlowNode)]
    count = graph.rewrites.microbatches
    if count > 1 and all(control.kind is not ControlFlowKind.TASK for control in controls):
        marked = [x for x in controls if x.params.get("kind") is LoopKind.MICROBATCHES]
        lengths = [loop.params["length"] for loop in marked]
        require_invariant(
            lengths == [count], "graph", f"{count} microbatches, but marked loops of {lengths}"
        )


def _verify_block(block: Block, all_values: set[Value], source: object) -> None:
    """`all_values` collects the values that any block defines, and `scope` those of this block."""
    scope: set[Value] = set()

    def define_values(values: Sequence[Value], source: object) -> None:
        for value in values:
            require_invariant(value not in all_values, source, f"{value.type} is defined twice")
            producer = value.producer
            is_linked = producer and producer.node.outputs[producer.index] is value
            require_invariant(is_linked, source, f"{value.type} is not an output of its producer")
            all_values.add(value)
            scope.add(value)

    def check_uses(values: Sequence[Value], source: object) -> None:
        for value in values:
            if value in scope or (value.producer is None and value.constant is not None):
                continue
            problem = "in another region" if value in all_values else "after its use, or never"
            require_invariant(False, source, f"the operand {value.type} is defined {problem}")

    def check_boundary(inputs: Sequence[Slot], outputs: Sequence[Value], source: object) -> None:
        check_uses([slot.operand for slot in inputs], source)
        define_values(outputs, source)
        for node, _ in (*inputs, *(y.producer for y in outputs if y.producer)):
            _verify_block_argument(node, source)

    check_boundary([], block.arguments, source)
    for operation in block.ops:
        if isinstance(operation, Node):
            check_uses(operation.inputs, operation.source)
            define_values(operation.outputs, operation.source)
            is_producer = all(
                y.producer and y.producer.node is operation for y in operation.outputs
            )
            require_invariant(
                is_producer,
                operation.source,
                f"an output of {operation.op.name} has another producer",
            )
            _verify_types(operation)
        else:
            check_boundary(operation.inputs, operation.outputs, operation.source)
            for inner in operation.blocks:
                if (
                    operation.kind is ControlFlowKind.TASK
                ):  # In a joint plan, they are the graph's arguments too.
                    all_values.difference_update(inner.arguments)
                _verify_block(inner, all_values, operation.source)
            _verify_control_flow(operation)
    check_boundary(block.results, [], source)


def _verify_types(node: Node) -> None:
    actual = _get_types([*node.inputs, *node.outputs])
    expected = [*node.op.inputs, *node.op.outputs]
    if actual != expected or len(node.inputs) != len(node.op.inputs):
        require_invariant(
            False, node.source, f"{node.op.name} has operands {actual}, expected {expected}"
        )


def _verify_block_argument(node: Node, source: object) -> None:
    """All sides have one type, except for the leading dimension that a scan slices or stacks."""
    require_invariant(
        isinstance(node.op, BlockArgument), source, f"{node.op.name} crosses a region boundary"
    )
    _verify_types(node)
    types = _get_types([*node.inputs, *node.outputs])
    rank = min(x.rank for x in types)
    if len({(x.dtype, x.shape[x.rank - rank :]) for x in types}) > 1:
        require_invariant(False, source, f"a block argument joins the types {types}")


def _verify_control_flow(control: ControlFlowNode) -> None:
    """The signature of each block must follow from the operands of the control-flow op."""
    inputs = _get_types([slot.operand for slot in control.inputs])
    outputs, params = _get_types(control.outputs), control.params
    signatures = [
        [_get_types(block.arguments), _get_types([slot.operand for slot in block.results])]
        for block in control.blocks
    ]
    match control.kind:
        case ControlFlowKind.SCAN:
            start, end = params["constants"], params["constants"] + params["carried"]
            stacks = [*inputs[end:], *outputs[end - start :]]
            lengths = {
                control.blocks[0].iteration_count,
                params["length"],
                *(x.shape[0] for x in stacks),
            }
            require_invariant(
                len(lengths) == 1, control.source, f"a scan has the lengths {lengths}"
            )
            slices = [x.shaped(x.shape[1:]) for x in stacks]
            sliced_count, carry = len(inputs) - end, inputs[start:end]
            actual = [*signatures, outputs[: end - start]]
            arguments = inputs[:end] + slices[:sliced_count]
            expected = [[arguments, carry + slices[sliced_count:]], carry]
        case ControlFlowKind.WHILE:
            middle, start = params["for_test"], params["for_test"] + params["for_body"]
            actual = [signatures[0][0], signatures[1], outputs]
            carry = inputs[start:]
            expected = [inputs[:middle] + carry, [inputs[middle:], carry], carry]
        case ControlFlowKind.COND:
            actual, expected = signatures, [[inputs[1:], outputs]] * len(signatures)
        case ControlFlowKind.BARRIER:
            actual, expected = outputs, inputs
        case ControlFlowKind.TASK:  # Its block arguments link directly to the other tasks.
            return
    if actual != expected:
        name = control.kind.name.lower()
        require_invariant(
            False, control.source, f"a {name} has the signature {actual}, expected {expected}"
        )


def _get_types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]
