"""NumPy references for the ops with non-obvious semantics. They cover `op_examples` only."""

import itertools

import numpy as np
from scipy.special import expit, log_softmax, softmax


def to_axes(axis):
    return tuple(np.atleast_1d(axis))


def compute_norm(x, norm_axes, scale, shift, epsilon):
    mean, variance = x.mean(norm_axes, keepdims=True), x.var(norm_axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + epsilon) * scale + shift, mean, variance


def compute_batch_norm(x, scale, bias, mean, variance, is_training=False, data_format="NCHW"):
    channel = 1 if data_format == "NCHW" else -1
    x, moving = np.moveaxis(x, channel, -1), (mean, variance)
    if is_training:
        rows = x.reshape(-1, len(mean))
        moving = 0.9 * mean + 0.1 * rows.mean(0), 0.9 * variance + 0.1 * rows.var(0, ddof=1)
        mean, variance = rows.mean(0), rows.var(0)
    y = (x - mean) / np.sqrt(variance + 1e-5) * scale + bias
    return np.moveaxis(y, -1, channel), mean, variance, *moving


def compute_cross_entropy(x, labels):
    return -(labels * np.where(labels, log_softmax(x, 1), 0)).sum(1), softmax(x, 1) - labels


def compute_sparse_cross_entropy(x, labels, is_grad=False):
    losses, gradient = compute_cross_entropy(x, np.eye(x.shape[1])[labels])
    return gradient / len(x) if is_grad else losses.mean()


def get_or_zero(x, *index):
    in_range = all(-n <= i < n for i, n in zip(index, x.shape))
    return x[index] if in_range else np.zeros(x.shape[len(index) :])


def gather_slices(x, indices, axis=0):
    rows = np.array([get_or_zero(np.moveaxis(x, axis, 0), i) for i in indices.flat])
    axis %= x.ndim
    return np.moveaxis(rows, 0, axis).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def compute_relu_v2(x):
    n, channels, h, w = x.shape
    mask = np.zeros((n, -(-channels // 16), h, w, 2), int)
    for c in range(channels):
        mask[:, c // 16, :, :, c % 16 // 8] += (x[:, c] > 0) << c % 8
    return np.maximum(x, 0), mask


def compute_unique(x):
    values, inverse = np.unique(x, return_inverse=True)
    return np.pad(values, (0, len(x) - len(values)), "minimum"), inverse


def from_tiles(x):
    return np.block([[x[j, i] for j in range(x.shape[0])] for i in range(x.shape[1])])


def to_tiles(x):
    return np.array([np.vsplit(strip, len(x) // 16) for strip in np.hsplit(x, x.shape[1] // 16)])


def iterate_sparse_blocks(batch, heads, tokens):
    """Yields each query block's index, its token rows, and the rows of its global keys."""
    for b, h, n in np.ndindex(batch, heads, tokens // 64):
        strips = np.flatnonzero(np.arange(tokens) // 16 % 4 == 3 - h % 4)
        yield (b, h, n), b * tokens + 64 * n + np.arange(64), b * tokens + strips


def compute_matmul_dds(*inputs, bs, heads):
    q, k, near_mask, far_mask = map(from_tiles, inputs)
    q, k, tokens = np.hsplit(q, heads), np.hsplit(k, heads), len(far_mask)
    near, far = (np.zeros((bs, heads, tokens // 64, n, 4, 16, 16)) for n in (4, tokens // 64))
    for (b, h, n), block_rows, strips in iterate_sparse_blocks(bs, heads, tokens):
        block = slice(64 * n, 64 * n + 64)
        masks = np.vsplit(near_mask, bs)[b][:, block], np.hsplit(far_mask, bs)[b][block]
        weights = softmax(q[h][block_rows] @ k[h][[*block_rows, *strips]].T + np.hstack(masks), 1)
        near[b, h, n], far[b, h, n] = to_tiles(weights[:, :64]), to_tiles(weights[:, 64:])
    return near, far


def compute_dsd_matmul(near, far, v):
    batch, heads, blocks = near.shape[:3]
    v = np.hsplit(from_tiles(v).T, heads)
    y = np.zeros((batch, heads, blocks, 64, v[0].shape[1]))
    for index, block_rows, strips in iterate_sparse_blocks(batch, heads, 64 * blocks):
        values = v[index[1]]
        y[index] = (
            from_tiles(near[index]) @ values[block_rows] + from_tiles(far[index]) @ values[strips]
        )
    return np.array([[to_tiles(np.vstack(head)) for head in sample] for sample in y])


def to_dense_gradient(table, rows, indices):
    """Returns the dense gradient, and a mask of the rows that `indices` selects."""
    in_range = (indices >= -len(table)) & (indices < len(table))
    dense, is_updated = np.zeros_like(table), np.zeros((len(table), 1), bool)
    np.add.at(dense, indices[in_range], rows[in_range])
    is_updated[indices[in_range]] = True
    return dense, is_updated


def apply_adam(var, m, v, power1, power2, rows, indices, lr, lazy=False):
    g, is_updated = to_dense_gradient(var, rows, indices)
    new_m, new_v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    new_var = var - lr * np.sqrt(1 - power2) / (1 - power1) * new_m / (np.sqrt(new_v) + 1e-8)
    return tuple(np.where(is_updated | (not lazy), [new_var, new_m, new_v], [var, m, v]))


def apply_ftrl(var, accum, linear, rows, indices, lr, l1, l2):
    g, is_updated = to_dense_gradient(var, rows, indices)
    n = accum + g**2
    z = linear + g - (np.sqrt(n) - np.sqrt(accum)) / lr * var
    w = np.where(abs(z) > l1, (np.sign(z) * l1 - z) / (np.sqrt(n) / lr + 2 * l2), 0)
    return tuple(np.where(is_updated, [w, n, z], [var, accum, linear]))


def extract_patches(x, ksizes, strides=1, rates=1, padding="valid"):
    window_size = (ksizes - 1) * rates + 1
    x = np.pad(x, [(0, 0)] * 2 + [(window_size // 2,) * 2] * 2) if padding == "same" else x
    windows = np.lib.stride_tricks.sliding_window_view(x, (window_size, window_size), (2, 3))
    windows = windows[:, :, ::strides, ::strides, ::rates, ::rates]
    return windows.transpose(0, 4, 5, 1, 2, 3).reshape(len(x), -1, *windows.shape[2:4])


def compute_lrn(x, depth_radius):
    near = abs(np.subtract.outer(*[np.arange(x.shape[1])] * 2)) <= depth_radius
    return x / np.sqrt(1 + np.einsum("cd,ndhw->nchw", near, x**2))


def compute_nll(x, labels, weight):
    x, labels = x[labels >= 0], labels[labels >= 0]
    return -np.average(x[range(len(x)), labels], weights=weight[labels]), weight[labels].sum()


def compute_bce(x, y, weight, positive):
    return -(weight * (positive * y * np.log(expit(x)) + (1 - y) * np.log(expit(-x)))).mean()


def compute_ctc(logits, labels, times, lengths):
    """Sums the probability of every path that collapses to `labels`."""
    p, blank, totals = softmax(logits, 2), logits.shape[2] - 1, np.zeros(len(labels))
    for i, (time, length) in enumerate(zip(times, lengths)):
        for path in itertools.product(range(blank + 1), repeat=time):
            if [c for c, _ in itertools.groupby(path) if c != blank] == list(labels[i, :length]):
                totals[i] += p[range(time), i, path].prod()
    return -np.log(totals)


def compute_nms(boxes, iou_threshold):
    def compute_iou(a, b):
        shared = np.prod((np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - shared)

    order, selected = np.argsort(-boxes[:, 4]), []
    for i in order:
        if all(compute_iou(boxes[i], boxes[j]) <= iou_threshold for j in selected):
            selected.append(i)
    return boxes[order], order, np.isin(order, selected)


REFERENCES = {
    "Assign": lambda x, y: np.broadcast_to(y, x.shape),
    "BatchNorm": compute_batch_norm,
    "BCEWithLogitsLoss": compute_bce,
    "BiasAdd": lambda x, bias: x + bias[:, None, None],
    "CholeskySolve": lambda b, lower: np.linalg.solve(lower @ lower.mT, b),
    "CTCLoss": compute_ctc,
    "DivNoNan": lambda x, y: np.divide(x, y, np.zeros_like(x), where=y != 0),
    "DropoutDoMask": lambda x, mask, keep: x * mask / keep,
    "DSDMatmul": compute_dsd_matmul,
    "EmbeddingLookup": lambda x, i, offset: gather_slices(
        x, np.where(i < offset, len(x), i - offset)
    ),
    "ExtractImagePatches": extract_patches,
    "Gather": gather_slices,
    "GatherD": lambda x, index, dim: np.array([gather_slices(*pair) for pair in zip(x, index)]),
    "GatherNd": lambda x, indices: np.array([get_or_zero(x, *index) for index in indices]),
    "IndexAdd": lambda x, indices, y, axis: x + to_dense_gradient(x.T, y.T, indices)[0].T,
    "InstanceNorm": lambda x, *p: compute_norm(x, (2, 3), *np.array(p)[..., None, None], 1e-5)[0],
    "InTopK": lambda x, targets, k: np.array(
        [0 <= t < len(row) and row[t] >= np.sort(row)[-k] for row, t in zip(x, targets)]
    ),
    "L2Normalize": lambda x, axis: x / np.linalg.norm(x, axis=axis, keepdims=True),
    "LayerNorm": lambda x, gamma, beta, **_: compute_norm(x, (1, 2), gamma, beta, 1e-7),
    "LogSoftmax": lambda x, axis=-1: log_softmax(x, to_axes(axis)),
    "LRN": compute_lrn,
    "MatmulDDS": compute_matmul_dds,
    "MatrixInverse": lambda x, adjoint: np.linalg.inv(x.mT),
    "NLLLoss": compute_nll,
    "NMSWithMask": compute_nms,
    "OneHot": lambda i, on, off, depth, axis: np.where(
        i[:, None] == np.arange(depth)[:, None], on, off
    ),
    "PReLU": lambda x, w: np.where(x > 0, x, (x.swapaxes(1, -1) * w).swapaxes(1, -1)),
    "ReLUV2": compute_relu_v2,
    "Shift": lambda x, fill, periods: np.pad(x[:, 2:], [(0, 0), (0, 2)], constant_values=fill),
    "SigmoidCrossEntropyWithLogits": lambda x, y: (
        -y * np.log(expit(x)) - (1 - y) * np.log(expit(-x))
    ),
    "Softmax": lambda x, axis=-1: softmax(x, to_axes(axis)),
    "SoftmaxCrossEntropyWithLogits": compute_cross_entropy,
    "SparseApplyAdam": apply_adam,
    "SparseApplyFtrl": apply_ftrl,
    "SparseApplyLazyAdam": lambda *inputs, lr: apply_adam(*inputs, lr, lazy=True),
    "SparseSoftmaxCrossEntropyWithLogits": compute_sparse_cross_entropy,
    "SyncBatchNorm": lambda *inputs: compute_batch_norm(*inputs, is_training=True),
    "TensorDot": np.tensordot,
    "Unique": compute_unique,
}
