"""The result of the sharding search, as input to scheduling."""

from typing import NamedTuple

from ..graph import Node, Value
from ..layouts import Layout
from ..ops_info import Strategy


class Sharding(NamedTuple):
    """Each node's strategy, and the storage layout of each value with several users."""

    strategies: dict[Node, Strategy]
    storage_layouts: dict[Value, Layout]

    def get_output_layout(self, value: Value) -> Layout:
        assert value.producer
        return self.strategies[value.producer.node].outputs[value.producer.index]
