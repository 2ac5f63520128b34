"""Runs a pipeline step: this process issues its tasks and sends to JAX, in the plan's order."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ...frontends.signature import to_shape_struct
from ...jax_compat.runtime import assemble_array
from ...layouts.dtypes import is_key
from ...passes.pipeline.tasks import PartitionedValue, Task, TaskValue
from ...planner.pipelines.plan import PipelinePlan
from ...schedule.pipeline.ordering import Execution, Send
from ..jitted import needs_jit_dispatch
from ..jobs.resharding import get_local_shards
from .links import Link, list_local_devices
from .programs import TaskProgram, get_boundary_type

_ArrayKey = tuple[TaskValue, int, int]  # A cross-task value, its stage, and its microbatch or 0.


class _PendingArray(NamedTuple):
    arrays: "Future[list[Any]]"
    index: int


class _Action(NamedTuple):
    work: Task | Send
    reads: list[_ArrayKey]
    writes: list[_ArrayKey]
    frees: list[_ArrayKey]


class PipelineRunner:
    """Accepts and returns flat lists of arrays in the plan's shardings."""

    def __init__(self, plan: PipelinePlan) -> None:
        self.plan, self._graph = plan, plan.programs.graph
        self._meshes = [plan.get_stage_mesh([stage]) for stage in range(plan.stages)]
        self.local_stages = {s for s, mesh in enumerate(self._meshes) if list_local_devices(mesh)}
        self.programs = {t: TaskProgram(plan, t, self._meshes[t.stage]) for t in self._graph.tasks}
        self._get_boundary_type = cache(
            lambda value: get_boundary_type(plan.programs.buffers[value], plan)
        )
        sends = (send for sends in plan.programs.sends.values() for send in sends)
        stage_pairs = dict.fromkeys((send.task.stage, send.stage) for send in sends)
        self._links = {
            (source, target): Link(self._meshes[source], self._meshes[target], plan.mesh, stream)
            for stream, (source, target) in enumerate(stage_pairs, 1)
        }
        self.in_flight: list[Future[Any]] = []  # Sends that are running on the links' threads.
        weakref.finalize(self, lambda links=self._links: [link.close() for link in links.values()])

    def list_local_programs(self) -> list[TaskProgram]:
        is_empty = self.plan.programs.is_empty
        return [
            p for t, p in self.programs.items() if t.stage in self.local_stages and not is_empty(t)
        ]

    def _get_link(self, send: Send) -> Link:
        return self._links[send.task.stage, send.stage]

    def _sort_events(self) -> list[Execution]:
        """The order in which to issue tasks and sends, which is the same in every process.

        On a GPU, a cross-process receive waits for all compute that is queued before it. Sorting
        tasks by their end issues each receive before the task that it should overlap. A collective
        blocks the host until its peer arrives, so with any of those the tasks go first.
        """
        events, links = self.plan.simulation.executions, self._links.values()
        if any(x.is_collective for x in links) or not any(x.is_cross_process_copy for x in links):
            return events
        return sorted(events, key=lambda x: x.start if isinstance(x.work, Send) else x.end)

    @cached_property
    def _actions(self) -> list[_Action]:
        actions = []
        for _, _, work, microbatch in self._sort_events():

            def list_keys(
                values: Sequence[TaskValue], stage: int, microbatch: int = microbatch
            ) -> list[_ArrayKey]:
                is_per_microbatch = (
                    w is self._graph.iteration_index or (w.producer and w.producer.is_repeated)
                    for w in values
                )
                return [
                    (w, stage, microbatch if per_microbatch else 0)
                    for w, per_microbatch in zip(values, is_per_microbatch)
                ]

            if isinstance(work, Send) and self._get_link(work).involves_this_process:
                reads, writes = (
                    list_keys(work.task_values, s) for s in (work.task.stage, work.stage)
                )
                actions.append(_Action(work, reads, writes, []))
            elif isinstance(work, Task) and work.stage in self.local_stages:
                reads, writes = (
                    list_keys(values, work.stage) for values in (work.inputs, work.outputs)
                )
                actions.append(_Action(work, reads, writes, []))
        needed = {
            (w, s, 0) for y in self._graph.results for w in y.task_values for s in w.resident_stages
        }
        for action in reversed(actions):
            touched = dict.fromkeys((*action.reads, *action.writes))
            action.frees.extend(key for key in touched if key not in needed)
            needed.update(touched)
        return actions

    @cached_property
    def _microbatch_indices(self) -> dict[_ArrayKey, jax.Array]:
        """The microbatch indices, on the stages that use them."""
        stages = self.local_stages.intersection(
            task.stage for task in self._graph.iteration_index.users
        )
        return {
            (self._graph.iteration_index, stage, i): jax.make_array_from_callback(
                (), NamedSharding(self._meshes[stage], PartitionSpec()), lambda _, i=i: np.int32(i)
            )
            for stage in stages
            for i in range(self.plan.microbatches)
        }

    def __call__(self, leaves: Sequence[jax.Array]) -> list[jax.Array]:
        arrays: dict[_ArrayKey, Any] = dict(self._microbatch_indices)
        for terminal, leaf in zip(self._graph.arguments, leaves):
            self._split_argument(terminal, leaf, arrays)
        aliases, needs_jit = self.plan.programs.aliases, needs_jit_dispatch()
        for work, reads, writes, frees in self._actions:
            inputs = [_await_array(arrays.get(key)) for key in reads]
            if isinstance(work, Send):
                outputs = self._issue_send(work, inputs)
            else:
                program, by_value = self.programs[work], dict(zip(work.inputs, inputs))
                if not self.plan.programs.is_empty(work):
                    run = program.jitted if needs_jit else program.compiled
                    by_value.update(zip(program.outputs, run(*inputs)))
                outputs = [by_value[aliases.get(value, value)] for value in work.outputs]
                del by_value
            arrays.update(zip(writes, outputs))
            for key in frees:
                arrays.pop(key, None)
        return [
            self._assemble_result(*row, arrays) for row in zip(self._graph.results, self._results)
        ]

    def _issue_send(self, send: Send, arrays: list[Any]) -> list[Any]:
        sent = self._get_link(send).send_arrays(
            arrays, [*map(self._get_boundary_type, send.task_values)]
        )
        if isinstance(sent, Future):
            self.in_flight.append(sent)
            return [_PendingArray(sent, i) for i in range(len(arrays))]
        return sent

    def _split_argument(
        self, terminal: PartitionedValue, leaf: Any, arrays: dict[_ArrayKey, Any]
    ) -> None:
        """Adds the per-stage arrays of `leaf` to `arrays`, without copying."""
        bits = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf
        shards = None
        for value in terminal.task_values:
            for stage in self.local_stages.intersection(value.stages):
                like = self._get_boundary_type(value).to_struct(mesh := self._meshes[stage])
                if len(terminal.placement.stages) == 1 and not bits.weak_type:
                    arrays[value, stage, 0] = bits
                    continue
                shards = shards or get_local_shards(bits)
                arrays[value, stage, 0] = assemble_array(
                    like, [shards[d] for d in list_local_devices(mesh)]
                )

    @cached_property
    def _results(self) -> list[jax.ShapeDtypeStruct]:
        shardings = jax.tree.leaves(self.plan.out_shardings)
        return list(map(to_shape_struct, self.plan.traced.result_avals, shardings))

    def _assemble_result(
        self, terminal: PartitionedValue, like: jax.ShapeDtypeStruct, arrays: dict[_ArrayKey, Any]
    ) -> jax.Array:
        keys = [
            (w, s, 0)
            for w in terminal.task_values
            for s in w.resident_stages
            if s in self.local_stages
        ]
        parts = [_await_array(arrays[key]) for key in keys]
        if jax.process_count() == len(terminal.placement.stages) == 1 and not like.weak_type:
            bits = parts[0]
        else:
            tensor = terminal.placement.to_global_type(
                self._get_boundary_type(terminal.task_values[0]).tensor
            )
            global_type = like.update(shape=tensor.shape, dtype=tensor.dtype)
            bits = assemble_array(
                global_type, [x for part in parts for x in get_local_shards(part).values()]
            )
        return jax.random.wrap_key_data(bits, dtype=like.dtype) if is_key(like.dtype) else bits


def _await_array(array: Any) -> Any:
    return array.arrays.result()[array.index] if isinstance(array, _PendingArray) else array
