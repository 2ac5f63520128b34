"""`shardplan.Plan`."""

from .._support.files import PathLike
from .scheduled_plan import ScheduledPlan


class Plan(ScheduledPlan):
    """How a function runs on a cluster, as returned by `shardplan.plan`.

    Times and sizes are estimates, per device and per call.

    Attributes:
        step_seconds: The simulated time of one call.
        compute_seconds, comm_seconds: The total time of kernels and of collectives, which overlap.
        peak_bytes, wire_bytes: The peak memory, and the bytes sent.
        microbatches, stages: The microbatch and pipeline stage counts.
        mesh, in_specs, out_specs, in_shardings, out_shardings: The argument and result placement.
        gap: The relative optimality gap of the search objective on the plan's mesh.
    """

    def save(self, path: PathLike) -> None:
        """Atomically writes a JSON file for `load_plan` and `parallelize(plan=...)`.

        Raises:
            ShardplanError: `path` cannot be written.
        """
        from .serialization.serializer import serialize_plan  # Its schemas are slow to import.

        serialize_plan(self).save(path)

    def _repr_html_(self) -> str:
        from .. import to_html  # `report` depends on the planner, so import it via the root.

        return to_html(self)
