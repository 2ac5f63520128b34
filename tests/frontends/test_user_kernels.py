"""Pallas calls are sharded by their block specs, and other kernels by their `custom_op` spec."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    check_parallelized,
    check_primitive,
    make_slow_cluster,
    sample_normal,
)
from jax import P
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

import shardplan
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6


def make_pallas_call(kernel, shape, grid, *specs, **options):
    """The last spec is the result's."""
    *in_specs, out_spec = (pl.BlockSpec(*spec) for spec in specs)
    result = jax.ShapeDtypeStruct(shape, "float32")
    return pl.pallas_call(
        kernel, result, grid=grid, in_specs=in_specs, out_specs=out_spec, interpret=True, **options
    )


def add_blocks(x, y, out):
    out[...] = x[...] + y[...]


def multiply_blocks(x, w, out, total):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total[...] = jnp.zeros_like(total)

    total[...] += x[...] @ w[...]
    out[...] = total[...]


def accumulate_blocks(x, out, total):
    total[...] = jnp.where(x[0, 0] == X[0, 0], 0, total[...]) + x[...]
    out[...] = total[...]


def add_program_id(x, out):
    out[...] = x[...] + pl.program_id(0)


TILE, SCRATCH = ((2, 8), lambda i, j: (i, j)), [tpu.VMEM((2, 8), jnp.float32)]
MATMUL_SPECS = [
    ((2, 8), lambda i, j, k: (i, k)),
    ((8, 8), lambda i, j, k: (k, j)),
    ((2, 8), lambda i, j, k: (i, j)),
]
# Name: (function, arguments, the maximum shard count of each result dimension).
CALLS = {
    "product": (
        make_pallas_call(
            multiply_blocks, X.shape, (8, 4, 4), *MATMUL_SPECS, scratch_shapes=SCRATCH
        ),
        (X, W),
        [8, 4],
    ),
    "shared blocks": (
        make_pallas_call(
            add_blocks, X.shape, (8, 4), TILE, ((2, 8), lambda i, j: (i // 4, j)), TILE
        ),
        (X, W[:4]),
        [2, 4],
    ),
    "reversed": (
        make_pallas_call(
            add_blocks, X.shape, (8, 4), TILE, ((2, 8), lambda i, j: (7 - i, j)), TILE
        ),
        (X, X),
        [1, 4],
    ),
    "vmap of program_id": (
        jax.vmap(make_pallas_call(add_program_id, X.shape, (8, 4), TILE, TILE)),
        (sample_normal(2, 16, 32),),
        [2, 1, 4],
    ),
    "carried scratch": (
        make_pallas_call(accumulate_blocks, X.shape, (8, 4), TILE, TILE, scratch_shapes=SCRATCH),
        (X,),
        [1, 1],
    ),
    "overwritten": (
        make_pallas_call(add_blocks, (2, 32), (8, 4), TILE, TILE, ((2, 8), lambda i, j: (0, j))),
        (X, X),
        [1, 4],
    ),
    "ragged edge": (
        make_pallas_call(add_blocks, (15, 32), (8, 4), TILE, TILE, TILE),
        (X[:15], X[1:]),
        [1, 4],
    ),
    "in place": (
        make_pallas_call(
            add_blocks, X.shape, (8, 4), TILE, TILE, TILE, input_output_aliases={0: 0}
        ),
        (X, X),
        [8, 4],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_pallas_call_splits_along_just_its_independent_axes(name):
    fn, args, shard_counts = CALLS[name]
    function = Function(fn)
    structure = (
        trace_function(function, function.split_call(args, {})[0]).graph.body.ops[-1].op.structure
    )
    assert [(*structure.sizes, 1)[factor] for factor in structure.outputs[0]] == shard_counts
    if max(shard_counts) > 1:
        check_primitive(fn, *args, count=2)
    else:
        assert shardplan.plan(fn, *args, cluster="cpu:8").fallbacks == {"pallas_call": 1}


def test_a_pallas_call_runs_inside_a_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:8], "d")
    local = make_pallas_call(add_blocks, (2, 32), (1, 4), TILE, TILE, TILE)
    region = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    check_parallelized(lambda x, w: region(x, x @ w), X, W, max_fraction=0.2)


@jax.custom_vjp
def opaque(x, w):
    """Mimics a foreign kernel: it has a custom VJP, and neither pass can be traced into."""
    return call_on_host(lambda x, w: np.tanh(x) @ w, (*x.shape[:-1], w.shape[1]), x, w)


def compute_backward(inputs, seed):
    x, w = inputs
    return (
        call_on_host(lambda x, w, seed: seed @ w.mT * (1 - np.tanh(x) ** 2), x.shape, x, w, seed),
        call_on_host(lambda x, seed: np.tanh(x).mT @ seed, w.shape, x, seed),
    )


def call_on_host(fn, shape, *args):
    result = jax.ShapeDtypeStruct(shape, "float32")
    return jax.pure_callback(
        lambda *xs: fn(*map(np.asarray, xs)), result, *args, vmap_method="broadcast_all"
    )


opaque.defvjp(lambda x, w: (opaque(x, w), (x, w)), compute_backward)
layer = shardplan.custom_op(opaque, "b k, k n -> b n", flops=lambda b, k, n: 2 * b * k * n)


def test_every_strategy_of_a_custom_op_and_of_its_backward_pass_is_correct():
    op, strategies = check_primitive(layer, X, W, count=4)
    assert op.name == "opaque" and op.flops() == 2 * 16 * 32 * 32 and len(strategies) == 16
    check_primitive(lambda x, w, seed: jax.vjp(layer, x, w)[1](seed), X, W, X, count=4)


def test_a_custom_op_splits_under_grad_and_vmap():
    def compute_loss(w, xs):
        return jax.vmap(lambda x: layer(layer(x, w), w))(xs).var()

    plan = check_parallelized(jax.grad(compute_loss), W, sample_normal(8, 3, 32), max_fraction=0.2)
    assert (
        len(
            {k.node.op for k, _ in plan.schedule.iter_kernels() if k.node.op.name == "vmap(opaque)"}
        )
        == 1
    )


def test_unsharded_dimensions_keywords_several_results_and_forward_mode():
    def normalize_rows(x, *, power):
        return {"y": x / (abs(x) ** power).sum(-1, keepdims=True), "top": x.argmax(-1)}

    op = shardplan.custom_op(normalize_rows, "... d -> ..., ... d", whole="d")

    def run_program(x):
        top, y = op(x, power=2)["top"], jax.jvp(lambda x: op(x, power=3)["y"], (x,), (x * x,))
        return top, y

    plan = check_parallelized(run_program, sample_normal(2, 4, 64), max_fraction=0.2)
    assert plan.in_specs[0][-1] is None


@pytest.mark.parametrize(
    ("fn", "spec", "options", "message"),
    [
        (jnp.dot, "b k, k n", {}, "write them as in"),
        (jnp.dot, "bk, kn -> bn", {}, r"argument 0 has the shape \[16, 32\].*put spaces"),
        (jnp.dot, "b k, b n -> b n", {}, "b is 16 in argument 0, but 32 in argument 1"),
        (jnp.dot, "b k -> b k", {}, "names 1 arguments, but there are 2"),
        (jnp.dot, "b k, k n -> b n", {"whole": "m"}, "in whole, .*'m'"),
        (jnp.dot, "b k, k n -> b n", {"flops": lambda m: m}, "flops takes 'm'"),
        (
            lambda x, w: jnp.zeros((16, 32)),
            "b k, k n -> b n",
            {"whole": "k"},
            "derive the function.s sizes from",
        ),
    ],
)
def test_a_wrong_description_is_named(fn, spec, options, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        shardplan.parallelize(shardplan.custom_op(fn, spec, **options), make_slow_cluster(8))(X, W)


def test_a_closed_over_traced_array_is_refused():
    def run_program(x, w):
        return shardplan.custom_op(lambda x: x @ w, "b k -> b n", whole="k")(x)

    with pytest.raises(shardplan.ShardplanError, match="closes over a traced array"):
        shardplan.plan(run_program, X, W, cluster="cpu:8")
    assert_same(run_program(jnp.asarray(X), W), X @ W)


def test_a_kernel_that_names_an_axis_of_the_users_mesh_is_refused():
    def add_axis_index(x, out):
        out[...] = x[...] + jax.lax.axis_index("x")

    mesh, local = (
        jax.sharding.Mesh(jax.devices()[:8], "x"),
        make_pallas_call(add_axis_index, (2, 32), (1, 4), TILE, TILE),
    )
    region = jax.shard_map(local, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    with pytest.raises(shardplan.ShardplanError, match=r"kernels\.py:\d+: .* mesh axis 'x'"):
        shardplan.plan(lambda x: region(x), X, cluster="cpu:8")
