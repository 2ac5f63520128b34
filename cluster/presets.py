"""Hardware presets. `docs/clusters.md` lists the sources of the figures."""

import math
import re
from dataclasses import dataclass, replace

from .hardware import Cluster, Device, Level
from .memory import get_gpu_memory_fraction


@dataclass(frozen=True)
class Preset:
    """A device, the links inside a `node` or pod, and the `network` between those.

    `kind_pattern` matches JAX's `device_kind`. A torus axis wraps around only if its length is a
    multiple of `wrap_multiple`.
    """

    kind_pattern: str
    device: Device
    node: Level
    network: Level
    wrap_multiple: int = 1
    is_gpu: bool = False

    def matches_kind(self, device_kind: str) -> bool:
        return bool(re.search(self.kind_pattern, device_kind, re.IGNORECASE))

    def build_cluster(self, name: str, devices: int, per_node: int | None = None) -> Cluster:
        """Nodes are filled evenly: twelve devices are two nodes of six."""
        per_node = per_node or max(n for n in range(1, self.node.size + 1) if devices % n == 0)
        intra_node = replace(self.node, size=per_node)
        if intra_node.torus:
            shape = _find_balanced_shape(per_node, len(intra_node.torus))
            is_block = min(shape) >= 4  # Smaller slices have no wraparound links.
            wraps = tuple(is_block and length % self.wrap_multiple == 0 for length in shape)
            intra_node = replace(intra_node, torus=shape, wraps=wraps)
        inter_node = [replace(self.network, size=devices // per_node)] if devices > per_node else []
        device = replace(
            self.device, memory_fraction=get_gpu_memory_fraction() if self.is_gpu else 1
        )
        return Cluster(device, (*inter_node, intra_node), f"{name}:{devices}")


def _find_balanced_shape(count: int, rank: int) -> tuple[int, ...]:
    if rank == 1:
        return (count,)
    lengths = (n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return min(((n, *_find_balanced_shape(count // n, rank - 1)) for n in lengths), key=sum)


# `docs/simulation.md` says which efficiencies are fitted, and which are assumed.
_LINK_EFFICIENCY = 0.78
# The cards of a host share its PCIe switches and the link between its CPUs. This is assumed.
_PCIE_EFFICIENCY = 0.6
# A TPU has no float64 unit. This is the assumed number of bfloat16 passes per float64 matmul.
_TPU_FLOAT64_PASSES = 32
# Fitted to A100 and H100 runs by `benchmarks/accuracy.py`, and reused for other devices.
_MATMUL_EFFICIENCY, _HOPPER_MATMUL_EFFICIENCY = 0.71, 0.79


def _make_device(tflops: float, memory: float, bandwidth: float, **rates: float) -> Device:
    """`rates` are by dtype, in TFLOP/s. Any other dtype is widened to 16 bits."""
    if fp8 := rates.pop("fp8", None):
        rates |= {"float8_e4m3fn": fp8, "float8_e5m2": fp8}
    return Device(
        tflops * 1e12,
        memory,
        bandwidth,
        dtype_flops=tuple(sorted((dtype, rate * 1e12) for dtype, rate in rates.items())),
        matmul_efficiency=_MATMUL_EFFICIENCY,
        memory_efficiency=0.8,
        attention_efficiency=0.6,
        overlaps=True,
    )


def _make_switch(
    name: str, bandwidth: float, hop_latency: float = 8e-6, all_reduce_speedup: float = 1
) -> Level:
    return Level(8, bandwidth, 5e-6, hop_latency, _LINK_EFFICIENCY, all_reduce_speedup, name=name)


def _make_pcie(bandwidth: float) -> Level:
    return Level(8, bandwidth, 5e-6, 15e-6, _PCIE_EFFICIENCY, name="PCIe")


def _make_network(bandwidth: float) -> Level:
    return Level(1, bandwidth, 2e-5, 1e-5, 0.9, name="network")


def _make_gpu(kind_pattern: str, cores: int, device: Device, node: Level, network: float) -> Preset:
    device = replace(device, fused_attention=True, cores=cores)
    if device.flops > 500e12:  # Hopper or later, with PCIe 5.0, which is twice as fast as 4.0.
        host = 2 * device.host_bandwidth
        device = replace(device, host_bandwidth=host, matmul_efficiency=_HOPPER_MATMUL_EFFICIENCY)
    inter_node = replace(_make_network(network), flat_rings=True)  # As NCCL runs them.
    return Preset(kind_pattern, device, node, inter_node, is_gpu=True)


def _make_tpu(
    kind_pattern: str,
    tflops: float,
    gib: int,
    bandwidth: float,
    link: float,
    pod: tuple[int, ...],
    network: float,
    wrap_multiple: int,
    systolic_side: int = 128,
) -> Preset:
    """float32 matmuls run in bfloat16, which is JAX's default."""
    rates = {"float64": tflops / _TPU_FLOAT64_PASSES, "int8": 2 * tflops, "int4": 4 * tflops}
    torus = Level(math.prod(pod), link, 5e-6, 1e-6, _LINK_EFFICIENCY, torus=pod, name="ICI")
    device = replace(
        _make_device(tflops, gib * 2**30, bandwidth, **rates), systolic_side=systolic_side
    )
    return Preset(kind_pattern, device, torus, _make_network(network), wrap_multiple)


# JAX multiplies float32 matrices as TF32 on a GPU.
_A100 = {"float32": 156, "float64": 19.5, "int8": 624}
_HOPPER_SXM = {"float32": 494.5, "float64": 67, "fp8": 1979, "int8": 1979}
_HOPPER_NVL = {"float32": 417.5, "float64": 60, "fp8": 1671, "int8": 1671}
_PCIE_4, _PCIE_5 = _make_pcie(32e9), _make_pcie(64e9)
_NVLINK_4 = _make_switch("NVLink", 450e9, all_reduce_speedup=1.3)

# The first matching preset is used, so a PCIe card precedes the SXM model of the same name.
PRESETS = {
    "a100-pcie": _make_gpu(
        r"\ba100\b.*pcie", 108, _make_device(312, 80e9, 1935e9, **_A100), _PCIE_4, 12.5e9
    ),
    "a100": _make_gpu(
        r"\ba100\b",
        108,
        _make_device(312, 80e9, 2.0e12, **_A100),
        _make_switch("NVLink", 300e9, hop_latency=15e-6),
        25e9,
    ),
    "h100-pcie": _make_gpu(
        r"h100\b.*pcie",
        114,
        _make_device(756, 80e9, 2.0e12, float32=378, float64=51, fp8=1513, int8=1513),
        _PCIE_5,
        12.5e9,
    ),
    "h100-nvl": _make_gpu(
        r"h100 nvl", 132, _make_device(835, 94e9, 3.9e12, **_HOPPER_NVL), _PCIE_5, 12.5e9
    ),
    "h100": _make_gpu(
        "h100", 132, _make_device(989, 80e9, 3.35e12, **_HOPPER_SXM), _NVLINK_4, 50e9
    ),
    "h200-nvl": _make_gpu(
        r"h200 nvl", 132, _make_device(835, 141e9, 4.8e12, **_HOPPER_NVL), _PCIE_5, 12.5e9
    ),
    "h200": _make_gpu(
        "h200", 132, _make_device(989, 141e9, 4.8e12, **_HOPPER_SXM), _NVLINK_4, 50e9
    ),
    "b200": _make_gpu(
        "b200",
        148,
        _make_device(2250, 180e9, 8.0e12, float32=1125, float64=37, fp8=4500, int8=4500),
        _make_switch("NVLink", 900e9),
        50e9,
    ),
    "l4": _make_gpu(
        r"\bl4\b",
        58,
        _make_device(121, 24e9, 300e9, float32=60, float64=0.47, fp8=242, int8=242),
        _PCIE_4,
        1.5e9,
    ),
    "l40s": _make_gpu(
        r"\bl40s\b",
        142,
        _make_device(362, 48e9, 864e9, float32=183, float64=1.4, fp8=733, int8=733),
        _PCIE_4,
        6.25e9,
    ),
    # These cards have no peer-to-peer access, so every byte crosses PCIe twice.
    "rtx-4090": _make_gpu(
        "rtx 4090",
        128,
        _make_device(165, 24e9, 1008e9, float32=82.6, float64=1.3, fp8=330, int8=660),
        _make_pcie(16e9),
        0.15e9,
    ),
    "tpu-v5e": _make_tpu(
        "tpu ?v5(e| lite)", 197, 16, 819e9, 45e9, (16, 16), 3.1e9, wrap_multiple=16
    ),
    "tpu-v5p": _make_tpu(
        "tpu ?v5p?$", 459, 95, 2765e9, 90e9, (16, 20, 28), 6.25e9, wrap_multiple=4
    ),
    "tpu-v6e": _make_tpu(
        "tpu ?v6(e| lite)",
        918,
        32,
        1638e9,
        90e9,
        (16, 16),
        3.1e9,
        wrap_multiple=16,
        systolic_side=256,
    ),
    "ascend-910": Preset(
        "ascend ?910",
        replace(_make_device(256, 32e9, 1.2e12), format="FRACTAL_NZ"),
        _make_switch("HCCS", 90e9),
        _make_network(25e9),
    ),
    # A nominal core, with every device of a host in shared memory.
    "cpu": Preset(
        "cpu",
        Device(5e10, 16e9, 1e10, dtype_flops=(("float64", 2.5e10),)),
        Level(4096, 5e9, 2e-5),
        Level(1, 1e9, 1e-4),
    ),
}
