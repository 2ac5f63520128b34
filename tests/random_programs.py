"""Random programs on square matrices: float32 arithmetic, or data movement in any dtype."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import sample_bits, sample_normal
from jax import lax

DTYPES = """
    float32 bfloat16 float16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float4_e2m1fn complex64
    bool int4 int8 uint8 int16 uint16 int32 uint32 key float64 int64
""".split()
INDEX_TYPES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()


def make_row_indices(x):
    return np.arange(len(x))[::-1] // 2


def compute_laplacian(p):
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * p[1:-1, 1:-1]


def apply_pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (3, 2), (1, 1), "SAME")


# Each accepts two square matrices and returns one of the same size.
ARITHMETIC = [
    lambda x, y: x @ y / 4,
    lambda x, y: x.T - 0.5 * y,
    lambda x, y: jnp.tanh(x) * y,
    lambda x, y: (x @ y + y.T @ x) / 8,
    lambda x, y: jax.nn.softmax(x, 0) + y,
    lambda x, y: x - jax.nn.logsumexp(y, 1, keepdims=True) / 4,
    lambda x, y: jax.nn.standardize(x + y, 1),
    lambda x, y: x - y.max(0) + y.mean(1, keepdims=True),
    lambda x, y: x.cumsum(1) / 4 + y[::-1],
    lambda x, y: x[make_row_indices(x)] + y,
    lambda x, y: x.at[make_row_indices(x)].add(y),
    lambda x, y: x.at[2:5].set(y[1:4]),
    lambda x, y: jnp.concatenate([x[:, :4], y[:, 4:]], 1),
    lambda x, y: jnp.pad(x, ((2, 0), (0, 0)))[:-2] + jnp.roll(y, 3, 1),
    lambda x, y: jnp.sort(x, 0) + sum(lax.top_k(y, 2)).sum(1) / 16,
    lambda x, y: jnp.stack([x, y]).reshape(len(x), 2, -1).sum(1),
    lambda x, y: jnp.where(jnp.tri(len(x), dtype=bool), x, y),
    lambda x, y: lax.dynamic_update_slice(x, lax.dynamic_slice(y, (1, 3), (2, 4)), (5, 2)),
    lambda x, y: lax.conv(x[None, None], y[None, None, :3, :3] / 3, (1, 1), "SAME")[0, 0],
    lambda x, y: jnp.fft.ifft(jnp.fft.fft(x) * 0.5).real + y,
    lambda x, y: x + y * jax.random.uniform(jax.random.key(7), x.shape),
    lambda x, y: jnp.einsum("ab,ac->abc", x, y).mean(1) + jax.nn.gelu(x),
    lambda x, y: x.at[1:-1, 1:-1].add(compute_laplacian(y) / 4),
    lambda x, y: x + compute_laplacian(jnp.pad(y, 1, "reflect")) / 4,
    lambda x, y: jnp.diff(jnp.diff(x, prepend=1.0, append=y[:, :1])) / 2,
    lambda x, y: jnp.gradient(x, axis=0) + lax.cumlogsumexp(lax.stop_gradient(y), 1, True) / 4,
    lambda x, y: apply_pool(x, -np.inf, lax.max) - apply_pool(y, 0.0, lax.add) / 4,
    lambda x, y: x.at[1:-1, 1:-1].mul(jax.scipy.signal.convolve(y, np.eye(3) / 2, "valid")),
    lambda x, y: (x.reshape(-1, 1) * y[0, :2]).sum(1).reshape(x.shape) + jnp.tanh(y).prod(0),
    lambda x, y: x.at[::2].add(y[::2]) + y[1:-1, 1::3].mean() + jnp.arange(len(x) - 2).var() / 9,
]


def make_row_lookup(mode):
    return lambda x, y, i: x.at[i].get(mode=mode)


def make_window_lookup(mode):
    """Some windows extend past the end of the row."""
    numbers = lax.GatherDimensionNumbers((1,), (), (1,), (0,), (0,))

    def look_up_windows(x, y, i):
        length = (len(x) + 1) // 2
        windows = lax.gather(x, i[:, None], numbers, (min(len(x), 1), length), mode=mode)
        return jnp.concatenate([y[:, length:], windows], 1)

    return look_up_windows


def make_window_update(mode):
    numbers = lax.ScatterDimensionNumbers((1,), (), (1,), (0,), (0,))
    return lambda x, y, i: lax.scatter(x, i[:, None], y[:, :3], numbers, mode=mode)


def make_padded_shift(mode, width):
    return lambda x, y, i: jnp.pad(x, width, mode)[2 * width :, : len(x)]


# Each also accepts a vector of indices, some of them out of range.
MOVES_OF_ANY_SIZE = [
    lambda x, y, i: x.T,
    lambda x, y, i: x[::-1],
    lambda x, y, i: jnp.where((i % 3 == 0)[:, None], x, y),
    lambda x, y, i: jnp.roll(x, (3, -1), (0, 1)),
    lambda x, y, i: jnp.concatenate([x[:, 4:], y[:, :4]], 1),
    lambda x, y, i: jnp.stack([x, y], 1).reshape(2, *x.shape)[1],
    lambda x, y, i: jnp.concatenate([x[::2], y[1::2]]),
    lambda x, y, i: jnp.concatenate(jnp.split(x, [min(len(x), 1)], 1)[::-1], 1),
    lambda x, y, i: x.at[1:-1, 1:-1].set(y[2:, :-2]),
    lambda x, y, i: x.at[:1, 1:-1].set(y[-1:, 2:]),
]
MOVES = [
    *MOVES_OF_ANY_SIZE,
    *(
        op(mode)
        for op in (make_row_lookup, make_window_lookup, make_window_update)
        for mode in ("clip", "fill")
    ),
    *map(make_padded_shift, ["wrap", "edge", "reflect", "symmetric"], [1, 2, 1, 2]),
    lambda x, y, i: jnp.take_along_axis(x, jnp.broadcast_to(i, x.shape), 1),
    lambda x, y, i: x.at[0].set(x[-2]).at[-1].set(x[1]),
    lambda x, y, i: x.at[i[0]].set(y[i[1]]),
    lambda x, y, i: lax.dynamic_update_slice(x, lax.dynamic_slice(y, i[:2], (1, len(x))), i[1::-1]),
    lambda x, y, i: lax.dynamic_update_slice(x, y[:-2, 1:], (1, 0)),
]
# Ops that compare or count, and so are exact, for the dtypes that have an order.
COMPARISONS = [
    lambda x, y, i: x[y.argmax(0)],
    lambda x, y, i: x[:, y[1:-1].argmin(0)],
    lambda x, y, i: jnp.where(x == x.max(0), x, y),
    lambda x, y, i: y if x.dtype == bool else jnp.where(x == lax.cummin(x, 1, reverse=True), x, y),
    lambda x, y, i: jnp.where((x > y).any(0) ^ (x >= y[::-1]).all(1), x, y),
    lambda x, y, i: x[(x < y).sum(1, dtype=i.dtype)],
    lambda x, y, i: x[(x != y).astype("int8").cumsum(0, "int8")[-1]],
    lambda x, y, i: jnp.where((x < y) @ (x > y), x, y),
]

WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: (
        lambda x, y: lax.scan(lambda c, row: (jnp.tanh(f(c, y) + row), c.sum(0)), x, y[:2])[0]
    ),
    lambda f: (
        lambda x, y: lax.scan(lambda c, s: (c + s * x @ y / 4, f(c, y)), 0 * x, y[0, :2])[1].sum(0)
    ),
    lambda f: lambda x, y: lax.cond(x[0, 0] > 0, f, lambda x, y: f(y, x) @ x / 4, x, y),
    lambda f: lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, y]), y).mean(0),
]
MOVEMENT_WRAPPERS = [
    lambda f: f,
    lambda f: f,
    lambda f: lambda x, y, i: lax.fori_loop(0, 2, lambda _, c: f(c, y, i), x),
    lambda f: lambda x, y, i: lax.map(lambda z: f(z, y, i), jnp.stack([y, x]))[1],
    lambda f: lambda x, y, i: lax.cond(i.sum() % 2 == 0, f, lambda x, y, i: y, x, y, i),
    lambda f: lambda x, y, i: jax.vmap(f, (0, None, None))(jnp.stack([y, x]), y, i)[1],
]


def repeat_twice(f):
    def run_body(carry):
        return carry[0] + 1, jnp.tanh(f(*carry[1:])), carry[1]

    return lambda x, y: lax.while_loop(lambda carry: carry[0] < 2, run_body, (0, x, y))[1]


def chain_ops(rng, wrappers, ops):
    steps = [(rng.choice(wrappers)(rng.choice(ops)), rng.randrange(i + 2)) for i in range(3)]

    def run_forward(x, y, *indices):
        values = [x, y]
        for op, other in steps:
            values.append(op(values[-1], values[other], *indices))
        return values[-1]

    return run_forward


def sample_arithmetic_program(rng, size):
    differentiated = rng.random() < 0.5
    forward = chain_ops(rng, WRAPPERS if differentiated else [*WRAPPERS, repeat_twice], ARITHMETIC)
    args = sample_normal(size, size), sample_normal(size, size, seed=1)
    if differentiated:
        return jax.value_and_grad(lambda x, y: jnp.sin(forward(x, y)).sum(), (0, 1)), args
    return forward, args


def sample_movement_program(rng, size, dtype, index_type):
    ops = MOVES if size else MOVES_OF_ANY_SIZE
    is_ordered = dtype not in ("key", "complex64") and size > 2
    forward = chain_ops(
        rng, MOVEMENT_WRAPPERS, ops + COMPARISONS * is_ordered if size != 1 else ops[:16]
    )
    if dtype == "key":
        x, y = jax.random.split(jax.random.key(0), (2, size, size))
    else:
        x, y = sample_bits(2, size, size, seed=rng.randrange(9), dtype=dtype)
    limits = np.iinfo(index_type)
    boundary_indices = [limits.max, max(limits.min, -3), size, size + 1, size - 1]
    indices = [rng.choice([rng.randrange(size)] * 9 + boundary_indices) for _ in range(size)]
    return forward, (x, y, np.array(indices, index_type))
