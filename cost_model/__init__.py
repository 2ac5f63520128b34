"""Converts FLOP and byte counts into seconds. No other package applies a device's rates."""

from .collectives import CollectiveCost
from .matmul import MatmulShape
from .model import CostModel
from .work import ComputeUnit, Count, KernelWork, UnitKind, Work

__all__ = [
    "CollectiveCost",
    "ComputeUnit",
    "CostModel",
    "Count",
    "KernelWork",
    "MatmulShape",
    "UnitKind",
    "Work",
]
