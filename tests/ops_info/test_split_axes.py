"""Ops sharded along the axis they operate on match one device and send what they declare."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    check_parallelized,
    check_strategies,
    sample_cases,
    sample_normal,
)
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from op_examples_movement import EXAMPLES

import shardplan
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph import Node
from shardplan.layouts import DeviceMatrix, DisjointGroup, TensorType
from shardplan.layouts.jax_sharding import to_mesh, to_partition_spec
from shardplan.ops_info import Shard, build_named

X = sample_normal(24, 48)
EDGE_CASES = X.round()  # Ties, NaN, and rows and shards that are all -inf.
EDGE_CASES[0, 5] = EDGE_CASES[13, 30] = np.nan
EDGE_CASES[2] = EDGE_CASES[3:, :12] = -np.inf
INTEGERS = (X * 3).astype(np.int8)
SPECTRUM = sample_normal(4, 12, 24) + 1j * sample_normal(4, 12, 24, seed=1)
LINE, FILTER = sample_normal(1, 2, 48), sample_normal(2, 1, 3)
IDS = np.tile(np.array([0, 11, 3, 3, -1, 12, 100, -30], np.int32), 3)[:, None]
ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
BLOCKS = lax.ScatterDimensionNumbers((0, 2), (), (1, 0))
CORNERS = np.array([[10, 4], [44, 0], [-1, 3], [20, 21], [30, 22]], np.int32)
MATRICES = sample_normal(12, 4, 4) + 5 * np.eye(4, dtype="float32")
SYMMETRIC = MATRICES @ MATRICES.mT


def make_convolution(stride=1, padding="SAME", **options):
    return lambda x, w: lax.conv_general_dilated(
        x, w, [stride] * (x.ndim - 2), padding, feature_group_count=2, **options
    )


def make_pool(combine, start, **options):
    return lambda x: lax.reduce_window(x, start, combine, (3, 5), (2, 1), "SAME", **options)


def make_vjp(fn, argument=0):
    def apply_vjp(cotangent, *inputs):
        return jax.vjp(fn, *inputs)[1](cotangent)[argument]

    return apply_vjp


def select_first_max(a, b):
    is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(is_first, a[0], b[0]), jnp.where(is_first, a[1], b[1])


max_pool = make_pool(lax.max, -np.inf)
CASES = {
    "split": (lambda x: jnp.split(x, [24], 1), sample_normal(2, 72)),
    "concatenate": (lambda *xs: jnp.concatenate(xs), X > 0, np.tile(X < 1, (2, 1))),
    "slice": (lambda x: x[5:17, 3:27], EDGE_CASES),
    "strided slice": (lambda x: lax.slice(x, (1, 2), (24, 39), (2, 5)), INTEGERS),
    "short slice": (lambda x: lax.slice(x, (2, 5), (5, 30), (1, 4)), EDGE_CASES),
    "pad": (lambda x: lax.pad(x, 7.0, [(-1, 13, 0), (20, 4, 0)]), X),
    "pad between": (lambda x: lax.pad(x, 0.0, [(1, 0, 1), (4, -2, 2)]), X),
    "pad a short side": (lambda x: lax.pad(x, 7.0, [(2, 19, 0), (9, 26, 2)]), sample_normal(3, 5)),
    "reverse": (lambda x: x[::-1, ::-1], INTEGERS),
    "roll": (lambda x: jnp.roll(x, (-1, 20), (0, 1)), EDGE_CASES),
    "roll's gradient": (make_vjp(lambda x: jnp.roll(x, 5, 1)), X, X),
    "tile": (lambda x: lax.tile(x, (12, 1)), sample_normal(3, 4)),
    "blocks, dropped": (lambda *xs: lax.scatter(*xs, BLOCKS), X, CORNERS, sample_normal(3, 5, 5)),
    "blocks, clipped": (
        lambda *xs: lax.scatter_add(*xs, BLOCKS, mode="clip"),
        X,
        CORNERS,
        sample_normal(3, 5, 5),
    ),
    "slice update under vmap": (
        jax.vmap(lambda *xs: lax.scatter(*xs, lax.ScatterDimensionNumbers((0,), (), (0,)))),
        sample_normal(4, 24),
        np.array([[0], [10], [17], [18]], np.uint8),
        sample_normal(4, 7),
    ),
    "segment max": (lambda *xs: lax.scatter_max(*xs, ROWS), EDGE_CASES[:12], IDS, EDGE_CASES),
    "segment min": (lambda *xs: lax.scatter_min(*xs, ROWS), INTEGERS[:12], IDS, INTEGERS),
    "convolution": (make_convolution(2), sample_normal(1, 2, 12, 24), sample_normal(2, 1, 3, 4)),
    "halo wider than a shard": (make_convolution(rhs_dilation=[15]), LINE, FILTER),
    "valid convolution": (make_convolution(padding="VALID", rhs_dilation=[12]), LINE, FILTER),
    "transposed convolution": (make_convolution(padding=[(3, 1)], lhs_dilation=[3]), LINE, FILTER),
    "weights' gradient": (make_vjp(make_convolution(2), 1), LINE[..., :24], LINE, FILTER),
    "max pool": (max_pool, EDGE_CASES),
    "min pool": (make_pool(lax.min, np.int8(127), window_dilation=(1, 3)), INTEGERS),
    "sum pool": (make_pool(lax.add, 0.0), X),
    "product pool": (make_pool(lax.mul, 1.0), X),
    "max pool's gradient": (make_vjp(max_pool), X[:12], EDGE_CASES),
    "max pool's tangent": (lambda x, t: jax.jvp(max_pool, [x], [t])[1], X.round(), X),
    "sort": (lambda *xs: lax.sort(xs), EDGE_CASES, INTEGERS),
    "approximate top-k": (lambda x: lax.approx_max_k(x, 3), X),
    "fft": (jnp.fft.fft, SPECTRUM),
    "fft2": (jnp.fft.fft2, SPECTRUM[0]),
    "ifftn": (jnp.fft.ifftn, SPECTRUM),
    "rfft2": (jnp.fft.rfft2, X),
    "irfft2": (jnp.fft.irfft2, SPECTRUM[0]),
    "rfftn": (jnp.fft.rfftn, SPECTRUM.real),
    "irfftn": (jnp.fft.irfftn, SPECTRUM),
    "lu": (lax.linalg.lu, MATRICES),
    "qr": (lax.linalg.qr, MATRICES),
    "svd": (lax.linalg.svd, MATRICES),
    "eigh": (lambda a: lax.linalg.eigh(a, symmetrize_input=False), SYMMETRIC),
    "triangular solve": (lax.linalg.triangular_solve, MATRICES, sample_normal(12, 6, 4)),
    "tridiagonal solve": (
        lax.linalg.tridiagonal_solve,
        *(MATRICES[:, 0] / 8, MATRICES[:, 1] + 9, MATRICES[:, 2] / 8, sample_normal(12, 4, 6)),
    ),
    "reduce": (
        lambda *xs: lax.reduce(xs, (-np.inf, np.int8(127)), select_first_max, (0, 1)),
        X.round(),
        INTEGERS[::-1],
    ),
    "reduce from 3": (lambda x: lax.reduce(x, np.int8(3), lambda a, b: a + b, (0,)), INTEGERS),
    "ragged dot": (lax.ragged_dot, X, sample_normal(3, 48, 4), np.array([5, 0, 17], np.int32)),
    "ragged dot's gradient": (
        make_vjp(lax.ragged_dot, 1),
        *(sample_normal(24, 4), X, sample_normal(3, 48, 4), np.array([5, 0, 17], np.int32)),
    ),
}


def trace_single_op(fn, *arrays):
    function = Function(fn)
    graph = trace_function(function, function.split_call(arrays, {})[0]).graph
    (node,) = [step for step in graph.body.ops if isinstance(step, Node)]
    arguments = dict(zip(graph.body.arguments, arrays))
    return node.op, [arguments.get(value, value.constant) for value in node.inputs]


def list_fully_sharded_strategies(op, sizes):
    """Returns the strategies with the most shards; only those that communicate, if any do."""
    matrix = DeviceMatrix(sizes)
    strategies = op.list_strategies(matrix, any_order=True)
    max_shard_count = max(matrix.count_devices(sum(s.axes, ())) for s in strategies)
    assert max_shard_count > 1, f"{op.name} cannot be split"
    strategies = [s for s in strategies if matrix.count_devices(sum(s.axes, ())) == max_shard_count]
    return [s for s in strategies if Shard(op, s).communicates] or strategies


@pytest.mark.parametrize("name", CASES)
def test_split_axis_matches_one_device(name):
    op, inputs = trace_single_op(*CASES[name])
    for sizes in sample_cases([(2, 4), (3, 2)], 1, seed=name):
        for strategy in sample_cases(list_fully_sharded_strategies(op, sizes), 1, seed=name):
            check_strategies(op, [strategy], inputs)


@pytest.mark.parametrize("name", ["short slice", "pad between", "segment max", "max pool"])
def test_kernel_has_one_devices_gradient(name):
    op, inputs = trace_single_op(*CASES[name])
    inputs, matrix = [np.nan_to_num(x, neginf=-9) for x in inputs], DeviceMatrix((4,))
    strategy = list_fully_sharded_strategies(op, matrix.sizes)[0]
    in_specs, out_specs = (
        tuple(to_partition_spec(layout.reduced, matrix) for layout in side)
        for side in (strategy.inputs, strategy.outputs)
    )
    terms = DisjointGroup(matrix, strategy.outputs[0].partial)
    split = jax.shard_map(
        lambda *xs: terms.all_reduce(Shard(op, strategy).run(*xs)[0]),
        mesh=to_mesh(matrix, jax.devices()),
        in_specs=in_specs,
        out_specs=out_specs[0],
        check_vma=False,
    )
    seed = sample_normal(*op.outputs[0].shape)
    assert_same(*(jax.jit(make_vjp(fn))(seed, *inputs) for fn in (split, op.apply)))


def list_sent_bytes(name, cuts):
    """Returns the bytes of each exchange when input 0 has the shard counts `cuts`."""
    op, _ = trace_single_op(*CASES[name])
    matrix = DeviceMatrix((max(cuts),))
    (strategy,) = [
        s for s in op.list_strategies(matrix) if s.inputs[0].get_shard_counts(matrix) == cuts
    ]
    return [exchange.nbytes for exchange in Shard(op, strategy).exchanges()]


def test_only_elements_that_change_devices_are_sent():
    assert list_sent_bytes("roll", (8, 1)) == [48 * 4]  # One row.
    assert list_sent_bytes("max pool", (1, 8)) == [2 * 24 * 4] * 2  # Two columns from each side.
    assert list_sent_bytes("short slice", (8, 1)) == []  # It leaves a partial sum.
    assert list_sent_bytes("blocks, dropped", (8, 1)) == []


def test_halos_on_thousands_of_devices():
    attrs = {"kernel_size": 3, "pad_mode": "same"}
    info = shardplan.infer("MaxPool", [(1, 1, 1, 65536)], [[1, 1, 1, 4096]], 4096, attrs)
    assert [(c.kind, c.nbytes) for c in info.forward_collectives] == [("permute", 4)] * 2


@pytest.mark.parametrize("devices", [6, 8, 64])
@pytest.mark.parametrize("parts", [(1, 1, 1), (4, 1, 1), (3, 5)])
def test_concat_sends_at_most_a_shard(parts, devices):
    shapes = [(part * devices,) for part in parts]
    info = shardplan.infer("Concat", shapes, [[devices]] * len(parts), devices)
    assert 0 < sum(c.nbytes for c in info.forward_collectives) <= 4 * sum(parts)


GROUPED = [sample_normal(1, 8, 4, 8), sample_normal(8, 2, 3, 3)], {"group": 4, "pad_mode": "same"}


@pytest.mark.parametrize(
    ("name", "arrays", "attrs", "strategy"),
    [
        ("Sort", [EDGE_CASES], {}, [[1, 8]]),
        ("Conv2D", *GROUPED, [[1, 1, 1, 4], [2, 1, 1, 1]]),
        ("Conv2D", *GROUPED, [[1, 1, 1, 1], [8, 1, 1, 1]]),
    ],
)
def test_written_strategy(name, arrays, attrs, strategy):
    shard = shardplan.infer(name, [x.shape for x in arrays], strategy, 8, attrs).shard
    check_strategies(shard.op, [shard.strategy], arrays)


def make_sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()[:8]), ("d",)), PartitionSpec(*spec))


def test_gradient_of_a_network_on_split_images():
    def compute_loss(w, x):
        y = make_convolution()(x, w)
        y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3), (1, 1, 2), "SAME")
        return jnp.sum(jnp.roll(y, 1, 2) * y)

    step, pins = jax.grad(compute_loss, (0, 1)), (None, make_sharding(None, None, "d"))
    plan = check_parallelized(step, FILTER, sample_normal(1, 2, 512), sizes=(8,), in_shardings=pins)
    assert plan.wire_bytes < 2 * 512 * 4 / 8  # Less than a shard.


def test_batched_solves_are_split():
    def solve_systems(a, b):
        return jnp.linalg.solve(a, b), jnp.linalg.inv(a), jnp.linalg.cholesky(a)

    check_parallelized(solve_systems, SYMMETRIC, MATRICES, sizes=(6,), max_fraction=0.2)


def test_keys_and_empty_slices_pass_through():
    def shuffle_keys(keys, x):
        keys = jnp.concatenate([keys[::-1], jnp.roll(keys, 1)[1:3]]).at[0].set(keys[2])
        return keys, x[3:3], 2 * x

    check_parallelized(shuffle_keys, jax.random.split(jax.random.key(0), 8), X, sizes=(8,))


@pytest.mark.parametrize("fn", [jnp.sort, jnp.fft.fft2])
def test_one_all_to_all(fn):
    x = jax.ShapeDtypeStruct((512, 32768), "float32")
    plan = shardplan.plan(fn, x, cluster="h100:8", in_shardings=(make_sharding(None, "d"),))
    assert [c.kind for c in plan.collectives] == ["all-to-all"]


def test_slice_update_sends_nothing():
    pins = make_sharding("d"), make_sharding()
    step = shardplan.parallelize(
        lambda x, rows: x.at[2:5].set(rows), cluster="h100:8", in_shardings=pins
    )
    assert step.plan(X, X[:3]).wire_bytes == 0
    assert_same(step(X, X[:3]), jnp.asarray(X).at[2:5].set(X[:3]))


def run_named(name, *arrays, **attrs):
    op = build_named(name, [TensorType(x.shape, x.dtype) for x in arrays], attrs)
    return jax.jit(op.apply)(*arrays)


def test_strided_slice_is_numpy_indexing():
    ([x], plain), ([y], masked) = EXAMPLES["StridedSlice"]
    assert_same(run_named("StridedSlice", x, **plain), x[1::2, 40:16:-1])
    assert_same(run_named("StridedSlice", y, **masked), y[-3, None, ..., ::-2])


@pytest.mark.parametrize("name", ["Conv2DBackpropInput", "Conv2DTranspose"])
def test_transposed_convolution_is_the_gradient(name):
    (([dy, w], attrs),) = EXAMPLES[name]
    forward = {key: value for key, value in attrs.items() if key != "output_shape"}
    image = np.zeros(attrs["output_shape"], "float32")
    expected = make_vjp(lambda x: run_named("Conv2D", x, w, **forward))(dy, image)
    assert_same(run_named(name, dy, w, **attrs), expected)


ROW = np.array([1, 2, 4, 8], "float32")
IMAGE = ROW.reshape(1, 1, 1, 4)
SEGMENTS = np.array([2, -1, 2, 0], np.int32)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("AvgPool", [IMAGE], {"kernel_size": 3, "pad_mode": "same"}, [1.5, 7 / 3, 14 / 3, 6]),
        ("ResizeBilinear", [IMAGE], {"size": [1, 8]}, [1, 1.5, 2, 3, 4, 6, 8, 8]),
        ("ResizeBilinear", [IMAGE], {"size": [1, 3], "align_corners": True}, [1, 3, 8]),
        ("ResizeNearestNeighbor", [IMAGE], {"size": [1, 3]}, [1, 2, 4]),
        ("ResizeNearestNeighbor", [IMAGE], {"size": [1, 3], "align_corners": True}, [1, 4, 8]),
        ("CumSum", [ROW], {"exclusive": True, "reverse": True}, [14, 12, 8, 0]),
        ("CumProd", [ROW], {"exclusive": True}, [1, 1, 2, 8]),
        ("ScatterSub", [ROW, SEGMENTS, ROW], {}, [-7, 2, -1, 6]),
        ("UnsortedSegmentMax", [ROW, SEGMENTS], {"num_segments": 3}, [8, -np.inf, 4]),
    ],
)
def test_named_op_values(name, inputs, attrs, expected):
    assert_same(run_named(name, *inputs, **attrs).ravel(), np.array(expected, "float32"))


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "message"),
    [
        ("Concat", [(4, 2), (4, 3)], {}, "must match outside dimension 0"),
        ("Slice", [(4,)], {"begin": [2], "size": [3]}, "2:5 is outside dimension 0"),
        ("Conv2D", [(1, 4, 8, 8), (2, 3, 3, 3)], {}, "needs group x 3 channels"),
        ("MaxPool", [(1, 1, 2, 2)], {"kernel_size": 3}, "window of 3 does not fit"),
        ("ScatterAdd", [(4, 2), (3,), (3, 5)], {}, r"need updates of float32\[3,2\]"),
    ],
)
def test_bad_attributes_are_explained(name, shapes, attrs, message):
    with pytest.raises(shardplan.ShardplanError, match=message):
        build_named(name, list(map(TensorType, shapes)), attrs)
