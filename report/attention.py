"""Reports the kernel of each attention op, or why it is not fused."""

from typing import Any

from ..cluster import Device
from ..ops_info import Shard
from ..ops_info.families.nn.attention import Attention
from ..ops_info.families.nn.attention_cudnn import CudnnAttention
from ..ops_info.implementations.cudnn_attention import CudnnFlashAttention
from ..planner.plan import Plan


def summarize_attention(plan: Plan) -> list[dict[str, Any]]:
    """Returns a row per source line and kernel. `reason` says why cuDNN or fusion is not used."""
    rows: list[tuple[str, str, str | None, tuple[str, ...]]] = []
    for kernel, _ in plan.schedule.iter_kernels():
        if isinstance(op := kernel.node.op.original, Attention | CudnnAttention):
            name, reason = _describe_kernel(kernel.shard, plan.cluster.device)
            rows.append((str(kernel.node.source), name, reason, op.list_sharded_dims(kernel.shard)))
    rows += [(str(source), "as written", why, ()) for source, why in plan.graph.unfused_attention]
    return [
        {"source": source, "kernel": kernel, "reason": reason, "splits": list(splits)}
        for source, kernel, reason, splits in dict.fromkeys(rows)
    ]


def _describe_kernel(shard: Shard, device: Device) -> tuple[str, str | None]:
    """The name of the kernel, and cuDNN's unsupported reason."""
    cudnn, unwrapped = CudnnFlashAttention(), shard.op.unwrap_shard(shard)
    if isinstance(unwrapped.op, CudnnAttention):
        return cudnn.name, None
    name = shard.implementation.name if shard.implementation else "blockwise"
    return name, cudnn.check_support(unwrapped, device)


def format_attention(rows: list[dict[str, Any]]) -> str:
    def format_row(row: dict[str, Any]) -> str:
        splits = f", split by {' and '.join(row['splits'])}" * bool(row["splits"])
        reason = f" ({row['reason']})" if row["reason"] else ""
        return f"{row['source']}: {row['kernel']}{splits}{reason}"

    return "\n".join(map(format_row, rows))
