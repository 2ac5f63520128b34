"""Assigns the ops before and after the loop, such as casts and the optimizer, to stages.

Edges are contracted in order of decreasing bytes, unless that would merge two stages. Scalars are
combined on the first stage, whose backward pass ends last.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

from ...graph.ir import Node, Value
from ...graph.mutable_graph import has_effects
from ...ops_info.structural import Identity
from .loop import Operation

# A counter, a loss, a norm or a key has at most this many elements.
SCALAR_SIZE = 4
_DEFAULT_STAGE = 0


class StageAssignment:
    """`stage` has the stage of each op and argument, and `task_index` each op's task on its stage.

    `fixed` has the predetermined stages, `tied` the pairs that must share a stage, and `early` the
    ops on which the loop depends.
    """

    def __init__(
        self,
        ops: Sequence[Operation],
        inputs: Mapping[Operation, list[Value]],
        arguments: Iterable[Value],
        fixed: Mapping[Operation | Value, int],
        tied: Iterable[tuple[Value, Operation]],
        early: Set[Operation],
    ) -> None:
        self._ops, self._early = ops, early
        self._producers: dict[Value, Operation | Value] = {x: x for x in arguments}
        self._producers.update((y, operation) for operation in ops for y in operation.outputs)
        self._operands = {s: [x for x in inputs[s] if x in self._producers] for s in ops}
        self._users: dict[Operation | Value, list[tuple[Operation, Value]]] = defaultdict(list)
        for operation, values in self._operands.items():
            for value in values:
                self._users[self._producers[value]].append((operation, value))
        self._effects = [operation for operation in ops if has_effects(operation)]
        self._parents: dict[Hashable, Hashable] = {}
        self._labels: dict[Hashable, int] = {
            **dict.fromkeys(self._effects, _DEFAULT_STAGE),
            **fixed,
        }
        for pair in tied:
            self._merge_sets(*pair)
        self._contract_edges(fixed)
        self._label_remaining_ops()
        self.stage = {
            x: self._labels.get(self._find_root(x), _DEFAULT_STAGE)
            for x in (*self._producers.values(), *ops)
        }
        self.task_index = self._compute_task_indices()

    def _find_root(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def _merge_sets(self, a: Hashable, b: Hashable) -> None:
        a, b = self._find_root(a), self._find_root(b)
        labels = {self._labels[x] for x in (a, b) if x in self._labels}
        if a is not b and len(labels) < 2:
            self._parents[a] = b
            self._labels.update((b, label) for label in labels)

    def _contract_edges(self, fixed: Mapping[Operation | Value, int]) -> None:
        """Edges with a fixed end lose ties, so that a tied weight's update stays on one stage."""
        edges = [
            (
                -x.type.nbytes,
                operation in fixed or self._producers[x] in fixed,
                operation,
                self._producers[x],
            )
            for operation, values in self._operands.items()
            for x in values
            if x.type.size > SCALAR_SIZE
        ]
        for _, _, operation, producer in sorted(edges, key=lambda edge: edge[:2]):
            self._merge_sets(operation, producer)

    def _label_remaining_ops(self) -> None:
        def get_stages(items: Iterable[Hashable]) -> set[int]:
            return {self._labels[x] for x in map(self._find_root, items) if x in self._labels}

        for operation in reversed([s for s in self._ops if s in self._early]):
            if candidates := get_stages(user for user, _ in self._users[operation]):
                self._labels.setdefault(self._find_root(operation), min(candidates))
        for operation in self._ops:
            candidates = get_stages(self._producers[x] for x in self._operands[operation])
            self._labels.setdefault(
                self._find_root(operation),
                candidates.pop() if len(candidates) == 1 else _DEFAULT_STAGE,
            )

    def _compute_task_indices(self) -> dict[Operation, int]:
        """An op runs as late as possible, so that it fuses with its users, unless it frees memory.

        Each round of receiving has two tasks. The first computes what other stages wait for.
        """
        stage, rounds = self.stage, {}
        successors = {operation: [*self._users[operation]] for operation in self._ops}
        for before, after in zip(self._effects, self._effects[1:]):
            successors[before].append((after, None))  # pyright: ignore[reportArgumentType]
        for operation, users in successors.items():
            users[:] = [x for x in users if (x[0] in self._early) == (operation in self._early)]
        for operation in self._ops:
            current_round = rounds.setdefault(operation, 0)
            for user, _ in successors[operation]:
                rounds[user] = max(
                    rounds.get(user, 0), current_round + (stage[user] != stage[operation])
                )
        task_indices: dict[Operation, int] = {}
        for operation in reversed(self._ops):
            limits = [
                task_indices[user]
                if stage[user] == stage[operation]
                else task_indices[user] // 2 * 2 - 1 - (not x or x.type.size > SCALAR_SIZE)
                for user, x in successors[operation]
            ]
            task_indices[operation] = min(
                [*limits, 2 * rounds[operation] + 1]
                if self._is_eager(operation) or not limits
                else limits
            )
        return task_indices

    def _is_eager(self, operation: Operation) -> bool:
        if isinstance(operation, Node) and isinstance(operation.op, Identity):
            return not self._operands[
                operation
            ]  # Its input is an accumulator, which it may reduce.
        largest = max((x.type.nbytes for x in self._operands[operation]), default=0)
        return sum(y.type.nbytes for y in operation.outputs) < largest
