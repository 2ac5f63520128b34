"""Every named op as a function, for use in any JAX code.

`ops.Name(*inputs, strategy=None, **attributes)` returns an array, or a tuple for several outputs.
In a planned function `strategy` pins the op's sharding; elsewhere it is only validated.

>>> import numpy as np
>>> from shardplan import ops
>>> x = np.ones((8, 4), "float32")
>>> ops.MatMul(x, x, transpose_b=True, strategy=[[2, 1], [4, 1]]).shape
(8, 8)
"""

from collections.abc import Callable
from typing import Any

from .errors import create_unknown_name_error
from .frontends.named_ops import apply_op
from .ops_info import get_op_summaries, list_op_names


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in list_op_names():
        raise AttributeError(str(create_unknown_name_error("op", name, list_op_names())))

    def call_op(*inputs: Any, strategy: Any = None, **attrs: Any) -> Any:
        results = apply_op(name, inputs, attrs, strategy)
        return results[0] if len(results) == 1 else tuple(results)

    call_op.__name__ = call_op.__qualname__ = name
    call_op.__doc__ = f"Accepts {get_op_summaries()[name]}, and optionally a strategy."
    globals()[name] = call_op
    return call_op


def __dir__() -> list[str]:
    return list_op_names()
