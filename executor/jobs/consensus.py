"""Makes the processes of a `jax.distributed` job agree on one plan, or all raise an error."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from ...errors import NoPlanFitsError, ShardplanError
from ...frontends.tracing import Traced
from ...jax_compat.runtime import get_distributed_client
from ...planner.memory_error import format_memory_error
from ...planner.plan import Plan
from ...planner.serialization.deserializer import restore_plan
from ...planner.serialization.file_format import validate_document
from ...planner.serialization.saved_plan import SavedPlan
from ...planner.serialization.serializer import serialize_plan

TIMEOUT_SECONDS = 600
_rounds = itertools.count()


def agree_on_plan(
    make_plan: Callable[[], Plan],
    traced: Callable[[], Traced],
    describe_request: Callable[[], Mapping[str, Any]],
) -> Plan:
    """Plans in every process, checks that the requests are equal, and returns process 0's plan."""
    if jax.process_count() == 1:
        return make_plan()

    def try_planning() -> tuple[tuple[Plan, SavedPlan], Any]:
        try:
            plan, overflows = make_plan(), False
        except NoPlanFitsError as error:
            if error.leanest is None:
                raise
            plan, overflows = error.leanest, True
        saved = serialize_plan(plan)
        document = saved.document
        request = {
            **{f"the argument {leaf.name}": leaf.type for leaf in document.arguments},
            **describe_request(),
            "the function's fingerprint": document.fingerprint,
            "what is donated": sorted(plan.graph.donated),
        }
        choices = document.model_dump(
            include={"checksum", "cluster", "memory_limit", "memory_target", "retained_bytes"}
        )
        return (plan, saved), [request, choices, overflows]

    (plan, saved), reports = _run_and_gather(try_planning)
    requests, choices, overflow_flags = zip(*reports)
    _check_requests_equal(requests)
    if any(other != choices[0] for other in choices):
        text = _all_gather_text(saved.document.to_json() if jax.process_index() == 0 else "")[0]
        location = "the plan of process 0"
        first = SavedPlan(validate_document(json.loads(text), location), location)
        seconds = plan.search_seconds
        plan = replace(
            _run_and_gather(lambda: (restore_plan(first, traced()), 0))[0], search_seconds=seconds
        )
    if overflow_flags[0]:
        raise NoPlanFitsError(format_memory_error(plan), plan)
    return plan


def reduce_max_across_processes(measure: Callable[[], int]) -> int:
    return (
        measure() if jax.process_count() == 1 else max(_run_and_gather(lambda: (0, measure()))[1])
    )


def _check_requests_equal(requests: tuple[dict[str, Any], ...]) -> None:
    first = requests[0]
    for process, request in enumerate(requests):
        if keys := [key for key in first | request if first.get(key) != request.get(key)]:
            raise ShardplanError(
                f"the processes disagree on the plan: {keys[0]} is {first.get(keys[0])} in "
                f"process 0, but {request.get(keys[0])} in process {process}; give every process "
                "the same function, shapes, options and plan file"
            )


def _run_and_gather[T](function: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
    """`function` returns a result and a report. Returns that result and all processes' reports."""
    try:
        result, report = function()
    except Exception as error:
        _all_gather_text(json.dumps({"error": f"{type(error).__name__}: {error}"}))
        raise
    outcomes = [json.loads(text) for text in _all_gather_text(json.dumps({"report": report}))]
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise ShardplanError(f"process {process} could not plan: {outcome['error']}")
    return result, [outcome["report"] for outcome in outcomes]


def _all_gather_text(text: str) -> list[str]:
    """Uses the coordinator, which unlike a collective has a timeout and works while tracing."""
    client, prefix = get_distributed_client(), f"shardplan/{next(_rounds)}"
    client.key_value_set(f"{prefix}/{jax.process_index()}", text)
    try:
        client.wait_at_barrier(prefix, TIMEOUT_SECONDS * 1000)
    except jax.errors.JaxRuntimeError as error:
        raise ShardplanError(
            f"timed out after {TIMEOUT_SECONDS} s waiting for the other processes to plan; each "
            "must call the same parallelized functions in the same order"
        ) from error
    texts = dict(client.key_value_dir_get(prefix))
    return [texts[f"{prefix}/{process}"] for process in range(jax.process_count())]
