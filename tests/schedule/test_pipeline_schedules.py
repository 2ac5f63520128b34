"""Every schedule runs each task once and in order, bounds its memory, and matches one device."""

import collections
import functools
import json

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, sample_normal
from hypothesis import given, settings
from hypothesis import strategies as st
from pipeline_models import assert_stages_balanced, make_low_bandwidth_cluster

import shardplan
from shardplan import cli
from shardplan.passes.pipeline.tasks import Task, TaskKind
from shardplan.planner.pipelines.estimates import ShapeCandidate, ShapeEstimator
from shardplan.planner.pipelines.shape import PipelineShape
from shardplan.schedule.pipeline.ordering import ScheduleKind, simulate_tasks

ONE_F_ONE_B, ZERO_BUBBLE = ScheduleKind
LAYERS, ROWS = [sample_normal(32, 32) / (5 + i / 8) for i in range(12)], sample_normal(48, 32)


def compute_gradient(layers, x, dtype=jnp.float32):
    def compute_loss(layers):
        y = functools.reduce(lambda x, w: jnp.tanh(x @ w.astype(dtype)), layers, x.astype(dtype))
        return jnp.square(y.astype(jnp.float32)).mean()

    return jax.grad(compute_loss)(layers)


def plan_with_shape(shape, fn, cluster, *args):
    """Returns a step and its plan, with the search forced to the pipeline shape `shape`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ShapeEstimator, "rank_candidates", lambda *_: iter([ShapeCandidate(0, shape, 1, 1)])
        )
        step = shardplan.parallelize(fn, cluster, stages=shape.stages)
        return step, step.plan(*args)


@functools.cache
def plan_three_stages(chunks, kind):
    cluster = make_low_bandwidth_cluster(3)
    cluster["levels"][0]["bandwidth"] *= 100
    return plan_with_shape(
        PipelineShape(3, 6, chunks, kind), compute_gradient, cluster, LAYERS, ROWS
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([1, 2]),
    st.sampled_from(ScheduleKind),
    st.integers(1, 12),
    st.sampled_from([1, 1.5, 2]),
    st.randoms(),
)
def test_in_flight_microbatches_do_not_grow_with_the_microbatch_count(
    chunks, kind, rounds, lead, random
):
    plan = plan_three_stages(chunks, kind)[1]
    programs, count = plan.programs, 3 * rounds
    seconds = {task: random.uniform(0.001, 0.05) for task in programs.by_task}
    policy = plan.shape.make_policy(lead)._replace(microbatches=count)
    ends, runs, free_times = {}, collections.Counter(), collections.Counter()
    for start, end, task, microbatch in simulate_tasks(
        programs.graph, seconds, programs.sends, policy
    ):
        if isinstance(task, Task) and task.is_repeated:
            producers = [w.producer for w in task.inputs if w.producer and w.producer.is_repeated]
            assert start >= max([free_times[task.stage], *(ends[x, microbatch] for x in producers)])
            ends[task, microbatch] = free_times[task.stage] = end
            runs[task.stage, task.kind] += 1
            last = TaskKind.WEIGHTS if kind is ZERO_BUBBLE else TaskKind.BACKWARD
            in_flight = runs[task.stage, TaskKind.FORWARD] - runs[task.stage, last]
            assert in_flight <= lead * (3 * chunks + 2 * chunks - 1) + 1
    assert len(ends) == count * sum(task.is_repeated for task in programs.by_task)


def test_chunks_and_weight_gradients_each_shrink_the_bubble():
    plain, interleaved, zero_bubble = (
        plan_three_stages(*schedule)[1]
        for schedule in [(1, ONE_F_ONE_B), (2, ONE_F_ONE_B), (1, ZERO_BUBBLE)]
    )
    assert 0.2 < plain.bubble_seconds / plain.step_seconds < 0.3  # Two tasks in eight.
    assert interleaved.bubble_seconds < plain.bubble_seconds
    assert zero_bubble.bubble_seconds < plain.bubble_seconds * 0.6


@pytest.mark.parametrize("chunks, kind", [(1, ONE_F_ONE_B), (2, ONE_F_ONE_B), (2, ZERO_BUBBLE)])
def test_each_schedule_matches_one_device(chunks, kind):
    step, plan = plan_three_stages(chunks, kind)
    assert_stages_balanced(plan, 3)
    assert_same(step(LAYERS, ROWS), compute_gradient(LAYERS, ROWS), 1e-4)


def test_a_bfloat16_matmul_returns_the_dtype_of_its_accumulator():
    cluster, narrow = (
        make_low_bandwidth_cluster(2),
        functools.partial(compute_gradient, dtype=jnp.bfloat16),
    )
    cluster["device"]["fused_attention"] = True
    step, plan = plan_with_shape(
        PipelineShape(2, 2, 1, ZERO_BUBBLE), narrow, cluster, LAYERS[:4], ROWS
    )
    matmuls = [k.node.op for k, _ in plan.schedule.iter_kernels() if k.node.op.is_matmul]
    types = [(op.inputs[0].dtype, op.outputs[0].dtype) for op in matmuls]
    assert types.count((jnp.bfloat16, jnp.float32)) == 4
    assert_same(step(LAYERS[:4], ROWS), narrow(LAYERS[:4], ROWS), 2e-2)


def test_a_large_head_leaves_the_last_stage_fewer_layers():
    def apply_with_head(layers, head, x):
        return compute_gradient([*layers, head], x)

    arguments = LAYERS[:8], sample_normal(32, 128), ROWS
    plan = shardplan.plan(
        apply_with_head,
        *arguments,
        cluster=make_low_bandwidth_cluster(2),
        stages=2,
        microbatches=12,
    )
    assert_stages_balanced(plan, 2)
    assert [placement.stages for placement in plan.arguments.placements[:9]] == [(0,)] * 6 + [
        (1,)
    ] * 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"stages": 3}, "4 devices divide into 2, 4 stages of adjacent devices, not 3"),
        ({"stages": 2, "microbatches": 1}, "at least 2 microbatches"),
        ({"stages": 4}, "at most 2 sequential chunks, not 4"),
    ],
)
def test_infeasible_stage_counts_are_refused(options, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        shardplan.plan(
            lambda a, b, x: x @ a @ b,
            *LAYERS[:2],
            ROWS,
            cluster=make_low_bandwidth_cluster(4),
            **options,
        )


def test_the_report_and_the_trace_show_every_stage(tmp_path, capsys):
    model = "gpt2 --layers 4 --batch 8 --seq 128 --cluster h100:2 --stages 2 --microbatches 4"
    assert cli.main(["simulate", *model.split(), "--json", f"--trace={tmp_path}/t.json"]) == 0
    report = json.loads(capsys.readouterr().out)
    stages = report["pipeline"]["stages"]
    assert len(stages) == 2 and all(x["layers"] and x["peak_bytes"] for x in stages)
    for stage in stages:
        assert stage["busy_seconds"] + stage["bubble_seconds"] == pytest.approx(
            report["step_seconds"]
        )
    trace = (tmp_path / "t.json").read_text()
    assert "stage 0" in trace and "stage 1" in trace
