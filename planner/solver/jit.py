"""The numba decorators for the solver's kernels, and the vector loops that they share."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

# The vector width of `compute_min_plus_row`, whose arrays need this much trailing padding.
LANES = 8

# Kernels allocate nothing, so reference counting, on which threads would contend, is disabled.
# Fast-math is off so that every host rounds identically.
_compile_function: Any = partial(
    cast(Any, numba.njit), nogil=True, _nrt=False, error_model="numpy", no_cfunc_wrapper=True
)

# numba checks only a kernel's own file, and fails on a cache that names a class since renamed.
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile for calls from Python, with a disk cache if a cache directory is writable."""
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"  # numba names cache files after it.
    try:
        return _compile_function(cache=True)(function)
    except RuntimeError:
        return _compile_function()(function)


def compile_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile for calls from kernels only."""
    return _compile_function(no_cpython_wrapper=True, forceinline=True)(function)


def _define_relax_lanes(
    _typing: Any, out: Any, offset: Any, source: Any, start: Any, shift: Any
) -> Any:
    """`out[at:][:LANES] = minimum(out[at:][:LANES], source[start:][:LANES] + shift)`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)

        def get_address(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, args[position])
            first = builder.gep(array.data, [args[position + 1]])
            return builder.bitcast(first, vector.as_pointer())

        shifts = ir.Constant(vector, ir.Undefined)
        for lane in range(LANES):
            shifts = builder.insert_element(shifts, args[4], ir.IntType(32)(lane))
        old = builder.load(get_address(0), align=8)
        new = builder.fadd(builder.load(get_address(2), align=8), shifts)
        minimum = builder.select(builder.fcmp_ordered("<", new, old), new, old)
        builder.store(minimum, get_address(0), align=8)

    return numba.void(out, offset, source, start, shift), generate_code


# Explicit vector instructions, because LLVM runs rows this short in its scalar remainder loop.
_relax_lanes: Any = intrinsic(_define_relax_lanes)


# Unsigned indices avoid numba's check for negative indices, which prevents vectorization.


@compile_helper
def fill_row(out: np.ndarray, size: int, value: float) -> None:
    for i in range(size):
        out[np.uintp(i)] = value


@compile_helper
def copy_row(
    out: np.ndarray, offset: int, source: np.ndarray, start: int, size: int, shift: float
) -> None:
    for i in range(size):
        out[np.uintp(offset + i)] = source[np.uintp(start + i)] + shift


@compile_helper
def add_row(
    out: np.ndarray, offset: int, source: np.ndarray, start: int, size: int, scale: float
) -> None:
    for i in range(size):
        out[np.uintp(offset + i)] += scale * source[np.uintp(start + i)]


@compile_helper
def find_argmin(values: np.ndarray, start: int, size: int) -> int:
    best, minimum = 0, np.inf
    for i in range(size):
        value = values[np.uintp(start + i)]
        if value < minimum:
            best, minimum = i, value
    return best


@compile_helper
def compute_min_plus_row(
    shifts: np.ndarray, offset: int, height: int, entries: np.ndarray, table: int, width: int,
    out: np.ndarray,
) -> int:  # fmt: skip
    """`out[j] = min(shifts[offset + i] + table[i, j] for i in range(height))`; returns the work."""
    best = find_argmin(shifts, offset, height)
    highest = -np.inf
    for j in range(width):
        value = entries[np.uintp(table + best * width + j)] + shifts[offset + best]
        out[np.uintp(j)] = value
        highest = value if value > highest else highest
    rows = 0
    for i in range(height):
        shift = shifts[np.uintp(offset + i)]
        # Entries are non-negative, so a row with `shift >= highest` cannot lower any output.
        if shift < highest:
            rows += 1
            for j in range(0, width, LANES):
                _relax_lanes(out, j, entries, table + i * width + j, shift)
    return 4 * (height + width) + rows * (width // 4 + 4)


@compile_kernel
def compute_min_plus(left: np.ndarray, right: np.ndarray, out: np.ndarray, row: np.ndarray) -> None:
    """The (min, +) matrix product. `right` is flat; `right` and `row` are padded by LANES."""
    for i in range(len(left)):
        compute_min_plus_row(left[i], 0, left.shape[1], right, 0, out.shape[1], row)
        for j in range(out.shape[1]):
            out[i, j] = row[j]
