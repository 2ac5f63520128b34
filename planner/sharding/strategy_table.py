"""A node's strategies on one mesh, with vectorized costs."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...graph import Node
from ...graph.analysis.fusion import MemoryPasses
from ...graph.analysis.liveness import Liveness
from ...graph.ir import Pins
from ...layouts import DeviceMatrix, Layout, Network
from ...ops_info import Fusion, OpInfo, Shard, Strategy
from ...ops_info.kernel_costs import KernelCosts
from ...ops_info.strategy import AxisRole
from .factor_pins import FactorPin


class NodeKind(NamedTuple):
    """The properties that determine a node's strategies and costs. Equal across repeated layers."""

    op: OpInfo
    partial_inputs: tuple[int, ...]
    pins: Pins
    passes: MemoryPasses
    factor_pins: tuple[FactorPin, ...] = ()
    fixed_roles: tuple[tuple[int, AxisRole], ...] = ()  # Axes whose roles an earlier search chose.

    @classmethod
    def from_node(cls, node: Node, liveness: Liveness) -> "NodeKind":
        return cls(
            node.op, liveness.partial_inputs[node], node.pins, liveness.get_memory_passes(node)
        )

    def list_strategies(self, matrix: DeviceMatrix) -> Sequence[Strategy]:
        strategies = self.op.list_strategies(matrix, self.partial_inputs, any_order=bool(self.pins))
        for i, pin in self.pins:
            strategies = [
                s for s in strategies if pin.allows_layout((*s.inputs, *s.outputs)[i], matrix)
            ]
        for axis, role in self.fixed_roles:
            strategies = [s for s in strategies if s.get_axis_role(axis) == role]
        for factor_pin in self.factor_pins:
            strategies = factor_pin.select_closest(strategies)
        return strategies


class StrategyTable:
    """Arrays have one entry per strategy. `layouts` is indexed by operand, inputs first."""

    def __init__(self, kind: NodeKind, network: Network) -> None:
        self.kind, self.network = kind, network
        self.strategies = kind.list_strategies(network.matrix)
        self.layouts: list[tuple[Layout, ...]] = list(
            zip(*((*s.inputs, *s.outputs) for s in self.strategies))
        )
        passes = kind.passes.get_counts(network.cluster.device)
        self.kernel = KernelCosts(kind.op, passes, self.strategies, network)

    @cached_property
    def seconds(self) -> np.ndarray:
        """The kernel time, including its internal collectives."""
        op, cost = self.kind.op, self.network.estimate_collective
        if type(op).exchanges is OpInfo.exchanges or (
            op.fusion is Fusion.VIEW and not self.kind.pins
        ):
            return self.kernel.seconds
        exchange_seconds = [
            sum(cost(e.kind, e.nbytes, e.axes).seconds for e in Shard(op, strategy).exchanges())
            for strategy in self.strategies
        ]
        if not self.network.cluster.device.overlaps:
            return self.kernel.seconds + exchange_seconds
        is_overlapped = [Shard(op, strategy).hides_exchanges for strategy in self.strategies]
        return np.where(
            is_overlapped,
            np.maximum(self.kernel.seconds, exchange_seconds),
            self.kernel.seconds + exchange_seconds,
        )
