"""An entry in `IMPLEMENTATIONS` is costed by the search and run by the executor."""

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, check_strategies, make_slow_cluster, sample_normal

import shardplan
from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel, KernelWork, Work
from shardplan.layouts import DeviceMatrix
from shardplan.ops_info import Implementation
from shardplan.ops_info.implementations import IMPLEMENTATIONS
from shardplan.ops_info.kernel_costs import estimate_op_seconds
from shardplan.ops_info.wrapper import OpWrapper

CLUSTER = make_slow_cluster(4)
WEIGHTS, BATCH = sample_normal(16, 16) / 4, sample_normal(64, 16, seed=1)


class RecordingImplementation(Implementation):
    """Records the shards that it runs, and costs `flops`."""

    name = "recording"

    def __init__(self, op_name, flops=0, unsupported_reason=None):
        self.op_names, self.flops, self.unsupported_reason = (op_name,), flops, unsupported_reason
        self.shards = []

    def check_support(self, shard, device):
        return "it has no collectives" if shard.communicates else self.unsupported_reason

    def count_work(self, shard):
        return Work([KernelWork(self.flops, launch_count=0)])

    def run(self, shard, *inputs):
        self.shards.append(shard)
        if shard.op.name == "tanh":
            return 2 * jax.nn.sigmoid(2 * inputs[0]) - 1
        return shard.op.apply(*inputs)


@pytest.fixture
def register():
    """Appends to the list in place, as a new line in its definition would."""
    original = list(IMPLEMENTATIONS)
    yield IMPLEMENTATIONS.append
    IMPLEMENTATIONS[:] = original


def compute_gradient(weights, batch):
    return jax.grad(lambda w: jnp.sum(jnp.cumsum(jnp.tanh(batch @ w), 1) ** 2) / 100)(weights)


def plan_gradient():
    return shardplan.plan(compute_gradient, WEIGHTS, BATCH, cluster=CLUSTER)


def list_kernels(plan, op_name):
    return [kernel for kernel, _ in plan.schedule.iter_kernels() if kernel.node.op.name == op_name]


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("op_name", ["tanh", "dot_general", "cumsum"])
def test_cheaper_implementation_is_selected_and_run(register, op_name, microbatches):
    register(implementation := RecordingImplementation(op_name, flops=1))
    step = shardplan.parallelize(
        compute_gradient, cluster=CLUSTER, devices=jax.devices()[:4], microbatches=microbatches
    )
    assert_same(step(WEIGHTS, BATCH), jax.jit(compute_gradient)(WEIGHTS, BATCH), 1e-4)
    kernels = list_kernels(step.plan(WEIGHTS, BATCH), op_name)
    assert kernels and all(kernel.shard.implementation is implementation for kernel in kernels)
    assert all(kernel.seconds == 1 / CLUSTER["device"]["flops"] for kernel in kernels)
    assert isinstance(kernels[0].node.op, OpWrapper) == (op_name == "cumsum" and microbatches > 1)
    assert implementation.shards
    assert not any(isinstance(shard.op, OpWrapper) for shard in implementation.shards)


def test_search_chooses_the_strategy_that_a_cheaper_implementation_supports(register):
    class UnshardedOnly(RecordingImplementation):
        def check_support(self, shard, device):
            return "it cannot be sharded" if shard.strategy.shard_count > 1 else None

    def plan_matmul():
        return shardplan.plan(
            jax.lax.dot, sample_normal(64, 512), sample_normal(512, 64), cluster=CLUSTER
        )

    assert list_kernels(plan_matmul(), "dot_general")[0].shard.strategy.shard_count == 4
    register(implementation := UnshardedOnly("dot_general"))
    (kernel,) = list_kernels(plan_matmul(), "dot_general")
    assert kernel.shard.strategy.shard_count == 1 and kernel.shard.implementation is implementation
    assert estimate_op_seconds(kernel.node.op, CostModel(load_cluster(CLUSTER))) == 0


@pytest.mark.parametrize("options", [{"flops": 1e12}, {"unsupported_reason": "it needs a GPU"}])
def test_slower_or_unsupported_implementation_changes_nothing(register, options):
    expected_seconds = plan_gradient().step_seconds
    register(RecordingImplementation("tanh", **options))
    plan = plan_gradient()
    assert plan.step_seconds == expected_seconds
    assert not any(kernel.shard.implementation for kernel in list_kernels(plan, "tanh"))


def test_implementation_is_checked_against_the_reference():
    class Identity(Implementation):
        def run(self, shard, x):
            return x

    op = list_kernels(plan_gradient(), "tanh")[0].node.op
    strategies = op.list_strategies(DeviceMatrix((2, 4)))
    check_strategies(op, strategies, [BATCH], 1e-4, RecordingImplementation("tanh"))
    with pytest.raises(AssertionError):
        check_strategies(op, strategies, [BATCH], 1e-4, Identity())
