"""Inputs and attributes for every named op, in shapes that shard over 8 and over 6 devices."""

import numpy as np
from harness import sample_normal


def sample_integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, np.int32)


def sample_positive(*shape, seed=0):
    return np.abs(sample_normal(*shape, seed=seed)) + np.float32(0.5)


X, Y, ROW = sample_normal(12, 24), sample_normal(12, 24, seed=1), sample_normal(24)
POSITIVE, FRACTIONS = sample_positive(12, 24), np.tanh(X) * np.float32(0.9)
IMAGES, CUBE = sample_normal(6, 4, 6, 4), sample_normal(4, 6, 12)
TIES = X.round()  # Also a shard that is all -inf.
TIES[3, :12] = -np.inf
EDGE_CASES = TIES.copy()
EDGE_CASES[0, 5] = EDGE_CASES[1, 3] = EDGE_CASES[1, 20] = np.nan
EDGE_CASES[2] = -np.inf
LABELS = sample_integers(0, 24, 12)
WIDE_RANGE_IDS = np.array([0, 11, 3, 3, -1, 12, 100, -13, 7, 3, -12, 5], np.int32)  # For 12 rows.
SOFT_LABELS = POSITIVE * np.isfinite(TIES)
CHANNELS = [
    sample_normal(4),
    sample_normal(4, seed=1),
    sample_normal(4, seed=2),
    sample_positive(4),
]
TABLES = [X, Y, POSITIVE]
POWERS = [np.float32(0.9), np.float32(0.99)]
GRADIENT = sample_normal(12, 24, seed=2)
SQUARES = sample_normal(24, 3, 3) + 4 * np.eye(3, dtype="float32")
CORNERS = sample_positive(24, 2)
BOXES = np.concatenate([CORNERS, CORNERS + sample_positive(24, 2, seed=1), sample_normal(24, 1)], 1)
# Block-sparse attention on a batch of 2, with 6 heads of size 16 and 128 tokens.
ATTENTION = [sample_normal(6, 16, 16, 16, seed=i) / 2 for i in range(2)]
ATTENTION += [sample_normal(8, 8, 16, 16), sample_normal(4, 8, 16, 16)]
WEIGHTS = [
    sample_normal(2, 6, 2, 4, 4, 16, 16),
    sample_normal(2, 6, 2, 2, 4, 16, 16),
    sample_normal(16, 6, 16, 16),
]
SAMPLER = {"num_true": 6, "num_sampled": 5, "range_max": 100}


def share_examples(names, *examples):
    return {name: list(examples) for name in names.split()}


EXAMPLES = {
    **share_examples(
        """Abs Asinh Atan BesselI0e BesselI1e Ceil Cos Cosh Elu Erf Erfc Exp Expm1 FastGeLU Floor
        GeLU Neg OnesLike ReLU ReLU6 Round Sigmoid Sign Sin Sinh Softplus Softsign Square Tanh
        TmpIdentity ZerosLike""",
        ([X], {}),
    ),
    **share_examples("ACos Asin Atanh Tan", ([FRACTIONS], {})),
    **share_examples("Acosh Inv Log Log1p Reciprocal Rsqrt Sqrt", ([POSITIVE + 1], {})),
    **share_examples(
        """Add Assign AssignAdd AssignSub Atan2 Div FloorDiv FloorMod Maximum Minimum Mod Mul Pow
        RealDiv SigmoidCrossEntropyWithLogits Sub""",
        ([POSITIVE, ROW], {}),
    ),
    **share_examples(
        "ApproximateEqual DivNoNan Equal Greater GreaterEqual Less LessEqual NotEqual",
        ([X.round(), Y[:, :1].round()], {}),
    ),
    **share_examples("LogicalAnd LogicalOr", ([X > 0, ROW > 0], {})),
    "LogicalNot": [([X > 0], {})],
    "Activation": [([X], {"activation_type": "relu6"})],
    "Cast": [([X * 9], {"dtype": "int8"})],
    "Select": [([X > 0, X, ROW], {})],
    "Range": [([ROW], {"start": 1.0, "limit": 13.0, "delta": 0.5})],
    "BiasAdd": [([IMAGES, sample_normal(4)], {})],
    "PReLU": [([IMAGES, sample_normal(4)], {}), ([X, sample_normal(1)], {})],
    "ReLUV2": [([sample_normal(2, 96, 2, 2)], {}), ([sample_normal(6, 20, 2, 2)], {})],
    "RepeatElements": [([X], {"rep": 3, "axis": 1})],
    # Random numbers and data
    "Dropout": [([X], {"keep_prob": 0.75, "Seed0": 3})],
    "DropoutDoMask": [([X, Y > 0, np.float32(0.5)], {})],
    "UniformReal": [([], {"shape": [12, 24], "seed": 1, "seed2": 2})],
    "UniformCandidateSampler": [
        ([sample_integers(0, 100, 12, 6)], {**SAMPLER, "unique": False}),
        (
            [sample_integers(0, 100, 12, 6)],
            {**SAMPLER, "unique": True, "remove_accidental_hits": True},
        ),
    ],
    "GetNext": [([], {"shapes": [[24, 4], [24]], "types": ["float32", "int32"]})],
    **share_examples("VirtualDataset VirtualOutput", ([X, LABELS], {})),
    "BatchParallel": [([X, Y], {"function": "outer"}), ([X, ROW], {"function": "vdot"})],
    # Norms and losses
    **share_examples("Softmax LogSoftmax", ([TIES], {}), ([CUBE], {"axis": [0, 2]})),
    "L2Normalize": [([CUBE], {"axis": 1})],
    "LayerNorm": [
        ([CUBE, sample_normal(12), sample_normal(12, seed=1)], {"begin_params_axis": -1})
    ],
    "InstanceNorm": [([IMAGES, *CHANNELS[:2]], {})],
    "BatchNorm": [
        ([IMAGES, *CHANNELS], {"is_training": True}),
        ([sample_normal(6, 2, 4), *CHANNELS], {"data_format": "NHWC"}),
    ],
    "SyncBatchNorm": [([sample_normal(24, 4), *CHANNELS], {})],
    "SoftmaxCrossEntropyWithLogits": [([TIES, SOFT_LABELS], {})],
    "SparseSoftmaxCrossEntropyWithLogits": [([X, LABELS], {}), ([X, LABELS], {"is_grad": True})],
    # Reductions and selections
    **share_examples(
        "ReduceSum ReduceMean", ([CUBE], {"axis": [0, -1], "keep_dims": True}), ([X], {})
    ),
    **share_examples("ReduceMax ReduceMin", ([EDGE_CASES], {"axis": 1})),
    "ReduceProd": [([X], {"axis": 0})],
    "ReduceAny": [([X > 1.5], {"axis": 1}), ([X.round()], {"axis": 1})],
    "ReduceAll": [([X < 1.5], {"axis": 1})],
    **share_examples("Argmax Argmin", ([EDGE_CASES], {})),
    **share_examples(
        "ArgMaxWithValue ArgMinWithValue", ([EDGE_CASES], {"axis": 1, "keep_dims": True})
    ),
    "TopK": [([EDGE_CASES], {"k": 5})],
    "Unique": [([ROW.round()], {})],
    # Matmuls
    "MatMul": [([X, Y], {"transpose_a": True}), ([X, Y.T], {"forward_reduce_scatter": True})],
    "BatchMatMul": [([CUBE, sample_normal(1, 2, 12)], {"transpose_b": True})],
    "TensorDot": [([CUBE, sample_normal(12, 2, 4)], {"axes": [[-1, 0], [0, 2]]})],
    "MatmulDDS": [(ATTENTION, {"bs": 2, "heads": 6})],
    "DSDMatmul": [(WEIGHTS, {})],
    # Lookups
    "Gather": [([X, WIDE_RANGE_IDS.reshape(6, 2)], {}), ([CUBE, WIDE_RANGE_IDS], {"axis": -1})],
    "SparseGatherV2": [([X, WIDE_RANGE_IDS], {})],
    "EmbeddingLookup": [([X, WIDE_RANGE_IDS], {"offset": 3})],
    "GatherD": [([X, sample_integers(-30, 30, 12, 6)], {"dim": 1})],
    "GatherNd": [([CUBE, sample_integers(-5, 7, 12, 2)], {})],
    "OneHot": [([WIDE_RANGE_IDS.reshape(6, 2), *POWERS], {"depth": 12, "axis": 1})],
    # Shapes
    "Transpose": [([CUBE], {"perm": [-1, 0, 1]})],
    "Reshape": [([X], {"shape": [2, 6, -1]}), ([X], {"shape": [16, 18]})],
    "ExpandDims": [([X], {"axis": -2})],
    "Squeeze": [([sample_normal(12, 1, 4, 1)], {})],
    "BroadcastTo": [([sample_normal(24, 1)], {"shape": [2, -1, 6]})],
    # Optimisers
    **share_examples(
        "SparseApplyAdam SparseApplyLazyAdam",
        ([*TABLES, *POWERS, GRADIENT, WIDE_RANGE_IDS], {"lr": 0.5}),
    ),
    "SparseApplyFtrl": [
        ([X, POSITIVE, Y, GRADIENT, WIDE_RANGE_IDS], {"lr": 0.5, "l1": 0.3, "l2": 0.1})
    ],
    # Compositions
    "IndexAdd": [([sample_normal(24, 48), WIDE_RANGE_IDS, sample_normal(24, 12)], {"axis": 1})],
    "Shift": [([sample_normal(24, 24), np.float32(7)], {"periods": -2})],
    "InTopK": [([sample_normal(24, 48).round(), sample_integers(-2, 50, 24)], {"k": 9})],
    "ExtractImagePatches": [
        ([sample_normal(24, 2, 5, 6)], {"ksizes": 2, "strides": 2, "rates": 2}),
        ([sample_normal(1, 1, 24, 1)], {"ksizes": 3, "padding": "same"}),
    ],
    "LRN": [([sample_normal(24, 6, 2, 2)], {"depth_radius": 2})],
    "NLLLoss": [([sample_normal(240, 24), sample_integers(-1, 24, 240), sample_positive(24)], {})],
    "BCEWithLogitsLoss": [([X, (Y > 0).astype("float32"), POSITIVE, sample_positive(24)], {})],
    "CTCLoss": [
        (
            [
                sample_normal(5, 24, 3),
                sample_integers(0, 2, 24, 2),
                sample_integers(3, 6, 24),
                sample_integers(0, 3, 24),
            ],
            {},
        )
    ],
    "RandomCategorical": [([sample_normal(24, 24)], {"num_sample": 4})],
    "RandomChoiceWithMask": [([sample_normal(48, 24) > 1], {"count": 6})],
    "MatrixInverse": [([SQUARES], {"adjoint": True})],
    "CholeskySolve": [([sample_normal(24, 3, 2), np.tril(SQUARES)], {})],
    "NMSWithMask": [([BOXES], {"iou_threshold": 0.3})],
}
