"""Supplies a parallelized function's plans, from the search or from the user."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import jax

from .._support.files import PathLike
from ..cluster import Cluster, ClusterLike, load_cluster, resolve_memory_limit
from ..cluster.memory import get_allocator_limit
from ..errors import NoPlanFitsError, ShardplanError, StrategyError
from ..frontends.explicit_sharding import AnyMesh
from ..frontends.signature import Function
from ..frontends.tracing import Traced
from ..planner.api import PlanRequest
from ..planner.driver.as_written import disable_recomputation
from ..planner.driver.memory_fitting import fit_compiled_memory
from ..planner.driver.search import search_plan
from ..planner.placement import Devices, get_mesh_devices, resolve_cluster
from ..planner.plan import Plan
from ..planner.search_options import SearchOptions
from ..planner.serialization.deserializer import check_device_count, restore_plan
from ..planner.serialization.saved_plan import SavedPlan, load_plan
from ..planner.serialization.serializer import serialize_plan
from .jobs.consensus import agree_on_plan, reduce_max_across_processes
from .memory_limit import warn_if_over_limit

PlanLike = Plan | SavedPlan | PathLike | None


class PlanSource:
    def __init__(
        self,
        cluster: ClusterLike,
        memory_limit: float | str | None,
        plan: PlanLike,
        devices: Devices,
        options: SearchOptions,
    ) -> None:
        if not isinstance(plan, Plan | SavedPlan | str | os.PathLike | None):
            raise ShardplanError(
                f"plan is a {type(plan).__name__}; give a plan, a loaded one or its file's path"
            )
        self._memory_limit, self._devices, self.options = memory_limit, devices, options
        # Without `cluster`, the devices are queried only when first needed.
        self._cluster = functools.cache(lambda: None if cluster is None else load_cluster(cluster))
        self._saved = functools.cache(lambda: _to_saved_plan(plan))
        # A multi-process job defers reading files until an error can reach the other processes.
        if not jax.distributed.is_initialized():
            self._cluster()
            self._saved()

    def build_request(self, function: Function) -> PlanRequest:
        """A user-supplied plan provides the default cluster and memory limit."""
        cluster, limit = self._cluster(), self._memory_limit
        if (saved := self._saved()) and cluster is None:
            cluster, limit = saved.cluster, saved.memory_limit if limit is None else limit
        return PlanRequest(function, cluster, limit, self._devices, self.options)

    def get_initial_plan(
        self, traced: Callable[[], Traced], mesh: AnyMesh | None, is_nested: bool = False
    ) -> Plan:
        """Returns a plan before the compiled-memory check. `mesh` is the caller's mesh."""
        plan = agree_on_plan(
            lambda: self._search_or_restore(traced(), mesh, is_nested),
            traced,
            self._describe_request,
        )
        return plan.set_devices(self._devices or get_mesh_devices(mesh, plan.cluster))

    def get_fitting_plan(
        self,
        initial: Plan,
        traced: Callable[[], Traced],
        mesh: AnyMesh | None,
        measure_peak: Callable[[Plan], int],
    ) -> Plan:
        """Returns a plan that fits once compiled. `measure_peak` compiles a plan to get that."""

        options = self._get_options(mesh)

        def measure_max_peak(plan: Plan) -> int:
            return reduce_max_across_processes(
                lambda: measure_peak(plan.set_devices(initial.explicit_devices))
            )

        def search_under_limit(limit: float, options: SearchOptions = options) -> Plan:
            return agree_on_plan(
                lambda: search_plan(traced(), initial.cluster, limit, options),
                traced,
                self._describe_request,
            )

        if self._saved():
            warn_if_over_limit(initial, measure_max_peak)
            return initial
        try:
            return fit_compiled_memory(initial, measure_max_peak, search_under_limit)
        except NoPlanFitsError:
            if options.recompute == "auto":  # XLA may still fit the program as written.
                search_as_written = functools.partial(
                    search_under_limit, options=disable_recomputation(options)
                )
                with contextlib.suppress(NoPlanFitsError, StrategyError):
                    plan = fit_compiled_memory(
                        search_as_written(initial.memory_limit), measure_max_peak, search_as_written
                    )
                    return replace(plan, options=options)
            raise

    def _search_or_restore(self, traced: Traced, mesh: AnyMesh | None, is_nested: bool) -> Plan:
        saved, user_cluster = self._saved(), self._cluster()
        devices = self._devices or get_mesh_devices(mesh, user_cluster or (saved and saved.cluster))
        cluster = saved.cluster if saved else resolve_cluster(user_cluster, devices, mesh)
        if mesh and mesh.size != cluster.devices:
            raise ShardplanError(
                f"the caller's mesh has {mesh.size} devices, but the cluster {cluster.name} has "
                f"{cluster.devices}; make them agree, or leave the cluster out"
            )
        if not saved:
            limit = get_usable_limit(self._memory_limit, cluster, devices)
            options = replace(self.options, stages=1) if is_nested else self._get_options(mesh)
            return search_plan(traced, cluster, limit, options)
        if is_nested and saved.stages > 1:
            raise ShardplanError(
                f"{saved.source_name} is a pipeline of {saved.stages} stages, which cannot run "
                "under jax.jit, jax.grad or any transformation; call it directly, or plan with "
                "stages=1"
            )
        # Emulated devices may be unused; real ones only if the user specifies a smaller cluster.
        has_unused_devices = (
            jax.default_backend() != "cpu" and jax.device_count() > saved.cluster.devices
        )
        if devices:
            check_device_count(saved, len(devices))
        elif has_unused_devices and user_cluster is None:
            check_device_count(saved, jax.device_count())
        return restore_plan(saved, traced, user_cluster, self._memory_limit)

    def _get_options(self, mesh: AnyMesh | None) -> SearchOptions:
        """Under a caller's `mesh`, results must span all devices, so `stages` defaults to 1."""
        return replace(self.options, stages=self.options.stages or 1) if mesh else self.options

    def _describe_request(self) -> dict[str, Any]:
        cluster, saved = self._cluster(), self._saved()
        return {
            "the cluster": cluster and cluster.to_dict(),
            "the memory limit": str(self._memory_limit),
            "the list of devices": self._devices and [device.id for device in self._devices],
            **{f"the option {name}": value for name, value in asdict(self.options).items()},
            "the checksum of the given plan": saved and saved.document.compute_checksum(),
        }


def get_usable_limit(memory_limit: float | str | None, cluster: Cluster, devices: Devices) -> float:
    limit = resolve_memory_limit(memory_limit, cluster)
    if memory_limit is None:  # The cluster's memory size may exceed JAX's allocator limit.
        return min(limit, get_allocator_limit(devices or jax.devices()) or limit)
    return limit


def _to_saved_plan(plan: PlanLike) -> SavedPlan | None:
    if isinstance(plan, Plan):
        return serialize_plan(plan)
    return plan if isinstance(plan, SavedPlan | None) else load_plan(plan)
