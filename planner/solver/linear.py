"""The interface to the HiGHS solver."""

from typing import Any, NamedTuple

import numpy as np


class LinearProgram(NamedTuple):
    """Minimize `costs @ x` with `0 <= x <= upper_bounds` and `lower <= A @ x <= upper`."""

    costs: np.ndarray
    upper_bounds: np.ndarray
    rows: np.ndarray  # A, as coordinates
    columns: np.ndarray
    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    integer_count: int = 0  # the number of leading variables that are integers


def load_program(program: LinearProgram) -> Any:
    import highspy

    highs: Any = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("parallel", "off")
    width, order = len(program.costs), np.argsort(program.columns, kind="stable")
    starts = np.searchsorted(program.columns[order], np.arange(width))
    column_wise = minimise = 1
    highs.passModel(
        width, len(program.lower), len(order), column_wise, minimise, 0.0,
        program.costs, np.zeros(width), program.upper_bounds, program.lower, program.upper,
        starts.astype(np.int32), program.rows[order].astype(np.int32), program.values[order],
        (np.arange(width) < program.integer_count).astype(np.int32),
    )  # fmt: skip
    return highs
