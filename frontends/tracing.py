"""Traces a Python function to a graph for one signature."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from ..graph.builder import BlockBuilder
from ..graph.ir import Graph, Value
from ..jax_compat.jaxprs import eliminate_dead_code
from ..jax_compat.tracing import TreeDef
from ..layouts import Pin, TensorType
from .explicit_sharding import (
    AnyMesh,
    TypedShardings,
    get_result_sharding,
    is_explicit,
    strip_explicit_mesh,
    to_pin_sharding,
)
from .host_memory import move_to_memory, to_placed_type
from .jaxprs import JaxprReader
from .signature import Function, Signature
from .staging import Staged, broadcast_shardings, stage_function


class Traced(NamedTuple):
    """A graph, with the pytree structures of its flat arguments and results."""

    graph: Graph
    argument_tree: TreeDef
    result_tree: TreeDef
    staged: Staged
    jaxpr: Jaxpr  # The jaxpr that `graph` was converted from.
    typed_shardings: TypedShardings | None  # Under explicit sharding.

    @property
    def argument_avals(self) -> list[Any]:
        return self.jaxpr.in_avals

    @property
    def result_avals(self) -> list[Any]:
        return self.jaxpr.out_avals

    @property
    def unsharded_function(self) -> Callable[..., Any]:
        """The unsharded function of flat arguments, with its derivative rules."""
        return jaxpr_as_fun(self.staged.jaxpr)


def trace_function(
    function: Function, signature: Signature, staged: Staged | None = None
) -> Traced:
    staged = staged or stage_function(function, signature)
    jaxpr, result_tree = staged.jaxpr, staged.output_tree
    names = function.list_leaf_names(signature.keys, signature.tree)
    in_shardings = broadcast_shardings(function.in_shardings, signature.tree, "in_shardings")
    out_shardings = broadcast_shardings(staged.out_shardings, result_tree, "out_shardings")
    types = list(map(to_placed_type, jaxpr.in_avals, in_shardings))
    result_types = list(map(to_placed_type, jaxpr.out_avals, out_shardings))
    arguments = [Value(tensor) for tensor in types]
    reader, block = JaxprReader(), BlockBuilder()
    live = eliminate_dead_code(jaxpr).with_consts(list(map(strip_explicit_mesh, jaxpr.consts)))
    results = reader.read_jaxpr(live, arguments, block, None)
    results = [
        move_to_memory(y, t.on_host, block, "out_shardings") for y, t in zip(results, result_types)
    ]

    state, typed = {i: j for i, j in staged.state.items() if types[i] == result_types[j]}, None
    if signature.mesh and signature.is_explicit:
        typed, state = _resolve_typed_shardings(
            signature.mesh, signature.leaves, jaxpr.out_avals, in_shardings, out_shardings, state
        )
        in_shardings, out_shardings = (
            [pin or s for pin, s in zip(in_shardings, typed.arguments)],
            typed.results,
        )
    graph = block.build_graph(
        dict(zip(names, arguments, strict=True)),
        results,
        state,
        _build_pins(reader, in_shardings, types, "in_shardings"),
        _build_pins(reader, out_shardings, result_types, "out_shardings"),
    )
    graph.donated = frozenset(function.find_donated_leaves(signature))
    graph.meshes = tuple(reader.meshes)
    graph.hides_derivative_rules = reader.hides_derivative_rules
    return Traced(graph, signature.tree, result_tree, staged, live, typed)


def _resolve_typed_shardings(
    mesh: AnyMesh,
    leaves: Sequence[jax.ShapeDtypeStruct],
    out_avals: Sequence[Any],
    in_shardings: Sequence[Any],
    out_shardings: Sequence[Any],
    state: dict[int, int],
) -> tuple[TypedShardings, dict[int, int]]:
    """Pins override types. A state pair whose typed shardings differ is dropped from `state`."""
    arguments = [pin or leaf.sharding for pin, leaf in zip(in_shardings, leaves)]
    results = [
        pin or get_result_sharding(aval, mesh) for pin, aval in zip(out_shardings, out_avals)
    ]
    typed_state = {}
    for i, j in state.items():
        if arguments[i] is None or arguments[i].mesh.empty:
            typed_state[i] = j
        elif _get_type_spec(leaves[i], arguments[i]) == _get_type_spec(leaves[i], results[j]):
            typed_state[i], results[j] = j, arguments[i]  # It keeps its layout along Auto axes too.
    return TypedShardings(
        mesh, [s if is_explicit(s) else None for s in arguments], results
    ), typed_state


def _get_type_spec(leaf: jax.ShapeDtypeStruct, sharding: Any) -> Any:
    return jax.typeof(leaf.update(sharding=sharding)).sharding.spec


def _build_pins(
    reader: JaxprReader, shardings: Sequence[Any], types: Sequence[TensorType], option: str
) -> dict[int, Pin]:
    """Omits the pins of empty arrays, which any layout satisfies."""
    pins = {
        leaf: reader.build_pin(
            to_pin_sharding(s, option) if is_explicit(s) else s, types[leaf].rank, option
        )
        for leaf, s in enumerate(shardings)
        if s is not None
    }
    return {leaf: pin for leaf, pin in pins.items() if types[leaf].size}
