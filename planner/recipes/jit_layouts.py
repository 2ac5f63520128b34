"""Candidate argument layouts for running a function under plain `jax.jit`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ...errors import StrategyError
from ...frontends.roles import Role, Roles, assign_leaf_roles
from ...graph import Value
from ...graph.analysis.liveness import Liveness
from ...layouts import Axes, DeviceMatrix
from ..plan import Plan
from ..sharding.meshes import build_grouped_mesh
from .dimensions import DimensionKind, Dimensions
from .partition_rules import Dims, PartitionRules, build_partition_rules, list_leaf_paths
from .recipes import DATA_PARALLEL, FSDP, ZERO_1, Recipe

PLAN_LAYOUTS = "the plan's layouts"
# Vectors with fewer elements, such as a norm's scale, stay replicated and get no rule.
_SMALL_VECTOR = 2**17


def list_candidate_rules(plan: Plan, roles: Roles) -> dict[str, PartitionRules]:
    """Returns the distinct rules of `plan` and of the standard recipes whose arguments fit."""
    arguments, rules_by_name = _ArgumentLayouts(plan, roles), {}
    for name, matrix, layouts in arguments.iter_candidates():
        argument_bytes = sum(
            x.type.nbytes / math.prod(map(matrix.count_devices, dims))
            for x, dims in zip(arguments.values, layouts)
        )
        rules = build_partition_rules(matrix, arguments.paths, layouts, arguments.roles)
        if rules not in rules_by_name.values() and (
            argument_bytes <= plan.memory_limit or not rules_by_name
        ):
            rules_by_name[name] = rules
    return rules_by_name


class _ArgumentLayouts:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        graph = plan.traced.graph.original or plan.traced.graph
        self._plan, self.values = plan, graph.body.arguments
        self.paths, self.roles = list_leaf_paths(plan.traced), assign_leaf_roles(plan.traced, roles)
        self._dimensions = Dimensions(Liveness(graph), self.roles)

    def iter_candidates(self) -> Iterator[tuple[str, DeviceMatrix, list[Dims]]]:
        plan, cluster = self._plan, self._plan.cluster
        if plan.stages == 1:
            yield PLAN_LAYOUTS, plan.matrix, self._compute_plan_layouts()
        is_training, node_size = Role.OPTIMIZER in self.roles, cluster.levels[-1].size
        recipes = [FSDP, DATA_PARALLEL, *[ZERO_1] * is_training]
        recipes += [
            (FSDP if is_training else DATA_PARALLEL).add_tensor_parallelism(n, False)
            for n in (2, node_size)
        ]
        for recipe in recipes:
            try:
                matrix, data, tensor = build_grouped_mesh(cluster, recipe.tensor)
            except StrategyError:
                continue
            name = recipe.format_name(cluster.devices)
            yield name, matrix, self._compute_recipe_layouts(recipe, matrix, data, data, tensor)
            if recipe == FSDP:
                leading_dims = [
                    _assign_axes(x.type.shape, matrix, {} if _is_small(x, role) else {0: data})
                    for x, role in zip(self.values, self.roles)
                ]
                yield "FSDP along first dimensions", matrix, leading_dims
                inner = data[-1:]
                yield (
                    "FSDP inside a node",
                    matrix,
                    self._compute_recipe_layouts(recipe, matrix, data, inner, ()),
                )

    def _compute_plan_layouts(self) -> list[Dims]:
        """Equal layers get their most common layout. The batch is sharded as in the matmuls.

        A plan may replicate token ids because slicing is free, but XLA would not slice them.
        """
        plan, votes = self._plan, defaultdict(Counter)
        dimensions = Dimensions(Liveness(plan.graph), self.roles)
        batch_seconds: dict[Axes, float] = defaultdict(float)
        for kernel, runs in plan.schedule.iter_kernels():
            if kernel.node.op.is_matmul:
                for dim_kind, axes in zip(
                    dimensions.classify_factors(kernel.node), kernel.shard.strategy.axes
                ):
                    batch_seconds[axes] += kernel.seconds * runs * (dim_kind is DimensionKind.BATCH)
        data = max(
            filter(batch_seconds.get, batch_seconds),
            key=batch_seconds.__getitem__,
            default=plan.matrix.axes,
        )
        kinds = [
            (x.type, *(part.rstrip("0123456789") for part in path))
            for x, path in zip(self.values, self.paths)
        ]
        for kind, layout in zip(kinds, plan.arguments.layouts):
            votes[kind][layout.dims] += 1
        return [
            _assign_axes(x.type.shape, plan.matrix, {0: data})
            if role is Role.BATCH
            else ()
            if _is_small(x, role)
            else votes[kind].most_common(1)[0][0]
            for x, role, kind in zip(self.values, self.roles, kinds)
        ]

    def _compute_recipe_layouts(
        self, recipe: Recipe, matrix: DeviceMatrix, data: Axes, state_axes: Axes, tensor: Axes
    ) -> list[Dims]:
        """Shards state over `state_axes`, along a weight's input dimension if it is divisible.

        XLA would propagate a sharded output dimension to the activations, unsharding the batch.
        """
        layouts = []
        for value, role in zip(self.values, self.roles):
            shape, dim_kinds = value.type.shape, self._dimensions.classify_dims(value)
            requested_axes: dict[int, Axes] = {}
            if DimensionKind.FEATURES in dim_kinds:
                requested_axes[dim_kinds.index(DimensionKind.FEATURES)] = tensor
            if role is Role.BATCH or DimensionKind.BATCH in dim_kinds:
                requested_axes[
                    dim_kinds.index(DimensionKind.BATCH) if DimensionKind.BATCH in dim_kinds else 0
                ] = data
            elif role in recipe.sharded_roles and not _is_small(value, role):
                shard_count, input_dim = matrix.count_devices(state_axes + tensor), len(shape) - 2
                dim = max(
                    range(len(shape)),
                    key=lambda d: (shape[d] % shard_count == 0, d == input_dim, shape[d]),
                )
                requested_axes[dim] = requested_axes.get(dim, ()) + state_axes
            layouts.append(_assign_axes(shape, matrix, requested_axes))
        return layouts


def _is_small(value: Value, role: Role | None) -> bool:
    return role is not Role.BATCH and value.type.rank < 2 and value.type.size < _SMALL_VECTOR


def _assign_axes(
    shape: Sequence[int], matrix: DeviceMatrix, requested_axes: dict[int, Axes]
) -> Dims:
    """Shards each dimension over the longest prefix of its `requested_axes` that divides it."""
    dims = []
    for dim, size in enumerate(shape):
        axes = requested_axes.get(dim, ())
        while size % matrix.count_devices(axes):
            axes = axes[:-1]
        dims.append(axes)
    return tuple(dims)
