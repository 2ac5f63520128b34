"""The strategies and layouts that a variable chooses among on one mesh."""

import functools
from dataclasses import dataclass

import numpy as np

from ...layouts import Layout, Network, TensorType
from .strategy_table import StrategyTable


@dataclass(eq=False)
class LayoutChoices:
    """A layout per choice of a variable: `distinct[inverse[choice]]`."""

    distinct: tuple[Layout, ...]
    inverse: np.ndarray


@dataclass(eq=False)
class StrategyView:
    """A node's strategy per choice of its variable."""

    table: StrategyTable
    indices: np.ndarray


class MeshChoices:
    """Caches per node kind, so work does not grow with node count. Shared by graphs on a mesh."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.get_table = functools.cache(lambda kind: StrategyTable(kind, network))
        self.get_identity_view = functools.cache(
            lambda o: StrategyView(o, np.arange(len(o.strategies)))
        )
        self.get_follower_view = functools.cache(self._build_follower_view)
        self.intern_layouts = functools.cache(self._build_layout_choices)
        self.get_stored_bytes = functools.cache(self._compute_stored_bytes)
        self.get_operand_layouts = functools.cache(self._compute_operand_layouts)

    def _build_follower_view(
        self, table: StrategyTable, required: LayoutChoices
    ) -> StrategyView | None:
        by_output = {layout: i for i, layout in enumerate(table.layouts[-1])}
        if len(by_output) < len(table.strategies) or not by_output.keys() >= set(required.distinct):
            return None
        return StrategyView(
            table, np.array([by_output[x] for x in required.distinct])[required.inverse]
        )

    def _build_layout_choices(self, layouts: tuple[Layout, ...]) -> LayoutChoices:
        index: dict[Layout, int] = {}
        inverse = np.array([index.setdefault(layout, len(index)) for layout in layouts])
        return LayoutChoices(tuple(index), inverse)

    def _compute_stored_bytes(self, tensor: TensorType, layouts: LayoutChoices) -> np.ndarray:
        nbytes = [self.network.compute_stored_bytes(tensor, layout) for layout in layouts.distinct]
        return np.array(nbytes, float)[layouts.inverse]

    def _compute_operand_layouts(self, view: StrategyView, operand: int) -> LayoutChoices:
        layouts = view.table.layouts[operand]
        return self.intern_layouts(tuple([layouts[i] for i in view.indices.tolist()]))
