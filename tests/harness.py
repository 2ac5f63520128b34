"""Runs ops and plans on emulated devices, and compares the results with one device."""

import math
import os
import random
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

import shardplan
from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel
from shardplan.executor.emulation import emulate_shard_map
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph import Node
from shardplan.layouts import DeviceMatrix, DisjointGroup, Group, Network
from shardplan.layouts.dtypes import is_key, to_term_dtype
from shardplan.layouts.jax_sharding import to_mesh, to_partition_spec
from shardplan.ops_info import Shard
from shardplan.passes.padding import apply_padding
from shardplan.planner.sharding.exposure import ALL_EXPOSED
from shardplan.planner.sharding.formulation import EdgeTables
from shardplan.planner.sharding.mesh_search import MeshSearch
from shardplan.planner.sharding.space import SearchSpace

# SHARDPLAN_ALL_STRATEGIES=1 tries every strategy instead of a seeded sample.
ALL_STRATEGIES = bool(os.environ.get("SHARDPLAN_ALL_STRATEGIES"))
EMULATED = bool(os.environ.get("SHARDPLAN_EMULATE"))
_KINDS = {
    "stablehlo.all_gather": "all-gather",
    "stablehlo.all_reduce": "all-reduce",
    "stablehlo.all_to_all": "all-to-all",
    "stablehlo.collective_permute": "permute",
    "stablehlo.reduce_scatter": "reduce-scatter",
}


def make_slow_cluster(*sizes):
    """Slow devices on fast links, so that even a tiny function is worth splitting."""
    levels = [
        {"size": size, "bandwidth": 5e10 * 9**depth, "latency": 1e-9}
        for depth, size in enumerate(sizes)
    ]
    return {"device": {"flops": 1e8, "memory": 8e10, "memory_bandwidth": 1e8}, "levels": levels}


def sample_bits(*shape, seed=0, dtype="float32"):
    """Returns random bits. Floats often include -0.0, subnormals, infinities and NaN payloads."""
    rng, dtype = np.random.default_rng([seed, *shape]), jnp.dtype(dtype)
    if dtype.kind == "c":
        return sample_bits(*shape, 2, seed=seed, dtype=np.finfo(dtype).dtype).view(dtype)[..., 0]
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    info = (jnp.finfo if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo)(dtype)
    bits = rng.integers(2**info.bits, size=shape, dtype=f"u{dtype.itemsize}")
    sign, ones = 1 << info.bits - 1, (1 << info.bits) - 1
    fraction = (1 << getattr(info, "nmant", 0)) - 1
    special = [bits & sign, bits & (sign | fraction), bits | (ones - sign - fraction), bits, bits]
    return np.choose(rng.integers(len(special), size=shape), special).view(dtype)


def sample_normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_same(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        if jnp.issubdtype(y.dtype, jnp.inexact):
            x, y = (np.asarray(z).astype(np.complex128) for z in (x, y))
            scale = np.abs(y[np.isfinite(y)]).max(initial=1e-3)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(x, y)


def to_bytes(x):
    x = jax.random.key_data(x) if is_key(x.dtype) else x
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(to_bytes(x), to_bytes(y))


def count_lowered_collectives(lowered):
    """Counts (kind, group size, operand bytes) in StableHLO. A loop's body counts once."""
    module = lowered.compiler_ir("stablehlo")
    functions = {ir.StringAttr(op.attributes["sym_name"]).value: op for op in module.body}
    meshes = "".join(str(op) for op in module.body if op.operation.name == "sdy.mesh")
    sizes = {name: int(size) for name, size in re.findall(r'"(\w+)"=(\d+)', meshes)}
    counts = Counter()

    def visit_op(op):
        name = op.operation.name
        if name == "func.call":
            visit_op(functions[ir.FlatSymbolRefAttr(op.attributes["callee"]).value])
        if name in _KINDS:
            size = _get_group_size(op, sizes)
            counts.update((_KINDS[name], size, _count_bytes(x.type)) for x in op.operands)
        for inner in (op for region in op.regions for block in region for op in block):
            visit_op(inner)

    visit_op(functions["main"])
    return counts


def _get_group_size(op, sizes):
    if "replica_groups" not in op.attributes:
        return None
    groups = op.attributes["replica_groups"]
    if names := re.findall(r'axis_ref<name = "(\w+)">', str(groups)):
        return math.prod(sizes[name] for name in names)
    return ir.RankedTensorType(groups.type).shape[1]


def _count_bytes(tensor):
    element = tensor.element_type
    bits = 2 * element.element_type.width if isinstance(element, ir.ComplexType) else element.width
    return math.prod(tensor.shape) * max(bits // 8, 1)


def count_declared_collectives(collectives, matrix):
    return Counter(
        (str(c.kind), None if c.kind == "permute" else matrix.count_devices(c.axes), c.nbytes)
        for c in collectives
    )


def check_strategies(op, strategies, arrays, tolerance=2e-5, implementation=None):
    """Each strategy must match `op.apply`, and lower to exactly the collectives it declares."""
    if not strategies:
        return
    matrix = strategies[0].matrix
    declared = Counter()

    def shard_op(strategy):
        shard = Shard(op, strategy, implementation=implementation)
        declared.update(count_declared_collectives(shard.exchanges(), matrix))
        has_partial_inputs = any(x.partial for x in strategy.inputs) and not is_key(
            op.inputs[0].dtype
        )
        is_disjoint = op.only_moves and not has_partial_inputs
        group = DisjointGroup if is_disjoint else Group

        def to_partial_term(x, layout):
            return (
                Group(matrix, layout.partial).mask_to_first(to_term_dtype(x))
                if layout.partial
                else x
            )

        def reduce_result(y, layout, local, global_type):
            assert (y.shape, y.dtype) == (
                local.shape,
                (global_type if is_disjoint else local).dtype,
            )
            if not layout.partial:
                return y
            declared[
                "all-reduce", matrix.count_devices(layout.partial), y.size * y.dtype.itemsize
            ] += 1
            total = group(matrix, layout.partial).all_reduce(y)
            return total if is_disjoint else total.astype(global_type.dtype)

        def local(*slices):
            results = shard.run(*map(to_partial_term, slices, strategy.inputs))
            assert len(results) == len(op.outputs)
            return list(map(reduce_result, results, strategy.outputs, shard.outputs, op.outputs))

        in_specs, out_specs = (
            [to_partition_spec(layout.reduced, matrix) for layout in side]
            for side in (strategy.inputs, strategy.outputs)
        )
        if EMULATED:
            return emulate_shard_map(local, matrix, in_specs, out_specs)
        mesh = to_mesh(matrix, jax.devices())
        return jax.shard_map(
            local, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
        )

    lowered = jax.jit(lambda *xs: [shard_op(s)(*xs) for s in strategies]).lower(*arrays)
    assert EMULATED or count_lowered_collectives(lowered) == declared
    expected = jax.tree.leaves(jax.jit(op.apply)(*arrays))
    for strategy, actual in zip(strategies, lowered.compile()(*arrays)):
        try:
            assert_same(actual, expected, tolerance)
            for array in actual:
                assert_replicas_agree(array)
        except AssertionError as error:
            error.add_note(f"{op.name} with {[x.to_string(matrix) for x in strategy.inputs]}")
            raise


def assert_replicas_agree(array):
    first = {}
    array = jax.random.key_data(array) if is_key(array.dtype) else array
    for shard in array.addressable_shards:
        assert_same(
            np.asarray(shard.data), first.setdefault(str(shard.index), np.asarray(shard.data)), 0
        )


def sample_cases(items, count, seed=0):
    items = list(items)
    return (
        items if ALL_STRATEGIES or len(items) <= count else random.Random(seed).sample(items, count)
    )


def check_primitive(fn, *arrays, sizes=(2, 4), count=6, tolerance=2e-5):
    """Checks the sharded strategies of the single op that `fn` applies to `arrays`.

    Returns the op and all its strategies.
    """
    function = Function(fn)
    graph = trace_function(function, function.split_call(arrays, {})[0]).graph
    (node,) = [step for step in graph.body.ops if isinstance(step, Node)]
    arguments = dict(zip(graph.body.arguments, arrays))
    inputs = [arguments.get(value, value.constant) for value in node.inputs]
    strategies = node.op.list_strategies(DeviceMatrix(sizes), range(len(inputs)))
    assert len(strategies) > 1, f"{node.op.name} cannot be split"
    check_strategies(node.op, sample_cases(strategies[1:], count), inputs, tolerance)
    return node.op, strategies


def sample_plan(rng, space, network):
    """A valid plan with a random strategy for every op."""
    search = MeshSearch(space, EdgeTables(network), rng.choice([1, 1e9]))
    formulation = search.build_formulation(None, ALL_EXPOSED)
    choices = np.array([rng.randrange(len(costs)) for costs in formulation.problem.costs], int)
    return search.build_plan(formulation.decode_sharding(choices), rng.choice([0, np.inf]))


def make_random_plan(rng, fn, args, sizes, padding, rewrite=None):
    """Returns a valid plan with random strategies, on a mesh of shape `sizes`."""
    function, cluster = Function(fn), make_slow_cluster(*sizes)
    cluster["levels"][-1]["latency"] = rng.choice([1e-9, 1])  # High latency merges collectives.
    cluster["device"]["overlaps"] = rng.random() < 0.5
    network = Network(CostModel(load_cluster(cluster)), DeviceMatrix(sizes))
    traced = trace_function(function, function.split_call(args, {})[0])
    graph = rewrite(traced.graph, rng) if rewrite else traced.graph
    space = SearchSpace(traced._replace(graph=apply_padding(graph, padding)), tie_layers=False)
    return sample_plan(rng, space, network)


def compute_work_fraction(plan):
    """Returns the fraction of the function's FLOPs that one device executes."""
    total_flops = device_flops = 0
    for kernel, runs in plan.schedule.iter_kernels():
        strategy = kernel.shard.strategy
        total_flops += kernel.node.op.flops() * runs
        device_flops += kernel.node.op.flops() * runs / strategy.shard_count
    return device_flops / total_flops


def check_parallelized(
    fn, *args, sizes=(2, 4), cluster=None, max_fraction=0.5, tolerance=2e-5, **options
):
    """The plan must shard the work, match one device, and lower to its scheduled collectives.

    With `tolerance=None`, the results must be bit-identical.
    """
    expected = jax.jit(fn, static_argnums=options.get("static_argnums", ()))(*args)
    step = shardplan.parallelize(fn, cluster=cluster or make_slow_cluster(*sizes), **options)
    plan = step.plan(*args)
    assert compute_work_fraction(plan) <= max_fraction
    assert count_lowered_collectives(step.lower(*args)) == count_declared_collectives(
        plan.collectives, plan.matrix
    )
    if tolerance is None:
        assert_same_bits(step(*args), expected)
    else:
        assert_same(step(*args), expected, tolerance)
    return plan
