"""Every named op, split under its valid strategies, against one device."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import op_examples
import op_examples_movement
import pytest
from harness import (
    ALL_STRATEGIES,
    assert_same,
    check_parallelized,
    check_strategies,
    count_lowered_collectives,
    make_slow_cluster,
    sample_cases,
    sample_normal,
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from op_references import REFERENCES

import shardplan
from shardplan.executor.autodiff import gradients
from shardplan.frontends.named_ops import apply_op
from shardplan.layouts import DeviceMatrix, Group, TensorType
from shardplan.layouts.jax_sharding import to_mesh, to_partition_spec
from shardplan.ops_info import (
    COMPOSITIONS,
    NAMED_OPS,
    Shard,
    build_named,
    call_composition,
    iter_valid_strategies,
    list_op_names,
)
from shardplan.ops_info.families.math.elementwise import Elementwise
from shardplan.ops_info.notation import build_shard, iter_valid_counts, to_notation

EXAMPLES = op_examples.EXAMPLES | op_examples_movement.EXAMPLES
CLASSES = [name for name in EXAMPLES if name in NAMED_OPS]
NEVER_SPLIT = {"Unique"}
REGISTERED = list_op_names()  # Before other tests add ops of their own.


def build_op(name, arrays, attrs):
    return build_named(name, [TensorType(x.shape, x.dtype) for x in arrays], attrs)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def filter_float_layouts(layouts, tensors):
    return [layout for layout, tensor in zip(layouts, tensors) if is_float(tensor)]


def run_with_gradients(fn, inputs, seeds):
    """Returns the results, and the float inputs' gradients for the cotangents `seeds`."""

    def call_with_floats(*floats):
        remaining = iter(floats)
        results = jax.tree.leaves(fn(*(next(remaining) if is_float(x) else x for x in inputs)))
        return [y for y in results if is_float(y)], results

    _, pull_back, results = jax.vjp(call_with_floats, *filter(is_float, inputs), has_aux=True)
    return results, list(pull_back(list(seeds)))


def build_sharded_op(shard):
    """Builds a function that returns every device's results and gradients, stacked by rank."""
    matrix, op, strategy = shard.strategy.matrix, shard.op, shard.strategy
    summed = [layout.reduced for layout in strategy.outputs]

    def run_forward(*slices):
        results = shard.run(*slices)
        assert [(y.shape, y.dtype) for y in results] == shard.outputs
        return [
            Group(matrix, tensor_layout.partial).all_reduce(y)
            for tensor_layout, y in zip(strategy.outputs, results)
        ]

    def run_shard(slices, seeds):
        remaining = iter(seeds)
        seeds = [next(remaining) if is_float(y) else None for y in op.outputs]
        result = gradients.compute_local_gradients(
            run_forward, matrix, strategy.inputs, summed, slices, seeds
        )
        return [x[None] for x in jax.tree.leaves(result)]

    sides = strategy.inputs, filter_float_layouts(summed, op.outputs)
    return jax.shard_map(
        run_shard,
        mesh=to_mesh(matrix, jax.devices()),
        in_specs=tuple(
            [to_partition_spec(tensor_layout, matrix) for tensor_layout in side] for side in sides
        ),
        out_specs=PartitionSpec(matrix.names),
        check_vma=False,
    )


def stack_by_rank(shard, results, input_gradients):
    """Returns the expected output of `build_sharded_op`."""
    matrix, strategy = shard.strategy.matrix, shard.strategy
    layouts = [*strategy.outputs, *filter_float_layouts(strategy.inputs, shard.op.inputs)]
    return [
        np.stack([x[layout.get_slices(x.shape, matrix, rank)] for rank in range(matrix.devices)])
        for layout, x in zip(layouts, [*results, *input_gradients], strict=True)
    ]


def sample_shards(op, devices, seed):
    """Samples the strategies that shard a dimension, preferring those that communicate."""
    shards = [
        (to_notation(op, cuts), build_shard(op, cuts, devices)[0])
        for cuts in iter_valid_counts(op, devices)
        if max(cuts.values(), default=1) > 1 or op.name in NEVER_SPLIT
    ]
    assert shards, f"{op.name} cannot be split over {devices} devices"
    communicating = [s for s in shards if s[1].communicates or s[1].strategy.outputs[0].partial]
    return sample_cases(shards if ALL_STRATEGIES or not communicating else communicating, 1, seed)


class Case(NamedTuple):
    op: object
    arrays: list
    attrs: dict
    seeds: list

    @classmethod
    def from_example(cls, name, arrays, attrs):
        op = build_op(name, arrays, attrs)
        seeds = [sample_normal(*y.shape, seed=9, dtype=y.dtype) for y in op.outputs if is_float(y)]
        return cls(op, list(arrays), attrs, seeds)


def sample_device_counts(case):
    """When sampling, elementwise ops and all but an op's first example use one device count."""
    is_first = case.attrs is EXAMPLES[case.op.name][0][1]
    count = 2 if is_first and type(case.op) is not Elementwise else 1
    return sample_cases((8, 6), count, seed=case.op.name)


def run_together(functions, cases):
    """Runs all `functions` in one program, since compiling costs more than running."""
    operands = [(case.arrays, case.seeds) for case in cases]
    return jax.device_get(jax.jit(lambda xs: [f(*x) for f, x in zip(functions, xs)])(operands))


def assert_matches_numpy(name, arrays, attrs, results):
    if name in REFERENCES:
        expected = jax.tree.leaves(REFERENCES[name](*arrays, **attrs))
        assert_same(
            results, [np.asarray(x, y.dtype) for x, y in zip(expected, results, strict=True)]
        )


def test_every_op_has_an_example():
    assert {name for name in EXAMPLES if EXAMPLES[name]} == set(REGISTERED)
    assert set(REFERENCES) <= set(EXAMPLES)


@pytest.mark.parametrize(
    "names", [CLASSES[i : i + 8] for i in range(0, len(CLASSES), 8)], ids="+".join
)
def test_values_and_gradients_match_one_device(names):
    cases = [Case.from_example(name, *example) for name in names for example in EXAMPLES[name]]
    references = run_together(
        [functools.partial(run_with_gradients, c.op.apply) for c in cases], cases
    )
    for case, (results, _) in zip(cases, references):
        assert_matches_numpy(case.op.name, case.arrays, case.attrs, results)
    for devices in (8, 6):
        runs = [
            (case, expected, *chosen)
            for i, (case, expected) in enumerate(zip(cases, references))
            if devices in sample_device_counts(case)
            for chosen in sample_shards(case.op, devices, seed=f"{case.op.name}{i}")
        ]
        for start in range(0, len(runs), 32):
            batch = runs[start : start + 32]
            results = run_together(
                [build_sharded_op(run[3]) for run in batch], [run[0] for run in batch]
            )
            for (case, expected, strategy, shard), actual in zip(batch, results):
                try:
                    assert_same(actual, stack_by_rank(shard, *expected))
                except AssertionError as error:
                    error.add_note(f"{case.op.name} with {strategy} on {devices} devices")
                    raise


def test_without_the_loss_divisor_gradients_are_too_large_by_it(monkeypatch):
    info = shardplan.infer("ReduceSum", [(12, 24)], [[2, 2]], 8, {"axis": 1})
    operands = [op_examples.X], [sample_normal(12)]
    _, correct = jax.jit(build_sharded_op(info.shard))(*operands)
    monkeypatch.setattr(gradients, "get_loss_divisor", lambda layout, matrix: 1)
    _, wrong = jax.jit(build_sharded_op(info.shard))(*operands)
    assert_same(correct[0], np.broadcast_to(sample_normal(12)[:6, None], (6, 12)))
    assert info.loss_divisor == 4
    assert_same(wrong, 4 * correct)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name in COMPOSITIONS])
def test_planned_composition_matches_one_device(name):
    for i, (arrays, attrs) in enumerate(EXAMPLES[name]):

        def run_program(*arrays, attrs=attrs):
            return call_composition(name, arrays, attrs)

        results = jax.tree.leaves(jax.jit(run_program)(*arrays))
        assert_matches_numpy(name, arrays, attrs, results)
        seeds = [sample_normal(*y.shape, seed=9) for y in results if is_float(y)]
        for sizes in sample_cases([(8,), (6,)], 1, seed=f"{name}{i}"):
            step = functools.partial(run_with_gradients, run_program)
            check_parallelized(step, list(arrays), seeds, sizes=sizes, max_fraction=0.6)


@pytest.mark.parametrize("name", ["VirtualDataset", *sample_cases(CLASSES, 3)])
def test_the_planner_obeys_a_strategy(name):
    arrays, attrs = EXAMPLES[name][0]
    strategy, info = next(iter_valid_strategies(name, [x.shape for x in arrays], 8, attrs))

    def run_program(*inputs):
        return apply_op(name, inputs, attrs, strategy)

    step = shardplan.parallelize(run_program, cluster=make_slow_cluster(2, 4))
    (shard,) = [
        k.shard for k, _ in step.plan(*arrays).schedule.iter_kernels() if k.node.op.name == name
    ]
    assert tuple(x.shape for x in shard.inputs) == info.input_slice_shapes
    assert_same(step(*arrays), jax.jit(run_program)(*arrays))


def cast_example(name, dtype, first_only=False):
    """Returns the op and arrays of the first example cast to `dtype`, or None if unsupported."""
    arrays, attrs = EXAMPLES[name][0]
    with np.errstate(invalid="ignore"):
        arrays = [
            (3 * x).astype(dtype) if is_float(x) and not (first_only and i) else x
            for i, x in enumerate(arrays)
        ]
    try:
        return build_op(name, arrays, attrs), arrays
    except shardplan.ShardplanError:
        return None


ALWAYS_RETYPED = [
    ("Softmax", "int8", False),
    ("LayerNorm", "bfloat16", True),
    ("SoftmaxCrossEntropyWithLogits", "float32", False),
    ("ReduceMean", "int8", False),
    ("Div", "int32", True),
    ("MatMul", "bfloat16", True),
]
RETYPED = itertools.product(op_examples.EXAMPLES, ["float32", "bfloat16", "int8"], [False, True])


@pytest.mark.parametrize(
    ("name", "dtype", "first_only"),
    ALWAYS_RETYPED + sample_cases([case for case in RETYPED if case[0] in NAMED_OPS], 4),
)
def test_planner_strategies_keep_dtypes_and_send_what_they_declare(name, dtype, first_only):
    if not (result := cast_example(name, dtype, first_only)):
        assert dtype == "int8"
        return
    op, arrays = result
    strategies = op.list_strategies(DeviceMatrix((2, 3)), range(len(arrays)))
    selected = sorted(strategies, key=lambda s: Shard(op, s).communicates)[-2:]
    check_strategies(op, selected, arrays, tolerance=5e-2 if dtype == "bfloat16" else 1e-4)


def test_narrow_partial_sums_are_reduced_before_they_are_widened():
    narrow, wide = TensorType((8,), np.dtype("int8")), TensorType((8,))
    assert build_named("Add", [wide, wide], {}).rule.linear
    assert not build_named("Add", [narrow, wide], {}).rule.linear
    assert not build_named("ReduceSum", [narrow], {}).rule.linear


@pytest.mark.parametrize("name", ["SparseApplyAdam", "SparseApplyLazyAdam", "SparseApplyFtrl"])
def test_sparse_optimisers_move_only_indices_and_touched_rows(name):
    tables = [op_examples.sample_positive(4096, 16, seed=i) for i in range(3)]
    rows, indices = sample_normal(32, 16), op_examples.sample_integers(0, 4096, 32)
    powers = op_examples.POWERS if "Adam" in name else []
    by_rows = NamedSharding(Mesh(np.array(jax.devices()[:8]), "x"), PartitionSpec("x"))

    def update_tables(tables, rows, indices):
        return apply_op(name, [*tables, *powers, rows, indices], {})

    step = shardplan.parallelize(
        update_tables, cluster="h100:8", in_shardings=by_rows, out_shardings=by_rows
    )
    plan = step.plan(tables, rows, indices)
    sent = count_lowered_collectives(step.lower(tables, rows, indices))
    assert sum(nbytes * count for (_, _, nbytes), count in sent.items()) <= rows.nbytes
    assert_same(step(tables, rows, indices), jax.jit(update_tables)(tables, rows, indices))
    assert 0 < plan.wire_bytes <= rows.nbytes + indices.nbytes


@pytest.mark.parametrize("partitionable", [True, False])
def test_dropout_samples_one_mask_with_distinct_shards(partitionable):
    x = op_examples.POSITIVE
    with jax.threefry_partitionable(partitionable):
        info = shardplan.infer("Dropout", [x.shape], [[1, 4]], 8, {"keep_prob": 0.75})
        check_strategies(info.shard.op, [info.shard.strategy], [x])
        y, mask = jax.device_get(jax.jit(info.shard.op.apply)(x))
    assert_same(y, x * mask / np.float32(0.75))
    assert abs(mask.mean() - 0.75) < 0.1
    assert len({part.tobytes() for part in np.hsplit(mask, 4)}) == 4


def test_samplers_draw_only_what_is_allowed():
    (classes,), attrs = EXAMPLES["UniformCandidateSampler"][1]
    candidates = np.setdiff1d(range(100), classes)
    sampler = build_op(
        "UniformCandidateSampler", [classes], {**attrs, "num_sampled": len(candidates)}
    )
    mask, logits = op_examples.X > 2, np.array([[0, -np.inf, np.log(3)]], "float32")

    @jax.jit
    def run_samplers():
        choice = call_composition("RandomChoiceWithMask", [mask], {"count": 300})
        categories = call_composition("RandomCategorical", [logits], {"num_sample": 1000})
        return sampler.apply(classes), choice, categories

    (sampled, _, expected), (indices, is_valid), categories = jax.device_get(run_samplers())
    assert sorted(sampled) == list(candidates) and (expected == 1).all()
    assert sorted(indices[is_valid].tolist()) == np.argwhere(mask).tolist()
    assert np.bincount(categories[0]) == pytest.approx([250, 0, 750], rel=0.2)
