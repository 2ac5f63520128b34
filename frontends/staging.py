"""Traces a Python function to a jaxpr for one signature."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.sharding import AbstractMesh, PartitionSpec, use_abstract_mesh

from ..errors import ShardplanError
from ..jax_compat.tracing import TreeDef
from .explicit_sharding import is_explicit, to_auto_mesh
from .jaxprs import to_tensor_type
from .nnx_objects import UpdateRecorder, Updates, list_nnx_objects, restore_aliases
from .signature import Function, Signature, to_shape_struct
from .state import match_state

# True while a function is traced for planning. JAX's caches include it in their keys.
IS_PLANNING = jax.make_user_context(False)


class Staged(NamedTuple):
    """The outputs are the function's result, paired with any other arrays that it mutates."""

    jaxpr: Jaxpr
    output_tree: TreeDef
    out_shardings: Any  # The user's, as a prefix of the outputs.
    updates: Updates | None
    state: dict[int, int]  # Maps each returned argument leaf to its output leaf.

    def build_result(self, objects: Sequence[Any], outputs: Any) -> Any:
        """Returns the call's result, and updates the NNX `objects` among its arguments."""
        return self.updates.apply_to_objects(objects, outputs) if self.updates else outputs


def stage_function(function: Function, signature: Signature) -> Staged:
    try:
        return _trace_to_jaxpr(function, signature)
    except Exception:
        # JAX rejects an op whose result sharding is ambiguous, but the planner can choose one.
        # JAX's sharding rules raise several exception classes.
        if signature.mesh and signature.is_explicit:
            with contextlib.suppress(Exception):
                return _stage_with_auto_axes(function, signature, signature.mesh.abstract_mesh)
        raise


def _stage_with_auto_axes(function: Function, signature: Signature, mesh: AbstractMesh) -> Staged:
    """As under `jax.sharding.auto_axes`. State keeps its type; other results are replicated."""
    untyped = map(to_shape_struct, signature.leaves)
    with use_abstract_mesh(to_auto_mesh(mesh)):
        staged = _trace_to_jaxpr(function, signature._replace(leaves=tuple(untyped)))
    pins = broadcast_shardings(staged.out_shardings, staged.output_tree, "out_shardings")
    specs = [pin.spec if is_explicit(pin) else PartitionSpec() for pin in pins]
    for i, j in staged.state.items():
        if pins[j] is None:
            specs[j] = jax.typeof(signature.leaves[i]).sharding.spec
    with use_abstract_mesh(mesh):
        typed = jax.sharding.auto_axes(jaxpr_as_fun(staged.jaxpr), out_sharding=specs)
        return staged._replace(jaxpr=jax.make_jaxpr(typed)(*signature.leaves))


def _trace_to_jaxpr(function: Function, signature: Signature) -> Staged:
    donated = function.find_donated_leaves(signature)
    out_shardings, updates, replaced = function.out_shardings, None, {}

    def call_function(*traced: Any) -> Any:
        nonlocal out_shardings, updates, replaced
        if not list_nnx_objects(traced):
            return function.call_with_traced(signature, traced)
        leaves, traced = jax.tree.leaves(traced), restore_aliases(traced)
        recorder = UpdateRecorder(traced, leaves, donated)
        result, changed, updates, replaced = recorder.collect_updates(
            function.call_with_traced(signature, traced)
        )
        if changed:
            result, out_shardings = (result, changed), (out_shardings, None)
        return result

    # JAX's errors then name the user's function and arguments.
    functools.update_wrapper(call_function, function.fn, updated=())
    call_function.__dict__["__signature__"] = function.build_traced_parameters(signature)
    shapes = signature.tree.unflatten(signature.leaves)
    try:
        with IS_PLANNING(True):
            jaxpr, outputs = jax.make_jaxpr(call_function, return_shape=True)(*shapes)
    except ValueError as error:
        if "Non-hashable static" not in str(error) or "Tracer" not in str(error):
            raise
        raise ShardplanError(
            "a traced argument was passed on to jax.jit as a static one; name it in the "
            "static_argnums of shardplan.parallelize or shardplan.plan"
        ) from error
    output_tree = jax.tree.structure(outputs)
    in_types, out_types = (
        list(map(to_tensor_type, side)) for side in (jaxpr.in_avals, jaxpr.out_avals)
    )
    # Mutated arrays are known to be state. Other state is inferred from structure and types.
    sources = {j: i for i, j in replaced.items() if in_types[i] == out_types[j]}
    for i, j in match_state(signature.tree, in_types, output_tree, out_types, donated).items():
        if i not in replaced:
            sources.setdefault(j, i)
    return Staged(jaxpr, output_tree, out_shardings, updates, {i: j for j, i in sources.items()})


def broadcast_shardings(shardings: Any, tree: TreeDef, option: str) -> list[Any]:
    """Broadcasts `shardings`, a prefix of `tree` that may contain None, to one per leaf."""
    if option == "in_shardings" and isinstance(shardings, list):
        shardings = tuple(shardings)
    entries, prefix = jax.tree.flatten(shardings, is_leaf=lambda entry: entry is None)
    try:
        subtrees = prefix.flatten_up_to(tree.unflatten(range(tree.num_leaves)))
    except ValueError as error:
        raise ShardplanError(f"{option} does not match the structure {tree}: {error}") from None
    return [
        sharding for sharding, subtree in zip(entries, subtrees) for _ in jax.tree.leaves(subtree)
    ]
