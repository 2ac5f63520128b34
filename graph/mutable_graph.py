"""Graph rewriting: copy a graph into a `MutableGraph`, edit it, and call `build_graph`.

A mutable graph has no `BlockArgument` nodes, so an op may use any value defined before it:

- a value of an enclosing region, which becomes a constant of the loop or branch;
- a value in the body of an earlier scan of the same length, meaning its value in the iteration with
  the same index. It is stacked there and sliced here, like a residual of a backward pass.

`build_graph` restores those nodes, and eliminates common subexpressions and dead code.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from ..layouts import TensorType
from ..ops_info import OpInfo
from . import control_flow
from .builder import BlockBuilder, Deferred, Operand
from .ir import Block, ControlFlowKind, ControlFlowNode, Graph, LoopKind, Node, Pins, Slot, Value


@dataclass(eq=False)
class Region:
    """A block of a mutable graph."""

    arguments: list[Value] = field(default_factory=list)
    ops: list["Node | ControlFlowOp"] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk_regions(self) -> Iterator["Region"]:
        """Yields this region and all nested regions."""
        yield self
        for operation in self.ops:
            if isinstance(operation, ControlFlowOp):
                for region in operation.regions:
                    yield from region.walk_regions()

    def walk_ops(self) -> Iterator[tuple["Node | ControlFlowOp", "Region"]]:
        """Yields (op, region) at any depth in execution order. A control-flow op comes first."""
        for operation in self.ops:
            yield operation, self
            if isinstance(operation, ControlFlowOp):
                for region in operation.regions:
                    yield from region.walk_ops()

    def list_nodes(self) -> list[Node]:
        """The nodes at any depth, in execution order."""
        return [operation for operation, _ in self.walk_ops() if isinstance(operation, Node)]


@dataclass(eq=False)
class ControlFlowOp:
    """A loop, branch or barrier of a mutable graph. Its regions capture constants implicitly.

    The first `carry_count` of a scan's inputs, arguments, results and outputs are its carry, and
    the others are sliced or stacked. A while loop has only a carry, and a branch only its index.
    """

    kind: ControlFlowKind
    inputs: list[Value]
    outputs: list[Value]
    regions: list[Region] = field(default_factory=list)
    params: Mapping[str, Any] = field(default_factory=dict)
    source: object = ""
    carry_count: int = 0


def create_node(op: OpInfo, inputs: Sequence[Value], source: object, pins: Pins = ()) -> Node:
    return Node(op, list(inputs), [Value(tensor) for tensor in op.outputs], source, pins)


def list_operands(operation: Node | ControlFlowOp) -> list[Value]:
    """Includes every value that a control-flow op's regions use, even those defined there."""
    if isinstance(operation, Node):
        return operation.inputs
    inner = (x for r in operation.regions for s in r.ops for x in list_operands(s))
    return [*operation.inputs, *inner, *(y for region in operation.regions for y in region.results)]


def list_op_nodes(operation: Node | ControlFlowOp) -> list[Node]:
    if isinstance(operation, Node):
        return [operation]
    return [node for region in operation.regions for node in region.list_nodes()]


def has_effects(operation: Node | ControlFlowOp) -> bool:
    return any(node.op.has_effects for node in list_op_nodes(operation))


def is_heavy(operation: Node | ControlFlowOp) -> bool:
    """Whether `operation` is a matmul, a loop or a branch."""
    return (
        bool(operation.regions) if isinstance(operation, ControlFlowOp) else operation.op.is_matmul
    )


def is_microbatch_loop(operation: Node | ControlFlowOp) -> TypeGuard[ControlFlowOp]:
    return (
        isinstance(operation, ControlFlowOp)
        and operation.params.get("kind") is LoopKind.MICROBATCHES
    )


def list_inner_values(operation: Node | ControlFlowOp) -> list[Value]:
    """The values that a control-flow op's regions define, at any depth."""
    regions = (
        [r for top in operation.regions for r in top.walk_regions()]
        if isinstance(operation, ControlFlowOp)
        else []
    )
    return [x for r in regions for x in (*r.arguments, *(y for s in r.ops for y in s.outputs))]


def copy_ops(
    ops: Sequence[Node | ControlFlowOp], copies: dict[Value, Value]
) -> list[Node | ControlFlowOp]:
    """Copies `ops`, using `copies[x]` in place of x. Adds the new results to `copies`."""
    new_ops: list[Node | ControlFlowOp] = []
    for operation in ops:
        inputs = [copies.get(x, x) for x in operation.inputs]
        if isinstance(operation, Node):
            new_ops.append(create_node(operation.op, inputs, operation.source, operation.pins))
        else:
            regions = [_copy_region(region, copies) for region in operation.regions]
            outputs = [Value(y.type) for y in operation.outputs]
            new_ops.append(replace(operation, inputs=inputs, outputs=outputs, regions=regions))
        copies.update(zip(operation.outputs, new_ops[-1].outputs))
    return new_ops


def _copy_region(region: Region, copies: dict[Value, Value]) -> Region:
    arguments = [Value(x.type) for x in region.arguments]
    copies.update(zip(region.arguments, arguments))
    ops = copy_ops(region.ops, copies)
    return Region(arguments, ops, [copies.get(y, y) for y in region.results])


def get_stacked_type(tensor: TensorType, length: int) -> TensorType:
    return tensor.shaped((length, *tensor.shape))


class MutableGraph:
    """An editable copy of `graph`. All nodes and values are new, except constants.

    If `links_scans` is false, a scan uses another's stacked outputs, never the values of its body.
    """

    def __init__(self, graph: Graph, links_scans: bool = True) -> None:
        self.graph = graph
        arguments = [Value(x.type) for x in graph.body.arguments]
        importer = _RegionImporter(links_scans)
        self.body = importer.import_block(graph.body, arguments, arguments)
        self.copies = importer.copies  # Maps each value of `graph` to its copy.

    def replace_uses(self, replacements: Mapping[Value, Value]) -> None:
        """Replaces every use of a key of `replacements` by the corresponding value."""
        for region in self.body.walk_regions():
            region.results = [replacements.get(x, x) for x in region.results]
            for operation in region.ops:
                operation.inputs = [replacements.get(x, x) for x in operation.inputs]

    def find_live_values(self) -> set[Value]:
        """The values that a result or a side effect depends on."""
        return _find_live_values(self.body)

    def build_graph(self) -> Graph:
        """Leaves the mutable graph unchanged, so it may be edited further."""
        old, (arguments, ops, results) = self.graph.body, build_block(self.body)
        # The function's boundary nodes keep their names and pins, and tie state to its result.
        values: dict[Slot, Any] = dict(zip(old.results, results))
        argument_copies: dict[Any, Any] = dict(zip(old.arguments, arguments))
        boundary_nodes = {
            boundary_node: replace(
                boundary_node,
                inputs=[values[Slot(boundary_node, i)] for i in range(len(boundary_node.inputs))],
                outputs=[argument_copies[x] for x in boundary_node.outputs],
            )
            for boundary_node in {
                slot.node for slot in (*old.results, *map(_get_producer, old.arguments))
            }
        }
        slots = [Slot(boundary_nodes[boundary_node], index) for boundary_node, index in old.results]
        return replace(self.graph, body=Block([*argument_copies.values()], ops, slots))


def build_block(region: Region) -> control_flow.BareBlock:
    """Converts a `region` that uses only its arguments and constants."""
    exporter = _BlockExporter(region)
    scope = exporter.build_scope(region, None)
    results = [
        scope.builder.materialize_value(exporter.resolve_operand(x, scope)) for x in region.results
    ]
    exporter.finish_control_flow()
    arguments = [scope.builder.materialize_value(scope.operands[x]) for x in region.arguments]
    return control_flow.BareBlock(arguments, scope.builder.ops, results)


def _get_producer(value: Value) -> Slot:
    assert value.producer
    return value.producer


class _RegionImporter:
    def __init__(self, links_scans: bool) -> None:
        self._links_scans = links_scans
        self.copies: dict[Value, Value] = {}
        self._stacked_from: dict[tuple[Value, int], Value] = {}  # Keyed by (stack, scan depth).
        self._depth = 0

    def _get_copy(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def import_block(
        self, block: Block, substitutes: list[Value], arguments: list[Value]
    ) -> Region:
        """`substitutes` has one value for each argument of `block`."""
        self.copies.update(zip(block.arguments, substitutes, strict=True))
        ops: list[Node | ControlFlowOp] = []
        self._depth += 1
        for operation in block.ops:
            if isinstance(operation, Node):
                copy = create_node(
                    operation.op,
                    [*map(self._get_copy, operation.inputs)],
                    operation.source,
                    operation.pins,
                )
            else:
                copy = self._import_control_flow(operation)
            ops.append(copy)
            self.copies.update(zip(operation.outputs, copy.outputs))
        self._depth -= 1
        return Region(arguments, ops, [self._get_copy(slot.operand) for slot in block.results])

    def _import_control_flow(self, control: ControlFlowNode) -> ControlFlowOp:
        inputs, params = [self._get_copy(slot.operand) for slot in control.inputs], control.params
        outputs = [Value(y.type) for y in control.outputs]
        control_op = ControlFlowOp(control.kind, inputs, outputs, [], params, control.source)
        if control.kind is ControlFlowKind.SCAN:
            self._import_scan(control_op, control.blocks[0])
        elif control.kind is ControlFlowKind.WHILE:
            middle, start = params["for_test"], params["for_test"] + params["for_body"]
            control_op.inputs, control_op.carry_count = inputs[start:], len(outputs)
            for block, constants in zip(control.blocks, (inputs[:middle], inputs[middle:start])):
                carry = [Value(y.type) for y in outputs]
                control_op.regions.append(self.import_block(block, [*constants, *carry], carry))
        elif control.kind is ControlFlowKind.COND:
            control_op.inputs = inputs[:1]
            control_op.regions = [
                self.import_block(block, inputs[1:], []) for block in control.blocks
            ]
        return control_op

    def _import_scan(self, control_op: ControlFlowOp, block: Block) -> None:
        start, control_op.carry_count = control_op.params["constants"], control_op.params["carried"]
        operands, substitutes = control_op.inputs, control_op.inputs[:start]
        control_op.inputs, arguments = [], []
        for i, (outer, inner) in enumerate(zip(operands[start:], block.arguments[start:])):
            if i >= control_op.carry_count and (outer, self._depth) in self._stacked_from:
                substitutes.append(self._stacked_from[outer, self._depth])
            else:
                control_op.inputs.append(outer)
                arguments.append(Value(inner.type))
                substitutes.append(arguments[-1])
        body = self.import_block(block, substitutes, arguments)
        control_op.regions.append(body)
        for outer, inner in [*zip(control_op.outputs, body.results)][
            control_op.carry_count :
        ] * self._links_scans:
            self._stacked_from[outer, self._depth] = inner


def _find_live_values(body: Region) -> set[Value]:
    dependencies: dict[Value, list[Value]] = {}
    pending = list(body.results)

    def visit_region(region: Region, predicates: list[Value]) -> None:
        """`predicates` are the values that determine whether, or how often, `region` runs."""
        for operation in region.ops:
            if isinstance(operation, Node):
                dependencies.update(dict.fromkeys(operation.outputs, operation.inputs))
                if operation.op.has_effects:
                    pending.extend((*operation.inputs, *predicates))
            elif operation.kind is ControlFlowKind.BARRIER:
                dependencies.update((y, [x]) for x, y in zip(operation.inputs, operation.outputs))
            else:
                inner_predicates = _add_dependencies(operation, dependencies)
                for inner in operation.regions:
                    visit_region(inner, predicates + inner_predicates)

    visit_region(body, [])
    live: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += dependencies.get(value, ())
    return live


def _add_dependencies(
    control_op: ControlFlowOp, dependencies: dict[Value, list[Value]]
) -> list[Value]:
    """Adds the dependencies of a control-flow op's values, and returns its predicates."""
    if control_op.kind is ControlFlowKind.COND:
        for j, y in enumerate(control_op.outputs):
            dependencies[y] = [
                *control_op.inputs,
                *(region.results[j] for region in control_op.regions),
            ]
        return control_op.inputs
    body, predicates = (
        control_op.regions[-1],
        control_op.regions[0].results if control_op.kind is ControlFlowKind.WHILE else [],
    )
    dependencies.update((x, [outer]) for x, outer in zip(body.arguments, control_op.inputs))
    dependencies.update((y, [inner]) for y, inner in zip(control_op.outputs, body.results))
    for i in range(control_op.carry_count):
        dependencies[body.arguments[i]].append(body.results[i])
        dependencies[control_op.outputs[i]] += [body.arguments[i], *predicates]
        if control_op.kind is ControlFlowKind.WHILE:
            dependencies[control_op.regions[0].arguments[i]] = [body.arguments[i]]
    return predicates


@dataclass(eq=False)
class _Scope:
    """The state of a region while it is converted to a block."""

    parent: "_PendingControlFlow | None"
    depth: int
    builder: BlockBuilder = field(default_factory=BlockBuilder)
    operands: dict[Value, Operand] = field(default_factory=dict)
    constants: dict[Value, Value] = field(default_factory=dict)  # Outer value to inner value.
    carry: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class _PendingControlFlow:
    """A control-flow op under conversion. A scan may gain stacked outputs until the end."""

    operation: ControlFlowOp
    outer_scope: _Scope
    control: ControlFlowNode
    inputs: list[Value] = field(default_factory=list)
    scopes: list[_Scope] = field(default_factory=list)
    slices: dict[Value, Value] = field(default_factory=dict)  # Outer value to inner value.
    stacks: dict[Value, Value] = field(default_factory=dict)  # Inner value to outer value.


class _BlockExporter:
    def __init__(self, body: Region) -> None:
        self._live = _find_live_values(body)
        self._defining_scopes: dict[Value, _Scope] = {}  # For old and new values alike.
        self._pending: list[_PendingControlFlow] = []

    def build_scope(self, region: Region, loop: _PendingControlFlow | None) -> _Scope:
        scope = _Scope(loop, loop.outer_scope.depth + 1 if loop else 0)
        for i, argument in enumerate(region.arguments):
            if loop and i >= loop.operation.carry_count:
                if argument in self._live:
                    outer = self._materialize_value(loop.operation.inputs[i], loop.outer_scope)
                    self._define_value(argument, self._get_slice(outer, scope), scope)
            elif not loop or loop.operation.regions[-1].arguments[i] in self._live:
                scope.carry.append(Value(argument.type))
                self._define_value(argument, scope.carry[-1], scope)
        for operation in region.ops:
            if not self._is_live(operation):
                continue
            if isinstance(operation, ControlFlowOp):
                self._export_control_flow(operation, scope)
                continue
            inputs = [self.resolve_operand(x, scope) for x in operation.inputs]
            results = scope.builder.add_op(operation.op, inputs, operation.source, operation.pins)
            for value, operand in zip(operation.outputs, results):
                self._define_value(value, operand, scope)
        return scope

    def _is_live(self, operation: Node | ControlFlowOp) -> bool:
        if not self._live.isdisjoint(operation.outputs):
            return True
        if isinstance(operation, Node):
            return operation.op.has_effects
        return any(
            not self._live.isdisjoint(region.arguments) or any(map(self._is_live, region.ops))
            for region in operation.regions
        )

    def _define_value(self, value: Value, operand: Operand, scope: _Scope) -> None:
        scope.operands[value], self._defining_scopes[value] = operand, scope

    def resolve_operand(self, value: Value, scope: _Scope) -> Operand:
        """The operand that represents `value` of the mutable graph in `scope`."""
        if value not in self._defining_scopes:
            assert value.constant is not None, f"{value.type} is used before its definition"
            return value
        if value not in scope.operands:
            defining_scope = self._defining_scopes[value]
            scope.operands[value] = self._import_operand(
                defining_scope.operands[value], defining_scope, scope
            )
        return scope.operands[value]

    def _materialize_value(self, value: Value, scope: _Scope) -> Value:
        return scope.builder.materialize_value(self.resolve_operand(value, scope))

    def _import_operand(self, operand: Operand, defining_scope: _Scope, scope: _Scope) -> Operand:
        if defining_scope is scope or (isinstance(operand, Value) and operand.constant is not None):
            return operand
        if isinstance(operand, Deferred):  # Recomputing it is cheaper than passing it in.
            inputs = [self._import_operand(x, defining_scope, scope) for x in operand.inputs]
            return scope.builder.add_op(operand.op, inputs, operand.source)[0]
        if outer := next((x for x, y in defining_scope.constants.items() if y is operand), None):
            assert defining_scope.parent
            return self._import_operand(outer, defining_scope.parent.outer_scope, scope)
        assert scope.parent and scope.depth >= defining_scope.depth, "a value cannot leave its loop"
        outer_scope = scope.parent.outer_scope
        if scope.depth > defining_scope.depth:
            outer = outer_scope.builder.materialize_value(
                self._import_operand(operand, defining_scope, outer_scope)
            )
            return scope.constants.setdefault(outer, Value(outer.type))
        assert (
            defining_scope.parent
            and defining_scope.parent.operation.params["length"]
            == scope.parent.operation.params["length"]
        )
        stacked = self._import_operand(
            self._get_stack(operand, defining_scope.parent),
            defining_scope.parent.outer_scope,
            outer_scope,
        )
        return self._get_slice(outer_scope.builder.materialize_value(stacked), scope)

    def _get_slice(self, outer: Value, scope: _Scope) -> Value:
        assert scope.parent
        return scope.parent.slices.setdefault(outer, Value(outer.type.shaped(outer.type.shape[1:])))

    def _get_stack(self, inner: Value, loop: _PendingControlFlow) -> Value:
        if stack := next((x for x, y in loop.slices.items() if y is inner), None):
            return stack
        tensor = get_stacked_type(inner.type, loop.operation.params["length"])
        return loop.stacks.setdefault(inner, Value(tensor))

    def _export_control_flow(self, control_op: ControlFlowOp, scope: _Scope) -> None:
        if control_op.kind is ControlFlowKind.BARRIER:
            pairs = [
                (x, y) for x, y in zip(control_op.inputs, control_op.outputs) if y in self._live
            ]
            control = control_flow.build_barrier(
                [self._materialize_value(x, scope) for x, _ in pairs], control_op.source
            )
            control.params = control_op.params
            scope.builder.ops.append(control)
            for (_, value), output in zip(pairs, control.outputs):
                self._define_value(value, output, scope)
            return
        loop = _PendingControlFlow(control_op, scope, ControlFlowNode(control_op.kind, [], []))
        if control_op.kind is ControlFlowKind.COND:
            live_indices, operands = (
                [j for j, y in enumerate(control_op.outputs) if y in self._live],
                control_op.inputs,
            )
        else:
            live_indices = [
                i
                for i in range(control_op.carry_count)
                if control_op.regions[-1].arguments[i] in self._live
            ]
            operands = [control_op.inputs[i] for i in live_indices]
        loop.inputs = [self._materialize_value(x, scope) for x in operands]
        for region in control_op.regions:
            inner = self.build_scope(region, loop)
            is_test = control_op.kind is ControlFlowKind.WHILE and not loop.scopes
            results = region.results if is_test else [region.results[j] for j in live_indices]
            inner.results = [self._materialize_value(y, inner) for y in results]
            loop.scopes.append(inner)
        for j, y in enumerate(control_op.outputs):
            if j in live_indices:
                loop.control.outputs.append(Value(y.type))
                self._define_value(y, loop.control.outputs[-1], scope)
            elif y in self._live:
                result = self._materialize_value(control_op.regions[0].results[j], loop.scopes[0])
                self._define_value(y, self._get_stack(result, loop), scope)
        scope.builder.ops.append(loop.control)
        self._pending.append(loop)

    def finish_control_flow(self) -> None:
        for loop in self._pending:
            vars(loop.control).update(vars(_CONTROL_FLOW_BUILDERS[loop.operation.kind](loop)))


def _build_body(
    scope: _Scope, arguments: list[Value], extra_results: Sequence[Value] = ()
) -> control_flow.BareBlock:
    return control_flow.BareBlock(arguments, scope.builder.ops, [*scope.results, *extra_results])


def _build_scan(loop: _PendingControlFlow) -> ControlFlowNode:
    (scope,), control_op = loop.scopes, loop.operation
    arguments = [*scope.constants.values(), *scope.carry, *loop.slices.values()]
    return control_flow.build_scan(
        _build_body(scope, arguments, [*loop.stacks]),
        [*scope.constants, *loop.inputs, *loop.slices],
        {**control_op.params, "constants": len(scope.constants), "carried": len(scope.carry)},
        control_op.source,
        [*loop.control.outputs, *loop.stacks.values()],
    )


def _build_while_loop(loop: _PendingControlFlow) -> ControlFlowNode:
    test, body = (
        _build_body(scope, [*scope.constants.values(), *scope.carry]) for scope in loop.scopes
    )
    inputs = [*(x for scope in loop.scopes for x in scope.constants), *loop.inputs]
    return control_flow.build_while_loop(
        test, body, inputs, loop.operation.source, loop.control.outputs
    )


def _build_cond(loop: _PendingControlFlow) -> ControlFlowNode:
    shared = list(dict.fromkeys(x for scope in loop.scopes for x in scope.constants))
    branches = [
        _build_body(scope, [scope.constants.get(x) or Value(x.type) for x in shared])
        for scope in loop.scopes
    ]
    inputs, control_op = [*loop.inputs, *shared], loop.operation
    return control_flow.build_cond(
        branches, inputs, control_op.params, control_op.source, loop.control.outputs
    )


_CONTROL_FLOW_BUILDERS: dict[ControlFlowKind, Callable[[_PendingControlFlow], ControlFlowNode]] = {
    ControlFlowKind.SCAN: _build_scan,
    ControlFlowKind.WHILE: _build_while_loop,
    ControlFlowKind.COND: _build_cond,
}
