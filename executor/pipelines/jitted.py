"""Gives a pipeline the interface of one jitted program: calls, `lower` and `compile`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax

from ...frontends.signature import Function, Signature
from ...passes.pipeline.tasks import Task
from ...planner.pipelines.plan import PipelinePlan
from ...planner.plan import Plan
from ...planner.search_options import SearchOptions
from ...schedule.pipeline.ordering import Send
from ..jitted import JittedPlan
from ..jobs.failures import run_with_failure_broadcast
from ..jobs.resharding import commit_array
from .programs import TaskProgram
from .runner import PipelineRunner


class CompiledTask(NamedTuple):
    """One execution of a task's program on the devices `ranks`.

    `needs` lists its dependencies: an earlier task's index, and the bytes received per device.
    """

    program: TaskProgram
    microbatch: int
    ranks: range
    needs: list[tuple[int, int]]

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self.program.compiled


class PipelineMemory(NamedTuple):
    """The memory of the stage with the highest peak, with the fields of XLA's memory analysis."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int


class JittedPipeline:
    """Like `JittedPlan`, but cannot run inside another program."""

    def __init__(self, plan: PipelinePlan) -> None:
        self.plan = plan
        self._runner = PipelineRunner(plan)
        self._leaf_shardings = jax.tree.leaves(plan.in_shardings)

    def __call__(self, traced: tuple[Any, ...]) -> Any:
        return self.compiled(*traced)

    def can_accept(self, traced: tuple[Any, ...]) -> bool:
        return True

    def call_flat(self, *leaves: Any) -> list[jax.Array]:
        arrays = [*map(commit_array, leaves, self._leaf_shardings)]
        if jax.process_count() == 1:
            return self._runner(arrays)

        def run_to_completion() -> list[jax.Array]:
            results = jax.block_until_ready(self._runner(arrays))
            while self._runner.in_flight:
                self._runner.in_flight.pop().result()
            return results

        return run_with_failure_broadcast(run_to_completion)

    @property
    def lowered(self) -> "LoweredPipeline":
        return LoweredPipeline(self, self._runner)

    @cached_property
    def compiled(self) -> "CompiledPipeline":
        return CompiledPipeline(self, self._runner)


Jitted = JittedPlan | JittedPipeline


def jit_plan(
    function: Function, signature: Signature, options: SearchOptions, plan: Plan
) -> Jitted:
    if isinstance(plan, PipelinePlan):
        return JittedPipeline(plan)
    return JittedPlan(function, signature, options, plan)


class LoweredPipeline:
    def __init__(self, jitted: JittedPipeline, runner: PipelineRunner) -> None:
        self._jitted, self._runner = jitted, runner

    def compile(self) -> "CompiledPipeline":
        return self._jitted.compiled

    def as_text(self, *args: Any, **kwargs: Any) -> str:
        """Concatenates the text of this process's programs."""
        return "\n".join(
            p.lowered.as_text(*args, **kwargs) for p in self._runner.list_local_programs()
        )


class CompiledPipeline:
    """Compiles this process's programs. Accepts the traced arguments by position."""

    def __init__(self, jitted: JittedPipeline, runner: PipelineRunner) -> None:
        self._jitted, self._runner, self._plan = jitted, runner, jitted.plan
        self._compiled = {
            program.task: program.compiled for program in runner.list_local_programs()
        }
        self.input_shardings = self._plan.in_shardings, {}
        self.output_shardings = self._plan.out_shardings

    def __call__(self, *traced: Any) -> Any:
        plan = self._plan
        leaves = plan.traced.argument_tree.flatten_up_to(traced)
        for name, leaf, tensor in zip(plan.graph.argument_names, leaves, self._types):
            if (actual := jax.typeof(leaf)).shape != tensor.shape or actual.dtype != tensor.dtype:
                raise TypeError(f"{name} is {actual}, but the pipeline was compiled for {tensor}")
        return plan.traced.result_tree.unflatten(self._jitted.call_flat(*leaves))

    @cached_property
    def _types(self) -> Sequence[Any]:
        return self._plan.arguments.types

    def as_text(self) -> str:
        return "\n".join(compiled.as_text() or "" for compiled in self._compiled.values())

    def memory_analysis(self) -> PipelineMemory:
        """Combines XLA's analysis of each program with the buffers live between programs."""
        plan, graph = self._plan, self._plan.programs.graph
        memories: dict[Task, Any] = {t: c.memory_analysis() for t, c in self._compiled.items()}
        peaks = plan.simulation.compute_stage_peaks(
            {t: m.temp_size_in_bytes for t, m in memories.items()}
        )
        stage = max(self._runner.local_stages, key=peaks.__getitem__)

        def count_bytes(values: Any) -> int:
            return sum(
                plan.programs.buffers[w].nbytes for w in values if stage in w.resident_stages
            )

        arguments, results = (
            count_bytes(w for x in side for w in x.task_values)
            for side in (graph.arguments, graph.results)
        )
        donated = count_bytes(plan.simulation.memory.donations)
        return PipelineMemory(
            arguments, results, donated, peaks[stage] - arguments - results + donated
        )

    @cached_property
    def tasks(self) -> list[CompiledTask]:
        """Every task execution of one step, on all stages, in topological order."""
        plan, size = self._plan, self._plan.matrix.devices
        tasks: list[CompiledTask] = []
        indices: dict[tuple[Task, int], int] = {}
        # The bytes of each send, until a task depends on it.
        pending_bytes: dict[tuple[Task, int, int], int] = {}
        for _, _, work, microbatch in plan.simulation.executions:
            if isinstance(work, Send):
                pending_bytes[work.task, microbatch, work.stage] = work.nbytes
            elif work.inputs or work.outputs or not plan.programs.is_empty(work):
                needs = []
                for source in dict.fromkeys(
                    w.producer if w.updater is work else w.last_writer for w in work.inputs
                ):
                    if source:
                        source_microbatch = (
                            microbatch if work.is_repeated else plan.microbatches - 1
                        ) * source.is_repeated
                        needs.append(
                            (
                                indices[source, source_microbatch],
                                pending_bytes.pop((source, source_microbatch, work.stage), 0),
                            )
                        )
                indices[work, microbatch] = len(tasks)
                ranks = range(work.stage * size, (work.stage + 1) * size)
                tasks.append(CompiledTask(self._runner.programs[work], microbatch, ranks, needs))
        return tasks
