"""Estimates a compiled program's cost on a cluster, by simulating XLA's schedule kernel by kernel.

It counts work from the HLO and applies the planner's `CostModel`, so it accepts any program.
"""

import functools
import math
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...cluster import Cluster, Collective
from ...cost_model import CollectiveCost, ComputeUnit, CostModel, KernelWork, MatmulShape, UnitKind
from ...graph.control_flow import ASSUMED_WHILE_ITERATIONS
from .hlo import HloInstruction, parse_integers, read_hlo

_COLLECTIVES = {kind.value: kind for kind in Collective} | {
    "collective-permute": Collective.PERMUTE
}
_ZERO_COST_OPCODES = (
    "parameter constant tuple get-tuple-element bitcast opt-barrier partition-id".split()
)
_CALLS = {
    "while": ["body"],
    "call": ["to_apply"],
    "async": ["calls"],
    "conditional": ["branch_computations", "true_computation", "false_computation"],
}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # Which operand holds the new values.
_PARTIAL_READS = "slice", "dynamic-slice", "gather"
# The matmul count of attention's forward (False) and backward (True) kernels.
_ATTENTION_MATMULS = {False: 2, True: 5}


class CompiledCost(NamedTuple):
    """Per device and per call. `flops` counts matmuls, convolutions and attention."""

    step_seconds: float = 0
    compute_seconds: float = 0
    comm_seconds: float = 0
    wire_bytes: float = 0
    flops: float = 0


def estimate_compiled_cost(
    compiled: Any, cluster: Cluster, default_trip_count: int = ASSUMED_WHILE_ITERATIONS
) -> CompiledCost:
    """A loop without a known trip count runs `default_trip_count` iterations."""
    program = read_hlo(compiled.as_text())
    simulator = _HloSimulator(program.computations, cluster, default_trip_count)
    return CompiledCost(*simulator.simulate_computation(program.entry).tolist())


class _HloSimulator:
    def __init__(
        self,
        computations: dict[str, list[HloInstruction]],
        cluster: Cluster,
        default_trip_count: int,
    ) -> None:
        self._computations, self._cluster = computations, cluster
        self._default_trip_count, self._cost_model = default_trip_count, CostModel(cluster)
        self._members = functools.cache(self._count_members_per_level)

    def simulate_computation(self, name: str) -> np.ndarray:
        """Returns the fields of `CompiledCost`. A collective blocks where XLA waits for it."""
        total, arrivals = np.zeros(len(CompiledCost._fields)), {}
        link_free: dict[int, float] = defaultdict(float)
        for instruction in self._computations[name]:
            opcode = instruction.opcode.removesuffix("-start")
            if opcode.endswith("-done"):
                total[0] = max(total[0], arrivals.pop(instruction.operands[0].name, 0))
            elif kind := _COLLECTIVES.get(opcode):
                cost, levels = self._estimate_collective(kind, instruction)
                end = max([total[0], *(link_free[level] for level in levels)]) + cost.seconds
                link_free.update(dict.fromkeys(levels, end))
                total += CompiledCost(comm_seconds=cost.seconds, wire_bytes=cost.wire_bytes)
                if opcode == instruction.opcode or '"is_sync":true' in instruction.attributes:
                    total[0] = end
                arrivals[instruction.name] = end
            elif opcode not in _ZERO_COST_OPCODES:
                total += (
                    self._simulate_call(instruction)
                    if opcode in _CALLS
                    else self._estimate_kernel(instruction)
                )
        return total

    def _simulate_call(self, instruction: HloInstruction) -> np.ndarray:
        """Costs loops and branches as a plan does: branches are averaged."""
        names = [
            name
            for key in _CALLS[instruction.opcode.removesuffix("-start")]
            for name in instruction.list_callees(key)
        ]
        iteration_cost = np.mean([self.simulate_computation(name) for name in names], axis=0)
        if instruction.opcode != "while":
            return iteration_cost
        return iteration_cost * int(
            instruction.config.get("known_trip_count", {"n": self._default_trip_count}).get("n", 0)
        )

    def _estimate_collective(
        self, kind: Collective, instruction: HloInstruction
    ) -> tuple[CollectiveCost, list[int]]:
        """Returns the slowest group's cost, and the link levels that it occupies."""
        nbytes = sum(x.nbytes for x in instruction.operands)
        shapes = {
            self._members(tuple(group)) for group in instruction.parse_groups(self._cluster.devices)
        }
        costs = {
            members: self._cost_model.estimate_collective(kind, nbytes, members)
            for members in shapes
        }
        slowest = max(costs, key=lambda members: costs[members].seconds)
        return costs[slowest], [level for level, count in enumerate(slowest) if count > 1]

    def _count_members_per_level(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        sizes = [level.size for level in self._cluster.levels]
        units = [len({r // math.prod(sizes[d:]) for r in ranks}) for d in range(len(sizes) + 1)]
        return tuple(-(-inner // outer) for outer, inner in pairwise(units))

    def _estimate_kernel(self, instruction: HloInstruction) -> CompiledCost:
        cost_model = self._cost_model
        fused = [x for name in instruction.list_callees("calls") for x in self._computations[name]]
        matmuls = [work for op in (instruction, *fused) if (work := _count_arithmetic(op))]
        seconds = max(
            float(sum(map(cost_model.estimate_arithmetic_seconds, matmuls))),
            float(
                cost_model.estimate_kernel_seconds(
                    KernelWork(0, _count_memory_traffic(instruction, fused))
                )
            ),
        )
        return CompiledCost(seconds, seconds, flops=sum(work.flops for work in matmuls))


def _count_arithmetic(op: HloInstruction) -> KernelWork | None:
    if not (flops := _count_flops(op)):
        return None
    kind = UnitKind.ATTENTION if "cudnn_fmha_backend_config" in op.attributes else UnitKind.MATMUL
    unit, result = ComputeUnit(kind, (op.operands[0].arrays[0].dtype,)), op.arrays[0]
    itemsize = result.nbytes / math.prod(result.shape)
    return KernelWork(flops, 0, unit, matmul_shape=_find_matmul_shape(op), result_itemsize=itemsize)


def _count_flops(op: HloInstruction) -> float:
    if op.opcode not in ("dot", "convolution", "custom-call") or len(op.operands) < 2:
        return 0
    config, (left, *_) = op.config, op.operands[0].arrays
    if attention := config.get("cudnn_fmha_backend_config"):
        scores = math.prod(map(int, attention["intermediate_tensor_shape"]["dimensions"]))
        visible = scores / 2 if "CAUSAL" in attention["mask_type"] else scores
        return 2 * visible * left.shape[-1] * _ATTENTION_MATMULS["Backward" in op.attributes]
    if op.get_attribute("dim_labels"):
        return _count_convolution_flops(op)
    return 2 * math.prod(shape) if (shape := _find_matmul_shape(op)) else 0


def _find_matmul_shape(op: HloInstruction) -> MatmulShape | None:
    keys = "lhs_batch_", "lhs_contracting_"
    if gemm := op.config.get("gemm_backend_config"):
        dims = [map(int, gemm["dot_dimension_numbers"].get(f"{key}dimensions", ())) for key in keys]
    elif op.opcode == "dot":
        dims = [parse_integers(op.get_attribute(f"{key}dims")) for key in keys]
    else:
        return None
    left = op.operands[0].arrays[0].shape
    batch, depth = (math.prod(left[dim] for dim in indices) for indices in dims)
    rows = math.prod(left) // (batch * depth or 1)
    return MatmulShape(batch, rows, math.prod(op.arrays[0].shape) // (batch * rows or 1), depth)


def _count_convolution_flops(op: HloInstruction) -> float:
    """cuDNN's backward calls keep the forward `dim_labels`, but permute the three arrays."""
    first, second, result = (x.arrays[0].shape for x in (*op.operands[:2], op))
    target = op.get_attribute("custom_call_target")
    if "BackwardFilter" in target:
        kernel, output = result, second
    else:
        kernel, output = second, first if "BackwardInput" in target else result
    features = kernel[op.get_attribute("dim_labels").partition("_")[2].index("o")]
    return 2 * math.prod(output) * math.prod(kernel) / features


def _count_memory_traffic(instruction: HloInstruction, fused: list[HloInstruction]) -> float:
    """A slice reads only its result's bytes, and an in-place update touches only the update's."""
    if instruction.opcode == "custom-call":  # Its last result is a workspace.
        results = instruction.arrays[:-1] or instruction.arrays
        return sum(x.nbytes for x in (*instruction.operands, *results))
    inputs = [x for x in fused if x.opcode == "parameter"] if fused else instruction.operands
    sizes, written = {x.name: x.nbytes for x in inputs}, instruction.nbytes
    read: dict[str, float] = defaultdict(float)
    for op in (op for op in fused or [instruction] if op.opcode != "bitcast"):
        for i, operand in enumerate(op.operands):
            while fused and operand.opcode == "bitcast":
                operand = operand.operands[0]
            if i == 0 and op.opcode in _UPDATES and operand.name in sizes:
                written -= op.nbytes - op.operands[_UPDATES[op.opcode]].nbytes
            else:
                is_partial = i == 0 and op.opcode in _PARTIAL_READS
                read[operand.name] += op.nbytes if is_partial else math.inf
    return max(written, 0) + sum(min(read[name], nbytes) for name, nbytes in sizes.items())
