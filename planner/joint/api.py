"""`shardplan.plan_together`."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ..._support.interrupts import resend_dropped_interrupts
from ...cluster import Cluster, ClusterLike, load_cluster, resolve_memory_limit
from ...errors import ShardplanError, create_unknown_name_error
from ...frontends.nnx_objects import list_nnx_objects
from ...frontends.signature import Function, Signature
from ...frontends.tracing import Traced, trace_function
from ..api import get_plan_request
from ..placement import Devices, get_mesh_devices, resolve_cluster, validate_devices
from ..search_options import SearchOptions
from ..sharding.mesh_sweep import Progress
from .plan import JointPlan
from .search import search_joint_plan
from .shared_arguments import find_shared_arguments

Functions = Mapping[str, tuple[Callable[..., Any], Sequence[Any]]]


class Call(NamedTuple):
    """A function with its traced arguments, and its weight in the total time."""

    function: Function
    signature: Signature
    arguments: tuple[Any, ...]
    count: float
    options: SearchOptions

    @classmethod
    def from_function(
        cls, function: Function, args: Sequence[Any], count: float, options: SearchOptions
    ) -> "Call":
        signature, traced = function.split_call(args, {})
        # With NNX objects, traced arguments are copies, so sharing is detected on the originals.
        arguments = (
            x if list_nnx_objects(x) else args[int(key)] for key, x in zip(signature.keys, traced)
        )
        return cls(function, signature, tuple(arguments), count, options)


@resend_dropped_interrupts()
def plan_together(
    functions: Functions,
    cluster: ClusterLike = None,
    memory_limit: float | str | None = None,
    *,
    calls: Mapping[str, float] | None = None,
    devices: Sequence[Any] | None = None,
    progress: Progress | None = None,
) -> JointPlan:
    """Plans several functions with one layout for their shared arguments. Nothing is executed.

    Args:
        functions: Maps a name to `(fn, args)`. Arguments are shared if they are the same object.
        cluster, memory_limit, devices, progress: As in `plan`.
        calls: Maps a name to its call count, which weights its time. Each defaults to 1.

    Returns:
        The `JointPlan` with the lowest total time found.

    Raises:
        NoPlanFitsError: No joint plan was found within `memory_limit`.
        ShardplanError: An option is invalid, no argument is shared, or pins conflict.

    >>> import jax
    >>> w, x = (jax.ShapeDtypeStruct((rows, 8192), "bfloat16") for rows in (8192, 8))
    >>> up, down = (lambda w, x: x @ w), (lambda w, x: x @ w.T)
    >>> plans = plan_together({"up": (up, (w, x)), "down": (down, (w, x))}, "h100:8")
    >>> plans["up"].in_specs == plans["down"].in_specs
    True
    """
    parsed_calls = parse_calls(functions, calls)
    target_cluster, selected_devices = resolve_hardware(parsed_calls, cluster, devices)
    return plan_calls(
        parsed_calls, target_cluster, resolve_memory_limit(memory_limit, target_cluster), progress
    ).set_devices(selected_devices)


def parse_calls(functions: Functions, calls: Mapping[str, float] | None) -> dict[str, Call]:
    example = '{"decode": (decode, (params, cache, tokens)), ...}'
    if not isinstance(functions, Mapping) or not functions:
        raise ShardplanError(f"give the functions by name, with their arguments, as in {example}")
    if not isinstance(calls, Mapping | None):
        raise ShardplanError(
            f'calls is {calls!r:.80}; give counts by name, as in {{"decode": 256}}'
        )
    for name, count in (calls := calls or {}).items():
        if name not in functions:
            raise create_unknown_name_error("function in `calls`", str(name), map(str, functions))
        if not isinstance(count, Real) or not 0 < float(count) < math.inf:
            raise ShardplanError(f"calls[{name!r}] is {count!r}; give a number above 0")
    parsed_calls = {}
    for name, entry in functions.items():
        match entry:
            case (fn, tuple() | list() as args) if callable(fn):
                request = get_plan_request(fn)
                parsed_calls[name] = Call.from_function(
                    request.function, args, float(calls.get(name, 1)), request.options
                )
            case _:
                raise ShardplanError(
                    f"{name!r} must be a function and a tuple of its arguments, as in {example}"
                )
    return parsed_calls


def resolve_hardware(
    calls: Mapping[str, Call], cluster: ClusterLike, devices: Sequence[Any] | None
) -> tuple[Cluster, Devices]:
    loaded_cluster = None if cluster is None else load_cluster(cluster)
    mesh = next((call.signature.mesh for call in calls.values() if call.signature.mesh), None)
    selected_devices = validate_devices(devices) or get_mesh_devices(mesh, loaded_cluster)
    target_cluster = resolve_cluster(loaded_cluster, selected_devices, mesh)
    if mesh and mesh.size != target_cluster.devices:
        raise ShardplanError(
            f"the caller's mesh has {mesh.size} devices, but the cluster {target_cluster.name} has "
            f"{target_cluster.devices}; make them agree, or leave the cluster out"
        )
    return target_cluster, selected_devices


def plan_calls(
    calls: Mapping[str, Call], cluster: Cluster, limit: float, progress: Progress | None = None
) -> JointPlan:
    traces: dict[str, Traced] = {}
    for name, call in calls.items():
        if progress:
            progress(f"Tracing {name}")
        traces[name] = trace_function(call.function, call.signature)
    sharing = find_shared_arguments({name: call.arguments for name, call in calls.items()}, traces)
    if len(calls) > 1 and not any(map(sharing.find_shared_indices, calls)):
        raise ShardplanError(
            f"{' and '.join(map(str, calls))} share no argument; pass the same object to each, "
            "or plan them separately"
        )
    counts = {name: call.count for name, call in calls.items()}
    options = {name: call.options for name, call in calls.items()}
    return search_joint_plan(traces, counts, sharing, cluster, limit, options, progress)
