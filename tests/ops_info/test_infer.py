"""`shardplan.infer`: layouts, collectives and errors, without any device."""

import ast
import re
import runpy
import subprocess
import sys

import numpy as np
import op_examples
import op_examples_movement
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import ROOT

from shardplan import ShardplanError, StrategyError, infer
from shardplan.ops_info import NAMED_OPS, call_composition, get_op_summaries, iter_valid_strategies

DOCS = ROOT / "docs"
PAIRS = [[0, 1], [2, 3], [4, 5], [6, 7]]
HALVES = [[0, 1, 2, 3], [4, 5, 6, 7]]
ACROSS_HALVES = [[0, 4], [1, 5], [2, 6], [3, 7]]
EVERY_OTHER = [[0, 2], [1, 3], [4, 6], [5, 7]]
ALL = [list(range(8))]

# The call on 8 devices; the device matrix, tensor maps and divisor; the forward collectives.
LAYOUTS = {
    "matmul with k cut": (
        ("MatMul", [(12, 40), (40, 6)], [[2, 2], [2, 1]], {}),
        ((2, 2, 1, 2), ((3, 2), (2, 1)), ((3, 1),), 4),
        [("all-reduce", EVERY_OTHER, 6 * 6 * 4)],
    ),
    "matmul with a transposed": (
        ("MatMul", [(40, 12), (40, 6)], [[1, 4], [1, 2]], {"transpose_a": True}),
        ((4, 1, 2), ((1, 2), (1, 0)), ((2, 0),), 1),
        [],
    ),
    "matmul that scatters its sum": (
        ("MatMul", [(24, 40), (40, 6)], [[2, 4], [4, 1]], {"forward_reduce_scatter": True}),
        ((2, 4, 1), ((2, 1), (1, 0)), (((2, 1), 0),), 1),
        [("reduce-scatter", HALVES, 12 * 6 * 4)],
    ),
    "gather on rows": (
        ("Gather", [(80, 6), (24,)], [[8, 1], [1]], {}),
        ((8, 1), ((1, 0), (-1,)), ((1, 0),), 1),
        [("reduce-scatter", ALL, 24 * 6 * 4)],
    ),
    "gather on rows and batch": (
        ("Gather", [(80, 6), (10, 3)], [[4, 1], [2, 1]], {}),
        ((2, 4), ((0, -1), (1, -1)), ((1, -1, -1),), 4),
        [("all-reduce", HALVES, 5 * 3 * 6 * 4)],
    ),
    "split beside its axis": (
        ("Split", [(12, 30)], [[4, 1]], {"axis": 1, "output_num": 3}),
        ((4, 1, 2), ((2, 1),), ((2, 1),) * 3, 2),
        [],
    ),
    "layer norm on its axis": (
        ("LayerNorm", [(6, 40), (40,), (40,)], [[2, 4], [4], [4]], {}),
        ((2, 4), ((1, 0), (0,), (0,)), ((1, 0), (1, -1), (1, -1)), 1),
        [("all-reduce", HALVES, 3 * 4)] * 2,
    ),
    "top-k on its axis": (
        ("TopK", [(12, 40)], [[4, 2]], {"k": 5}),
        ((4, 2), ((1, 0),), ((1, -1),) * 2, 2),
        [("all-gather", PAIRS, 3 * 5 * 4)] * 2,
    ),
    "softmax on its axis": (
        ("Softmax", [(6, 40)], [[2, 4]], {"axis": 0}),
        ((2, 4), ((1, 0),), ((1, 0),), 1),
        [("all-reduce", ACROSS_HALVES, 10 * 4)] * 2,
    ),
    "cross-entropy on its classes": (
        ("SoftmaxCrossEntropyWithLogits", [(6, 40)] * 2, [[1, 8]] * 2, {}),
        ((1, 8), ((1, 0),) * 2, ((1,), (1, 0)), 1),
        [("all-reduce", ALL, 6 * 4)] * 3,
    ),
    "mean to a scalar": (
        ("ReduceMean", [(6, 40)], [[2, 1]], {}),
        ((2, 1, 4), ((2, 1),), ((),), 8),
        [("all-reduce", ACROSS_HALVES, 4)],
    ),
    "transpose": (
        ("Transpose", [(2, 3, 4)], [[2, 1, 4]], {"perm": [-1, 0, 1]}),
        ((2, 1, 4), ((2, 1, 0),), ((0, 2, 1),), 1),
        [],
    ),
    "dataset whose tensors share an axis": (
        ("VirtualDataset", [(6, 40), (40,), (6,)], [[1, 4], [4], [1]], {}),
        ((2, 4), ((-1, 0), (0,), (-1,)), ((-1, 0), (0,), (-1,)), 2),
        [],
    ),
    "dropout mask with x's list alone": (
        ("DropoutDoMask", [(6, 40), (6, 40), ()], [[2, 4]], {}),
        ((2, 4), ((1, 0), (1, 0), ()), ((1, 0),), 1),
        [],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    (op, shapes, strategy, attrs), layouts, collectives = LAYOUTS[name]
    info = infer(op, shapes, strategy, 8, attrs)
    result = info.dev_matrix, info.input_tensor_maps, info.output_tensor_maps, info.loss_divisor
    assert result == layouts
    assert info.forward_collectives == collectives


def test_mirror_groups_hold_the_same_slice():
    info = infer("MatMul", [(12, 40), (40, 6)], [[4, 1], [1, 2]], 8)
    assert info.mirror_groups == [PAIRS, [[0, 2, 4, 6], [1, 3, 5, 7]]]


def test_six_devices():
    info = infer("BiasAdd", [(4, 9), (9,)], [[1, 3], [3]], 6)
    assert (info.dev_matrix, info.input_slice_shapes) == ((1, 3, 2), ((4, 3), (3,)))
    assert info.mirror_groups[1] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("strategy", "problem"),
    [
        ([[2, 2], [4, 1]], "input 1 dimension 0 has 4 shards, but it moves with input 0 dim"),
        ([[8, 1], [1, 1]], "input 0 dimension 0 has size 12, which 8 does not divide"),
        ([[4, 2], [2, 2]], "the shard counts 4 x 2 x 2 need 16 devices, which exceeds the 8"),
        ([[3, 1], [1, 1]], "need 3 devices, which does not divide the 8"),
        ([[2, 2]], "it has 1 lists, but the op accepts 2"),
        ([[2], [2, 1]], "input 0 has 2 dimensions, but 1 shard counts"),
        ([[0, 1], [1, 1]], "input 0 dimension 0 has shard count 0"),
        ("[[1, 1], [1, 1]]", "one list of shard counts per input"),
    ],
)
def test_a_strategy_error_names_the_conflict(strategy, problem):
    with pytest.raises(StrategyError, match=f"^MatMul .*{problem}.* would work$"):
        infer("MatMul", [(12, 40), (40, 6)], strategy, 8)


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "problem"),
    [
        ("layernorn", [], {}, "did you mean 'LayerNorm'"),
        ("CTCLos", [], {}, "did you mean 'CTCLoss'"),
        ("CTCLoss", [], {}, "planned op by op.*graph file"),
        ("TopK", [(4, 6)], {}, "TopK: the attribute 'k' is required"),
        ("TopK", [(4, 6)], {"k": 7}, "k is 7, but the last dimension has size 6"),
        ("TopK", [(4, 6)], {"k": 2.5}, "TopK: k is 2.5; give an integer"),
        ("Elu", [(4, 6)], {"alpha": "one"}, "alpha is 'one'; give a number"),
        ("Cast", [(4, 6)], {"dtype": "flot"}, "Cast does not accept .* dtype='flot'"),
        ("Softmax", [(4, 6)], {"axes": 0}, "did you mean 'axis'"),
        ("Softmax", [(4, 6)], {"axis": 2}, "axis 2 is out of range.*use -2 to 1"),
        ("Gather", [(4, 6)], {}, r"expects the inputs \(table, indices\), but received 1"),
        ("LayerNorm", [(4, 6), (6,), (4,)], {}, r"input 2 is float32\[4\], but must .* \[6\]"),
        ("MatMul", [(4, 6), (5, 4)], {}, "has 6 columns, but .* has 5 rows"),
        ("Add", [(4, -6), (4,)], {}, "input 0 has shape"),
    ],
)
def test_bad_input_is_named(op, shapes, attrs, problem):
    with pytest.raises(ShardplanError, match=problem):
        infer(op, shapes, [[1] * len(shape) for shape in shapes], 8, attrs)


def test_compositions_check_their_attributes_too():
    with pytest.raises(ShardplanError, match=r"Shift: unknown attribute 'period'; did you mean"):
        call_composition("Shift", [op_examples.X], {"period": 1})


EXAMPLES = [
    (name, [x.shape for x in arrays], attrs)
    for name, examples in (op_examples.EXAMPLES | op_examples_movement.EXAMPLES).items()
    for arrays, attrs in examples
    if name in NAMED_OPS
]


@settings(max_examples=300)
@given(st.sampled_from(EXAMPLES), st.sampled_from([1, 4, 6, 8, 12]), st.data())
def test_any_strategy_or_its_suggestion_tiles_the_tensors(example, devices, data):
    op, shapes, attrs = example
    valid, _ = next(iter_valid_strategies(op, shapes, devices, attrs))
    cut = st.sampled_from([1, 1, 2, 3, 4, 5])
    strategy = [[data.draw(cut) for _ in cuts] for cuts in valid]
    try:
        info = infer(op, shapes, strategy, devices, attrs)
    except StrategyError as error:
        suggestion = ast.literal_eval(re.search(r"; (\[[][\d, ]*) would work$", str(error))[1])
        info = infer(op, shapes, suggestion, devices, attrs)
    assert np.prod(info.dev_matrix) == devices
    tensors = (*info.shard.op.inputs, *info.shard.op.outputs)
    layouts = (*info.input_layouts, *info.output_layouts)
    slice_shapes = (*info.input_slice_shapes, *info.output_slice_shapes)
    copies = []
    for tensor, layout, shape in zip(tensors, layouts, slice_shapes, strict=True):
        replica_counts = np.zeros(tensor.shape, int)
        for rank in range(devices):
            index = layout.get_slices(tensor.shape, info.matrix, rank)
            assert replica_counts[index].shape == shape
            replica_counts[index] += 1
        assert replica_counts.min() == replica_counts.max() > 0
        copies.append(replica_counts.min())
    assert copies[: len(shapes)] == [len(groups[0]) for groups in info.mirror_groups]
    assert copies[len(shapes) + info.shard.op.loss_output] == info.loss_divisor


def test_listed_strategies_are_distinct_and_accepted():
    call = "BroadcastTo", [(4, 1)]
    listed = [strategy for strategy, _ in iter_valid_strategies(*call, 8, {"shape": [8, 4, 8]})]
    assert listed == [[[4, 1]], [[2, 1]], [[1, 1]]]


def test_infer_does_not_import_jax():
    cases = [case for case in EXAMPLES if case[0] != "BatchParallel"]
    program = f"""
import sys
from shardplan.ops_info import iter_valid_strategies
for op, shapes, attrs in {cases}:
    next(iter_valid_strategies(op, shapes, 8, attrs))[1].forward_collectives
    assert "jax" not in sys.modules, op
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_summaries_show_inputs_and_defaults():
    summaries = get_op_summaries()
    assert summaries["TopK"] == "x; k, sorted=True"
    assert summaries["NLLLoss"] == "log_probs, labels, weight?; reduction='mean'"


def test_the_reference_page_is_current():
    page = runpy.run_path(str(DOCS / "make_op_reference.py"))["render_page"]()
    assert (DOCS / "op-reference.md").read_text() == page, "run docs/make_op_reference.py"
