"""Assigns each op of a microbatch a depth in the model, so that a stage is a range of depths.

No op is marked as backward. Before the forward/backward boundary, an op's depth is its position.
A later op has the depth of its operands' last forward user, and at most that of its input
gradient. So for any split points, data flows forward through the stages once, and backward once.
"""

import math

import numpy as np

from ...graph.analysis.value_numbering import find_duplicate_values
from ...graph.def_use import DefUseChains
from ...graph.ir import Node, Value
from ...graph.mutable_graph import is_heavy
from ...ops_info import Fusion
from .loop import FlattenedLoop, Operation


class Depths:
    """`by_op` has each op's depth, below `end`. `backward` has the ops of the backward pass.

    `followers` take the depth of their first user. They depend on no matmul, like a mask or an
    embedding, or they recompute a value of the forward pass.
    """

    def __init__(self, loop: FlattenedLoop, has_backward: bool) -> None:
        self.loop, self._originals = (
            loop,
            find_duplicate_values(loop.mutable_graph) if has_backward else {},
        )
        self.has_backward = has_backward
        self._uses = DefUseChains((loop.inputs[operation], ()) for operation in loop.body).uses
        self.definitions: dict[
            Value, int
        ] = {}  # The positions of the values that depend on a matmul.
        for i, operation in enumerate(loop.body):
            if is_heavy(operation) or any(x in self.definitions for x in loop.inputs[operation]):
                self.definitions.update(dict.fromkeys(operation.outputs, i))
        self.end = self._find_boundary() if has_backward else len(loop.body)
        self.by_op: dict[Operation, int] = {}
        self.backward: set[Operation] = set()
        self.followers: list[Operation] = []
        self._assign_depths()
        self._assign_follower_depths()

    def list_users(self, value: Value) -> list[Operation]:
        return [self.loop.body[i] for i in self._uses[value]]

    def _get_original(self, value: Value) -> Value:
        return self._originals.get(value, value)

    def _find_boundary(self) -> int:
        """Returns the position after the one with the most bytes live for later matmuls."""
        body, last_use = self.loop.body, {}
        for i, operation in reversed([*enumerate(body)]):
            if is_heavy(operation) or any(
                self._get_original(y) in last_use for y in operation.outputs
            ):
                for value in self.loop.inputs[operation]:
                    last_use.setdefault(self._get_original(value), i)
        deltas = np.zeros(len(body))
        for value, use in last_use.items():
            if (definition := self.definitions.get(value)) is not None:
                producer = body[definition]
                if not (isinstance(producer, Node) and producer.op.fusion is Fusion.VIEW):
                    deltas[definition] += value.type.nbytes
                    deltas[use] -= value.type.nbytes
        return int(deltas.cumsum().argmax()) + 1

    def _assign_depths(self) -> None:
        limits: dict[Value, int] = {}  # The maximum depth of each value's backward users.
        for i, operation in enumerate(self.loop.body):
            inputs, originals = (
                self.loop.inputs[operation],
                [self._get_original(y) for y in operation.outputs],
            )
            is_recomputed = i >= self.end and all(
                y is not output and self.definitions.get(y, 0) < self.end
                for y, output in zip(originals, operation.outputs)
            )
            if is_recomputed or not any(y in self.definitions for y in operation.outputs):
                self.followers.append(operation)
            elif i < self.end:
                self.by_op[operation] = i
                operands = (
                    self._get_original(x)
                    for x in inputs
                    if x in self.definitions or is_heavy(operation)
                )
                limits.update(dict.fromkeys((*operands, *originals), i))
            else:
                operand_limits = (
                    limits.get(x, limits.get(self._get_original(x), math.inf)) for x in inputs
                )
                self.by_op[operation] = depth = int(min([self.end - 1, *operand_limits]))
                self.backward.add(operation)
                limits.update(dict.fromkeys(operation.outputs, depth))

    def find_first_user(self, operation: Operation) -> Operation | None:
        users = (user for y in operation.outputs for user in self.list_users(y))
        return min(users, key=self._get_order, default=None)

    def _get_order(self, operation: Operation) -> int:
        return (
            2 * self.end - self.by_op[operation]
            if operation in self.backward
            else self.by_op[operation]
        )

    def _assign_follower_depths(self) -> None:
        for operation in reversed(self.followers):
            user = self.find_first_user(operation)
            self.by_op[operation] = self.by_op[user] if user else self.end - 1
            if user in self.backward or (not user and self.backward):
                self.backward.add(operation)
