"""XLA's compile-only GPU client, whose target format and options are not a stable API."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax

# Captures the shape of the first result, the query gradient. The last result is the workspace.
_UNSIZED_BACKWARD_CALL = re.compile(
    r'= \(\w+\[([\d,]+)\].* u8\[0\]\S* custom-call\(.*"__cudnn\$fmha\w+Backward"'
)


def format_gpu_target(
    name: str, capability: tuple[int, int], nvlinks: int, properties: Mapping[str, float]
) -> str:
    """Returns a GpuTargetConfigProto in text format, with `properties` in its device info."""
    major, minor = capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {name.upper().replace("-", " ")}"
        runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            device_interconnect_info {{ active_links: {nvlinks} }}
            {" ".join(f"{key}: {value}" for key, value in properties.items())}
        }}"""


def get_compile_only_options(device: Any) -> dict[str, Any]:
    """The XLA options that compiling for `device` needs if it is from `compile_only_devices`."""
    if device.platform != "gpu" or device.client.runtime_type != "compile_only_runtime":
        return {}
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0}  # Autotuning runs kernels.
    if jax.__version_info__ >= (0, 12):
        # XLA would build cuDNN's graphs, which needs the driver. This skips that pass, and keeps
        # the custom calls to cuDNN's attention and to cuBLAS. In JAX 0.11.2 the pass is skipped
        # without a GPU, and the option would replace cuDNN's convolutions.
        options["xla_gpu_experimental_disable_binary_libraries"] = True
    return options


def estimate_cudnn_workspace(compiled: Any) -> int:
    """The bytes that XLA's memory analysis omits, since only a GPU can size cuDNN's workspace.

    A backward attention call accumulates the query gradient in float32. Calls run one at a time,
    so this is the largest of those buffers.
    """
    shapes = _UNSIZED_BACKWARD_CALL.findall(compiled.as_text() or "")
    return max((4 * math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
