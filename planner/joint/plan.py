"""The plans of several functions that share a layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from jax.sharding import Mesh

from ...cluster import format_bytes, format_seconds
from ..placement import Devices
from ..plan import Plan
from .shared_arguments import SharedArguments


@dataclass(eq=False, repr=False)
class JointPlan(Mapping[str, Plan]):
    """Maps each function's name to its `Plan`, as returned by `plan_together`.

    All plans use one mesh. `calls` holds the call counts, and `peak_bytes` is the per-device
    maximum over the functions, including the other functions' arguments.
    """

    plans: Mapping[str, Plan]
    calls: Mapping[str, float]
    sharing: SharedArguments
    memory_limit: float
    search_seconds: float = 0

    def __getitem__(self, name: str) -> Plan:
        return self.plans[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.plans)

    def __len__(self) -> int:
        return len(self.plans)

    @property
    def total_seconds(self) -> float:
        """The time of all calls, which the search minimizes."""
        return sum(plan.step_seconds * self.calls[name] for name, plan in self.items())

    def get_other_bytes(self, name: str) -> int:
        """Returns the bytes that the other functions' arguments occupy while `name` runs."""
        return round(self.memory_limit - self[name].memory_limit)

    @property
    def peak_bytes(self) -> int:
        return max(plan.peak_bytes + self.get_other_bytes(name) for name, plan in self.items())

    @property
    def fits(self) -> bool:
        return all(plan.fits for plan in self.values())

    def set_devices(self, devices: Devices) -> Self:
        """Sets the devices of every plan. A pinned mesh determines the order for all plans."""
        for plan in self.values():
            if any(isinstance(mesh, Mesh) for mesh in plan.pinned_meshes):
                devices = tuple(plan.set_devices(devices).mesh.devices.flat)
        for plan in self.values():
            plan.set_devices(devices)
        return self

    def __repr__(self) -> str:
        steps = ", ".join(
            f"{self.calls[name]:g} x {name} {format_seconds(plan.step_seconds)}"
            for name, plan in self.items()
        )
        mesh = next(iter(self.values())).matrix
        return f"JointPlan(mesh {mesh}; {steps}; peak {format_bytes(self.peak_bytes)})"
