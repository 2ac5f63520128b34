"""Collectives inside a user's `jax.shard_map`, which refer to the user's mesh axes by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...._support.lazy import jax, lax
from ....cluster import Collective
from ....layouts import Array, Axes, DeviceMatrix, Exchange
from ...base import OpInfo
from ...registry import primitive
from ...rule import Rule
from ...structural import Identity

AxesByName = Mapping[Any, Axes]  # User mesh axis name -> the plan's mesh axes that compose it.

# The variants of each primitive differ only in the result type that `check_vma` infers.
_PSUM_NAMES = "psum", "psum_invariant", "unreduced_psum"
_ALL_GATHER_NAMES = "all_gather", "all_gather_invariant", "all_gather_reduced"
_REDUCE_SCATTER_NAMES = "reduce_scatter", "unreduced_reduce_scatter"
_COLLECTIVE_KINDS = {
    **dict.fromkeys((*_PSUM_NAMES, "pmax", "pmin"), Collective.ALL_REDUCE),
    **dict.fromkeys(_ALL_GATHER_NAMES, Collective.ALL_GATHER),
    **dict.fromkeys(_REDUCE_SCATTER_NAMES, Collective.REDUCE_SCATTER),
    **dict.fromkeys(("all_to_all", "ragged_all_to_all"), Collective.ALL_TO_ALL),
    **dict.fromkeys(("ppermute", "pbroadcast"), Collective.PERMUTE),
}


@primitive(
    *"""pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast
    vary_unreduced_cast_p""".split()
)
@dataclass(eq=False)
class VarianceCast(Identity):
    """Changes only the varying axes that `check_vma` tracks; plans run without that check."""

    def __post_init__(self) -> None:
        self.apply = lambda x: x


@primitive(*_COLLECTIVE_KINDS, "axis_index")
class NamedCollective(OpInfo):
    """Has per-device operands. The enclosing manual region runs it and accounts for its cost."""

    def declare(self) -> Rule:
        return Rule([[None] * x.rank for x in self.inputs], [[None] * y.rank for y in self.outputs])

    @property
    def _axis_param_name(self) -> str:
        return "axes" if "axes" in self.params else "axis_name"

    def _get_plan_axes(self, axes: AxesByName) -> Axes:
        names = self.params[self._axis_param_name]
        return tuple(
            a for name in (names if isinstance(names, tuple) else [names]) for a in axes[name]
        )

    def list_exchanges_along(self, axes: AxesByName) -> list[Exchange]:
        if self.name not in _COLLECTIVE_KINDS:
            return []
        return [
            Exchange(_COLLECTIVE_KINDS[self.name], self._get_plan_axes(axes), self.inputs[0].nbytes)
        ]

    def run_collective(self, matrix: DeviceMatrix, axes: AxesByName, *inputs: Array) -> Any:
        if names := matrix.get_axis_names(self._get_plan_axes(axes)):
            return self._bind_axis_names(names)(*inputs)
        # The plan's mesh has no axis for a single-device group, so a size-1 `vmap` provides one.
        run_on_unit_axis = jax.vmap(self._bind_axis_names(("unit",)), axis_name="unit", axis_size=1)
        return jax.tree.map(
            lambda y: y[0], run_on_unit_axis(*(lax.expand_dims(x, [0]) for x in inputs))
        )

    def _bind_axis_names(self, names: tuple[str, ...]) -> Callable[..., Any]:
        params = self.params
        options = {key: params[key] for key in ("axis_index_groups", "tiled") if key in params}
        if self.name == "axis_index":
            return lambda: lax.axis_index(names)
        if self.name in _PSUM_NAMES:
            return lambda x: lax.psum(x, names, **options)
        if self.name in _ALL_GATHER_NAMES:
            return lambda x: lax.all_gather(
                x, names, axis=params["all_gather_dimension"], **options
            )
        if self.name in _REDUCE_SCATTER_NAMES:
            dim = params["scatter_dimension"]
            return lambda x: lax.psum_scatter(x, names, scatter_dimension=dim, **options)
        return lambda *inputs: self.apply(*inputs, **{self._axis_param_name: names})
