"""The interface of a pass, and the context that all passes of one search share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..cluster import Cluster
from ..frontends.roles import Role
from ..graph.ir import Graph, Rewrites
from .remat.choice import RecomputationSearch

# The fraction of the memory limit that a plan aims to leave free for the compiler.
HEADROOM = 0.05
# The fraction of the step time that justifies a more complex plan.
NOTABLE_GAIN = 0.01
# The weights that are assumed to be gathered at the same time.
_GATHERED_WEIGHT_COUNT = 3


class Candidate(NamedTuple):
    """A decision of a pass, and the seconds that it is estimated to add to the step, if known.

    The decision None leaves the graph unchanged.
    """

    decision: Hashable
    seconds: float | None = None


UNCHANGED = Candidate(None)


class StoredDecisions(NamedTuple):
    """What a plan file records. Its op positions are valid only if `is_same_graph`."""

    rewrites: Rewrites
    padding: tuple[tuple[int, int], ...]
    is_same_graph: bool


@dataclass(frozen=True)
class PassContext:
    """`memory_limit` is in bytes per device. `argument_roles` is set only by recipes."""

    cluster: Cluster
    memory_limit: float
    may_recompute: bool
    is_pipeline: bool = False
    argument_roles: Sequence[Role | None] = ()
    _analyses: dict[Graph, RecomputationSearch] = field(default_factory=dict)

    @property
    def memory_target(self) -> float:
        return self.memory_limit * (1 - HEADROOM)

    def analyze_memory(self, graph: Graph) -> RecomputationSearch:
        """The cached estimates of peak memory and of recomputation time for `graph`."""
        if graph not in self._analyses:
            self._analyses[graph] = RecomputationSearch(graph, self.cluster)
        return self._analyses[graph]

    def compute_budget(self, graph: Graph) -> float:
        """The bytes per device for evenly sharded values, after reserving gathered weights."""
        gathered_bytes = _GATHERED_WEIGHT_COUNT * self.analyze_memory(graph).max_weight_bytes
        reserved_bytes = min(gathered_bytes, self.memory_limit / 10) * (self.cluster.devices > 1)
        return self.memory_target - reserved_bytes

    def has_ample_memory(self, graph: Graph) -> bool:
        """Whether the fastest variant of `graph` is estimated to fit."""
        analysis = self.analyze_memory(graph)
        fastest = analysis.fastest if self.may_recompute else analysis.unchanged
        return fastest.peak_bytes <= self.compute_budget(graph) * (1 - HEADROOM)

    def compute_argument_bytes(self, graph: Graph) -> float:
        """Per device, if evenly sharded. No pass reduces them."""
        return graph.argument_bytes / self.cluster.devices


class Pass:
    """A rewrite that preserves the function's results. `manager.PASSES` lists all of them.

    A pass that always applies overrides only `apply_decision`.
    """

    def __init__(self, context: PassContext) -> None:
        self.context = context

    def list_candidates(self, graph: Graph) -> Sequence[Candidate]:
        """The decisions for `graph`, best first. The first applies unless a caller names one."""
        return [Candidate(True), UNCHANGED]

    def apply_decision(self, graph: Graph, decision: Any) -> Graph:
        """Returns the rewritten graph, or `graph` if nothing matches. `graph` is not modified.

        `decision` is never None. Raises StrategyError, with the reason, if it cannot be applied.
        """
        raise NotImplementedError

    def restore_decision(self, graph: Graph, stored: StoredDecisions) -> Hashable:
        """The decision of a saved plan. By default it is not stored, and is selected again."""
        return self.list_candidates(graph)[0].decision if stored.rewrites.simplified else None
