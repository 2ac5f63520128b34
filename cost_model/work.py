"""Device-independent work counts: what op-infos and kernels report to the cost model."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from .matmul import MatmulShape

Count = Any  # A number, or an array with one number per strategy.


class UnitKind(Enum):
    VECTOR = auto()
    MATMUL = auto()
    ATTENTION = auto()  # A fused attention kernel.
    FACTORIZATION = auto()  # A dense linear algebra routine, such as LU.
    HOST = auto()  # The host's CPUs. The kernel's bytes cross the link to the host.


class ComputeUnit(NamedTuple):
    """Selects a FLOP rate: `efficiency` times that of `kind` for the slowest of `dtypes`."""

    kind: UnitKind = UnitKind.VECTOR
    dtypes: tuple[Any, ...] = ()
    efficiency: float = 1


class KernelWork(NamedTuple):
    """One device's `flops` and memory traffic `nbytes`, repeated `repeat_count` times.

    The time is that of the slowest of arithmetic, memory traffic and `launch_count` launches.
    """

    flops: Count = 0
    nbytes: Count = 0
    unit: ComputeUnit = ComputeUnit()
    launch_count: float = 1
    repeat_count: float = 1
    matmul_shape: MatmulShape | None = None  # If given, tile quantization is modelled.
    result_itemsize: float = 0  # Used with `matmul_shape`.


class Work(NamedTuple):
    """An op's consecutive kernels, and the memory that they need in addition to its operands."""

    kernels: Sequence[KernelWork]
    scratch_bytes: Count = 0

    def repeat_kernels(self, count: float) -> list[KernelWork]:
        return [x._replace(repeat_count=x.repeat_count * count) for x in self.kernels]
