"""Compares `from_torch` with PyTorch, on the sample inputs of PyTorch's op tests.

    pip install expecttest
    python benchmarks/torch_ops.py [NAME ...]

For each op it compares float32 results and gradients. An unsupported op raises an error, but a
mismatch would be silent, so the script exits with status 1 if there is one.
"""

import collections
import itertools
import sys
import warnings

import jax
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import shardplan
from shardplan.frontends.pytorch.random_ops import NoKeyError

SAMPLES = 24  # Per op, evenly spaced over PyTorch's samples.
# Ops whose results are not unique, or undefined.
UNSPECIFIED = ("empty", "new_empty", "resize", "jiterator", "pca_lowrank", "svd_lowrank")


class Call(torch.nn.Module):
    """Calls `op` on `sample`. Float tensors are parameters, and other tensors are arguments."""

    def __init__(self, op, sample):
        super().__init__()
        self.op, self.differentiable = op, None
        self.leaves, self.structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs)
        )
        tensor_indices = [i for i, x in enumerate(self.leaves) if torch.is_tensor(x)]
        floats = [i for i in tensor_indices if self.leaves[i].is_floating_point()]
        self.others = [i for i in tensor_indices if i not in floats]
        self.weights = torch.nn.ParameterDict(
            {
                str(i): torch.nn.Parameter(self.leaves[i].clone(), self.leaves[i].requires_grad)
                for i in floats
            }
        )

    def forward(self, *others):
        tensors = {int(i): x.clone() for i, x in self.weights.items()} | dict(
            zip(self.others, others)
        )
        leaves = [tensors.get(i, x) for i, x in enumerate(self.leaves)]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = [x for x in pytree.tree_leaves(self.op(first, *args, **kwargs)) if x is not None]
        results = [torch.as_tensor(x) for x in results]
        if self.differentiable is None:  # Set by the PyTorch run; tracing has no `requires_grad`.
            self.differentiable = [x.requires_grad and x.is_floating_point() for x in results]
        floats = [x.flatten() for x in itertools.compress(results, self.differentiable)]
        return sum(
            ((x * torch.arange(len(x)).cos()).sum() for x in floats), torch.zeros(())
        ), results


def is_close(actual, expected):
    expected = expected.detach().resolve_conj().numpy()
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return actual.shape == expected.shape and np.allclose(
        actual, expected, 1e-3, 1e-3 * scale, equal_nan=True
    )


def check_sample(op, sample):
    module = Call(op, sample)
    others = [module.leaves[i] for i in module.others]
    total, expected = module(*others)
    has_gradient = total.requires_grad and total.isfinite()
    if has_gradient:
        total.backward()
    try:
        apply, params = shardplan.from_torch(module)
        run = (
            jax.value_and_grad(apply, has_aux=True) if has_gradient else lambda *x: (apply(*x), {})
        )
        (_, actual), grads = jax.jit(run)(params, *(x.numpy() for x in others))
    except Exception as error:
        if isinstance(error.__cause__, NoKeyError):
            return "random", ""
        return "unsupported", str(error).partition("\n")[0][:150]
    if len(actual) != len(expected) or not all(map(is_close, actual, expected)):
        return "mismatched", f"results of {sample.summary()}"
    for name, x in module.named_parameters():
        if x.grad is not None and x.grad.isfinite().all() and not is_close(grads[name], x.grad):
            return "mismatched", f"gradients of {sample.summary()}"
    return "matched", ""


def check_op(op):
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    for sample in itertools.islice(samples, 0, None, -(-len(samples) // SAMPLES) or 1):
        try:
            yield check_sample(op.op, sample)
        except (RuntimeError, TypeError, NotImplementedError):  # The PyTorch reference failed.
            continue


def main(names):
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for op in op_db:
        is_skipped = op.name.startswith(UNSPECIFIED) or (names and op.name not in names)
        if is_skipped or not op.supports_dtype(torch.float32, "cpu"):
            continue
        torch.manual_seed(0)
        outcomes = dict(check_op(op))
        if worst := next(
            (x for x in ("mismatched", "unsupported", "random", "matched") if x in outcomes), None
        ):
            counts[worst] += 1
            if worst in ("mismatched", "unsupported"):
                print(f"{worst:12}{op.full_name}: {outcomes[worst][:230]}", flush=True)
        jax.clear_caches()
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    return int(counts["mismatched"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
