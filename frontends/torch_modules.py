"""`shardplan.from_torch`, which can be imported without PyTorch."""

import importlib.util
from typing import TYPE_CHECKING, Any

from ..errors import ShardplanError

if TYPE_CHECKING:
    from .pytorch.apply import Apply


def from_torch(module: Any) -> tuple["Apply", dict[str, Any]]:
    """Converts a PyTorch module to a JAX function and its parameters.

        apply, params = shardplan.from_torch(model)
        loss = lambda params, tokens: apply(params, input_ids=tokens, labels=tokens)["loss"]
        grads = shardplan.parallelize(jax.grad(loss))(params, tokens)

    Args:
        module: A `torch.nn.Module`. Its current mode, training or evaluation, is captured.

    Returns:
        `apply` and `params`. `apply(params, *args, **kwargs)` accepts the module's arguments, with
        arrays for tensors, and returns its outputs as a pytree. Dropout needs `rng=key`. With
        `buffers=apply.buffers`, it also returns the updated buffers. `apply.write_back(params)`
        copies trained weights into the module.

        `params` is a dict of arrays keyed as `named_parameters()`, so tied weights occur once. For
        a module on the meta device it contains shapes, which `shardplan.plan` accepts.

    Raises:
        ShardplanError: The `torch` extra is missing, or `module` is not a Python `torch.nn.Module`.
    """
    require_extra("from_torch", "torch", "torchax")
    from .pytorch.apply import Apply

    apply = Apply(module)
    return apply, apply.get_parameters()


def require_extra(feature: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ShardplanError(
            f'{feature} needs {" and ".join(missing)}: pip install ".[torch]" in a clone'
        )
