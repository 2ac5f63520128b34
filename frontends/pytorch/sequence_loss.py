"""The CTC loss of speech models, whose packed labels have a data-dependent length."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from .tensors import TracedTensor, UnknownValueError
from .torch_internals import disable_subclass_functions, pytree


class PackedLabels(TracedTensor):
    """A `masked_select` result, padded with the unselected elements. Valid only in `ctc_loss`."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.ctc_loss:
            raise UnknownValueError("masked_select")
        with disable_subclass_functions():
            args, kwargs = pytree.tree_map_only(
                cls, lambda x: TracedTensor(x.contents, x), (args, kwargs or {})
            )
        return function(*args, **kwargs)


def pack_labels(labels: Any, mask: Any) -> Any:
    if mask.contents.constant:
        labels, mask = torch.broadcast_tensors(labels, mask)
        return labels[mask]
    labels, mask = (x.flatten() for x in torch.broadcast_tensors(labels, mask))
    packed = labels[torch.argsort(~mask, stable=True)]
    return PackedLabels(packed.contents, packed)


def lower_ctc_loss(
    log_probs: Array,
    labels: Array,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Array:
    import optax  # It takes most of a second to import.

    frames, lengths, max_frames = jnp.asarray(frames), jnp.asarray(lengths), len(log_probs)
    if labels.ndim == 1:  # Labels beyond the number of frames cannot be aligned anyway.
        starts = jnp.cumsum(lengths) - lengths
        labels = labels[starts[:, None] + jnp.arange(min(max_frames, len(labels)))]
    is_label = jnp.arange(labels.shape[1]) < lengths[:, None]
    losses = optax.ctc_loss(
        log_probs.swapaxes(0, 1),
        (jnp.arange(max_frames) >= frames[:, None]).astype(log_probs.dtype),
        jnp.where(is_label, labels, blank),
        (~is_label).astype(log_probs.dtype),
        blank_id=blank,
    )
    # Consecutive equal labels need a blank frame between them.
    min_frames = lengths + (is_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
    losses = jnp.where(min_frames <= frames, losses, 0 if zero_infinity else jnp.inf)
    return (losses, (losses / jnp.maximum(lengths, 1)).mean(), losses.sum())[reduction]
