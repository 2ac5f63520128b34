"""The exposed (not overlapped) fraction of transfer time, which weights the solver's edge costs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...graph import Value
from ...graph.analysis.liveness import Liveness
from ...schedule.program import Transfer
from ..plan import Plan

# An overlapped transfer still occupies links and memory, so fewer bytes must still cost less.
_MIN_FRACTION = 0.05


class Exposure(NamedTuple):
    """The exposed fractions of transfers that can overlap, and of those on the critical path.

    `by_size` overrides `hideable` for outliers, such as the embedding gradient, which is defined
    last. Its keys are element counts, so that they remain valid for a rewritten graph.
    """

    hideable: float = 1
    critical: float = 1
    by_size: Mapping[int, float] = {}
    by_function: Mapping[Liveness, "Exposure"] = {}  # For a joint plan.

    def get_fraction(self, value: Value, is_hideable: bool) -> float:
        for liveness, exposure in self.by_function.items():
            if value in liveness.definition_times:
                return exposure.get_fraction(value, is_hideable)
        return self.by_size.get(value.type.size, self.hideable) if is_hideable else self.critical


ALL_EXPOSED, ALL_OVERLAPPED = Exposure(), Exposure(_MIN_FRACTION)


def compute_exposure(plan: Plan, liveness: Liveness, previous: Exposure) -> Exposure:
    """Groups without a transfer in `plan` keep their fraction from `previous`."""
    sent: dict[int | None, float] = defaultdict(float)  # Keyed by size; None is the critical path.
    exposed: dict[int | None, float] = defaultdict(float)

    def get_group(value: Value) -> int | None:
        return value.type.size if value in liveness.hideable else None

    for instruction, runs in plan.schedule.program.walk_instructions():
        if isinstance(instruction, Transfer):
            sent[get_group(instruction.inputs[0].value)] += (
                plan.schedule.get_cost(instruction).link_seconds * runs
            )
    for value, seconds in plan.iteration.exposed_seconds.items():
        exposed[get_group(value)] += seconds
    critical_sent, critical_exposed = sent.pop(None, 0), exposed.pop(None, 0)
    # When the links are saturated, every additional byte is exposed.
    saturation = min(plan.comm_seconds / (plan.step_seconds or 1), 1) ** 4
    hideable = max(
        _compute_fraction(sum(exposed.values()), sum(sent.values()), previous.hideable), saturation
    )
    fractions = {
        size: _compute_fraction(exposed[size], seconds, 0) for size, seconds in sent.items() if size
    }
    if previous is not ALL_OVERLAPPED:  # Damping prevents oscillation between two plans.
        hideable = (hideable + previous.hideable) / 2
    return Exposure(
        hideable,
        max(_compute_fraction(critical_exposed, critical_sent, previous.critical), hideable, 0.5),
        {**previous.by_size, **{size: x for size, x in fractions.items() if x > 2 * hideable}},
    )


def _compute_fraction(exposed: float, sent: float, default: float) -> float:
    return min(max(exposed / sent, _MIN_FRACTION), 1) if sent else default
