"""A plan as one `jax.shard_map` over a mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.sharding import Mesh

from ..errors import NoPlanFitsError
from ..frontends.explicit_sharding import AnyMesh
from ..frontends.host_memory import make_memory_sharding
from ..frontends.signature import Function, to_shape_struct
from ..frontends.tracing import trace_function
from ..jax_compat.jaxprs import eliminate_dead_code
from ..layouts import Array
from ..layouts.jax_sharding import match_memory_kind, to_named_sharding
from ..planner.driver.search import search_plan
from ..planner.plan import Plan
from ..planner.search_options import DEFAULT_OPTIONS, SearchOptions
from .autodiff.gradients import compute_local_gradients, compute_sum_gradients
from .interpreter import run_program
from .jobs.consensus import agree_on_plan
from .planned_call import planned_call_p
from .segments import shard_program


class ShardedFunction:
    """Maps the traced arguments of the planned call to its results. Call it under jit."""

    def __init__(
        self, plan: Plan, mesh: AnyMesh | None = None, options: SearchOptions = DEFAULT_OPTIONS
    ) -> None:
        self.plan, self._options = plan, options
        self.mesh: Any = mesh or plan.mesh
        program = plan.schedule.program
        self.inputs, self.outputs = (
            [
                match_memory_kind(b.value.type, to_named_sharding(b.layout, self.mesh))
                for b in buffers
            ]
            for buffers in (program.arguments, program.results)
        )
        self.in_shardings = plan.traced.argument_tree.unflatten(self.inputs)
        self.out_shardings = plan.traced.result_tree.unflatten(self.outputs)

    def __call__(self, *traced: Any) -> Any:
        return self.plan.traced.result_tree.unflatten(self.call_flat(*jax.tree.leaves(traced)))

    def call_flat(self, *leaves: Array) -> list[Array]:
        return planned_call_p.bind(*leaves, call=self, jaxpr=self._jaxpr)

    @functools.cached_property
    def _jaxpr(self) -> Jaxpr:
        shapes = (
            to_shape_struct(x, make_memory_sharding(t.on_host))
            for x, t in zip(self.plan.traced.argument_avals, self.plan.arguments.types)
        )
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):  # The caller's may differ.
            program = self._map_over_devices(self._run_local, self.outputs)
            jaxpr = jax.make_jaxpr(program)(*shapes)
        return eliminate_dead_code(jaxpr)

    def _run_local(self, *shards: Array) -> list[Array]:
        schedule = self.plan.schedule
        return run_program(schedule.program, schedule.network, *shards)

    def compute_sum_gradients(
        self, leaves: Sequence[Array], output: int, argnums: Sequence[int]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the flat results, and the gradients of result `output`'s sum for `argnums`."""
        if not self.plan.graph.is_differentiable or self.plan.typed_shardings:
            return compute_sum_gradients(self.call_flat, leaves, output, argnums)
        program, matrix = self.plan.schedule.program, self.plan.matrix
        in_layouts, out_layouts = (
            [b.layout for b in side] for side in (program.arguments, program.results)
        )
        summed = out_layouts[output].get_shard_type(program.results[output].value.type, matrix)

        def run_local(*shards: Array) -> tuple[list[Array], list[Array]]:
            seeds = [jnp.ones(*summed) if j == output else None for j in range(len(out_layouts))]
            return compute_local_gradients(
                self._run_local, matrix, in_layouts, out_layouts, shards, seeds, argnums
            )

        shardings = self.outputs, [self.inputs[i] for i in argnums]
        return self._map_over_devices(run_local, shardings)(*leaves)

    def _map_over_devices(self, local: Callable[..., Any], results: Any) -> Callable[..., Any]:
        def get_specs(shardings: Any) -> Any:
            return jax.tree.map(lambda sharding: sharding.spec, shardings)

        # Explicitly sharded tracers may have an abstract mesh. The outermost jit has the devices.
        typed = self.plan.typed_shardings
        lacks_devices = typed and not isinstance(typed.mesh, Mesh)
        mesh = self.mesh.abstract_mesh if lacks_devices else self.mesh
        return shard_program(local, mesh, get_specs(self.inputs), get_specs(results))

    def plan_transformed(self, function: Function, args: Sequence[Array]) -> "ShardedFunction":
        """Plans `function`, a transformation of this one such as its derivative, on these devices.

        It uses only part of the caller's memory, so exceeding the memory limit is not an error.
        """
        traced = functools.cache(lambda: trace_function(function, function.split_call(args, {})[0]))
        # It is nested in the caller's program, so it cannot be a pipeline.
        options = SearchOptions(self._options.recompute, stages=1)
        cluster, limit = self.plan.cluster, self.plan.memory_limit
        try:
            plan = agree_on_plan(
                lambda: search_plan(traced(), cluster, limit, options), traced, dict
            )
        except NoPlanFitsError as error:
            plan = error.leanest
        # All meshes of one program must have the same device order.
        is_emulated = self.mesh.size < cluster.devices
        return type(self)(
            plan.set_devices(None if is_emulated else tuple(self.mesh.devices.flat)),
            options=options,
        )
