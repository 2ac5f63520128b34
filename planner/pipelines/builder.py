"""Builds and simulates a pipeline of a given shape."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...cluster import Cluster
from ...cluster.stages import get_stage_cluster, list_stage_counts
from ...cost_model import CostModel
from ...errors import StrategyError
from ...frontends.tracing import Traced
from ...graph import ControlFlowNode, Graph
from ...passes.base import Candidate
from ...passes.manager import PassManager
from ...passes.microbatching.selection import Microbatching
from ...passes.pipeline.balance import Balance, BalanceConfig, DepthProfile, balance_chunks
from ...passes.pipeline.depths import Depths
from ...passes.pipeline.loop import FlattenedLoop
from ...passes.pipeline.partitioning import partition_into_tasks
from ...passes.size_padding import SizePadding, to_padding_candidate
from ..driver.memory_fitting import fit_recomputation
from ..sharding.mesh_search import NO_RESULT, SearchResult
from .shape import ChunkBoundaries, PipelineShape, find_unsupported_reason
from .space import PipelineSpace

# Shards a pipeline's tasks on one stage's devices. The flag is `can_shrink`, as in `Sharder`.
StageSharder = Callable[[PipelineSpace, Cluster, bool], SearchResult]
# The residuals' fraction of the memory left by weights. The rest is for the running task and sends.
_RESIDUAL_FRACTION = 0.85
# With more chunks in total, each would have only a few ops even in the deepest model.
MAX_CHUNKS = 256
# The simulator orders every pair of a microbatch and a chunk of a stage.
_MAX_MICROBATCH_CHUNK_PAIRS = 2**20

_logger = logging.getLogger(__name__)


class ChunkPartition(NamedTuple):
    """The op depths of a microbatched step, and their balanced partition into chunks."""

    depths: Depths
    balance: Balance


class PipelineBuilder:
    """Continues `manager`, which has run the passes that pipelines share with other plans."""

    def __init__(self, traced: Traced, manager: PassManager) -> None:
        self._traced, self._manager = traced, manager.replace_context(is_pipeline=True)
        self._cluster = cluster = manager.context.cluster
        self._get_profiles = functools.lru_cache(2)(
            functools.partial(compute_depth_profiles, cluster=cluster)
        )
        self._first_profiles: list[DepthProfile] = []

    def _split_batch(self, shape: PipelineShape) -> PassManager:
        return self._manager.apply(Microbatching, Candidate(shape.microbatches))

    def estimate_imbalance(self, shape: PipelineShape) -> float:
        """The `imbalance` of `rank_candidates`. All shapes reuse the first shape's profiles."""
        try:
            self._first_profiles = self._first_profiles or self._get_profiles(
                self._split_batch(shape).graph
            )
            balance = partition_chunks(self._first_profiles, self._cluster, shape).balance
        except StrategyError:
            return 1  # `plan_shape` reports the error.
        return balance.seconds / (balance.even_seconds or 1)

    @functools.cached_property
    def node_count(self) -> int:
        graph = self._manager.advance_to(Microbatching).graph
        return sum(len(block.ops) for block, _ in graph.body.walk_blocks())

    def plan_shape(
        self,
        shape: PipelineShape,
        shard: StageSharder,
        replica_count: int = 1,
        padding: Callable[[Graph], Mapping[int, int]] = lambda _: {},
        cutoff: float = math.inf,
        operand_bytes: float = 0,
    ) -> SearchResult:
        """The plan may not fit. Raises StrategyError if `shape` does not apply.

        `replica_count` estimates how many devices of a stage hold each weight during the loop.
        Returns no plan if the balanced stages' computation alone exceeds `cutoff` seconds.
        `operand_bytes` is as in `SchedulePolicy.compute_residual_budget`.
        """
        stage = validate_stage_cluster(self._traced, self._cluster, shape)
        microbatched, context = self._split_batch(shape), self._manager.context

        def shard_stages(variant: PassManager, _: float, can_shrink: bool) -> SearchResult:
            variant = variant.advance_to(SizePadding)
            sizes = to_padding_candidate(padding(variant.graph))
            profiles = self._get_profiles(variant.apply(SizePadding, sizes).run_remaining_passes())
            depths, balance = partition_chunks(profiles, self._cluster, shape)
            if balance.seconds > cutoff:
                return NO_RESULT
            _logger.info("Pipeline of %s, split at the depths %s", shape, balance.split_depths)
            space = build_pipeline_space(
                self._traced, self._cluster, shape, depths, balance.split_depths
            )
            return shard(space, stage, can_shrink)

        argument_bytes, loop_bytes = (
            n / self._cluster.devices for n in _compute_resident_bytes(microbatched.graph)
        )
        # The budget is for one microbatch, with every value evenly sharded.
        available = (
            context.memory_target - argument_bytes - loop_bytes * replica_count
        ) * _RESIDUAL_FRACTION
        budget = (
            argument_bytes
            + loop_bytes
            + shape.make_policy().compute_residual_budget(available, operand_bytes)
        )
        in_flight_count = shape.make_policy().get_max_in_flight(0) / shape.chunks
        return fit_recomputation(
            microbatched, shard_stages, budget, in_flight_count, shape.microbatches
        )


def validate_stage_cluster(traced: Traced, cluster: Cluster, shape: PipelineShape) -> Cluster:
    if unsupported_reason := find_unsupported_reason(traced):
        raise StrategyError(unsupported_reason)
    if shape.stages * shape.chunks > MAX_CHUNKS:
        raise StrategyError(f"a pipeline can have up to {MAX_CHUNKS} stages or chunks in all")
    if shape.microbatches * shape.stages * shape.chunks > _MAX_MICROBATCH_CHUNK_PAIRS:
        raise StrategyError(
            f"microbatches x stages x chunks = {shape.microbatches} x {shape.stages} x "
            f"{shape.chunks} exceeds the limit of {_MAX_MICROBATCH_CHUNK_PAIRS}"
        )
    if not (stage := get_stage_cluster(cluster, shape.stages)):
        counts = ", ".join(map(str, list_stage_counts(cluster, MAX_CHUNKS))) or "no"
        raise StrategyError(
            f"{cluster.devices} devices divide into {counts} stages of adjacent devices, "
            f"not {shape.stages}"
        )
    if shape.microbatches < 2:
        raise StrategyError("a pipeline needs at least 2 microbatches")
    if shape.chunks > 1 and shape.microbatches % shape.stages:
        raise StrategyError(
            f"interleaving needs a number of microbatches that the {shape.stages} stages divide, "
            f"not {shape.microbatches}"
        )
    return stage


def compute_depth_profiles(graph: Graph, cluster: Cluster) -> list[DepthProfile]:
    """Profiles `graph` as a training step and, if that is uncertain, also as forward-only."""
    loop = FlattenedLoop(graph, cluster)
    profile = DepthProfile(Depths(loop, has_backward=True))
    return (
        [profile]
        if profile.has_backward_pass
        else [DepthProfile(Depths(loop, has_backward=False)), profile]
    )


def partition_chunks(
    profiles: list[DepthProfile], cluster: Cluster, shape: PipelineShape
) -> ChunkPartition:
    devices = cluster.devices // shape.stages
    sends = (
        CostModel(cluster).estimate_stage_send(shape.stages, s, s + 1, 1)
        for s in range(shape.stages - 1)
    )
    config = BalanceConfig(
        shape.stages,
        shape.chunks,
        shape.microbatches,
        devices,
        max((cost.transfer_seconds for cost in sends), default=0) / devices,
        shape.defers_weights,
        shape.as_megatron,
    )
    max_chunks = max(len(profile.candidate_points) - 1 for profile in profiles)
    if max_chunks < (count := shape.stages * shape.chunks):
        raise StrategyError(
            f"the step's matmuls divide into at most {max_chunks} sequential chunks, not {count}"
        )
    usable = [profile for profile in profiles if len(profile.candidate_points) > count]
    partitions = [
        ChunkPartition(profile.depths, balance_chunks(profile, config)) for profile in usable
    ]
    return min(partitions, key=lambda partition: partition.balance.seconds)


def build_pipeline_space(
    traced: Traced,
    cluster: Cluster,
    shape: PipelineShape,
    depths: Depths,
    split_depths: tuple[int, ...],
) -> PipelineSpace:
    tasks = partition_into_tasks(
        depths, split_depths, shape.stages, shape.defers_weights, shape.as_megatron
    )
    return PipelineSpace(
        traced, tasks, cluster, shape, ChunkBoundaries(split_depths, depths.has_backward)
    )


def _compute_resident_bytes(microbatched: Graph) -> tuple[int, int]:
    """Returns the bytes of the arguments, and of other loop inputs (casts and accumulators)."""
    arguments = set(microbatched.body.arguments)
    loops = (op for op in microbatched.body.ops if isinstance(op, ControlFlowNode))
    loop_inputs = {slot.operand for loop in loops for slot in loop.inputs}
    return microbatched.argument_bytes, sum(x.type.nbytes for x in loop_inputs - arguments)
