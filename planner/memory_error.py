"""The error message for a memory limit that no plan meets."""

from ..cluster import format_bytes
from ..cluster.memory import suggest_higher_limit
from .peak_usage import list_peak_usage
from .plan import Plan


def format_memory_error(
    plan: Plan, unsupported_reason: str | None = None, other_bytes: int = 0
) -> str:
    """`unsupported_reason` is why microbatching does not apply.

    `plan.memory_limit` excludes `other_bytes`, the arguments of a joint plan's other functions.
    """
    limit, peak = plan.memory_limit + other_bytes, plan.peak_bytes + other_bytes
    lines = [
        f"no plan fits in {format_bytes(limit)} per device on {plan.cluster.devices} "
        f"devices; the smallest found needs {format_bytes(peak)}. At its peak:"
    ]
    lines += [f"  {format_bytes(n):>8}  {label}" for label, n in list_peak_usage(plan, other_bytes)]
    if other_bytes:
        lines.append(f"The other functions' arguments take {format_bytes(other_bytes)} of it.")
    argument_bytes = sum(buffer.nbytes for buffer in plan.schedule.program.arguments)
    remedies = [f"raise the limit to {format_bytes(peak * 1.01)}", "use more devices"]
    if set(plan.graph.state) - plan.graph.donated:
        remedies.append("donate the state with donate_argnums")
    if argument_bytes < plan.memory_limit:
        if plan.options.recompute != "auto":
            remedies.append("leave recomputation to the planner, with recompute='auto'")
        if plan.options.microbatches:
            remedies.append("leave the number of microbatches to the planner")
        elif plan.microbatches == 1:
            remedies.append("use a smaller batch")
            if unsupported_reason:
                lines.append(f"It cannot run in microbatches: {unsupported_reason}.")
    else:
        lines.append(f"The arguments alone take {format_bytes(argument_bytes)}.")
    lines.append(f"What would help: {'; '.join(remedies)}.")
    return "\n".join([*lines, suggest_higher_limit(limit, plan.cluster)]).rstrip()
