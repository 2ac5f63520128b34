"""How a tensor is sharded over a device matrix, and redistribution between layouts."""

from .collectives import Array, DisjointGroup, Group
from .device_matrix import Axes, DeviceMatrix
from .layout import Layout, Shape, TensorMap, TensorType
from .network import Exchange, Network
from .pins import Pin
from .steps import LocalStepKind, Step

__all__ = [
    "Array",
    "Axes",
    "DeviceMatrix",
    "DisjointGroup",
    "Exchange",
    "Group",
    "Layout",
    "LocalStepKind",
    "Network",
    "Pin",
    "Shape",
    "Step",
    "TensorMap",
    "TensorType",
]
