"""Each attention kernel that runs on CPU matches unfused attention under every strategy."""

import itertools
from collections import Counter
from dataclasses import replace
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_spellings import BLOCKWISE, PLAIN, add_gradients, make_arguments
from harness import (
    ALL_STRATEGIES,
    assert_same,
    count_declared_collectives,
    count_lowered_collectives,
)
from hypothesis import given
from hypothesis import strategies as st

from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel
from shardplan.device_kernels.attention import work_counts as costs
from shardplan.device_kernels.attention.formulas import Band
from shardplan.device_kernels.attention.tiling import Tiling
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.jax_compat import cudnn as cudnn_primitives
from shardplan.layouts import DeviceMatrix, Group
from shardplan.layouts.jax_sharding import to_mesh, to_partition_spec
from shardplan.ops_info import Shard
from shardplan.ops_info.families.nn import attention as family
from shardplan.ops_info.kernel_costs import select_implementation
from shardplan.passes.attention.fusion import fuse_attention

SPELLINGS = PLAIN | BLOCKWISE
# These also work with more or fewer keys than queries.
ANY_LENGTHS = ["no mask", "two-sided window", "window", "learned bias", "dropout", "lengths"]
H100 = load_cluster("h100:8").device


@pytest.fixture(autouse=True, scope="module")
def tiny_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "MIN_TILE_LENGTH", 4)
        patch.setattr(costs, "choose_tile_scores", lambda _: 1)
        yield


def trace_and_fuse(fn, args, has_cudnn=None):
    function = Function(fn)
    graph = trace_function(function, function.split_call(args, {})[0]).graph
    graph = fuse_attention(graph, replace(H100, fused_attention=has_cudnn))
    ops = [node.op for node in graph.body.ops if isinstance(node.op, family.Attention)]
    assert [op.name for op in ops] == ["attention", "attention_gradient"]
    return graph, ops


def apply_selection(shard):
    selection = select_implementation(shard, CostModel(load_cluster("h100:1")))
    return replace(shard, implementation=selection.implementation)


def build_sharded_op(shard, declared):
    """Returns a function that runs the op on global arrays under the strategy of `shard`."""
    matrix, _, inputs, outputs = shard.strategy
    declared += count_declared_collectives(shard.exchanges(), matrix)

    def run_shard(*slices):
        results = shard.run(*slices)
        for layout, y in zip(outputs, results):
            if layout.partial:
                declared["all-reduce", matrix.count_devices(layout.partial), y.nbytes] += 1
        return [Group(matrix, x.partial).all_reduce(y) for x, y in zip(outputs, results)]

    in_specs, out_specs = (
        [to_partition_spec(x.reduced, matrix) for x in side] for side in (inputs, outputs)
    )
    mesh = to_mesh(matrix, jax.devices())
    run = jax.shard_map(
        run_shard, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
    )

    def replicate(arrays):
        """Plans never use XLA's automatic partitioning, which aborts on some of these layouts."""
        return jax.lax.with_sharding_constraint(arrays, jax.NamedSharding(mesh, jax.P()))

    return lambda *inputs: replicate(run(*replicate(inputs)))


def check_against_reference(fn, args, graph, strategies, tolerance=2e-5):
    declared = Counter()

    def run_graph(*leaves):
        values = dict(zip(graph.body.arguments, leaves))
        for node in graph.body.ops:
            op, inputs = node.op, [values.get(x, x.constant) for x in node.inputs]
            if op in strategies:
                apply = build_sharded_op(apply_selection(Shard(op, strategies[op])), declared)
            elif isinstance(op, family.Attention):
                apply = apply_selection(op.make_unsharded()).run
            else:
                apply = op.apply
            values.update(zip(node.outputs, jax.tree.leaves(apply(*inputs))))
        return [values.get(slot.operand, slot.operand.constant) for slot in graph.body.results]

    leaves = jax.tree.leaves(args)
    lowered = jax.jit(run_graph).lower(*leaves)
    assert count_lowered_collectives(lowered) == declared
    assert_same(lowered.compile()(*leaves), jax.tree.leaves(jax.jit(fn)(*args)), tolerance)


def make_sequence_strategy(op, devices, is_ring):
    axes = [()] * (len(op.factors) - 2) + [(0,), (0,) * is_ring]
    strategy = op.derive_strategy(DeviceMatrix((devices,)), axes)
    assert strategy in op.list_strategies(strategy.matrix)
    return strategy


@pytest.mark.parametrize("seed", range(300) if ALL_STRATEGIES else [0, 378, 1125, 12932])
def test_any_split_gives_the_written_values_and_gradients(seed):
    random = Random(seed)
    name = random.choice(sorted(SPELLINGS))
    matrix = DeviceMatrix(random.choice([(2, 2), (3,), (2, 3), (4,)]))
    queries = random.choice([36, 60])
    keys = random.choice([24, 36, 42]) if name in ANY_LENGTHS else queries
    fn = add_gradients(SPELLINGS[name])
    args = make_arguments(queries, keys, kv_heads=random.choice([1, 2, 4]))
    graph, ops = trace_and_fuse(fn, args)
    strategies = {op: random.choice(op.list_strategies(matrix)[1:]) for op in ops}
    print(f"{name} on {matrix} with {[strategy.axes for strategy in strategies.values()]}")
    check_against_reference(fn, args, graph, strategies)


@pytest.mark.parametrize(
    ("name", "is_ring"),
    [*itertools.product(SPELLINGS, (False, True))]
    if ALL_STRATEGIES
    else [("empty rows, finite", True)],
)
def test_a_split_sequence_gives_the_written_values_and_gradients(name, is_ring):
    fn, args = add_gradients(SPELLINGS[name]), make_arguments(42)
    graph, ops = trace_and_fuse(fn, args)
    check_against_reference(
        fn, args, graph, {op: make_sequence_strategy(op, 3, is_ring) for op in ops}
    )


@pytest.fixture
def cudnn_in_jax(monkeypatch):
    """Takes the CUDA branch, with JAX reference implementations of the two cuDNN kernels."""
    calls = []

    def compute_logits(q, k, scale, mask_type, sliding_window_length, **_):
        k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
        logits = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32")
        distances = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
        mask = (distances >= 0) & (distances < (sliding_window_length or np.inf))
        return jnp.where(mask | (mask_type.name == "NO_MASK"), logits, -np.inf)

    def combine_values(compute_logits, v):
        return jnp.einsum(
            "bhqk,bkhd->bqhd",
            compute_logits,
            jnp.repeat(v, compute_logits.shape[1] // v.shape[2], 2),
        )

    def run_forward(q, k, v, **settings):
        calls.append("forward")
        logits = compute_logits(q, k, **settings)
        return [
            combine_values(jax.nn.softmax(logits), v).astype(q.dtype),
            jax.nn.logsumexp(logits, -1),
        ]

    def run_backward(q, k, v, log_sum, result, cotangent, **settings):
        def compute_surrogate(q, k, v):
            probabilities = jnp.exp(compute_logits(q, k, **settings) - log_sum[..., None])
            return (
                (combine_values(probabilities, v) - probabilities.sum(-1).mT[..., None] * result)
                * cotangent
            ).sum()

        calls.append("backward")
        gradients = jax.grad(compute_surrogate, (0, 1, 2))(
            *(x.astype("float32") for x in (q, k, v))
        )
        return [x.astype(q.dtype) for x in gradients]

    monkeypatch.setattr(cudnn_primitives, "bind_forward", run_forward)
    monkeypatch.setattr(cudnn_primitives, "bind_backward", run_backward)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, cuda, default: cuda(*xs))
    jax.clear_caches()
    yield calls
    jax.clear_caches()


@pytest.mark.parametrize(
    ("name", "devices", "is_ring"),
    [("window", 1, False), *itertools.product(("library", "no mask"), (1, 2, 3), (False, True))]
    if ALL_STRATEGIES
    else [("library", 2, True)],
)
def test_tiled_and_ring_attention_with_cudnn_kernels(cudnn_in_jax, name, devices, is_ring):
    fn, args = add_gradients(PLAIN[name]), make_arguments(36, dtype=jnp.bfloat16)
    graph, ops = trace_and_fuse(fn, args, has_cudnn=True)
    strategies = {op: make_sequence_strategy(op, devices, is_ring) for op in ops if devices > 1}
    check_against_reference(fn, args, graph, strategies, tolerance=2e-2)
    assert set(cudnn_in_jax) == {"forward", "backward"}


def test_cuda_gets_cudnn_with_the_written_settings():
    args = make_arguments(36, dtype=jnp.bfloat16)
    for op in trace_and_fuse(add_gradients(PLAIN["window"]), args, has_cudnn=True)[1]:
        shard = apply_selection(op.make_unsharded())
        traced = jax.jit(shard.run).trace(*(jax.ShapeDtypeStruct(*x) for x in op.inputs))
        text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
        assert text.count("@__cudnn$fmhaSoftmax") == 1 and "dot_general" not in text
        assert "mask_type: CAUSAL" in text and "sliding_window_length: 10" in text


@given(st.integers(1, 5), st.integers(1, 9), st.integers(-40, 0), st.integers(0, 90), st.data())
def test_tiles_cover_each_score_of_the_band_once(devices, half, min_distance, max_distance, data):
    length = 2 * half * devices
    is_ring, is_mirrored = (devices > 1 and data.draw(st.booleans()) for _ in range(2))
    longest = data.draw(st.integers(1, 12))
    tiling = Tiling(
        length, length, Band(min_distance, max_distance), devices, is_ring, is_mirrored, longest
    )
    covered, (height, width) = np.zeros((length, length), int), tiling.tile
    for ring_step in tiling.list_ring_steps():
        for (_, top, above), (_, left, before) in ring_step.tiles.reshape(-1, 2, 3):
            covered[top + above : top + height, left + before : left + width] += 1
    distances = np.arange(length)[:, None] - np.arange(length)
    assert (
        covered.max() == 1
        and covered[(min_distance <= distances) & (distances <= max_distance)].all()
    )


@pytest.mark.parametrize("is_ring", [False, True])
def test_mirrored_tiling_balances_causal_work(is_ring):
    unsharded = Tiling(8192, 8192, Band(0, 8191), 1, False, False, 128)
    mirrored = unsharded._replace(devices=8, is_ring=is_ring, is_mirrored=True)
    assert unsharded.tile_count == 64 * 65 // 2 == 8 * mirrored.tile_count
    assert mirrored._replace(is_mirrored=False).tile_count > 1.8 * mirrored.tile_count
