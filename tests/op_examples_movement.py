"""Examples of the named ops that move data, at sizes that 8 and 6 devices can split."""

import numpy as np
from harness import sample_normal

X = sample_normal(24, 24)
IMAGES = sample_normal(2, 4, 12, 24)
WEIGHTS = sample_normal(6, 4, 3, 3)
ROWS = np.array([0, 23, 5, -2, 24, 100, -25, 7, 11, 12, 17, 3], np.int32)
IDS = np.tile(np.array([0, 3, 3, -1, 4, 1, 0, 9], np.int32), 3)
TIES = np.round(2 * X)
SAME = {"pad_mode": "same"}

EXAMPLES = {
    "Split": [([sample_normal(24, 72)], {"axis": -1, "output_num": 3})],
    "Concat": [([X, sample_normal(24, 48)], {"axis": 1})],
    "Stack": [([X, -X], {"axis": -1})],
    "Unstack": [([sample_normal(12, 2, 8)], {"axis": 1})],
    "Slice": [([sample_normal(24, 48)], {"begin": [0, 5], "size": [-1, 24]})],
    "StridedSlice": [
        ([sample_normal(48, 48)], {"begin": [1, 40], "end": [48, 16], "strides": [2, -1]}),
        (
            [sample_normal(24, 2, 24)],
            {
                "begin": [-3, 0, 0, 9],
                "end": [0, 0, 0, 0],
                "strides": [1, 1, 1, -2],
                "begin_mask": 8,
                "end_mask": 8,
                "ellipsis_mask": 4,
                "new_axis_mask": 2,
                "shrink_axis_mask": 1,
            },
        ),
    ],
    "Tile": [([sample_normal(12, 3)], {"multiples": [2, 1, 4]})],
    "Pad": [([X], {"paddings": [[1, 11], [20, 4]]})],
    "ReverseV2": [([X], {"axis": [0, -1]})],
    "Sort": [([TIES], {"descending": True})],
    "CumSum": [([X], {"axis": 1}), ([X], {"exclusive": True, "reverse": True})],
    "CumProd": [([1 + X / 8], {"axis": -1, "exclusive": True})],
    "ScatterUpdate": [([X, ROWS, sample_normal(12, 24)], {})],
    "ScatterAdd": [([X, IDS.reshape(6, 4), sample_normal(6, 4, 24)], {})],
    "ScatterSub": [([X, ROWS, sample_normal(12, 24)], {})],
    "UnsortedSegmentSum": [([sample_normal(6, 4, 12), IDS.reshape(6, 4)], {"num_segments": 5})],
    "UnsortedSegmentMin": [([TIES, IDS], {"num_segments": 5})],
    "UnsortedSegmentMax": [([TIES, IDS], {"num_segments": 5})],
    "Conv2D": [
        ([IMAGES, WEIGHTS], {**SAME, "stride": 2}),
        (
            [IMAGES, sample_normal(6, 2, 3, 3)],
            {"pad_mode": "pad", "pad": 2, "dilation": 2, "group": 2},
        ),
    ],
    "Conv2DBackpropInput": [
        (
            [sample_normal(2, 6, 6, 12), WEIGHTS],
            {**SAME, "stride": 2, "output_shape": IMAGES.shape},
        ),
    ],
    "Conv2DTranspose": [
        (
            [sample_normal(2, 6, 12, 24), sample_normal(6, 2, 3, 2)],
            {**SAME, "dilation": 2, "group": 2, "output_shape": IMAGES.shape},
        ),
    ],
    "MaxPool": [([IMAGES.round()], {**SAME, "kernel_size": 3, "strides": 2})],
    "AvgPool": [([IMAGES], {**SAME, "kernel_size": 3})],
    "ResizeBilinear": [([IMAGES], {"size": [18, 16], "align_corners": True})],
    "ResizeNearestNeighbor": [([IMAGES], {"size": [30, 48]})],
}
