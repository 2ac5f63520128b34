"""Gradients of one device's program, by loss divisor and mirror groups."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from ...layouts import Array, DeviceMatrix, Group, Layout


def is_differentiable(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def get_mirror_group(layout: Layout, matrix: DeviceMatrix) -> Group:
    """Returns the devices that hold replicas of a shard. Partial sum terms are not replicas."""
    return Group(
        matrix, tuple(a for a in layout.get_mirror_axes(matrix) if a not in layout.partial)
    )


def get_loss_divisor(layout: Layout, matrix: DeviceMatrix) -> int:
    return get_mirror_group(layout, matrix).size


def compute_local_gradients(
    local: Callable[..., Sequence[Array]],
    matrix: DeviceMatrix,
    input_layouts: Sequence[Layout],
    output_layouts: Sequence[Layout],
    inputs: Sequence[Array],
    seeds: Sequence[Array | None],
    argnums: Sequence[int] | None = None,
) -> tuple[list[Array], list[Array]]:
    """Returns this device's shards of `local(*inputs)` and of the gradients for `argnums`.

    Call it inside `jax.shard_map(check_vma=False)`. `seeds` has this device's shard of each
    output's cotangent, or None for an output that is not differentiated. `argnums` defaults to
    all floating-point inputs.

    Each replica of an output backpropagates its seed, so seeds are divided by the replica count.
    Each replica of an input then has a partial gradient, so those are summed.
    """
    if argnums is None:
        argnums = [i for i, x in enumerate(inputs) if is_differentiable(x)]
    divided = {
        j: seed / get_loss_divisor(output_layouts[j], matrix)
        for j, seed in enumerate(seeds)
        if seed is not None
    }
    outputs, partials = _compute_vjp(local, inputs, argnums, divided)
    groups = [get_mirror_group(input_layouts[i], matrix) for i in argnums]
    return outputs, [group.all_reduce(partial) for group, partial in zip(groups, partials)]


def compute_sum_gradients(
    fn: Callable[..., Sequence[Array]], inputs: Sequence[Array], output: int, argnums: Sequence[int]
) -> tuple[list[Array], list[Array]]:
    """Returns `fn(*inputs)` on global arrays, and the gradients of the sum of result `output`."""
    summed = jax.eval_shape(fn, *inputs)[output]
    return _compute_vjp(fn, inputs, argnums, {output: jnp.ones_like(summed)})


def _compute_vjp(
    fn: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    argnums: Sequence[int],
    seeds: dict[int, Array],
) -> tuple[list[Array], list[Array]]:
    def run_forward(perturbed: dict[int, Array]) -> tuple[dict[int, Array], list[Array]]:
        outputs = list(fn(*(perturbed.get(i, x) for i, x in enumerate(inputs))))
        return {j: outputs[j] for j in seeds}, outputs

    _, pull_back, outputs = jax.vjp(run_forward, {i: inputs[i] for i in argnums}, has_aux=True)
    (gradients,) = pull_back(seeds)
    return outputs, [gradients[i] for i in argnums]
