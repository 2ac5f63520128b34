"""Attention in cuDNN's fused kernel. The reference kernel is the blockwise one."""

from functools import partial
from typing import Any

from ..._support.lazy import lax
from ...cluster import Device
from ...cost_model import Work
from ...device_kernels.attention import cudnn
from ...device_kernels.attention import work_counts as costs
from ...device_kernels.attention.formulas import Band
from ...layouts import Array
from ..families.nn.attention import Attention, AttentionGradient, list_standard_gradients
from ..kernel import jit_kernel
from ..shard import Implementation, Shard


class CudnnFlashAttention(Implementation):
    name = "cuDNN"
    op_names = ("attention", "attention_gradient")

    def check_support(self, shard: Shard, device: Device) -> str | None:
        op: Attention = shard.op
        if not op.method.has_cudnn:  # True if the device has cuDNN, or the user requested it.
            return "the device has no cuDNN"
        if reason := cudnn.check_support(op.method.scoring, op.inputs[0], op.inputs[2]):
            return reason
        supported = list_standard_gradients(op.method.scoring, op.inputs[0].dtype)
        if isinstance(op, AttentionGradient) and not set(op.gradients) <= set(supported):
            return "cuDNN computes only the gradients of the queries, keys and values"
        if not cudnn.can_run_tiling(op.make_tiling(shard, with_cudnn=True)):
            return "cuDNN cannot split this mask along the sequence"
        return None

    def count_work(self, shard: Shard) -> Work:
        return costs.count_cudnn_work(shard.op.get_sizes(shard, with_cudnn=True))

    def run(self, shard: Shard, *inputs: Array) -> Any:
        return jit_kernel(run_cudnn_attention)(shard, *inputs)


def run_cudnn_attention(shard: Shard, *inputs: Array) -> Any:
    """Runs the reference on other platforms, so that a plan for GPUs runs on emulated devices."""
    op: Attention = shard.op
    scoring, unmasked = op.method.scoring, Band.make_full(*op.lengths)
    assert scoring.scale is not None
    window = scoring.band.max_offset + 1 if scoring.band.max_offset < unmasked.max_offset else None
    tile_kernel = cudnn.CudnnTileKernel(scoring.scale, scoring.band != unmasked, window)
    on_cuda = partial(op.run_ring, shard, tile_kernel, op.make_tiling(shard, with_cudnn=True))
    return lax.platform_dependent(*inputs, cuda=on_cuda, default=partial(op.kernel, shard))
