"""Pipelines match one device, with the work balanced across stages."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, sample_normal
from pipeline_models import (
    BATCH,
    apply_layers,
    apply_with_skips,
    assert_stages_balanced,
    init_state,
    make_low_bandwidth_cluster,
    make_training_step,
    run_two_steps,
    scan_layers,
)
from processes import run_job

import shardplan
from shardplan.executor.memory_limit import get_compiled_peak

KEY = jax.random.key(1)


@functools.cache
def build_pipelined_step(body, stages, size):
    options = {"stages": stages, "microbatches": 4, "donate_argnums": 0}
    return shardplan.parallelize(
        make_training_step(body), make_low_bandwidth_cluster(stages, size), **options
    )


@pytest.mark.parametrize(
    "body, stages, size", [(apply_layers, 2, 2), (scan_layers, 3, 1), (apply_with_skips, 4, 1)]
)
def test_two_steps_with_dropout_uneven_masks_tied_weights_and_a_global_norm(body, stages, size):
    step, state = build_pipelined_step(body, stages, size), init_state(body, jax.random.key(1))
    plan = step.plan(state, BATCH)
    assert_stages_balanced(plan, stages)
    first = step(state, BATCH)[0]
    shardings = [x.sharding for x in jax.tree.leaves(first)]
    second = step(first, BATCH)
    assert_same(second, run_two_steps(body), 1e-4)
    assert shardings == [x.sharding for x in jax.tree.leaves(second[0])]
    assert shardings == jax.tree.leaves(plan.in_shardings[0])
    assert all(x.is_deleted() for x in jax.tree.leaves(first["momentum"]))
    assert len(second[1].sharding.device_set) == stages * size  # Every stage has the loss.
    assert get_compiled_peak(step.lower(second[0], BATCH).compile()) < 1.5 * plan.peak_bytes


def test_stacked_weights_are_one_array_sharded_over_the_stages():
    state = jax.eval_shape(lambda: init_state(scan_layers, KEY))
    like = build_pipelined_step(scan_layers, 3, 1).plan(state, BATCH).abstract_args[0]
    state = shardplan.initialize(functools.partial(init_state, scan_layers), KEY, like=like)
    assert_same(state, init_state(scan_layers, KEY))
    shards = state["momentum"]["layers"]["up"].addressable_shards
    assert [(s.device.id, s.index[0]) for s in shards] == [
        (i, slice(2 * i, 2 * i + 2)) for i in range(3)
    ]
    assert len(state["weights"]["table"].sharding.device_set) == 1


def test_a_saved_pipeline_runs_with_no_search(tmp_path):
    state, path = init_state(scan_layers, jax.random.key(1)), tmp_path / "plan.json"
    plan = build_pipelined_step(scan_layers, 3, 1).plan(state, BATCH)
    plan.save(path)
    saved = shardplan.load_plan(path)
    assert (saved.stages, saved.in_shardings) == (3, plan.in_shardings)
    step = shardplan.parallelize(make_training_step(scan_layers), plan=saved, donate_argnums=0)
    assert step.plan(state, BATCH).step_seconds == plan.step_seconds
    with pytest.raises(
        shardplan.ShardplanError, match=r"3 stages, which cannot run under jax\.jit"
    ):
        jax.jit(step)(state, BATCH)
    assert_same(step(step(state, BATCH)[0], BATCH), run_two_steps(scan_layers), 1e-4)
    for edit, message in [
        (lambda d: d["pipeline"]["cuts"].reverse(), "3 chunks need 2 increasing cuts"),
        (
            lambda d: d["arguments"][0].update(stages=[7]),
            r"cannot be placed on the stages \[7\] of 3",
        ),
    ]:
        edit(document := json.loads(saved.document.to_json()))
        path.write_text(json.dumps(document))
        with pytest.raises(shardplan.ShardplanError, match=message):
            shardplan.parallelize(make_training_step(scan_layers), plan=path).plan(state, BATCH)


def run_forward(layers, x, scale):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w) * scale, None), x, layers)[0]


def test_a_forward_pass_is_a_pipeline_only_on_its_own():
    layers, x = sample_normal(4, 64, 64) / 8, sample_normal(48, 64)
    step = shardplan.parallelize(
        run_forward, make_low_bandwidth_cluster(2), memory_limit=layers.nbytes * 1.5
    )
    assert_stages_balanced(step.plan(layers, x, 2.0), 2)
    assert_same(step(layers, x, 2.0), run_forward(layers, x, 2.0))
    pinned = shardplan.parallelize(
        run_forward, make_low_bandwidth_cluster(2), stages=2, microbatches=2
    )
    assert_same(jax.jit(pinned)(layers, x, 2.0), run_forward(layers, x, 2.0))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return run_job("two_hosts_in_stages.py", 2, tmp_path_factory.mktemp("stages"))


@pytest.mark.parametrize("stages", "234")
def test_two_processes_match_one_device(reports, stages):
    first, second = (process[stages] for process in reports)
    np.testing.assert_allclose([first["loss"], second["loss"]], first["expected loss"], rtol=1e-4)
    assert first["error"] < 1e-4 and second["error"] < 1e-4
    assert (
        0.25 < first["local fraction"] < 0.75
        and first["local fraction"] + second["local fraction"] < 1.01
    )


def test_pipeline_state_is_resharded_and_restored_across_processes(reports):
    for process in reports:
        assert process["moved error"] < 1e-4 and process["restored error"] < 1e-4


def test_all_stop_when_a_stage_raises(reports):
    assert "a stage failed" in reports[0]["failure"] and "a stage failed" in reports[1]["failure"]
    assert "the pipeline stopped in process 0" in reports[1]["failure"]
    assert all("restart the job" in process["afterwards"] for process in reports)


def test_three_processes_match_one_device_over_the_transfer_server(tmp_path):
    for report in run_job("three_hosts_in_stages.py", 3, tmp_path):
        assert max(report["errors"]) < 1e-4
