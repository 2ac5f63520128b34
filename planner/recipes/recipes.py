"""Plans standard parallelization recipes by pinning factors on a fixed mesh."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...cluster import Cluster
from ...cluster.stages import list_stage_counts
from ...cost_model import CostModel
from ...errors import StrategyError
from ...frontends.roles import Role, Roles, assign_leaf_roles
from ...frontends.tracing import Traced
from ...graph import Graph, Node
from ...layouts import Axes, DeviceMatrix, Network
from ...ops_info.structural import BlockArgument
from ...passes.base import UNCHANGED
from ...passes.manager import PassManager
from ...passes.microbatching.selection import Microbatching
from ...passes.size_padding import SizePadding, to_padding_candidate
from ...passes.uneven_sizes import find_indivisible_sizes, find_pinned_padding
from ...schedule.sharding import Sharding
from ..driver.variants import VariantSearch
from ..pipelines.builder import PipelineBuilder
from ..pipelines.shape import PipelineShape
from ..pipelines.sizes import ModelSizes
from ..pipelines.space import PipelineSpace
from ..plan import Plan
from ..search_options import SearchOptions
from ..sharding.exposure import ALL_EXPOSED
from ..sharding.factor_pins import FactorPin
from ..sharding.formulation import EdgeTables
from ..sharding.mesh_search import NO_RESULT, MeshSearch, SearchResult
from ..sharding.meshes import build_grouped_mesh, split_into_groups
from ..sharding.space import SearchSpace
from ..solver import solve
from .dimensions import DimensionKind, Dimensions

# The fraction of memory for a stage's weights and gradients. The rest is for activations.
_WEIGHT_MEMORY_FRACTION = 0.4
# Above this many tasks per stage the bubble is under 3%, and more chunks only add transfers.
_MAX_TASKS_PER_STAGE = 32


@dataclass(frozen=True)
class Recipe:
    """Tensor parallelism over `tensor` adjacent devices, and data parallelism over the rest.

    `context` tensor-parallel groups shard each sequence, and count as data parallel for weights.
    `sharded_roles` are sharded instead of replicated over the data-parallel devices. In a
    `pipeline` this applies per stage, and each stage gathers its weights once per step.
    """

    sharded_roles: frozenset[Role] = frozenset()
    tensor: int = 1
    sequence: bool = False
    pipeline: PipelineShape | None = None
    context: int = 1

    def add_tensor_parallelism(self, degree: int, sequence: bool = True) -> "Recipe":
        """With `sequence`, the ops between matmuls are sharded along the sequence."""
        return replace(self, tensor=degree, sequence=sequence and degree > 1)

    def format_name(self, devices: int) -> str:
        if shape := self.pipeline:
            data = devices // self.tensor // self.context // shape.stages
            context = f" x context {self.context}" * (self.context > 1)
            return f"tensor {self.tensor}{context} x pipeline {shape.stages} x data {data}"
        data = ("data parallel", "ZeRO-1", "FSDP")[len(self.sharded_roles)]
        tensor = f"tensor{' and sequence' * self.sequence} parallel {self.tensor}"
        if self.tensor == 1:
            return data
        return tensor if self.tensor == devices else f"{data} x {tensor}"


AS_WRITTEN = SearchOptions("as-written", microbatches=1, stages=1)
DATA_PARALLEL = Recipe()
ZERO_1 = Recipe(frozenset({Role.OPTIMIZER}))
FSDP = Recipe(frozenset({Role.OPTIMIZER, Role.WEIGHTS}))


def make_tensor_parallel(degree: int, sequence: bool = False) -> Recipe:
    """Megatron-style tensor parallelism. Devices beyond `degree` are data parallel."""
    return DATA_PARALLEL.add_tensor_parallelism(degree, sequence)


class _RecipeMesh(NamedTuple):
    """A recipe's mesh, with its axes from outermost to innermost."""

    matrix: DeviceMatrix
    data: Axes
    context: Axes
    tensor: Axes

    @classmethod
    def from_recipe(cls, recipe: Recipe, cluster: Cluster) -> "_RecipeMesh":
        matrix, others, tensor = build_grouped_mesh(cluster, recipe.tensor)
        sizes = [matrix.sizes[axis] for axis in others]
        outer, inner = split_into_groups(sizes, recipe.context, recipe.tensor)
        matrix = DeviceMatrix((*outer, *inner, *(matrix.sizes[axis] for axis in tensor)) or (1,))
        first, second = len(outer), len(outer) + len(inner)
        return cls(matrix, matrix.axes[:first], matrix.axes[first:second], matrix.axes[second:])


class _NodeTraits(NamedTuple):
    """The properties that determine a node's pins."""

    factor_kinds: tuple[DimensionKind | None, ...]
    is_activation: bool
    is_matmul: bool
    state_role: Role | None  # For a block argument, the role of its value.
    is_like_weight: bool
    adds_partial_sums: bool
    is_in_loop: bool  # Whether a pipeline's microbatch loop runs the node or uses its value.


class _RecipeAnalysis:
    def __init__(self, space: SearchSpace, roles: list[Role | None]) -> None:
        self.space = space
        task_values = space.tasks.task_values if isinstance(space, PipelineSpace) else ()
        self._in_loop = {w.value for w in task_values if any(task.is_repeated for task in w.users)}
        self.dimensions = Dimensions(self.space.liveness, roles)
        factor_kinds = map(
            self.dimensions.classify_factors, filter(lambda n: n.op.is_matmul, space.kinds)
        )
        # A batch of size 1 has no dimension group, so the sequence identifies activations.
        has_rows = any(DimensionKind.BATCH in kinds for kinds in factor_kinds)
        self._activation_kind = DimensionKind.BATCH if has_rows else DimensionKind.SEQUENCE
        self.traits = {node: self._compute_traits(node) for node in self.space.kinds}

    def _compute_traits(self, node: Node) -> _NodeTraits:
        dimensions, value = self.dimensions, (*node.outputs, *node.inputs, None)[0]
        is_like_weight, state_role = bool(value and dimensions.is_like_weight(value)), None
        if value and isinstance(node.op, BlockArgument):
            state_role = dimensions.roles.get(value, Role.WEIGHTS if is_like_weight else None)
        sums = node.op.list_partial_groups(self.space.liveness.partial_inputs[node])
        adds_partial_sums = not isinstance(node.op, BlockArgument) and any(
            len(group) > 1 for group in sums
        )
        factor_kinds = dimensions.classify_factors(node)
        is_repeated = bool(self._in_loop) and self.space.liveness.runs[node] > 1
        is_matmul, is_in_loop = node.op.is_matmul, is_repeated or value in self._in_loop
        is_activation = self._activation_kind in factor_kinds and (
            self._activation_kind is DimensionKind.BATCH
            or is_matmul
            or not (state_role or is_like_weight)
        )
        return _NodeTraits(
            factor_kinds,
            is_activation,
            is_matmul,
            state_role,
            is_like_weight,
            adds_partial_sums,
            is_in_loop,
        )


class RecipePlanner:
    """Plans recipes for one traced function. `roles` has an entry per traced argument.

    Unless `options` pin them, recomputation and the microbatch count are searched per recipe.
    """

    def __init__(self, traced: Traced, roles: Roles, options: SearchOptions = AS_WRITTEN) -> None:
        self._traced, self._roles = traced, assign_leaf_roles(traced, roles)
        self._options = options
        self._get_analysis = functools.lru_cache(8)(self._analyze_graph)
        self._get_variants = functools.cache(
            lambda cluster, limit, options=options: VariantSearch(
                traced.graph, cluster, limit, options
            )
        )

    def plan_recipe(self, recipe: Recipe, cluster: Cluster, limit: float) -> Plan:
        """The plan may not fit. Raises StrategyError if `recipe` does not apply."""
        if not {Role.WEIGHTS, Role.BATCH} <= set(self._roles):
            raise StrategyError("it is not known which arguments are the weights and the batch")
        if recipe.sharded_roles and not recipe.sharded_roles & set(self._roles):
            raise StrategyError("the step has no optimizer state to shard")
        options = self._options
        if shape := recipe.pipeline:
            if shape.stages > 1 or shape.microbatches > 1:
                return self._plan_pipeline(recipe, shape, cluster, limit)
            options = replace(options, microbatches=1)
        variants, tables = (
            self._get_variants(cluster, limit, options),
            EdgeTables(
                Network(CostModel(cluster), _RecipeMesh.from_recipe(recipe, cluster).matrix)
            ),
        )

        def shard_variant(variant: PassManager, *_: object) -> SearchResult:
            variant = variant.advance_to(SizePadding)
            sizes = to_padding_candidate(_select_padding(variant.graph, recipe))
            try:
                analysis = self._get_analysis(
                    variant.apply(SizePadding, sizes).run_remaining_passes()
                )
                return SearchResult(self._solve_pinned(recipe, analysis, tables, limit), 0, 0)
            except StrategyError:
                if variant.graph.rewrites.microbatches == 1 or variants.pinned_count:
                    raise
                return NO_RESULT  # The devices do not divide a microbatch.

        plan = variants.find_best(shard_variant).plan
        plan = plan or shard_variant(variants.manager.apply(Microbatching, UNCHANGED)).plan
        assert plan
        plan.options = self._options
        return plan

    def _plan_pipeline(
        self, recipe: Recipe, shape: PipelineShape, cluster: Cluster, limit: float
    ) -> Plan:
        def shard_stages(space: PipelineSpace, stage: Cluster, _: bool) -> SearchResult:
            tables = EdgeTables(
                Network(CostModel(stage), _RecipeMesh.from_recipe(recipe, stage).matrix)
            )
            return SearchResult(
                self._solve_pinned(recipe, _RecipeAnalysis(space, self._roles), tables, limit), 0, 0
            )

        manager = self._get_variants(cluster, limit).manager
        if not manager.context.may_recompute:
            manager = manager.replace_context(argument_roles=self._roles)
        pipelines = PipelineBuilder(self._traced._replace(graph=manager.graph), manager)
        replica_count = max(cluster.devices // shape.stages // recipe.tensor, 1)
        plan = pipelines.plan_shape(
            shape, shard_stages, replica_count, lambda graph: _select_padding(graph, recipe)
        ).plan
        assert plan
        plan.options = self._options
        return plan

    def select_megatron_recipe(self, cluster: Cluster, limit: float, tensor: int) -> Recipe:
        """The recipe that Megatron's authors recommend, with a distributed optimizer.

        Uses the fewest stages that fit the weights, and one row per replica in each microbatch.
        """
        analysis = self._get_variants(cluster, limit).analysis
        sizes = ModelSizes.from_analysis(analysis)
        counts = list_stage_counts(cluster, min(sizes.layer_count, cluster.levels[0].size))
        if not counts:
            raise StrategyError("the model has no repeated layers to partition into stages")
        state_bytes = 3 * sizes.weight_bytes / tensor  # Includes the float32 gradient accumulators.
        stages = next(
            (n for n in counts if state_bytes / n < _WEIGHT_MEMORY_FRACTION * limit), counts[-1]
        )
        rows = max(sizes.batch_size * tensor * stages // cluster.devices, 1)
        count = self._options.microbatches or rows
        chunk_counts = (
            n for n in (8, 4, 2) if n * stages <= sizes.layer_count and count % stages == 0
        )
        chunks = next((n for n in chunk_counts if count * n <= _MAX_TASKS_PER_STAGE * stages), 1)
        shape = PipelineShape(stages, count, chunks, as_megatron=True)
        return replace(FSDP.add_tensor_parallelism(tensor), pipeline=shape)

    def _solve_pinned(
        self, recipe: Recipe, analysis: _RecipeAnalysis, tables: EdgeTables, limit: float
    ) -> Plan:
        network = tables.redistributor.network
        mesh = _RecipeMesh.from_recipe(recipe, network.cluster)
        matrix, sequence_shards = (
            mesh.matrix,
            recipe.context * (recipe.tensor if recipe.sequence else 1),
        )
        _check_divisible(analysis, DimensionKind.BATCH, matrix.count_devices(mesh.data))
        _check_divisible(analysis, DimensionKind.FEATURES, recipe.tensor)
        _check_divisible(analysis, DimensionKind.SEQUENCE, sequence_shards)

        get_pins = functools.cache(lambda traits: tuple(_iter_factor_pins(traits, recipe, mesh)))
        pin_kind = functools.cache(lambda kind, traits: kind._replace(factor_pins=get_pins(traits)))
        kinds = {n: pin_kind(kind, analysis.traits[n]) for n, kind in analysis.space.kinds.items()}
        space = analysis.space.replace_kinds(kinds)
        if not all(kind.list_strategies(matrix) for kind in set(space.kinds.values()) if kind.pins):
            raise StrategyError(f"the model's pins cannot be satisfied on the mesh {matrix}")
        search = MeshSearch(space, tables, limit)
        formulation = search.build_formulation(None, ALL_EXPOSED)
        sharding = formulation.decode_sharding(solve(formulation.problem).choices)
        _shard_residuals(sharding, analysis, network, keeps_weights=bool(recipe.pipeline))
        return search.build_plan(sharding, 0, may_use_rings=self._options != AS_WRITTEN)

    def _analyze_graph(self, graph: Graph) -> _RecipeAnalysis:
        return _RecipeAnalysis(SearchSpace(self._traced._replace(graph=graph)), self._roles)


def _select_padding(graph: Graph, recipe: Recipe) -> dict[int, int]:
    return find_indivisible_sizes(graph, recipe.tensor) | find_pinned_padding(graph)


def _check_divisible(analysis: _RecipeAnalysis, dim_kind: DimensionKind, shard_count: int) -> None:
    sizes = {
        size
        for node, traits in analysis.traits.items()
        if traits.is_matmul or dim_kind is DimensionKind.SEQUENCE
        for size, factor_kind in zip(node.op.structure.sizes, traits.factor_kinds)
        if factor_kind is dim_kind and (traits.is_matmul or size > 1)
    }
    if shard_count > 1 and not sizes:
        raise StrategyError(f"no matmul has {dim_kind} to shard")
    if indivisible := [size for size in sizes if size % shard_count]:
        raise StrategyError(f"{shard_count} devices do not divide {dim_kind} ({min(indivisible)})")


def _iter_factor_pins(
    traits: _NodeTraits, recipe: Recipe, mesh: _RecipeMesh
) -> Iterator[FactorPin]:
    """Nodes that are neither activations nor weight-shaped, such as masks, get no pins."""

    def find_factors(dim_kind: DimensionKind | None) -> tuple[int, ...]:
        return tuple(
            i for i, factor_kind in enumerate(traits.factor_kinds) if factor_kind is dim_kind
        )

    batch, features = (
        find_factors(DimensionKind.BATCH)[:1],
        find_factors(DimensionKind.FEATURES)[:1],
    )
    tensor, data = mesh.tensor, mesh.data + mesh.context
    if traits.is_activation:
        yield FactorPin(mesh.data, batch)
        if mesh.context:  # Ring attention may also shard the keys.
            yield FactorPin(mesh.context, find_factors(DimensionKind.SEQUENCE))
        sequence = find_factors(DimensionKind.SEQUENCE)[:1] if recipe.sequence else ()
        # Partial sums, such as the query, key and value gradients, are added before reduction.
        if features or not (sequence and traits.adds_partial_sums):
            yield FactorPin(tensor, features or sequence)
    elif traits.state_role or traits.is_like_weight:
        yield FactorPin(tensor, features)
        if traits.state_role in recipe.sharded_roles and not traits.is_in_loop:
            others = set(range(len(traits.factor_kinds))) - set(features if tensor else ())
            yield FactorPin(data, tuple(sorted(others)))
        elif traits.state_role or traits.is_in_loop or not recipe.sharded_roles:
            yield FactorPin(data, ())


def _shard_residuals(
    sharding: Sharding, analysis: _RecipeAnalysis, network: Network, keeps_weights: bool
) -> None:
    """Stores residuals sharded, since every recipe gathers them again in the backward pass."""
    liveness, roles = analysis.space.liveness, analysis.dimensions.roles
    weights = [liveness.uses[x] for x, role in roles.items() if role is Role.WEIGHTS]
    boundary = max((uses[0].time for uses in weights if uses), default=0)
    for value, storage_layout in sharding.storage_layouts.items():
        if keeps_weights and analysis.dimensions.is_like_weight(value):
            continue
        if (
            value.producer
            and liveness.definition_times[value] <= boundary < liveness.uses[value][-1].time
        ):
            output_layout = sharding.get_output_layout(value)
            if network.compute_stored_bytes(
                value.type, output_layout
            ) < network.compute_stored_bytes(value.type, storage_layout):
                sharding.storage_layouts[value] = output_layout
