"""The search's variables on one mesh.

A variable selects the strategy of one node, and of the fused ops whose only user is that node.
"""

from typing import NamedTuple

import numpy as np

from ...cost_model import CostModel
from ...graph import Node, Slot, Value
from ...ops_info import Fusion
from .choices import LayoutChoices, MeshChoices, StrategyView
from .space import SearchSpace
from .strategy_table import StrategyTable

# Any argument layout is free. This fraction of its read time breaks ties toward smaller shards.
_ARGUMENT_WEIGHT = 0.01


class Endpoint(NamedTuple):
    """The producer's or a user's side of an edge."""

    variable: int
    layouts: LayoutChoices


class Variables:
    """`views` has an entry for the representative of each node class."""

    def __init__(self, space: SearchSpace, choices: MeshChoices) -> None:
        liveness, kinds, classes = space.liveness, space.kinds, space.classes
        self.liveness, self.classes, self._choices = liveness, classes, choices
        self.resident_values, self.tied_slots = space.resident_values, space.tied_slots
        self.views: dict[Node, tuple[int, StrategyView]] = {}
        self.costs: list[np.ndarray] = []
        self.followers: set[Node] = set()
        followed = {n: slot for n in classes.members if (slot := self._find_followed_slot(n))}
        for node in (node for node in classes.members if node not in followed):
            self._add_variable(node, choices.get_table(kinds[node]))
        for node in reversed(followed):
            self._add_follower(node, choices.get_table(kinds[node]), followed[node])
        for node, (variable, view) in self.views.items():
            if node.op.fusion is not Fusion.VIEW or node.pins:
                runs = liveness.runs[node] * len(classes.members[node])
                self.costs[variable] += view.table.seconds[view.indices] * runs
        cost_model = CostModel(choices.network.cluster)
        for value in liveness.graph.body.arguments:
            variable, layouts = self.get_producer_endpoint(value)
            nbytes = _ARGUMENT_WEIGHT * choices.get_stored_bytes(value.type, layouts)
            self.costs[variable] += cost_model.estimate_ideal_memory_seconds(nbytes)

    def _find_followed_slot(self, representative: Node) -> Slot | None:
        """Returns the single use that determines the strategy of the entire class, if any."""
        members, users = self.classes.members[representative], self.liveness.users
        if not self._can_follow(representative) or any(
            len(users[n.outputs[0]]) != 1 for n in members
        ):
            return None
        slots = {
            self.classes.get_representative_slot(users[node.outputs[0]][0]) for node in members
        }
        return slots.pop() if len(slots) == 1 else None

    def _can_follow(self, node: Node) -> bool:
        """Whether nothing is lost by redistributing the node's inputs instead of its output."""
        liveness = self.liveness
        if node.pins or not node.outputs or node.outputs[0] not in liveness.folded:
            return False
        if len(liveness.partial_inputs[node]) > 1:  # Partial sums are added, then reduced once.
            return len(liveness.partial_inputs[liveness.users[node.outputs[0]][0].node]) > 1
        size, sizes = node.outputs[0].type.size, [x.type.size for x in node.inputs]
        return size == max(sizes) if len(sizes) > 1 else size >= sum(sizes)

    def _add_variable(self, node: Node, table: StrategyTable) -> None:
        self.views[node] = len(self.costs), self._choices.get_identity_view(table)
        self.costs.append(np.zeros(len(table.strategies)))

    def _add_follower(self, node: Node, table: StrategyTable, user: Slot) -> None:
        end = self.get_endpoint(user) if user.node in self.views else None
        if end and (view := self._choices.get_follower_view(table, end.layouts)):
            self.views[node] = end.variable, view
            self.followers.add(node)
        else:
            self._add_variable(node, table)

    def get_endpoint(self, slot: Slot) -> Endpoint:
        variable, view = self.views[self.classes.representatives[slot.node]]
        return Endpoint(variable, self._choices.get_operand_layouts(view, slot.index))

    def get_producer_endpoint(self, value: Value) -> Endpoint:
        assert value.producer
        node, index = value.producer
        return self.get_endpoint(Slot(node, len(node.inputs) + index))
