"""Rebuilds the tasks of a saved pipeline."""

import warnings

from ...cluster import Cluster
from ...errors import ShardplanError, StrategyError
from ...frontends.fingerprint import compute_fingerprint
from ...frontends.tracing import Traced
from ...graph import Graph
from ...passes.pipeline.depths import Depths
from ...passes.pipeline.loop import FlattenedLoop
from ...schedule.pipeline.ordering import ScheduleKind
from ..pipelines.builder import (
    build_pipeline_space,
    compute_depth_profiles,
    partition_chunks,
    validate_stage_cluster,
)
from ..pipelines.shape import PipelineShape
from ..pipelines.space import PipelineSpace
from .compatibility import check_ops
from .saved_plan import SavedPlan
from .serializer import get_library_versions, list_result_names


def restore_pipeline(
    saved: SavedPlan, traced: Traced, graph: Graph, cluster: Cluster
) -> tuple[PipelineSpace, Cluster]:
    """Returns the search space and one stage's cluster. `graph` has the saved rewrites applied."""
    document, stored = saved.document, saved.document.pipeline
    assert stored
    kind = ScheduleKind(stored.schedule)
    shape = PipelineShape(
        stored.stages, saved.microbatches, stored.chunks, kind, stored.as_megatron
    )
    try:
        stage = validate_stage_cluster(traced, cluster, shape)
        space = None
        if (compute_fingerprint(traced.jaxpr), get_library_versions()) == (
            document.fingerprint,
            document.written_by,
        ):
            depths = Depths(FlattenedLoop(graph, saved.cluster), stored.has_backward)
            cuts, count = stored.cuts, shape.stages * shape.chunks
            if len(cuts) == count - 1 and sorted({*cuts, depths.end}) == [*cuts, depths.end]:
                space = build_pipeline_space(traced, cluster, shape, depths, cuts)
            elif saved.is_edited:
                raise ShardplanError(
                    f"{saved.source_name}: {count} chunks need {count - 1} increasing cuts below "
                    f"{depths.end}, not {list(cuts)}; restore the file"
                )
        if not space or (not saved.is_edited and _describe_move(saved, traced, space)):
            profiles = compute_depth_profiles(graph, saved.cluster)
            depths, (cuts, *_) = partition_chunks(profiles, saved.cluster, shape)
            space = build_pipeline_space(traced, cluster, shape, depths, cuts)
    except StrategyError as error:
        raise ShardplanError(
            f"{saved.source_name} is a pipeline, but {error}; plan again"
        ) from None
    check_ops(saved, traced, space.traced.graph)
    if move := _describe_move(saved, traced, space):
        if saved.is_edited:
            raise ShardplanError(f"{move}; plan again, and restore a checkpoint")
        warnings.warn(
            f"{move}. Arguments are moved to their new stages when the step is called. Save the "
            "plan again to keep this.",
            stacklevel=2,
        )
    return space, stage


def _describe_move(saved: SavedPlan, traced: Traced, space: PipelineSpace) -> str | None:
    """Names the first argument or result that `space` has on other stages than `saved` does."""
    names = [*traced.graph.argument_names, *list_result_names(traced)]
    partitioned_values = [*space.tasks.arguments, *space.tasks.results]
    placements = [*saved.arguments.placements, *saved.results.placements]
    for name, value, placement in zip(names, partitioned_values, placements):
        if value.placement != placement:
            return (
                f"{saved.source_name} has {name} on the stages {list(placement.stages)}, but its "
                f"cuts now put it on {list(value.placement.stages)}"
            )
    return None
