"""Redistribution between any two layouts, against NumPy slicing."""

import math

import jax
import numpy as np
import pytest
from harness import count_declared_collectives, count_lowered_collectives, make_slow_cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec

from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel
from shardplan.layouts import DeviceMatrix, Exchange, Layout, Network, TensorType
from shardplan.layouts.jax_sharding import (
    from_mesh,
    from_partition_spec,
    to_mesh,
    to_named_sharding,
)
from shardplan.layouts.redistribution import Redistributor
from shardplan.layouts.transfers import run_steps

MESH_SHAPES = [(1,), (6,), (8,), (2, 2), (2, 3), (4, 2), (3, 4), (2, 1, 3), (2, 2, 2), (2, 3, 4)]


def make_network(sizes):
    return Network(
        CostModel(load_cluster(make_slow_cluster(sizes[0], math.prod(sizes[1:])))),
        DeviceMatrix(sizes),
    )


@st.composite
def sample_layout(draw, matrix, rank, partial=True):
    axis_dims = {axis: draw(st.integers(-2 if partial else -1, rank - 1)) for axis in matrix.axes}
    order = draw(st.permutations(matrix.axes))
    dims = tuple(tuple(axis for axis in order if axis_dims[axis] == dim) for dim in range(rank))
    return Layout(dims, tuple(axis for axis in matrix.axes if axis_dims[axis] == -2))


@st.composite
def sample_redistribution(draw):
    network = make_network(draw(st.sampled_from(MESH_SHAPES)))
    rank = draw(st.integers(0, 3))
    source, target = (draw(sample_layout(network.matrix, rank)) for _ in range(2))
    min_sizes = map(
        math.lcm, source.get_shard_counts(network.matrix), target.get_shard_counts(network.matrix)
    )
    shape = tuple(n * draw(st.sampled_from([1, 2, 3])) for n in min_sizes)
    return network, TensorType(shape, np.dtype("int32")), source, target


def make_shards(array, layout, matrix):
    """Returns each rank's shard. A partial `layout` gets unequal terms that sum to the shard."""
    count = matrix.count_devices(layout.partial)
    noise = np.random.default_rng(0).integers(-9, 9, (count, *array.shape), dtype="int32")
    noise[0] += array - noise.sum(0, dtype="int32")
    return np.stack(
        [
            noise[matrix.get_position(rank, layout.partial)][
                layout.get_slices(array.shape, matrix, rank)
            ]
            for rank in range(matrix.devices)
        ]
    )


def map_over_ranks(fn, matrix):
    spec = PartitionSpec(matrix.names)
    mesh = to_mesh(matrix, jax.devices())
    local = lambda *xs: [y[None] for y in fn(*(x[0] for x in xs))]  # noqa: E731
    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))


def assert_shards_match(shards, array, layout, matrix):
    for group in matrix.list_groups(layout.partial):
        expected = array[layout.get_slices(array.shape, matrix, group[0])]
        np.testing.assert_array_equal(np.asarray(shards)[group].sum(0), expected)


@settings(max_examples=120)
@given(sample_redistribution())
def test_every_rank_ends_with_its_numpy_slice(move):
    network, tensor, source, target = move
    array = np.arange(tensor.size, dtype="int32").reshape(tensor.shape)

    def redistribute_shard(x):
        for step in Redistributor(network).find_route(tensor, source, target).steps:
            (x,) = run_steps([step], [x], network)
        return [x]

    (shards,) = map_over_ranks(redistribute_shard, network.matrix)(
        make_shards(array, source, network.matrix)
    )
    assert_shards_match(shards, array, target, network.matrix)


@settings(max_examples=150)
@given(sample_redistribution(), st.data())
def test_no_indirect_route_is_faster_or_uses_less_memory(move, data):
    network, tensor, source, target = move
    matrix, redistributor = network.matrix, Redistributor(network)
    route = redistributor.find_route(tensor, source, target)
    assert redistributor.compute_seconds(tensor, [source], [target])[0, 0] == pytest.approx(
        route.seconds
    )

    def compute_max_shard_size(steps):
        visited = [source, *(step.after for step in steps)]
        return max(layout.get_shard_type(tensor, matrix).size for layout in visited)

    via = data.draw(sample_layout(matrix, tensor.rank))
    if via.can_shard(tensor.shape, matrix):
        first, second = (
            redistributor.find_route(tensor, source, via),
            redistributor.find_route(tensor, via, target),
        )
        assert compute_max_shard_size(route.steps) <= compute_max_shard_size(
            first.steps + second.steps
        )
        if compute_max_shard_size(route.steps) == compute_max_shard_size(
            first.steps + second.steps
        ):
            assert route.seconds <= (first.seconds + second.seconds) * (1 + 1e-9)


@pytest.mark.parametrize(
    ("shape", "source", "target", "kinds"),
    [
        ((8, 8), Layout(((0,), ())), Layout(((), (0,))), ["all-to-all"]),
        ((8, 8), Layout(((), ()), (1,)), Layout(((1,), ())), ["reduce-scatter"]),
        ((8,), Layout(((0, 1),)), Layout(((1, 0),)), ["permute"]),
        ((8,), Layout(((0, 1),)), Layout(((0,),)), ["all-gather"]),
        ((8,), Layout(((0, 1),)), Layout(((1,),)), ["permute", "all-gather"]),
        ((8, 8), Layout(((0,), ())), Layout(((0,), (1,))), ["slice"]),
    ],
)
def test_known_routes(shape, source, target, kinds):
    route = Redistributor(make_network((2, 4))).find_route(TensorType(shape), source, target)
    assert [step.kind for step in route.steps] == kinds


def test_shards_grow_only_when_no_other_route_exists():
    redistributor = Redistributor(make_network((2, 3)))
    source, target = Layout(((0,), (1,))), Layout(((1,), (0,)))
    steps = redistributor.find_route(TensorType((6, 6)), source, target).steps
    assert all(len(step.after.split_axes) == 2 for step in steps)


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (Layout(((), ()), (0, 1)), [Layout(((), ()))] * 2),
        (Layout(((), ()), (0, 1)), [Layout(((1, 0), ())), Layout(((), (0, 1)))]),
        (Layout(((0, 1), ())), [Layout(((), ()))] * 2),
        (Layout(((0, 1), ())), [Layout(((), (0, 1)))] * 2),
    ],
)
def test_merged_steps_share_one_collective(source, targets):
    network = Network(CostModel(load_cluster(make_slow_cluster(2, 3))), DeviceMatrix((2, 3)))
    matrix, redistributor = network.matrix, Redistributor(network)
    arrays = [np.arange(math.prod(s), dtype="int32").reshape(s) for s in [(60, 66), (6, 12)]]
    (step,), (other,) = (
        redistributor.find_route(TensorType((6, 6)), source, x).steps for x in targets
    )
    shards = [make_shards(array, source, matrix) for array in arrays]
    merged = map_over_ranks(lambda *xs: run_steps([step, other], xs, network), matrix)
    for actual, array, target in zip(merged(*shards), arrays, targets):
        assert_shards_match(actual, array, target, matrix)
    merged_into = Exchange(step.kind, step.axes, sum(x[0].nbytes for x in shards))
    assert count_lowered_collectives(merged.lower(*shards)) == count_declared_collectives(
        [merged_into], matrix
    )


@settings(max_examples=60)
@given(st.sampled_from(MESH_SHAPES), st.data())
def test_jax_puts_the_same_slice_on_the_same_rank(sizes, data):
    matrix = DeviceMatrix(sizes)
    layout, shape = data.draw(sample_layout(matrix, 2, partial=False)), (24, 48)
    sharding = to_named_sharding(layout, to_mesh(matrix, jax.devices()))
    assert from_partition_spec(sharding.spec, 2, from_mesh(sharding.mesh)) == layout
    array = np.arange(math.prod(shape)).reshape(shape)
    for device, index in sharding.devices_indices_map(shape).items():
        np.testing.assert_array_equal(
            array[index], array[layout.get_slices(shape, matrix, device.id)]
        )
