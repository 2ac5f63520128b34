"""The standard recipes have the expected layouts and collectives, and match one device."""

import functools
from collections import Counter
from dataclasses import replace

import jax
import pytest
from harness import compute_work_fraction, make_slow_cluster

from shardplan import StrategyError
from shardplan.cluster import load_cluster
from shardplan.executor.measure.verify import compare_with_one_device
from shardplan.frontends.roles import Role, assign_leaf_roles
from shardplan.frontends.tracing import trace_function
from shardplan.models.load import load_model
from shardplan.planner.recipes.recipes import (
    DATA_PARALLEL,
    FSDP,
    ZERO_1,
    RecipePlanner,
    make_tensor_parallel,
)


@functools.cache
def trace_model(name="llama3-8b", **options):
    model = load_model(name, **{"layers": 2, "batch": 16, "seq": 512} | options)
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    return model, RecipePlanner(traced, model.roles)


def plan_recipe(recipe, cluster="h100:8", limit=8e10, **options):
    return trace_model(**options)[1].plan_recipe(recipe, load_cluster(cluster), limit)


def compute_local_fraction(plan, role):
    roles = assign_leaf_roles(plan.traced, trace_model()[0].roles)
    buffers = [
        b for b, buffer_role in zip(plan.schedule.program.arguments, roles) if buffer_role is role
    ]
    return sum(b.nbytes for b in buffers) / sum(b.value.type.nbytes for b in buffers)


def count_collectives(plan, shape):
    """Counts, by kind, the collectives on tensors of `shape`."""
    counts = Counter()
    for c in plan.collectives:
        counts[str(c.kind)] += c.runs * sum(tensor.shape == shape for tensor in c.tensors)
    return +counts


@pytest.mark.parametrize(
    ("recipe", "weights", "optimizer", "collectives"),
    [
        (DATA_PARALLEL, 1, 1, {"all-reduce": 2}),
        (ZERO_1, 1, 1 / 8, {"reduce-scatter": 2, "all-gather": 2}),
        (FSDP, 1 / 8, 1 / 8, {"reduce-scatter": 2, "all-gather": 4}),
    ],
)
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_data_parallel_recipes_split_only_the_batch(
    recipe, weights, optimizer, collectives, recompute
):
    plan = plan_recipe(recipe, recompute=recompute)
    assert compute_local_fraction(plan, Role.WEIGHTS) == pytest.approx(weights, rel=1e-3)
    assert compute_local_fraction(plan, Role.OPTIMIZER) == pytest.approx(optimizer, rel=1e-3)
    matmuls = [kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.is_matmul]
    for buffer in (buffer for kernel in matmuls for buffer in kernel.inputs):
        sharded_sizes = [
            size for size, axes in zip(buffer.value.type.shape, buffer.layout.dims) if axes
        ]
        assert sharded_sizes == ([16] if buffer.value.type.rank > 2 else [])
    both = count_collectives(plan, (4096, 14336)) + count_collectives(plan, (14336, 4096))
    assert both == {kind: 3 * count for kind, count in collectives.items()}


def test_tensor_parallel_reduces_as_megatron_does():
    """Four reductions per layer, plus one before the first layer and one after the last."""
    stream = 16, 512, 4096
    plain, sequence = (
        plan_recipe(make_tensor_parallel(8, s), recompute="none") for s in (False, True)
    )
    assert count_collectives(plain, stream) == {"all-reduce": 4 * 2 + 2}
    # An all-to-all of the shard may avoid the global transpose that a reduce-scatter needs.
    assert count_collectives(sequence, stream).keys() - {"all-to-all"} == {
        "reduce-scatter",
        "all-gather",
    }
    assert count_collectives(sequence, stream)["reduce-scatter"] == 4 * 2 + 2
    assert compute_local_fraction(plain, Role.WEIGHTS) == pytest.approx(1 / 8, rel=1e-3)
    assert sequence.peak_bytes < plain.peak_bytes


@pytest.mark.parametrize("options", [{"scan": True}, {"name": "mixtral-8x7b"}, {"name": "gpt2"}])
def test_tensor_parallelism_stays_inside_a_node(options):
    plan = plan_recipe(FSDP.add_tensor_parallelism(4), "h100:16", **options)
    assert plan.matrix.sizes == (2, 2, 4)
    assert (
        compute_local_fraction(plan, Role.WEIGHTS) <= 1 / 4
    )  # GPT-2's odd vocabulary is not sharded.
    assert compute_work_fraction(plan) < 1.2 / 16


def test_a_recipe_that_does_not_fit_still_returns_a_plan():
    assert not plan_recipe(DATA_PARALLEL, limit=1e10).fits
    assert plan_recipe(FSDP, limit=1e10).fits


@pytest.mark.parametrize(
    ("recipe", "cluster", "options", "reason"),
    [
        (FSDP, "h100:32", {}, r"32 devices do not divide the batch \(16\)"),
        (make_tensor_parallel(16), "h100:16", {}, r"do not divide heads or hidden units \(8\)"),
        (make_tensor_parallel(3), "h100:8", {}, "groups of 3"),
        (ZERO_1, "h100:8", {"mode": "decode"}, "no optimizer state"),
    ],
)
def test_a_recipe_says_why_it_cannot_apply(recipe, cluster, options, reason):
    with pytest.raises(StrategyError, match=reason):
        plan_recipe(recipe, cluster, **options)


def test_recipes_need_weights_and_a_batch():
    traced = plan_recipe(FSDP).traced
    roles = ["weights"] * len(traced.argument_tree.children())
    with pytest.raises(StrategyError, match="not known which arguments"):
        RecipePlanner(traced, roles).plan_recipe(FSDP, load_cluster("h100:8"), 8e10)


def test_a_recipe_matches_one_device():
    options = {"name": "gpt2-tiny", "layers": 1, "seq": 16}
    plan = plan_recipe(
        replace(FSDP.add_tensor_parallelism(2), context=2), make_slow_cluster(2, 4), **options
    )
    assert compute_work_fraction(plan) < 1.2 / 8
    leaves = jax.tree.leaves(trace_model(**options)[0].make_args())
    assert compare_with_one_device(plan, leaves).matches
