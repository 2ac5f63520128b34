"""The timeline of a plan, and what kernels cost."""

import functools
import itertools
import json
import runpy
import statistics

import jax
import jax.numpy as jnp
import pytest
from paths import ROOT

import shardplan
from shardplan.cluster import load_cluster
from shardplan.executor.simulation import simulate
from shardplan.frontends.roles import assign_leaf_roles
from shardplan.frontends.tracing import trace_function
from shardplan.graph.analysis.liveness import Liveness
from shardplan.layouts.redistribution import Redistributor
from shardplan.models.builtin import build_named_model
from shardplan.planner.plan import Plan
from shardplan.planner.recipes.recipes import FSDP, RecipePlanner
from shardplan.schedule.timeline import to_chrome_trace

RECIPES = {"fsdp": FSDP, "both": FSDP.add_tensor_parallelism(4)}


@functools.cache
def trace_llama(scan):
    model = build_named_model("llama3-8b", layers=2, batch=512, seq=512, scan=scan)
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    return RecipePlanner(traced, model.roles), assign_leaf_roles(traced, model.roles)


@functools.cache
def plan_recipe(recipe, cluster="h100:16", scan=False):
    return trace_llama(scan)[0].plan_recipe(RECIPES[recipe], load_cluster(cluster), 8e10)


@pytest.fixture(params=[("fsdp",), ("both",), ("fsdp", "h100:16", True)], ids=str)
def plan(request):
    return plan_recipe(*request.param)


def make_shape(*sizes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def test_without_overlap_kernels_and_collectives_add_up(plan):
    timeline = simulate(plan, overlap=False)
    assert timeline.step_seconds == pytest.approx(plan.compute_seconds + plan.comm_seconds)
    assert timeline.exposed_comm_seconds == pytest.approx(plan.comm_seconds)


def test_the_timeline_matches_the_plans_totals(plan):
    timeline = shardplan.simulate(plan)
    assert (timeline.step_seconds, timeline.peak_bytes) == (plan.step_seconds, plan.peak_bytes)
    assert plan.compute_seconds < plan.step_seconds < plan.compute_seconds + 0.8 * plan.comm_seconds
    assert timeline.compute_seconds == pytest.approx(plan.compute_seconds)
    assert timeline.comm_seconds == pytest.approx(plan.comm_seconds)
    assert sum(event.bytes for event in timeline.events) == pytest.approx(plan.wire_bytes)
    assert max(e.start + e.seconds for e in timeline.events) == pytest.approx(timeline.step_seconds)
    assert max(nbytes for _, nbytes in timeline.memory) == timeline.peak_bytes
    assert sum(timeline.memory_by_kind.values()) == timeline.peak_bytes
    for stream in timeline.streams:
        stream_events = [event for event in timeline.events if event.stream == stream]
        assert stream_events
        assert all(
            a.start + a.seconds <= b.start + 1e-12 for a, b in itertools.pairwise(stream_events)
        )


def test_overlap_takes_only_the_memory_that_is_left(plan):
    liveness, redistributor = Liveness(plan.graph), Redistributor(plan.schedule.network)

    def lower_with_limit(limit):
        decisions = plan.decisions._replace(memory_target=limit)
        return Plan.from_decisions(plan.traced, liveness, redistributor, decisions, limit)

    no_overlap = lower_with_limit(plan.peak_bytes / 2)
    limited = lower_with_limit(no_overlap.peak_bytes)
    assert no_overlap.peak_bytes <= plan.peak_bytes
    assert limited.peak_bytes <= no_overlap.peak_bytes * 1.03
    assert no_overlap.step_seconds > limited.step_seconds >= plan.step_seconds * 0.999


def test_a_reduction_that_the_next_matmul_needs_is_exposed():
    def apply_mlp(x, up, down, last):
        hidden = shardplan.shard(x @ up, (1, 8))
        return shardplan.shard(hidden @ down, (1, 1)) @ shardplan.shard(last, (1, 8))

    plan = shardplan.plan(apply_mlp, *[make_shape(8192, 8192)] * 4, cluster="h100:8")
    assert plan.comm_seconds > 0
    assert simulate(plan).exposed_comm_seconds == pytest.approx(plan.comm_seconds)


def test_memory_by_kind_follows_the_roles():
    kinds = simulate(plan_recipe("fsdp"), trace_llama(False)[1]).memory_by_kind
    assert kinds["weights"] == pytest.approx(4 * 1.487e9 / 16, rel=0.01)
    assert kinds["optimizer state"] == pytest.approx(2 * kinds["weights"], rel=0.01)
    assert kinds["batch"] == 2 * 4 * 512 * 512 / 16
    assert kinds["gathered copies"] > 0 < kinds["activations"]


def test_events_grow_neither_with_devices_nor_with_a_long_scan():
    few, many = (len(simulate(plan_recipe("fsdp", f"h100:{n}")).events) for n in (16, 512))
    assert many < 1.2 * few

    def run_loop(x, w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=10**7)[0]

    plan = shardplan.plan(run_loop, make_shape(512, 512), make_shape(512, 512), cluster="h100:1")
    timeline = simulate(plan)
    assert len(timeline.events) < 30_000
    assert timeline.step_seconds == pytest.approx(plan.step_seconds)
    assert timeline.compute_seconds == pytest.approx(plan.compute_seconds)


def test_branches_and_empty_programs():
    def select_branch(x):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x)

    for fn in (select_branch, lambda x: x):
        plan = shardplan.plan(fn, make_shape(4096, 4096), cluster="h100:8")
        timeline = simulate(plan, overlap=False)
        assert timeline.step_seconds == pytest.approx(plan.step_seconds)
        assert timeline.peak_bytes == plan.peak_bytes


def test_the_trace_has_a_track_per_stream_and_one_of_memory():
    timeline = simulate(plan_recipe("fsdp"))
    records = json.loads(json.dumps(to_chrome_trace(timeline), allow_nan=False))["traceEvents"]
    assert [r["args"]["name"] for r in records if r["name"] == "thread_name"] == timeline.streams
    spans = [r for r in records if r["ph"] == "X"]
    assert len(spans) == len(timeline.events)
    assert max(r["ts"] + r["dur"] for r in spans) == pytest.approx(timeline.step_seconds * 1e6)
    assert max(r["args"]["bytes"] for r in records if r["ph"] == "C") == timeline.peak_bytes


def test_matmul_efficiency_follows_tile_occupancy():
    def compute_efficiency(rows, columns, depth, cluster="h100:1"):
        plan = shardplan.plan(
            jnp.matmul,
            make_shape(rows, depth, dtype="bfloat16"),
            make_shape(depth, columns, dtype="bfloat16"),
            cluster=cluster,
        )
        device = plan.cluster.device
        return (
            2 * rows * columns * depth / plan.step_seconds / device.flops / device.matmul_efficiency
        )

    assert 0.95 < compute_efficiency(16384, 16384, 16384) < 1
    assert compute_efficiency(16384, 16384, 512) < 0.75
    # 132 tiles are one wave, and one more row of them is a second.
    assert compute_efficiency(11 * 128 + 1, 12 * 128, 2048) < 0.85 * compute_efficiency(
        11 * 128, 12 * 128, 2048
    )
    assert compute_efficiency(8192, 8192, 8192, "tpu-v5p:1") == pytest.approx(1)
    assert compute_efficiency(8192, 8192, 1025, "tpu-v5p:1") == pytest.approx(1025 / 1152)


def test_predictions_are_near_published_measurements():
    accuracy = runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"))
    cases = itertools.product(["a100:8", "h200:8", "b200:8"], accuracy["MEBIBYTES"])
    pairs = itertools.starmap(accuracy["get_all_reduce_seconds"], cases)
    assert statistics.median(abs(predicted / measured - 1) for measured, predicted in pairs) < 0.15
    layer = accuracy["build_megatron_rows"]()[0]
    assert layer.predict() == pytest.approx(layer.measured, rel=0.1)
