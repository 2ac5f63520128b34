"""Estimates the largest serving batch that fits in memory."""

from collections.abc import Iterator

from ..frontends.roles import Role, assign_leaf_roles
from ..models.serving import Server
from ..passes.base import HEADROOM
from ..planner.joint.plan import JointPlan
from ..schedule.program import Buffer


def estimate_largest_batch(served: Server, joint: JointPlan) -> int:
    """Returns a lower bound, for the layout of `joint`.

    Assumes that all of decode's memory but the weights grows with the batch size, and that only
    the cache shrinks with it.
    """
    caches = list(list_role_buffers(served, joint, Role.CACHE))
    cache = sum(buffer.nbytes for buffer in caches) or 1
    weights = sum(buffer.nbytes for buffer in list_role_buffers(served, joint, Role.WEIGHTS))
    factors = []
    for name, plan in joint.items():
        available_bytes = plan.memory_limit - plan.peak_bytes
        scaling_bytes = (
            plan.peak_bytes - weights if name == "decode" and available_bytes > 0 else cache
        )
        factors.append(1 + available_bytes / scaling_bytes)
    shard_count = max(
        dim_shards
        for buffer in caches
        for size, dim_shards in zip(
            (1, *buffer.type.shape), (1, *buffer.layout.get_shard_counts(joint["decode"].matrix))
        )
        if size in (1, served.batch)
    )
    return max(int(served.batch * min(factors)) // shard_count * shard_count, 0)


def estimate_unreplicated_batch(served: Server, joint: JointPlan) -> int:
    """Returns the batch size that would fit if neither weights nor cache were replicated."""
    prefill, devices = joint["prefill"], joint["prefill"].cluster.devices
    weights, cache = (
        sum(buffer.type.nbytes for buffer in list_role_buffers(served, joint, role)) / devices
        for role in (Role.WEIGHTS, Role.CACHE)
    )
    scratch = prefill.peak_bytes - sum(x.nbytes for x in prefill.schedule.program.arguments)
    max_batch = int(
        (joint.memory_limit * (1 - HEADROOM) - weights - scratch) / (cache or 1) * served.batch
    )
    # Round down to a multiple of the largest possible shard count of the cache's batch dimension.
    rounded = (
        max_batch // shard_count * shard_count
        for shard_count in range(devices, 0, -1)
        if devices % shard_count == 0
    )
    return next((batch for batch in rounded if batch >= max_batch * (1 - HEADROOM)), 0)


def list_role_buffers(served: Server, joint: JointPlan, role: Role) -> Iterator[Buffer]:
    plan = joint["decode"]
    roles = assign_leaf_roles(plan.traced, served.decode.roles)
    return (x for x, leaf_role in zip(plan.schedule.program.arguments, roles) if leaf_role is role)
