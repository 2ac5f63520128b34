"""Attention matching, kernel selection, and the planning of fused attention."""

import jax
import jax.numpy as jnp
import pytest
from attention_spellings import (
    BLOCKWISE,
    NOT_ATTENTION,
    PLAIN,
    add_gradients,
    make_arguments,
    make_jax_attention,
    make_manual_attention,
)
from harness import (
    assert_same,
    check_parallelized,
    compute_work_fraction,
    make_slow_cluster,
    sample_normal,
)
from jax._src.cudnn import fused_attention_stablehlo
from jax.ad_checkpoint import checkpoint_name
from paths import PLAN_SAMPLES

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.layouts import DeviceMatrix
from shardplan.ops_info.families.nn.attention import Attention
from shardplan.ops_info.implementations.cudnn_attention import CudnnFlashAttention
from shardplan.ops_info.microbatch import build_microbatch_op, list_microbatch_strategies
from shardplan.passes.manager import fuse_ops
from shardplan.passes.padding import apply_padding
from shardplan.report.plan_summary import summarize_plan

LENGTH = 128
H100 = load_cluster("h100:8")
policies = jax.checkpoint_policies


def trace_and_fuse(fn, *args):
    function = Function(fn)
    return fuse_ops(trace_function(function, function.split_call(args, {})[0]).graph, H100)


def list_nodes(graph):
    return graph.body.list_nodes()


def list_attention_ops(graph):
    return [node.op for node in list_nodes(graph) if isinstance(node.op, Attention)]


def list_unsupported_reasons(graph):
    device = load_cluster("h100:1").device
    return [
        CudnnFlashAttention().check_support(op.make_unsharded(), device)
        for op in list_attention_ops(graph)
    ]


def stores_scores(graph):
    return any(y.type.shape[-2:] == (LENGTH, LENGTH) for x in list_nodes(graph) for y in x.outputs)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_attention_gets_cudnn_however_it_is_spelt(name):
    graph = trace_and_fuse(add_gradients(PLAIN[name]), *make_arguments(LENGTH, dtype=jnp.bfloat16))
    assert list_unsupported_reasons(graph) == [None, None]
    assert list_attention_ops(graph)[0].inputs[1].shape == (
        2,
        LENGTH,
        2,
        8,
    )  # Keys are not repeated.


@pytest.mark.parametrize("name", BLOCKWISE)
def test_other_attention_is_blockwise(name):
    graph = trace_and_fuse(
        add_gradients(BLOCKWISE[name]), *make_arguments(LENGTH, dtype=jnp.bfloat16)
    )
    _, backward = list_unsupported_reasons(graph)
    assert "cuDNN" in backward
    assert "bias" in name or not any(
        x.shape[-2:] == (LENGTH, LENGTH) for x in list_attention_ops(graph)[0].inputs
    )


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_is_not_proven_stays_as_written(name):
    graph = trace_and_fuse(add_gradients(NOT_ATTENTION[name]), *make_arguments(LENGTH))
    assert not list_attention_ops(graph) and len(graph.unfused_attention) == 1


def test_returned_weights_prevent_fusion():
    def compute_attention(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights.argmax(-1)

    ((source, reason),) = trace_and_fuse(
        compute_attention, *make_arguments(LENGTH, kv_heads=4)[:3]
    ).unfused_attention
    assert str(source).startswith("test_attention.py:") and "needed by argmax" in reason


def test_a_softmax_over_classes_is_no_attention():
    def compute_loss(x, table):
        return jax.nn.logsumexp(x @ table.T, -1).mean()

    graph = trace_and_fuse(
        jax.grad(compute_loss, (0, 1)), sample_normal(256, 8), sample_normal(512, 8)
    )
    assert not list_attention_ops(graph) and not graph.unfused_attention


def test_a_long_mask_is_recognised_without_being_materialized():
    q = jax.ShapeDtypeStruct((1, 2**18, 4, 8), jnp.bfloat16)
    graph = trace_and_fuse(lambda q: make_manual_attention()(q, q, q, {}), q)
    assert list_unsupported_reasons(graph) == [None]
    assert list_attention_ops(graph)[0].flops() == 2 * 2 * 4 * 8 * (2**18 * (2**18 + 1) // 2)


def make_loss(policy, scan, attend=PLAIN["library"]):
    def apply_layer(x, w):
        q, k, v = jnp.einsum("bsd,ndhe->nbshe", x, w["in"])
        rotated = q * jnp.cos(jnp.arange(x.shape[1]) / 7)[:, None, None]  # A scan hoists this.
        attention_output = checkpoint_name(attend(rotated, k, v, {}), "mixed")
        return x + jnp.einsum("bshe,hed->bsd", attention_output, w["out"]), None

    def compute_loss(weights, x):
        step = jax.checkpoint(apply_layer, policy=policy) if policy else apply_layer
        if scan:
            return jnp.square(jax.lax.scan(step, x, weights)[0]).mean()
        for i in range(2):
            x, _ = step(x, jax.tree.map(lambda w, i=i: w[i], weights))
        return jnp.square(x).mean()

    return compute_loss


def make_layer_arguments(batch=2, length=LENGTH):
    weights = {"in": sample_normal(2, 3, 16, 2, 8) / 4, "out": sample_normal(2, 2, 8, 16) / 4}
    return weights, sample_normal(batch, length, 16)


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize(
    ("policy", "forwards"),
    [
        (None, 1),
        (policies.nothing_saveable, 2),
        (policies.save_only_these_names("mixed"), 1),
        (policies.dots_saveable, 1),
    ],
)
def test_attention_runs_again_only_where_a_checkpoint_drops_its_result(policy, forwards, scan):
    graph = trace_and_fuse(jax.grad(make_loss(policy, scan)), *make_layer_arguments())
    names, copies = [op.name for op in list_attention_ops(graph)], 1 if scan else 2
    assert sorted(names) == ["attention"] * forwards * copies + ["attention_gradient"] * copies
    assert len(set(list_attention_ops(graph))) == 2 and not stores_scores(graph)


def test_offloaded_attention_outputs_do_not_stay_on_the_device():
    policy = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["mixed"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    steps = list_nodes(trace_and_fuse(jax.grad(make_loss(policy, False)), *make_layer_arguments()))
    results = {x.outputs[0] for x in steps if x.op.name == "attention"}
    operands = {y for x in steps if x.op.name == "attention_gradient" for y in x.inputs}
    assert len(results) == 2 and operands and results.isdisjoint(operands)


def test_one_long_sequence_is_split_along_its_length(tmp_path):
    fn, args = make_loss(None, True), make_layer_arguments(batch=1, length=384)
    plan = check_parallelized(fn, *args, sizes=(3,))
    (row,) = summarize_plan(plan)["attention"]
    assert (row["kernel"], row["splits"][0]) == ("blockwise", "queries")
    assert row["source"].startswith("attention_spellings.py:")
    plan.save(tmp_path / "plan.json")
    restored = shardplan.parallelize(fn, plan=tmp_path / "plan.json").plan(*args)
    assert summarize_plan(restored)["attention"] == [row] and restored.wire_bytes == plan.wire_bytes


@pytest.mark.filterwarnings("ignore:.*has no layouts")  # Another JAX traces the softmax otherwise.
def test_a_plan_of_the_first_release_restores_unfused():
    path, x = (
        PLAN_SAMPLES / "version1_attention.json",
        sample_normal(2, LENGTH, 8),
    )
    step = shardplan.parallelize(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, plan=path)
    graph = step.plan(x, x, x).graph
    assert stores_scores(graph) and list_attention_ops(fuse_ops(graph, H100))


def test_a_microbatch_of_attention_keeps_every_split():
    fn, matrix = add_gradients(PLAIN["library"]), DeviceMatrix((2,))
    for op in list_attention_ops(trace_and_fuse(fn, *make_arguments(LENGTH))):
        microbatch_op = build_microbatch_op(op, list_microbatch_strategies(op, 2)[0])
        others = [x for x in op.list_strategies(matrix) if not x.axes[0]]
        assert len(others) == 5 and set(microbatch_op.list_strategies(matrix)) == set(others)


def test_a_planned_attention_has_gradients():
    fn, (weights, x) = make_loss(None, True), make_layer_arguments()
    step = shardplan.parallelize(fn, cluster=make_slow_cluster(2))
    assert (
        list_attention_ops(step.plan(weights, x).graph)
        and compute_work_fraction(step.plan(weights, x)) < 0.6
    )
    assert_same(jax.grad(step)(weights, x), jax.jit(jax.grad(fn))(weights, x))


def test_scores_take_no_memory_once_compiled():
    fn, args = jax.grad(make_loss(None, True)), make_layer_arguments(length=2048)
    step = shardplan.parallelize(fn, cluster=make_slow_cluster(2))
    one_layer = 2 * 2048**2 * 4
    assert (
        max(get_compiled_peak(step.lower(*args).compile()), step.plan(*args).peak_bytes)
        < one_layer / 3
    )


def test_an_odd_batch_is_padded_through_attention():
    graph = apply_padding(
        trace_and_fuse(jax.grad(make_loss(None, True)), *make_layer_arguments(batch=23)), {23: 24}
    )
    assert [op.inputs[0].shape[0] for op in list_attention_ops(graph)] == [24, 24]


@pytest.fixture
def cudnn_is_installed(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)


@pytest.mark.usefixtures("cudnn_is_installed")
def test_explicit_cudnn_calls_give_the_same_ops():
    args, options = make_arguments(48, dtype=jnp.bfloat16), {"is_causal": True}
    fn = add_gradients(make_jax_attention(implementation="cudnn", **options))
    assert list_unsupported_reasons(trace_and_fuse(fn, *args)) == [None, None]
    step = shardplan.parallelize(fn, cluster=make_slow_cluster(2, 2))
    assert summarize_plan(step.plan(*args))["attention"][0]["splits"]
    assert_same(step(*args), jax.jit(add_gradients(make_jax_attention(**options)))(*args), 2e-2)


@pytest.mark.usefixtures("cudnn_is_installed")
def test_cudnn_with_a_bias_splits_by_batch_and_heads():
    attend = make_jax_attention(
        implementation="cudnn",
        bias=lambda more: more["bias"].astype(jnp.bfloat16),
        key_value_seq_lengths=lambda more: more["lengths"],
    )
    args = make_arguments(LENGTH, dtype=jnp.bfloat16)
    plan = shardplan.plan(add_gradients(attend), *args, cluster=make_slow_cluster(2, 2))
    (row,) = summarize_plan(plan)["attention"]
    assert (row["kernel"], row["splits"]) == ("cuDNN", ["batch", "heads"]) and not plan.fallbacks
    (backward,) = [x.shard for x, _ in plan.schedule.iter_kernels() if len(x.shard.outputs) == 4]
    assert [bool(y.partial) for y in backward.strategy.outputs] == [False, False, False, True]
