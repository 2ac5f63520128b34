"""`shardplan.parallelize_together`: several functions that share sharded arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from .._support.interrupts import resend_dropped_interrupts
from ..cluster import ClusterLike
from ..frontends.explicit_sharding import AnyMesh
from ..frontends.signature import Function
from ..frontends.staging import broadcast_shardings
from ..frontends.tracing import Traced
from ..planner.joint.api import Call, Functions, parse_calls, plan_calls, resolve_hardware
from ..planner.joint.plan import JointPlan
from ..planner.plan import Plan
from .jobs.consensus import agree_on_plan
from .parallelized import Parallelized
from .plan_source import PlanSource, get_usable_limit


class Together(dict[str, Parallelized]):
    """The parallelized functions by name. `plan` is their joint plan."""

    def __init__(self, calls: Mapping[str, Call], plan: JointPlan) -> None:
        self.plan = plan
        for name, call in calls.items():
            function_plan = plan[name]
            source_args = (
                function_plan.cluster,
                function_plan.memory_limit,
                None,
                tuple(function_plan.mesh.devices.flat),
            )
            options = replace(call.options, stages=1)
            self[name] = Parallelized(
                _pin_shared(call, plan, name), PlanSource(*source_args, options)
            )
            self[name].set_plan_source(
                call.signature, _JointPlanSource(function_plan, *source_args, options)
            )


class _JointPlanSource(PlanSource):
    """Starts from the joint plan. If it must be searched again, pins keep the shared layouts."""

    def __init__(self, plan: Plan, *args: Any) -> None:
        super().__init__(*args)
        self._plan = plan

    def get_initial_plan(
        self, traced: Callable[[], Traced], mesh: AnyMesh | None, is_inside: bool = False
    ) -> Plan:
        return self._plan


def _pin_shared(call: Call, joint: JointPlan, name: str) -> Function:
    """Pins the shared arguments and results, so that plans for other shapes keep their layouts."""
    plan, staged = joint[name], joint[name].traced.staged

    def merge_pins(planned: Any, shared: set[int], user_pins: Any, option: str) -> Any:
        leaves, tree = jax.tree.flatten(planned)
        user_leaves = broadcast_shardings(user_pins, tree, option)
        pinned = tree.unflatten(leaves[i] if i in shared else x for i, x in enumerate(user_leaves))
        return pinned if shared else user_pins

    in_shardings = merge_pins(
        plan.in_shardings,
        joint.sharing.find_shared_indices(name),
        call.function.in_shardings,
        "in_shardings",
    )
    shared_results = {leaf.leaf_index for leaf in joint.sharing.forwarded if leaf.function == name}
    out_shardings = merge_pins(
        plan.out_shardings, shared_results, staged.out_shardings, "out_shardings"
    )
    has_updates = staged.updates and staged.out_shardings is not call.function.out_shardings
    return replace(
        call.function,
        in_shardings=in_shardings,
        out_shardings=out_shardings[0] if has_updates else out_shardings,
    )


@resend_dropped_interrupts()
def parallelize_together(
    functions: Functions,
    cluster: ClusterLike = None,
    memory_limit: float | str | None = None,
    *,
    calls: Mapping[str, float] | None = None,
    devices: Sequence[Any] | None = None,
) -> Together:
    """Parallelizes several functions, with one layout for the arguments that they share.

    Args:
        functions: Maps each name to a function and its arguments, which may be shapes. An argument
            is shared if another function gets the same object, or a pytree that contains it. A
            function wrapped in `parallelize` keeps its static, donated and pinned arguments.
        cluster, devices: As for `parallelize`.
        memory_limit: As for `parallelize`. It includes the arguments of all the functions.
        calls: Maps names to call counts, by default 1. The search minimizes the total time.

    Returns:
        A dict of the parallelized functions by name. Its `plan` attribute is the `JointPlan`.

    Raises:
        NoPlanFitsError: No joint plan fits in the memory limit.
        ShardplanError: `functions`, `calls` or another option is invalid.

    >>> import jax.numpy as jnp
    >>> w, x = jnp.ones((64, 64)), jnp.ones((8, 64))
    >>> up, down = (lambda w, x: x @ w), (lambda w, x: x @ w.T)
    >>> both = parallelize_together({"up": (up, (w, x)), "down": (down, (w, x))})
    >>> w = jax.device_put(w, both.plan["up"].in_shardings[0])
    >>> float(both["down"](w, both["up"](w, x))[0, 0])
    4096.0
    """
    parsed_calls = parse_calls(functions, calls)
    hardware, selected_devices = resolve_hardware(parsed_calls, cluster, devices)
    joint = plan_calls(
        parsed_calls, hardware, get_usable_limit(memory_limit, hardware, selected_devices)
    )
    joint.plans = {name: _synchronize_plan(plan) for name, plan in joint.items()}
    return Together(parsed_calls, joint.set_devices(selected_devices))


def _synchronize_plan(plan: Plan) -> Plan:
    original = plan.traced._replace(graph=plan.graph.original or plan.graph)
    return agree_on_plan(lambda: plan, lambda: original, dict)
