"""`shardplan.plan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._support.interrupts import resend_dropped_interrupts
from ..cluster import Cluster, ClusterLike, load_cluster, resolve_memory_limit
from ..frontends.signature import Function
from ..frontends.tracing import trace_function
from .driver.search import search_plan
from .placement import Devices, get_mesh_devices, resolve_cluster, validate_devices
from .plan import Plan
from .search_options import DEFAULT_OPTIONS, Recompute, SearchOptions
from .sharding.mesh_sweep import Progress


class PlanRequest(NamedTuple):
    """A function and the user's planning options."""

    function: Function
    cluster: Cluster | None = None
    memory_limit: float | str | None = None
    devices: Devices = None
    options: SearchOptions = DEFAULT_OPTIONS


class HasPlanRequest(ABC):
    """A function that carries its own planning options, such as a `Parallelized`."""

    @abstractmethod
    def build_request(self) -> PlanRequest: ...


def get_plan_request(fn: Callable[..., Any]) -> PlanRequest:
    return fn.build_request() if isinstance(fn, HasPlanRequest) else PlanRequest(Function(fn))


@resend_dropped_interrupts()
def plan(
    fn: Callable[..., Any],
    *args: Any,
    cluster: ClusterLike = None,
    memory_limit: float | str | None = None,
    devices: Sequence[Any] | None = None,
    recompute: Recompute | None = None,
    microbatches: int | None = None,
    stages: int | None = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Iterable[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
    progress: Progress | None = None,
) -> Plan:
    """Searches for a fast sharding of `fn(*args)` that fits in memory. Nothing is executed.

    Args:
        fn: The function. A parallelized one keeps the options that are not passed here.
        *args: Pytrees of arrays or `jax.ShapeDtypeStruct`s.
        cluster: As in `parallelize`. Its devices need not be available.
        memory_limit, devices, recompute, microbatches, stages, donate_argnums, donate_argnames,
            static_argnums, static_argnames, in_shardings, out_shardings: As in `parallelize`.
        progress: Called with a description of each search phase.

    Returns:
        The fastest `Plan` found.

    Raises:
        NoPlanFitsError: No plan was found within `memory_limit`.
        ShardplanError: An option is invalid, or a pin cannot be satisfied.

    >>> import jax
    >>> x = jax.ShapeDtypeStruct((8192, 8192), "float32")
    >>> plan(lambda x, w: x @ w, x, x, cluster="h100:8").wire_bytes
    0
    """
    request = get_plan_request(fn)
    function = _apply_overrides(
        request.function,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
    )
    options = _apply_overrides(
        request.options, recompute=recompute, microbatches=microbatches, stages=stages
    )
    if cluster is None and devices is None:
        loaded_cluster, selected_devices = request.cluster, request.devices
    else:
        loaded_cluster = None if cluster is None else load_cluster(cluster)
        selected_devices = validate_devices(devices)
    signature = function.split_call(args, {})[0]
    selected_devices = selected_devices or get_mesh_devices(signature.mesh, loaded_cluster)
    target_cluster = resolve_cluster(loaded_cluster, selected_devices, signature.mesh)
    if signature.mesh and signature.mesh.size != target_cluster.devices:
        signature = signature._replace(mesh=None)  # Sharded types apply only to their own mesh.
    limit = resolve_memory_limit(
        request.memory_limit if memory_limit is None else memory_limit, target_cluster
    )
    if progress:
        progress("Tracing")
    return search_plan(
        trace_function(function, signature), target_cluster, limit, options, progress
    ).set_devices(selected_devices)


def _apply_overrides[T: (Function, SearchOptions)](record: T, **overrides: Any) -> T:
    """None and an empty tuple are the defaults, which override nothing."""
    unset = {key for key, x in overrides.items() if x is None or (isinstance(x, tuple) and not x)}
    return replace(record, **{key: x for key, x in overrides.items() if key not in unset})
