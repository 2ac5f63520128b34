"""JAX's primitives for cuDNN attention.

JAX's public function requires cuDNN even for tracing, and does not expose the backward kernel.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from .._support.lazy import jnp

# The primitives that `jax.nn.dot_product_attention(implementation="cudnn")` binds.
FORWARD_PRIMITIVE = "dot_product_attention_fwd_wrapper"
BACKWARD_PRIMITIVE = "dot_product_attention_bwd_wrapper"
# Q, K, V and a bias, then lengths, offsets and page tables for the queries and the keys.
OPERAND_COUNT = 10


def is_heads_first(params: Mapping[str, Any]) -> bool:
    """Returns whether the operands are [batch, head, position, head dim]."""
    return params["layout"] == _load_library().AttentionLayout.BNTH.value


def build_params(scale: float, is_causal: bool, window: int | None) -> dict[str, Any]:
    """For [batch, position, head, head dim] operands. `window` includes the query's position."""
    library = _load_library()
    return {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),
        "mask_type": library.MaskType.CAUSAL if is_causal else library.MaskType.NO_MASK,
        "layout": library.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }


def bind_forward(queries: Any, keys: Any, values: Any, **params: Any) -> list[Any]:
    """Returns the attention output, and the log-sum-exp as [batch, head, query]."""
    primitive = _load_library()._dot_product_attention_fwd_p
    return _bind_primitive(primitive, queries, keys, values, **params, is_training=True)


def bind_backward(*operands: Any, **params: Any) -> list[Any]:
    """`operands` are Q, K, V, the log-sum-exp, the attention output and its cotangent."""
    return _bind_primitive(_load_library()._dot_product_attention_bwd_p, *operands, **params)


def _bind_primitive(primitive: Any, *operands: Any, **params: Any) -> list[Any]:
    unused = [jnp.zeros(0, operands[0].dtype)] * (OPERAND_COUNT - 3)
    # JAX 0.12 requires these parameters, and JAX 0.11.2 rejects them.
    lowering = inspect.signature(_load_library()._dot_product_attention_fwd_cuda_lowering)
    params |= dict.fromkeys(lowering.parameters.keys() & {"score_mod_name", "score_mod_jaxpr"})
    return primitive.bind(*operands[:3], *unused, *operands[3:], **params)


@functools.cache
def _load_library() -> Any:
    from jax._src import dispatch
    from jax._src.cudnn import fused_attention_stablehlo as library

    # Only the partitioning wrappers need devices to lower. This lets a plan be exported without.
    dispatch.prim_requires_devices_during_lowering -= {
        library._dot_product_attention_fwd_p,
        library._dot_product_attention_bwd_p,
    }
    return library
