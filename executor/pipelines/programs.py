"""One task as a compiled program on its stage's devices."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...jax_compat.xla import get_compile_only_options
from ...layouts import Array, Layout, TensorType
from ...layouts.dtypes import is_key
from ...layouts.jax_sharding import to_partition_spec
from ...passes.pipeline.tasks import Task, TaskValue
from ...planner.pipelines.plan import PipelinePlan
from ...schedule.program import Buffer
from ..compiler_options import get_compiler_options
from ..devices import get_device_platform
from ..interpreter import run_program
from ..segments import shard_program


class BoundaryType(NamedTuple):
    """The type and sharding of the array that carries a cross-task value between programs.

    A PRNG key is stored as its bits, and partial sum terms are stacked along dimension 0.
    """

    tensor: TensorType
    spec: PartitionSpec

    def to_struct(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(*self.tensor, sharding=NamedSharding(mesh, self.spec))


def get_boundary_type(buffer: Buffer, plan: PipelinePlan) -> BoundaryType:
    (shape, dtype), (dims, partial) = buffer.type, buffer.layout
    if is_key(dtype):
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
        shape, dtype = bits.shape, bits.dtype
    if partial:
        (rows, *rest), (first_axes, *others) = shape or (1,), dims or ((),)
        shape, dims = (
            (rows * plan.matrix.count_devices(partial), *rest),
            ((*partial, *first_axes), *others),
        )
    return BoundaryType(TensorType(shape, dtype), to_partition_spec(Layout(dims), plan.matrix))


class TaskProgram:
    """Accepts the task's inputs, and returns those of its outputs that are not aliases."""

    def __init__(self, plan: PipelinePlan, task: Task, mesh: Mesh) -> None:
        self._plan, self.task, self.mesh = plan, task, mesh
        self._program, aliases = plan.programs.by_task[task], plan.programs.aliases
        self.outputs: list[TaskValue] = [value for value in task.outputs if value not in aliases]
        self._results = [
            buffer
            for value, buffer in zip(task.outputs, self._program.results)
            if value not in aliases
        ]

    def _list_donated(self) -> list[int]:
        """The accumulators that the task updates, and the state that it replaces."""
        plan, task = self._plan, self.task
        replaced = {plan.simulation.memory.donations.get(value) for value in task.outputs}
        return [
            i
            for i, value in enumerate(task.inputs)
            if value.updater is task or plan.programs.resolve_alias(value, task.stage) in replaced
        ]

    @cached_property
    def jitted(self) -> Any:
        plan, task, device = self._plan, self.task, self.mesh.devices.flat[0]
        in_specs, out_specs = (
            [get_boundary_type(buffer, plan).spec for buffer in side]
            for side in (self._program.arguments, self._results)
        )
        program = shard_program(self._run_local, self.mesh, in_specs, out_specs)

        def run_task(*arrays: Array) -> list[Array]:
            return program(*arrays)

        run_task.__name__ = f"stage{task.stage}_{task.kind.name.lower()}{task.index}".replace(
            "-", "_"
        )
        return jax.jit(
            run_task,
            in_shardings=[NamedSharding(self.mesh, spec) for spec in in_specs],
            out_shardings=[NamedSharding(self.mesh, spec) for spec in out_specs],
            donate_argnums=self._list_donated(),
            keep_unused=True,
            compiler_options=get_compile_only_options(device)
            | get_compiler_options(plan, get_device_platform(device)),
        )

    @cached_property
    def lowered(self) -> jax.stages.Lowered:
        shapes = [
            get_boundary_type(x, self._plan).to_struct(self.mesh) for x in self._program.arguments
        ]
        with jax.set_mesh(self.mesh):
            return self.jitted.lower(*shapes)

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.lowered.compile()

    def _run_local(self, *shards: Array) -> list[Array]:
        program = self._program
        arguments = map(_unpack_shard, program.arguments, shards)
        outputs = run_program(program, self._plan.schedule.network, *arguments)
        by_buffer = dict(zip(program.results, outputs))
        return [_pack_shard(buffer, by_buffer[buffer]) for buffer in self._results]


def _unpack_shard(buffer: Buffer, x: Array) -> Array:
    if is_key(dtype := buffer.type.dtype):
        return jax.random.wrap_key_data(x, dtype=dtype)
    return x if buffer.type.rank else jnp.reshape(x, ())


def _pack_shard(buffer: Buffer, x: Array) -> Array:
    if is_key(buffer.type.dtype):
        return jax.random.key_data(x)
    x = jnp.astype(x, buffer.type.dtype)
    return jnp.atleast_1d(x) if buffer.layout.partial else x
