"""Matmuls that overlap an all-gather or a reduce-scatter, one chunk per step of a ring."""

from collections.abc import Callable

from .._support.lazy import jnp, lax
from ..layouts import Array, Group, TensorType

Matmul = Callable[[Array], Array]  # Multiplies one chunk by the other operand.


def run_all_gather_matmul(
    matmul: Matmul, ring: Group, chunk: Array, dim: int, result_type: TensorType, result_dim: int
) -> list[Array]:
    """Returns the result and the gathered operand. The operand's `dim` becomes `result_dim`."""
    shape = [n * ring.size if d == dim else n for d, n in enumerate(chunk.shape)]
    result, gathered = jnp.empty(*result_type), jnp.empty(shape, chunk.dtype)
    for step in range(ring.size):
        start, result_chunk = _compute_offset(ring, step, chunk.shape[dim]), matmul(chunk)
        gathered = _write_chunk(gathered, chunk, start, dim)
        if step + 1 < ring.size:  # The barrier keeps each matmul concurrent with its own send.
            chunk, result_chunk = lax.optimization_barrier((_send_chunk(ring, chunk), result_chunk))
        result = _write_chunk(result, result_chunk, start, result_dim)
    return [result, gathered]


def run_matmul_reduce_scatter(matmul: Matmul, ring: Group, operand: Array, dim: int) -> Array:
    """Sends each chunk of the running sum while the next chunk's term is computed."""
    total, length = None, operand.shape[dim] // ring.size
    for step in range(1, ring.size + 1):
        start = _compute_offset(ring, step, length)
        term = matmul(
            lax.dynamic_slice_in_dim(operand, start, length, dim, allow_negative_indices=False)
        )
        # Without the barrier, cuBLAS would fuse the addition and so wait for the running sum.
        total = term if total is None else _send_chunk(ring, total) + lax.optimization_barrier(term)
    return total


def _send_chunk(ring: Group, x: Array) -> Array:
    return ring.permute(x, [(i, (i - 1) % ring.size) for i in range(ring.size)])


def _compute_offset(ring: Group, step: int, length: int) -> Array:
    """The start of the chunk of the device that is `step` positions ahead on the ring."""
    return (ring.get_position() + step) % ring.size * length


def _write_chunk(array: Array, chunk: Array, start: Array, dim: int) -> Array:
    return lax.dynamic_update_slice_in_dim(array, chunk, start, dim, allow_negative_indices=False)
