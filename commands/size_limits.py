"""Upper limits of size options. Imports no JAX, so that an invalid size fails immediately."""

from argparse import Namespace

from ..cluster.units import MAX_DEVICES
from ..errors import ShardplanError
from ..layouts.layout import MAX_TENSOR_BYTES, TensorType
from ..planner.search_options import MAX_MICROBATCHES

# At this length, the float32 attention scores of 32 heads take 2**63 bytes.
_MAX_QUERY_LENGTH = 2**28
_MAX_INT32 = 2**31 - 1
_MAX_BATCH = 2**40
_LIMITS = {
    "devices": MAX_DEVICES,
    "sweep": MAX_DEVICES,
    "seq": _MAX_QUERY_LENGTH,
    "prompt": _MAX_QUERY_LENGTH,
    "batch": _MAX_BATCH,
    "microbatches": MAX_MICROBATCHES,
    "steps": _MAX_INT32,
    "time_limit": _MAX_INT32,
}


def check_option_limits(options: Namespace) -> None:
    """Layers, stages and LoRA ranks are checked with the model, and tensor sizes after tracing."""
    values = vars(options)
    # Decode has one query, so only its int32 positions limit the cache.
    limits = _LIMITS | ({"seq": _MAX_INT32} if values.get("mode") == "decode" else {})
    for name, limit in limits.items():
        value = values.get(name) or 0
        if (largest := max(value) if isinstance(value, list) else value) > limit:
            option = f"--{name.replace('_', '-')}"
            raise ShardplanError(f"{option} is {largest}; give a value from 1 to {limit}")
    for shape in values.get("shape", ()):
        if TensorType(tuple(shape)).is_oversized:
            raise create_tensor_size_error(f"--shape is {'x'.join(map(str, shape))}", options)


def create_tensor_size_error(description: str, options: Namespace) -> ShardplanError:
    """`description` gives the location and the type of a tensor above MAX_TENSOR_BYTES."""
    size_options = [f"--{name}" for name in ("batch", "seq") if vars(options).get(name)]
    return ShardplanError(
        f"{description}, which exceeds the limit of {MAX_TENSOR_BYTES} bytes per tensor; "
        f"lower {' or '.join(size_options) or 'its dimensions'}"
    )
