"""The user's own loops and branches, before, inside and after the loop over microbatches."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, check_parallelized, make_random_plan, sample_normal
from jax import lax
from paths import PLAN_SAMPLES
from pipeline_models import make_low_bandwidth_cluster

import shardplan
from shardplan.executor.sharded import ShardedFunction
from shardplan.graph import ControlFlowNode, Node
from shardplan.graph.ir import LoopKind
from shardplan.passes.microbatching.transforms import apply_loss_chunking, apply_microbatching
from shardplan.passes.padding import apply_padding

MICROBATCH_COUNT = 4
WEIGHTS, BATCH = [sample_normal(16, 16, seed=i) / 4 for i in range(4)], sample_normal(24, 16)


def apply_layers(weights, x):
    return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)


def compute_loss(weights, x):
    return jnp.square(apply_layers(weights, x)).mean()


def train_with_returns(weights, x, reward_weights, observations):
    """The reversed scan has MICROBATCH_COUNT iterations, and more FLOPs than the gradient."""

    def add_reward(total, observation):
        total = apply_layers(reward_weights, observation) + 0.9 * total
        return total, total

    returns = lax.scan(add_reward, jnp.zeros_like(observations[0]), observations, reverse=True)[1]
    return jax.grad(compute_loss)(weights, x), returns


RETURNS_ARGUMENTS = (
    WEIGHTS,
    BATCH,
    [sample_normal(256, 256) / 16] * 2,
    sample_normal(MICROBATCH_COUNT, 256),
)


def check_pipeline(fn, *args, stages=2, tolerance=1e-4):
    """The results must be one device's, and each stage must run matmuls on every microbatch."""
    options = {"stages": stages, "microbatches": MICROBATCH_COUNT}
    step = shardplan.parallelize(fn, make_low_bandwidth_cluster(stages), **options)
    plan = step.plan(*args)
    for stage in range(stages):
        kernels = plan.programs.extract_stage_schedule(stage).iter_kernels()
        assert any(k.node.op.is_matmul and runs >= MICROBATCH_COUNT for k, runs in kernels)
    assert_same(step(*args), jax.jit(fn)(*args), tolerance)


def test_a_scan_as_long_as_the_microbatch_loop_is_not_pipelined():
    check_pipeline(train_with_returns, *RETURNS_ARGUMENTS)


def test_an_optimizer_may_iterate_as_often_as_there_are_microbatches():
    def orthogonalize_gradient(gradient):
        def run_iteration(_, x):
            return 1.5 * x - 0.5 * x @ x.T @ x

        return lax.fori_loop(
            0, MICROBATCH_COUNT, run_iteration, gradient / jnp.linalg.norm(gradient)
        )

    def run_train_step(weights, x):
        return [
            w - orthogonalize_gradient(g)
            for w, g in zip(weights, jax.grad(compute_loss)(weights, x))
        ]

    check_pipeline(run_train_step, WEIGHTS, BATCH[:4])


def test_loop_kinds_survive_later_passes():
    def compute_logits_loss(table, x):
        return jax.nn.logsumexp(x @ table, -1).sum()

    arguments = sample_normal(15, 512), sample_normal(256, 15)
    graph = shardplan.plan(jax.grad(compute_logits_loss), *arguments, cluster="cpu:1").graph
    graph = apply_padding(apply_loss_chunking(apply_microbatching(graph, 2), 2), {15: 16})
    steps = (step for block, _ in graph.body.walk_blocks() for step in block.ops)
    kinds = [
        step.params["kind"] for step in steps if isinstance(step, ControlFlowNode) and step.blocks
    ]
    assert kinds == [LoopKind.MICROBATCHES, LoopKind.LOSS_CHUNKS]


def test_a_plan_file_that_pipelined_the_users_scan_gives_right_results():
    """Release 0.1.0 wrote this file. Its cuts and stages are those of the reversed scan."""
    path = PLAN_SAMPLES / "version2_pipelined_scan.json"
    step = shardplan.parallelize(train_with_returns, plan=path)
    with pytest.warns(UserWarning) as caught:
        results = step(*RETURNS_ARGUMENTS)
    assert any("moved to their new stages" in str(warning.message) for warning in caught)
    assert_same(results, jax.jit(train_with_returns)(*RETURNS_ARGUMENTS), 1e-4)


STACK = sample_normal(MICROBATCH_COUNT, 16, 16) / 4


def apply_layer(x, w):
    return jnp.tanh(x @ w)


def scan_layers(stack, x, layer=apply_layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


def make_gradient_fn(model):
    return jax.grad(lambda stack, x: jnp.square(model(stack, x).astype("float32")).sum())


def check_microbatches(fn, *args, tolerance=1e-4):
    """The results must be one device's, with most matmul FLOPs in the loop over microbatches."""
    options = {"microbatches": MICROBATCH_COUNT, "tolerance": tolerance}
    graph = check_parallelized(fn, *args, sizes=(2,), max_fraction=0.8, **options).graph
    (loop,) = (s for s in graph.body.ops if isinstance(s, ControlFlowNode) and "kind" in s.params)
    assert count_matmul_flops(loop.blocks[0]) > count_matmul_flops(graph.body) / 2


def count_matmul_flops(outer):
    steps = ((step, runs) for block, runs in outer.walk_blocks() for step in block.ops)
    return sum(s.op.flops() * runs for s, runs in steps if isinstance(s, Node) and s.op.is_matmul)


def repeat_layer(stack, x):
    return lax.fori_loop(0, 3, lambda _, x: apply_layer(x, stack[0]) + stack[1, 0], x)


def select_layer(stack, x):
    return lax.cond(stack[0, 0, 0] > 0, apply_layer, lambda x, w: x @ w.T, x, stack[1])


def scan_float32_layers(stack, x):
    def apply_layer(x, w):
        return jnp.tanh(jnp.dot(x, w, preferred_element_type="float32")).astype(x.dtype)

    return scan_layers(stack, x, apply_layer)


@pytest.mark.parametrize("model", [scan_layers, repeat_layer, select_layer, scan_float32_layers])
def test_float16_gradients_pass_through_loops_and_branches(model):
    arguments = STACK.astype("float16"), BATCH.astype("float16")
    check_microbatches(make_gradient_fn(model), *arguments, tolerance=1e-2)


def test_float16_terms_do_not_overflow_in_a_scan():
    """Each microbatch's gradient exceeds 65504, and together they cancel."""

    def compute_loss(stack, x, signs):
        y = scan_layers(stack, x, jnp.matmul)
        return (y * signs).astype("float32").sum()

    stack = np.stack([np.eye(16, dtype="float16")] * 3)
    x = np.full((24, 16), 256, "float16")
    signs = x * np.repeat(np.float16([1, -1]), 12)[:, None]
    step = shardplan.parallelize(jax.grad(compute_loss), "cpu:1", microbatches=2)
    np.testing.assert_array_equal(step(stack, x, signs), 0)


def map_over_gradients(stack, x):
    return lax.map(lambda g: g / jnp.linalg.norm(g), make_gradient_fn(scan_layers)(stack, x))


def iterate_on_a_partial_sum(stack, x):
    """The scan's initial carry is a sum over the batch, and its body has matmuls."""
    gradient = jax.grad(compute_loss)([*stack], x)[0]
    return lax.scan(lambda g, _: (1.1 * g - 0.1 * g @ (g.T @ g), None), gradient, length=3)[0]


@make_gradient_fn
def normalize_weights(stack, x):
    return scan_layers(stack, x, lambda x, w: apply_layer(x, 4 * w / jnp.linalg.norm(w)))


@make_gradient_fn
def chain_scans_between_matmuls(stack, x):
    x = apply_layer(x, stack[0])
    matmuls = lax.scan(lambda total, w: (total + w, total * w), stack[0], stack)[1]
    total = lax.scan(lambda total, w: (total / 2 + w, None), stack[1], matmuls, reverse=True)[0]
    return apply_layer(apply_layer(x, lax.stop_gradient(total)), stack[2])


def scan_over_output_rows(stack, x):
    rows = scan_layers(stack, x)
    returns = lax.scan(lambda total, y: (0.9 * total + y, total), rows[0], rows, reverse=True)
    return make_gradient_fn(scan_layers)(stack, x), returns


def scan_over_activations(stack, x):
    def compute_loss(stack):
        y, activations = lax.scan(lambda x, w: (apply_layer(x, w), x), x, stack, reverse=True)
        return y.sum(), activations

    gradient, activations = jax.grad(compute_loss, has_aux=True)(stack)
    return gradient, lax.scan(lambda peak, x: (jnp.maximum(peak, x.max()), peak), 0.0, activations)


@pytest.mark.parametrize(
    "fn",
    [
        map_over_gradients,
        iterate_on_a_partial_sum,
        normalize_weights,
        chain_scans_between_matmuls,
        scan_over_output_rows,
        scan_over_activations,
    ],
)
def test_scans_on_either_side_of_the_microbatch_loop(fn):
    check_microbatches(fn, STACK, BATCH)


def map_over_rows(stack, x):
    return lax.map(lambda row: apply_layers(stack, row), x)


def center_rows(stack, x):
    return scan_layers(stack, x, lambda x, w: apply_layer(x - x.mean(0), w))


def print_weights(stack, x):
    def print_and_apply(x, w):
        lax.cond(w[0, 0] > 9, lambda: jax.debug.print("large"), lambda: None)
        return apply_layer(x, w)

    return scan_layers(stack, x, print_and_apply)


def accumulate_nonlinearly(stack, x):
    return lax.fori_loop(0, 3, lambda i, x: apply_layer(x, jnp.sin(i * stack[0])), x)


@pytest.mark.parametrize(
    "model, row_count, reason",
    [
        (map_over_rows, 24, r"scan at \S+ iterates over the rows of the batch"),
        (center_rows, 24, r"reduce_sum at \S+ couples the rows of the batch"),
        (print_weights, 24, r"cond at \S+ has a side effect"),
        (accumulate_nonlinearly, 24, r"mul at \S+ is in a loop or branch, and needs dot_general"),
        (scan_layers, 25, r"4 does not divide the batch size \(25\)"),
    ],
)
def test_the_error_names_the_unsupported_op(model, row_count, reason):
    arguments = STACK, sample_normal(row_count, 16)
    with pytest.raises(shardplan.StrategyError, match=reason):
        shardplan.plan(make_gradient_fn(model), *arguments, cluster="cpu:1", microbatches=4)


def test_loss_chunks_in_a_scan_keep_the_values_that_a_later_scan_reads():
    def compute_row_maxima(table, xs):
        def compute_loss(_, x):
            return None, jax.nn.logsumexp(x @ table, -1)

        losses = lax.scan(compute_loss, None, xs)[1]
        return lax.map(jnp.max, losses)

    def rewrite_graph(graph, _):
        return apply_loss_chunking(graph, 2)

    arguments = sample_normal(8, 256), sample_normal(3, 64, 8)
    plan = make_random_plan(
        random.Random(0), compute_row_maxima, arguments, (2,), {}, rewrite_graph
    )
    assert plan.graph.rewrites.loss_chunks == 2
    assert_same(jax.jit(ShardedFunction(plan))(*arguments), compute_row_maxima(*arguments))
