"""The shape of a pipeline, and the check that a function supports pipelining."""

from typing import NamedTuple

import jax

from ...frontends.tracing import Traced
from ...schedule.pipeline.ordering import ScheduleKind, SchedulePolicy


class PipelineShape(NamedTuple):
    """Each stage runs `chunks` model chunks, interleaved with a stride of `stages`.

    `as_megatron` gives all chunks equal layer counts, excluding the embedding and the head, stores
    each layer's weights on its stage, and minimizes the number of microbatches in flight.
    """

    stages: int
    microbatches: int
    chunks: int = 1
    kind: ScheduleKind = ScheduleKind.ONE_F_ONE_B
    as_megatron: bool = False

    def make_policy(self, run_ahead: float = 1) -> SchedulePolicy:
        return SchedulePolicy(self.stages, self.chunks, self.microbatches, self.kind, run_ahead)

    @property
    def defers_weights(self) -> bool:
        return self.kind is ScheduleKind.ZERO_BUBBLE

    def __str__(self) -> str:
        chunks = f" of {self.chunks} chunks" * (self.chunks > 1)
        return f"{self.stages} stages{chunks}, {self.microbatches} microbatches, {self.kind}"


class ChunkBoundaries(NamedTuple):
    """The depths at which chunks begin. Valid only for the same graph and `has_backward`."""

    depths: tuple[int, ...]
    has_backward: bool


def find_unsupported_reason(traced: Traced) -> str | None:
    graph = traced.graph.original or traced.graph
    boundary_values = [*graph.body.arguments, *(slot.operand for slot in graph.body.results)]
    nodes = graph.body.list_nodes()
    boundary_nodes = [
        slot.node for slot in (*(x.producer for x in boundary_values), *graph.body.results) if slot
    ]
    if (
        traced.typed_shardings
        or graph.meshes
        or any(node.pins for node in (*nodes, *boundary_nodes))
    ):
        return "the function pins shardings, which span all of the devices"
    if any(
        x.type.on_host for x in (*boundary_values, *(y for node in nodes for y in node.outputs))
    ):
        return "the function keeps arrays in host memory"
    if any(x.type.dtype == jax.dtypes.float0 for x in boundary_values):
        return "the function accepts or returns the gradient of an integer"
    return None
