"""`recompute="auto"` fits whatever the program as written fits, and is predicted no slower."""

import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ALL_STRATEGIES,
    assert_same,
    compute_work_fraction,
    make_slow_cluster,
    sample_normal,
)
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from paths import PLAN_SAMPLES
from plan_samples import repeated_scans

import shardplan
from shardplan.executor import parallelized
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.planner.peak_usage import list_peak_usage

CLUSTER = make_slow_cluster(2)
CLUSTER["device"]["memory_bandwidth"] = 1e9
Shape = jax.ShapeDtypeStruct


def measure_compiled_bytes(step, *args):
    return get_compiled_peak(step.lower(*args).compile())


def build_mesh(device_count):
    return Mesh(np.array(jax.devices()[:device_count]), ("data",))


def build_training_step(kind, layer_count, width, row_count, *, is_scan=True, prevent_cse=True):
    """The gradient of checkpointed layers whose frozen weights are plain, pinned or quantized."""
    replicated = NamedSharding(build_mesh(2), PartitionSpec())

    def expand_weight(weight, scale):
        if kind == "pinned":
            return lax.with_sharding_constraint(weight, replicated)
        if kind == "codebook":
            return jnp.linspace(-8, 8, 16)[weight & 15] * scale
        return weight.astype("float32") * scale if kind == "int8" else weight

    def apply_layer(x, layer):
        (weight, scale), (down, up) = layer
        return x + jnp.tanh(x @ expand_weight(weight, scale) + x @ down @ up), None

    def compute_loss(adapters, frozen, x):
        body, layers = jax.checkpoint(apply_layer, prevent_cse=prevent_cse), (frozen, adapters)
        if is_scan:
            x, _ = lax.scan(body, x, layers)
        for i in range(0 if is_scan else layer_count):
            x, _ = body(x, jax.tree.map(lambda stack, i=i: stack[i], layers))
        return jnp.square(x).mean()

    weights = sample_normal(layer_count, width, width)
    weights = (weights * 4).astype("int8") if kind in ("int8", "codebook") else weights / width
    scales = np.full((layer_count, width), 0.25 / width, "float32")
    adapters = sample_normal(layer_count, width, 2) / 8, sample_normal(layer_count, 2, width) / 8
    return jax.grad(compute_loss), (adapters, (weights, scales), sample_normal(row_count, width))


def build_two_losses():
    """Two backward passes, whose checkpoints one forward/backward boundary cannot both restore."""
    gradient, args = build_training_step("plain", 8, 16, 256)

    def run_step(adapters, frozen, x):
        updated = jax.tree.map(jnp.subtract, adapters, gradient(adapters, frozen, x))
        return gradient(updated, frozen, x)

    return run_step, args


def sum_normalized_scores(chunks, keys):
    def add_scores(total, chunk):
        return total + jnp.exp(chunk @ keys.T).sum(0), None

    total, _ = lax.scan(add_scores, jnp.zeros(len(keys)), chunks)
    return lax.map(lambda chunk: (jnp.exp(chunk @ keys.T) / total).sum(1), chunks)


def test_equal_ops_of_two_scans_are_not_stacked(tmp_path):
    args = sample_normal(32, 16, 8) / 4, sample_normal(512, 8)
    step = shardplan.parallelize(sum_normalized_scores, CLUSTER)
    jit_bytes = measure_compiled_bytes(jax.jit(sum_normalized_scores), *args)
    assert measure_compiled_bytes(step, *args) <= jit_bytes
    assert_same(step(*args), jax.jit(sum_normalized_scores)(*args))
    plan = step.plan(*args)
    assert compute_work_fraction(plan) < 0.6
    plan.save(tmp_path / "plan.json")
    restored = shardplan.parallelize(sum_normalized_scores, plan=tmp_path / "plan.json")
    assert restored.plan(*args).peak_bytes == plan.peak_bytes


def test_a_plan_file_that_merged_two_scans_is_replayed():
    path = PLAN_SAMPLES / "version2_merged_scans.json"
    assert json.loads(path.read_text())["rewrites"]["recomputed"]
    step, args = (
        shardplan.parallelize(repeated_scans.step, plan=path),
        repeated_scans.build_arguments(),
    )
    assert_same(step(*args), jax.jit(repeated_scans.step)(*args), 1e-4)
    assert step.plan(*args).fits and compute_work_fraction(step.plan(*args)) < 0.6


def test_a_checkpoint_without_a_barrier_is_still_undone():
    step, args = build_training_step("plain", 4, 16, 256, prevent_cse=False)
    auto, written = (
        shardplan.plan(step, *args, cluster=CLUSTER, recompute=mode)
        for mode in ("auto", "as-written")
    )
    assert auto.step_seconds < 0.8 * written.step_seconds


@pytest.mark.parametrize("seed", range(100 if ALL_STRATEGIES else 4))
def test_auto_fits_and_is_no_slower_wherever_as_written_fits(seed):
    rng = random.Random(seed)
    fn, args = build_training_step(
        ["plain", "pinned", "int8", "codebook"][seed % 4],
        rng.choice([4, 6]),
        rng.choice([32, 128]),
        rng.choice([16, 256]),
        is_scan=rng.random() < 0.7,
        prevent_cse=rng.random() < 0.7,
    )
    unlimited = shardplan.parallelize(fn, CLUSTER, recompute="as-written")
    peak_bytes = max(unlimited.plan(*args).peak_bytes, measure_compiled_bytes(unlimited, *args))
    limit = peak_bytes * rng.choice([1.01, 1.2, 10])
    written = shardplan.plan(fn, *args, cluster=CLUSTER, memory_limit=limit, recompute="as-written")
    auto = shardplan.plan(fn, *args, cluster=CLUSTER, memory_limit=limit)
    assert auto.step_seconds <= written.step_seconds and compute_work_fraction(auto) < 0.7
    step = shardplan.parallelize(fn, CLUSTER, limit)
    assert measure_compiled_bytes(step, *args) <= limit
    assert_same(step(*args), jax.jit(fn)(*args), 1e-4)


def test_checkpoints_that_cannot_be_restored_are_kept():
    fn, args = build_two_losses()
    options = {"cluster": CLUSTER, "microbatches": 1}
    limit = shardplan.plan(fn, *args, recompute="as-written", **options).peak_bytes * 1.06
    plan = shardplan.plan(fn, *args, memory_limit=limit, **options)
    assert not plan.graph.rewrites.undoes_checkpoints and plan.options.recompute == "auto"


def test_a_joint_plan_fits_wherever_as_written_fits():
    fn, args = build_two_losses()

    def plan_jointly(recompute, limit=None):
        train = shardplan.parallelize(fn, recompute=recompute, microbatches=1)
        functions = {"train": (train, args), "read": (lambda frozen: frozen[0].sum(), args[1:2])}
        return shardplan.plan_together(functions, CLUSTER, limit)

    limit = plan_jointly("as-written").peak_bytes * 1.06
    auto, written = plan_jointly("auto", limit), plan_jointly("as-written", limit)
    assert auto.fits and auto.total_seconds <= written.total_seconds


def test_a_pipeline_fits_wherever_as_written_fits():
    fn, args = build_training_step("plain", 4, 16, 512)
    options = {"cluster": CLUSTER, "stages": 2, "microbatches": 4}
    limit = shardplan.plan(fn, *args, recompute="as-written", **options).peak_bytes
    auto, written = (
        shardplan.plan(fn, *args, memory_limit=limit, recompute=mode, **options)
        for mode in ("auto", "as-written")
    )
    assert auto.stages == 2 and auto.step_seconds <= written.step_seconds


def test_the_program_as_written_is_compiled_if_no_other_fits_once_compiled(monkeypatch):
    fn, args = build_training_step("plain", 4, 16, 256)
    written = shardplan.parallelize(fn, CLUSTER, recompute="as-written").lower(*args).compile()
    expected_bytes = get_compiled_peak(written)
    monkeypatch.setattr(
        parallelized,
        "get_compiled_peak",
        lambda compiled: 0 if get_compiled_peak(compiled) == expected_bytes else 10**9 + 1,
    )
    step = shardplan.parallelize(fn, CLUSTER, 10**9)
    assert_same(step(*args), jax.jit(fn)(*args), 1e-4)
    assert not step.plan(*args).graph.rewrites.undoes_checkpoints


@pytest.mark.parametrize("kind", ["int8", "codebook", "pinned"])
def test_weights_are_expanded_inside_the_microbatch_loop(kind, tmp_path):
    fn, args = build_training_step(kind, 16, 128, 16, is_scan=False)
    limit = 1.3e6 if kind == "pinned" else 0.8e6  # All expanded weights take 1.05 MB.
    plan = shardplan.plan(fn, *args, cluster=CLUSTER, memory_limit=limit, microbatches=2)
    assert plan.graph.rewrites.sinks_weights and compute_work_fraction(plan) < 0.7
    plan.save(tmp_path / "plan.json")
    step = shardplan.parallelize(fn, plan=tmp_path / "plan.json")
    assert step.plan(*args).peak_bytes == plan.peak_bytes
    assert_same(step(*args), jax.jit(fn)(*args), 1e-4)


def test_an_unrolled_scan_holds_few_replicated_weights_and_gradients():
    mesh, layer_count, width = build_mesh(8), 10, 8192
    replicated = NamedSharding(mesh, PartitionSpec())
    sharded = NamedSharding(mesh, PartitionSpec(None, "data"))

    @jax.checkpoint
    def apply_layer(x, w):
        return jnp.tanh(x @ lax.with_sharding_constraint(w, replicated))

    def compute_loss(weights, x):
        for w in weights:
            x = apply_layer(x, w)
        return jnp.square(x).mean()

    weights = [Shape((width, width), "float32")] * layer_count
    args, limit = (weights, Shape((1024, width), "float32")), layer_count * width * width * 4 * 0.8
    options = {"in_shardings": (sharded, None), "out_shardings": sharded}
    step = shardplan.parallelize(jax.grad(compute_loss), "h100:8", limit, **options)
    assert measure_compiled_bytes(step, *args) <= limit
    assert step.plan(*args).graph.rewrites.undoes_checkpoints


@pytest.mark.parametrize("options", [{"microbatches": 1}, {"stages": 2, "microbatches": 4}])
def test_the_items_of_no_plan_fits_add_up_to_the_peak(options):
    def compute_loss(weights, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum()

    args = Shape((16, 16, 16), "float32"), Shape((1024, 16), "float32")
    with pytest.raises(shardplan.NoPlanFitsError) as caught:
        shardplan.plan(
            jax.grad(compute_loss),
            *args,
            cluster=CLUSTER,
            memory_limit=1e5,
            recompute="as-written",
            **options,
        )
    plan, lines = caught.value.leanest, str(caught.value).splitlines()
    assert sum(item.nbytes for item in list_peak_usage(plan)) == plan.peak_bytes
    items = [line.split(maxsplit=2) for line in lines if line.startswith("  ")]
    units = {"B": 1, "kB": 1e3, "MB": 1e6}
    total = sum(float(number) * units[unit] for number, unit, _ in items)
    assert total == pytest.approx(plan.peak_bytes, rel=0.01)
    assert Path(__file__).name in items[0][2]
    assert ("stacked" in items[0][2]) == (plan.stages == 1)
    assert any(label.startswith("argument weights") for *_, label in items)
