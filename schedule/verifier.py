"""Checks the invariants of a schedule. The tests run it on every plan."""

from collections.abc import Sequence

from ..graph.analysis.partial_sums import PartialSums
from ..graph.verifier import require_invariant
from ..ops_info import Disjoint
from ..ops_info.collective_matmul import CollectiveMatmul
from ..ops_info.structural import BlockArgument
from .program import Buffer, Kernel, NestedInstruction, OptimizationBarrier, Program, Transfer
from .sharding import Sharding


def verify_partial_sums(sums: PartialSums, sharding: Sharding) -> None:
    """Checks that no strategy leaves a partial sum that `can_return_partial_sums` ruled out."""
    for node, strategy in sharding.strategies.items():
        for value, layout in zip(node.outputs, strategy.outputs):
            if layout.partial and not sums.may_be_partial(value):
                require_invariant(
                    False, node.source, f"{node.op.name} leaves an undeclared partial sum"
                )


def verify_program(program: Program) -> None:
    """Checks def-use order, layouts, and that every buffer that is declared disjoint is so.

    Disjointness is checked for each instruction from its operands alone, independently of the
    analysis that declared it.

    Raises:
        InvariantError: Names the first instruction that violates an invariant.
    """
    defined = {*program.arguments, *program.constants}
    for instruction in program.instructions:
        source = instruction.source
        require_invariant(
            defined.issuperset(instruction.inputs), source, "a buffer is used before it exists"
        )
        defined.update(instruction.outputs)
        match instruction:
            case Kernel():
                _verify_kernel(instruction)
            case Transfer():
                _verify_transfer(instruction)
            case NestedInstruction():
                _verify_nested(instruction)
            case OptimizationBarrier():
                pass
    require_invariant(defined.issuperset(program.results), "program", "a result is never defined")


def _verify_kernel(kernel: Kernel) -> None:
    op, strategy = kernel.node.op, kernel.shard.strategy
    actual = [x.layout for x in (*kernel.inputs, *kernel.outputs)]
    expected = [*strategy.inputs, *strategy.outputs]
    if actual != expected and not isinstance(
        kernel.shard, CollectiveMatmul
    ):  # It includes a transfer.
        require_invariant(
            False, kernel.source, f"{op.name} has the layouts {actual}, expected {expected}"
        )
    if any(y.is_disjoint for y in kernel.outputs):
        is_preserved = op.get_disjoint_handling() is Disjoint.PRESERVED and _are_sums_disjoint(
            kernel.inputs
        )
        require_invariant(
            is_preserved, kernel.source, f"{op.name} has overlapping terms declared disjoint"
        )


def _verify_transfer(transfer: Transfer) -> None:
    source = transfer.source
    for step, before, after in zip(transfer.steps, transfer.inputs, transfer.outputs, strict=True):
        is_chained = (before.layout, after.layout) == (step.before, step.after)
        require_invariant(
            is_chained, source, "a transfer's buffers do not have the layouts of its step"
        )
        is_preserved = not after.is_disjoint or _are_sums_disjoint([before])
        require_invariant(
            is_preserved, source, "a transfer has overlapping terms declared disjoint"
        )
    kinds = {buffer.is_disjoint for buffer in transfer.inputs}
    require_invariant(
        len(kinds) == 1, source, "one collective has both disjoint and overlapping terms"
    )


def _verify_nested(nested: NestedInstruction) -> None:
    """A disjoint output of a block argument op requires all its inputs to be disjoint."""
    for program in nested.programs:
        verify_program(program)
    entering = [*nested.inputs, *(y for program in nested.programs for y in program.results)]
    overlapping = {x.value for x in entering if not _are_sums_disjoint([x])}
    for buffer in (*nested.outputs, *(x for program in nested.programs for x in program.arguments)):
        producer = buffer.value.producer
        if buffer.is_disjoint and producer and isinstance(producer.node.op, BlockArgument):
            is_preserved = overlapping.isdisjoint(producer.node.inputs)
            require_invariant(
                is_preserved, nested.source, "a block argument is wrongly declared disjoint"
            )


def _are_sums_disjoint(buffers: Sequence[Buffer]) -> bool:
    return all(buffer.is_disjoint for buffer in buffers if buffer.layout.partial)
