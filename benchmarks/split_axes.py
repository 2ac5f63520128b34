"""Compares bytes sent per device with `jax.jit`, for ops sharded along the axis they operate on.

    python benchmarks/split_axes.py

Compiles for 8 emulated devices and reads XLA's optimized HLO. Nothing is run.
Exits with 1 if a target is missed.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sent_bytes import count_sent_bytes

import shardplan

DEVICES = 8
HEIGHT, WIDTH = 512, 32768
SHARD_BYTES = HEIGHT * WIDTH * 4 // DEVICES
ALL_TO_ALL = 1 - 1 / DEVICES


class Input(NamedTuple):
    shape: tuple[int, ...]
    sharded_dim: int | None = None
    dtype: str = "float32"

    def get_sharding(self) -> NamedSharding:
        spec = ["d" if dim == self.sharded_dim else None for dim in range(len(self.shape))]
        return NamedSharding(Mesh(jax.devices()[:DEVICES], ("d",)), PartitionSpec(*spec))


class Case(NamedTuple):
    name: str
    fn: Callable[..., Any]
    inputs: Sequence[Input]
    target: float | None = None  # Maximum bytes sent, as a multiple of SHARD_BYTES.


ROWS, COLUMNS = Input((HEIGHT, WIDTH), 0), Input((HEIGHT, WIDTH), 1)


def make_convolution(groups: int) -> Callable[..., Any]:
    return lambda x, w: lax.conv_general_dilated(
        x[None], w, (1,), "SAME", feature_group_count=groups
    )


def apply_max_pool(x: Any) -> Any:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3), (1, 2), "SAME")


def make_segment_reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, ids: reduce(x, ids, num_segments=4)


IDS = Input((HEIGHT,), 0, "int32")
CASES = [
    Case("batched FFT", jnp.fft.fft, [ROWS], 0),
    Case("grouped convolution", make_convolution(8), [ROWS, Input((HEIGHT, HEIGHT // 8, 3), 0)], 0),
    Case("top-16", lambda x: lax.top_k(x, 16), [COLUMNS], 0.1),
    Case("cumsum", lambda x: jnp.cumsum(x, 1), [COLUMNS], 0.01),
    Case("softmax", jax.nn.softmax, [COLUMNS], 0.01),
    Case("argmax", lambda x: jnp.argmax(x, 1), [COLUMNS], 0.01),
    Case("three-row slice update", lambda x, u: x.at[2:5].set(u), [ROWS, Input((3, WIDTH))], 0.01),
    Case("sort", jnp.sort, [COLUMNS], ALL_TO_ALL),
    Case("2-D FFT", jnp.fft.fft2, [ROWS], 2 * ALL_TO_ALL),  # Complex entries are twice as wide.
    Case("2-D real FFT", jnp.fft.rfft2, [ROWS]),
    Case("log-softmax", jax.nn.log_softmax, [COLUMNS]),
    Case("layer norm", jax.nn.standardize, [COLUMNS]),
    Case("gather of 8 rows", lambda x, rows: x[rows], [ROWS, Input((8,), None, "int32")]),
    Case(
        "scatter-add of 8 rows",
        lambda x, rows, u: x.at[rows].add(u),
        [ROWS, Input((8,), None, "int32"), Input((8, WIDTH))],
    ),
    Case("segment sum", make_segment_reduction(jax.ops.segment_sum), [ROWS, IDS]),
    Case("segment max", make_segment_reduction(jax.ops.segment_max), [ROWS, IDS]),
    Case("split in two", lambda x: jnp.split(x, 2, 1), [COLUMNS]),
    Case("concatenate", lambda x, y: jnp.concatenate([x, y], 1), [COLUMNS, COLUMNS]),
    Case("slice off 8 at each end", lambda x: x[:, 8:-8], [COLUMNS]),
    Case("strided slice", lambda x: lax.slice_in_dim(x, 1, WIDTH, 2, 1), [COLUMNS]),
    Case("three-row slice", lambda x: x[2:5], [ROWS]),
    Case("pad by 8 at each end", lambda x: jnp.pad(x, [(0, 0), (8, 8)]), [COLUMNS]),
    Case("reverse", lambda x: x[:, ::-1], [COLUMNS]),
    Case("roll by 3", lambda x: jnp.roll(x, 3, 1), [COLUMNS]),
    Case("convolution, window 5", make_convolution(1), [COLUMNS, Input((64, HEIGHT, 5))]),
    Case("max pool, window 3", apply_max_pool, [COLUMNS]),
    Case("max pool's gradient", jax.grad(lambda x: (apply_max_pool(x) ** 2).sum()), [COLUMNS]),
    Case("batched Cholesky", lambda x: jnp.linalg.cholesky(x.reshape(-1, 64, 64)), [ROWS]),
    Case("batched inverse", lambda x: jnp.linalg.inv(x.reshape(-1, 64, 64)), [ROWS]),
]


def measure_sent_bytes(case: Case, compiler: Callable[..., Any], **options: Any) -> float:
    shardings = tuple(x.get_sharding() for x in case.inputs)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in case.inputs]
    return count_sent_bytes(
        compiler(case.fn, in_shardings=shardings, **options).lower(*shapes).compile()
    )


def main() -> int:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print("| Op | Split | `jax.jit` | shardplan | Of a shard | Target |")
    print("|---|---|--:|--:|--:|---|")
    missed = False
    for case in CASES:
        planned_bytes = measure_sent_bytes(case, shardplan.parallelize)
        met = case.target is None or planned_bytes <= case.target * SHARD_BYTES
        verdict = "met" if met else "MISSED"
        target = "" if case.target is None else f"{100 * case.target:g}%, {verdict}"
        split = "rows" if case.inputs[0] == ROWS else "columns"
        figures = (
            f"{measure_sent_bytes(case, jax.jit):,.0f} | {planned_bytes:,.0f} | "
            f"{planned_bytes / SHARD_BYTES:.2%}"
        )
        print(f"| {case.name} | {split} | {figures} | {target} |")
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
