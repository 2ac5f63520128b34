"""Named ops defined as short JAX functions, which are traced and planned op by op."""

import itertools
import math
from collections.abc import Sequence

from ...._support.lazy import jax, jnp, lax
from ....device_kernels.indices import to_signed
from ....layouts import Array
from ...attributes import INDEX, normalize_axis, require, validate_choice, validate_minimum
from ...registry import composition
from ..random.sampling import make_seeded_key


def _require_rank(rank: int, **arrays: Array) -> None:
    for name, x in arrays.items():
        require(x.ndim == rank, f"{name} has shape {list(x.shape)}, but needs {rank} dimensions")


def _gather_at_labels(x: Array, labels: Array) -> tuple[Array, Array]:
    """Returns `x[i, labels[i]]` for each row i, and whether each label is in range."""
    require(
        x.ndim == 2 and labels.shape == x.shape[:1] and labels.dtype.kind in "iu",
        f"expects [n, classes] and n integers, but got {list(x.shape)} and "
        f"{labels.dtype}{list(labels.shape)}",
    )
    labels = to_signed(labels)
    entries = jnp.take_along_axis(x, labels[:, None], 1, mode="clip")[:, 0]
    return entries, (labels >= 0) & (labels < x.shape[1])


def _reduce_losses(losses: Array, reduction: str, weight: Array) -> Array:
    if validate_choice(reduction, ("none", "sum", "mean"), "reduction") == "none":
        return losses
    return losses.sum() / weight if reduction == "mean" else losses.sum()


@composition("IndexAdd")
def _add_at_indices(x: Array, indices: Array, y: Array, *, axis: int = 0) -> Array:
    """Adds the slices of y to those of x at `indices` along `axis`."""
    return x.at[(*[slice(None)] * normalize_axis(axis, x.ndim), indices)].add(y.astype(x.dtype))


@composition("Shift")
def _shift_elements(x: Array, fill_value: Array = 0, *, periods: int = 1, axis: int = -1) -> Array:
    """Shifts x by `periods` along `axis`, and fills the vacated positions with `fill_value`."""
    axis = normalize_axis(axis, x.ndim)
    periods = max(-x.shape[axis], min(periods, x.shape[axis]))
    padding = [(periods, -periods, 0) if dim == axis else (0, 0, 0) for dim in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill_value, x.dtype), padding)


@composition("InTopK")
def _is_in_top_k(predictions: Array, targets: Array, *, k: int) -> Array:
    """Per row, whether the target's prediction is finite and fewer than k others exceed it."""
    score, in_range = _gather_at_labels(predictions, targets)
    return in_range & jnp.isfinite(score) & ((predictions > score[:, None]).sum(1) < k)


@composition("ExtractImagePatches")
def _extract_image_patches(
    x: Array,
    *,
    ksizes: int | Sequence[int],
    strides: int | Sequence[int] = 1,
    rates: int | Sequence[int] = 1,
    padding: str = "valid",
) -> Array:
    """Input and output are NCHW. Output channel order: patch row, patch column, input channel."""
    _require_rank(4, x=x)
    size, step, rate = ([n, n] if isinstance(n, int) else n[-2:] for n in (ksizes, strides, rates))
    validate_minimum(1, ksizes=min(size), strides=min(step), rates=min(rate))
    spans = [(n - 1) * r + 1 for n, r in zip(size, rate, strict=True)]
    mode = validate_choice(str(padding).lower(), ("valid", "same"), "padding").upper()
    pads = lax.padtype_to_pads(x.shape[2:], spans, step, mode)
    counts = [(n + sum(pad) - r) // s + 1 for n, pad, r, s in zip(x.shape[2:], pads, spans, step)]
    require(min(counts) > 0, f"a patch spans {spans}, but the image is {list(x.shape[2:])}")

    def extract_at_offset(offset: Sequence[int]) -> Array:
        """Shifts x at each offset, since the shard counts might not divide a padded image."""
        lows = [low - i for (low, _), i in zip(pads, offset)]
        edges = [(low, c * s - n - low, 0) for low, c, s, n in zip(lows, counts, step, x.shape[2:])]
        shifted = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *edges])
        return lax.slice(shifted, (0,) * 4, shifted.shape, (1, 1, *step))

    offsets = itertools.product(*(range(0, n, r) for n, r in zip(spans, rate)))
    return jnp.concatenate([extract_at_offset(offset) for offset in offsets], 1)


@composition("LRN")
def _normalize_local_response(
    x: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Array:
    """Divides NCHW x by `(bias + alpha * sum of squares of adjacent channels) ** beta`."""
    _require_rank(4, x=x)
    validate_minimum(0, depth_radius=depth_radius)
    window = (1, 2 * depth_radius + 1, 1, 1)
    squares = lax.reduce_window(jnp.square(x * 1.0), 0.0, lax.add, window, (1,) * 4, "SAME")
    return x / (bias + alpha * squares) ** beta


@composition("NLLLoss")
def _compute_nll_loss(
    log_probs: Array, labels: Array, weight: Array = None, *, reduction: str = "mean"
) -> tuple[Array, Array]:
    """Returns the loss and the total weight. Out-of-range labels are ignored."""
    label_log_probs, in_range = _gather_at_labels(log_probs, labels)
    require(
        weight is None or weight.shape == log_probs.shape[1:],
        f"the weight needs one entry for each of the {log_probs.shape[1]} classes",
    )
    weights = (
        jnp.ones_like(label_log_probs) if weight is None else weight.at[labels].get(mode="clip")
    )
    weights = jnp.where(in_range, weights, 0)
    total = weights.sum()
    return _reduce_losses(
        -jnp.where(in_range, label_log_probs, 0) * weights, reduction, total
    ), total


@composition("BCEWithLogitsLoss")
def _compute_bce_with_logits(
    logits: Array,
    labels: Array,
    weight: Array = 1.0,
    pos_weight: Array = 1.0,
    *,
    reduction: str = "mean",
) -> Array:
    positive, negative = jax.nn.softplus(-logits), jax.nn.softplus(logits)
    losses = weight * (pos_weight * labels * positive + (1.0 - labels) * negative)
    return _reduce_losses(losses, reduction, float(losses.size))


@composition("CTCLoss")
def _compute_ctc_loss(
    logits: Array, labels: Array, logit_lengths: Array, label_lengths: Array, *, blank: int = -1
) -> Array:
    """Logits are [time, n, classes] and labels [n, max_length], padded. Returns n losses."""
    _require_rank(3, logits=logits)
    _require_rank(2, labels=labels)
    _require_rank(1, logit_lengths=logit_lengths, label_lengths=label_lengths)
    blank, log_zero = (
        normalize_axis(blank, logits.shape[2], "blank"),
        -1e30,
    )  # -inf has no gradient.
    # The CTC states are the labels, with a blank before, between and after them.
    states = lax.pad(labels.astype(INDEX), INDEX.type(blank), [(0, 0, 0), (1, 1, 1)])
    states = states if labels.shape[1] else jnp.full((len(labels), 1), blank)
    may_skip = states != _shift_elements(states, blank, periods=2)
    log_probs = jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, "float32")))
    emissions = jnp.maximum(jnp.take_along_axis(log_probs, states[None], 2, mode="clip"), log_zero)

    def advance_paths(paths: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, None]:
        time, emission = step_inputs
        skipped = jnp.where(may_skip, _shift_elements(paths, log_zero, periods=2), log_zero)
        incoming = jnp.logaddexp(jnp.logaddexp(paths, _shift_elements(paths, log_zero)), skipped)
        return jnp.where(time < logit_lengths[:, None], incoming + emission, paths), None

    state_index = jnp.arange(states.shape[1])
    start = jnp.broadcast_to(jnp.where(state_index == 0, 0, log_zero), states.shape).astype(
        log_probs.dtype
    )
    paths, _ = lax.scan(advance_paths, start, (jnp.arange(len(logits)), emissions))
    last = 2 * to_signed(label_lengths)[:, None]
    loss = -jax.nn.logsumexp(
        jnp.where((state_index == last) | (state_index == last - 1), paths, log_zero), 1
    )
    return jnp.where(loss > -log_zero / 2, jnp.inf, loss)


@composition("RandomCategorical")
def _sample_categorical(logits: Array, *, num_sample: int, seed: int = 0) -> Array:
    """Samples `num_sample` classes per row."""
    _require_rank(2, logits=logits)
    shape = (len(logits), num_sample)
    return jax.random.categorical(make_seeded_key(seed), logits[:, None], shape=shape).astype(INDEX)


@composition("RandomChoiceWithMask")
def _sample_mask_coordinates(
    mask: Array, *, count: int = 256, seed: int = 0, seed2: int = 0
) -> tuple[Array, Array]:
    """Returns the coordinates of `count` random true elements, and a mask of the valid rows."""
    validate_minimum(1, count=count)
    samples = jax.random.uniform(make_seeded_key(seed, seed2), (mask.size,), "float32")
    top_samples, indices = lax.top_k(jnp.where(mask.ravel(), samples, -1), min(count, mask.size))
    is_valid, indices = (jnp.pad(x, (0, count - len(x))) for x in (top_samples >= 0, indices))
    strides = [math.prod(mask.shape[dim + 1 :]) for dim in range(mask.ndim)]
    coordinates = jnp.stack([indices // s % n for s, n in zip(strides, mask.shape)], 1)
    return jnp.where(is_valid[:, None], coordinates, 0), is_valid


@composition("MatrixInverse")
def _invert_matrix(x: Array, *, adjoint: bool = False) -> Array:
    return jnp.linalg.inv(x.conj().mT if adjoint else x)


@composition("CholeskySolve")
def _solve_cholesky(b: Array, factor: Array, *, upper: bool = False) -> Array:
    """Solves `A x = b`, given the Cholesky factor of A. Leading dimensions are a batch."""
    return jax.scipy.linalg.cho_solve((factor, not upper), b)


@composition("NMSWithMask")
def _suppress_non_maxima(boxes: Array, *, iou_threshold: float = 0.5) -> tuple[Array, Array, Array]:
    """Rows are x1, y1, x2, y2, score. Returns them by descending score, indices and a keep mask."""
    require(boxes.shape[1:] == (5,), f"the boxes have shape {list(boxes.shape)}, not [n, 5]")
    order = jnp.argsort(boxes[:, 4], descending=True).astype(INDEX)
    boxes, ranks = boxes[order], jnp.arange(len(boxes))
    low, high = boxes[:, :2], boxes[:, 2:4]

    def compute_area(sides: Array) -> Array:
        return jnp.maximum(sides[..., 0], 0) * jnp.maximum(sides[..., 1], 0)

    intersection = compute_area(jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low))
    union = compute_area(high - low)[:, None] + compute_area(high - low) - intersection
    suppresses = (intersection > iou_threshold * union) & (ranks[:, None] < ranks)

    def suppress_overlaps(keep_mask: Array, box: tuple[Array, Array]) -> tuple[Array, None]:
        return keep_mask & ~(keep_mask[box[0]] & box[1]), None

    return (
        boxes,
        order,
        lax.scan(suppress_overlaps, jnp.ones(len(boxes), bool), (ranks, suppresses))[0],
    )
