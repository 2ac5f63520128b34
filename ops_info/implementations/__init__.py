"""Alternatives to the ops' reference kernels. To add one, add a module and list it here."""

from ..shard import Implementation
from .cudnn_attention import CudnnFlashAttention

IMPLEMENTATIONS: list[Implementation] = [
    CudnnFlashAttention(),
]
