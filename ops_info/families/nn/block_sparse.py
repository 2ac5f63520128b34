"""The two matmuls of block-sparse attention, on matrices stored as FRACTAL_NZ tiles.

A query attends to the 64 keys of its own block, and to one strip of 16 keys in every block.
"""

from collections.abc import Sequence

from ...._support.lazy import jax, jnp
from ....cost_model import Count
from ....layouts import Array, Group, TensorType
from ...attributes import require, to_float_type, validate_minimum
from ...base import OpInfo, Shard
from ...registry import from_kernel, named
from ...rule import Dim, Factor, Rule

TILE_SIZE, STRIP_COUNT = 16, 4
BLOCK_SIZE = TILE_SIZE * STRIP_COUNT


def _from_tiles(x: Array) -> Array:
    """From [..., columns / 16, rows / 16, 16, 16] to [..., rows, columns]."""
    return jnp.moveaxis(x, -4, -2).reshape(*x.shape[:-4], -1, x.shape[-4] * TILE_SIZE)


def _to_tiles(x: Array) -> Array:
    return jnp.moveaxis(
        x.reshape(*x.shape[:-2], -1, TILE_SIZE, x.shape[-1] // TILE_SIZE, TILE_SIZE), -2, -4
    )


def _split_heads(x: Array, batch: int, heads: int) -> Array:
    """From [batch * tokens, heads * size] to [batch, heads, blocks, 64, size]."""
    return x.reshape(batch, -1, BLOCK_SIZE, heads, x.shape[1] // heads).transpose(0, 3, 1, 2, 4)


def _select_strips(x: Array, head_group: Group) -> Array:
    """Selects one strip of every block for each head, by the head's global index."""
    batch, heads, blocks, _, size = x.shape
    strip = STRIP_COUNT - 1 - (head_group.get_position() * heads + jnp.arange(heads)) % STRIP_COUNT
    x = x.reshape(batch, heads, blocks, STRIP_COUNT, TILE_SIZE, size)
    return jax.vmap(lambda head, i: head[:, :, i], (1, 0), 1)(x, strip).reshape(
        batch, heads, -1, size
    )


def _append_unsharded_dims(*leading: Dim, rank: int) -> list[Dim]:
    return [*leading, *[None] * (rank - len(leading))]


class MatmulDDS(OpInfo):
    def declare(self) -> Rule:
        heads, batch = Factor(), Factor()
        q, masks = (
            _append_unsharded_dims(heads, batch, rank=4),
            [_append_unsharded_dims(None, batch, rank=4), _append_unsharded_dims(batch, rank=4)],
        )
        return Rule([q, q, *masks], [_append_unsharded_dims(batch, heads, rank=7)] * 2)

    def kernel(self, shard: Shard, *inputs: Array) -> list[Array]:
        (batch, heads, blocks, *_), dtype = shard.outputs[0]
        q, k, local_mask, global_mask = (_from_tiles(x).astype(dtype) for x in inputs)
        q, k = _split_heads(q, batch, heads), _split_heads(k, batch, heads)
        local_scores = jnp.einsum("bhnqe,bhnke->bhnqk", q, k)
        local_scores += local_mask.reshape(batch, 1, BLOCK_SIZE, blocks, BLOCK_SIZE).transpose(
            0, 1, 3, 2, 4
        )
        global_scores = jnp.einsum("bhnqe,bhke->bhnqk", q, _select_strips(k, shard.along(0)))
        global_scores += global_mask.reshape(blocks, BLOCK_SIZE, batch, 1, -1).transpose(
            2, 3, 0, 1, 4
        )
        weights = jax.nn.softmax(jnp.concatenate([local_scores, global_scores], -1))
        return [_to_tiles(weights[..., :BLOCK_SIZE]), _to_tiles(weights[..., BLOCK_SIZE:])]

    def flops(self) -> float:
        size = TILE_SIZE * self.inputs[0].shape[0] // self.outputs[0].shape[1]
        return (2 * size + 5) * sum(y.size for y in self.outputs)

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return sum(outputs) + inputs[1] / STRIP_COUNT  # The scores, and the strips of keys.


class DSDMatmul(OpInfo):
    def declare(self) -> Rule:
        batch, heads = Factor(), Factor()
        local_dims, global_dims, v, result = (
            _append_unsharded_dims(batch, heads, rank=rank) for rank in (7, 7, 4, 6)
        )
        return Rule([local_dims, global_dims, v], [result])

    def kernel(self, shard: Shard, local_weights: Array, global_weights: Array, v: Array) -> Array:
        batch, heads = local_weights.shape[:2]
        v = _split_heads(_from_tiles(v).T, batch, heads)
        y = jnp.einsum("bhnqk,bhnke->bhnqe", _from_tiles(local_weights), v)
        y += jnp.einsum(
            "bhnqk,bhke->bhnqe", _from_tiles(global_weights), _select_strips(v, shard.along(1))
        )
        return _to_tiles(y.reshape(batch, heads, -1, y.shape[-1]))

    def flops(self) -> float:
        return 2 * TILE_SIZE * self.outputs[0].shape[2] * sum(x.size for x in self.inputs[:2])

    def scratch(self, inputs: Sequence[Count], outputs: Sequence[Count]) -> Count:
        return (
            outputs[0] + inputs[2] / STRIP_COUNT
        )  # One of the two matmul results, and v's strips.


def _compute_weight_shapes(batch: int, heads: int, blocks: int) -> list[tuple[int, ...]]:
    return [
        (batch, heads, blocks, keys, STRIP_COUNT, TILE_SIZE, TILE_SIZE)
        for keys in (STRIP_COUNT, blocks)
    ]


def _require_shapes(
    inputs: Sequence[TensorType], shapes: Sequence[tuple[int, ...]], context: str
) -> None:
    for i, (x, shape) in enumerate(zip(inputs, shapes)):
        require(x.shape == shape and x.size, f"input {i} is {x}, but {context} need {list(shape)}")


@named("MatmulDDS")
def _build_matmul_dds(
    q: TensorType,
    k: TensorType,
    local_mask: TensorType,
    global_mask: TensorType,
    *,
    bs: int,
    heads: int,
) -> OpInfo:
    """Returns the attention weights for each query's own block and for the global strips."""
    validate_minimum(1, bs=bs, heads=heads)
    require(q.rank == 4, f"q is {q}, but must be [heads * size / 16, bs * tokens / 16, 16, 16]")
    blocks, width = max(q.shape[1] // (bs * STRIP_COUNT), 1), max(q.shape[0] // heads, 1)
    tiles = [(heads * width, bs * blocks * STRIP_COUNT)] * 2
    tiles += [(blocks * STRIP_COUNT, bs * STRIP_COUNT), (bs * blocks, blocks * STRIP_COUNT)]
    inputs = [q, k, local_mask, global_mask]
    context = f"bs={bs}, heads={heads} and {blocks * BLOCK_SIZE} tokens"
    _require_shapes(inputs, [(*counts, TILE_SIZE, TILE_SIZE) for counts in tiles], context)
    outputs = [
        to_float_type(q).shaped(shape) for shape in _compute_weight_shapes(bs, heads, blocks)
    ]
    return from_kernel(MatmulDDS, inputs, outputs)


@named("DSDMatmul")
def _build_dsd_matmul(
    local_weights: TensorType, global_weights: TensorType, v: TensorType
) -> OpInfo:
    """Multiplies the outputs of MatmulDDS by v, a tiled [heads * size, bs * tokens] matrix."""
    require(
        local_weights.rank == 7 and local_weights.size and v.rank == 4,
        f"expects the two outputs of MatmulDDS and a tiled v, but got {local_weights} and {v}",
    )
    batch, heads, blocks = local_weights.shape[:3]
    inputs, width = [local_weights, global_weights, v], max(v.shape[1] // heads, 1)
    shapes = [
        *_compute_weight_shapes(batch, heads, blocks),
        (batch * blocks * STRIP_COUNT, heads * width, TILE_SIZE, TILE_SIZE),
    ]
    _require_shapes(
        inputs, shapes, f"a batch of {batch}, {heads} heads and {blocks * BLOCK_SIZE} tokens"
    )
    result = v.shaped((batch, heads, width, blocks * STRIP_COUNT, TILE_SIZE, TILE_SIZE))
    return from_kernel(DSDMatmul, inputs, [result])
