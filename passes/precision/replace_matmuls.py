"""Replaces the weight matmuls of a function that may not have been differentiated yet.

Matching uses the graph, but the replacement is made in the jaxpr. A graph inlines calls, so it has
neither custom derivative rules nor checkpoint policies, and plan files hold a fingerprint of the
jaxpr that includes its calls.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal

from ..._support.garbage_collection import pause_garbage_collection
from ...frontends.jaxprs import JaxprReader, to_tensor_type
from ...graph.builder import BlockBuilder, Operand
from ...graph.def_use import DefUseIndex
from ...graph.evaluation import run_control_flow
from ...graph.ir import ControlFlowKind, ControlFlowNode, Value
from ...graph.mutable_graph import MutableGraph
from ...graph.sources import SourceLine, named_as, source_line
from ...jax_compat.jaxprs import count_scan_operands
from .weight_matmuls import WeightMatmul, WeightUse, list_weight_uses

_REWRITTEN_CALLS = "jit", "remat2", "scan"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReplacedWeight:
    """The function's casts and transposes apply to `array`, but not to `parts`."""

    array: Any
    parts: dict[str, Any]


# The original matmul, as a function of its weight.
OriginalMatmul = Callable[[jax.Array], jax.Array]
# Computes a matmul from its other operand and its weight.
Replacement = Callable[[WeightMatmul, jax.Array, ReplacedWeight, OriginalMatmul], jax.Array]


@pause_garbage_collection()
def trace_weight_uses(fn: Callable[..., Any], weights: Any, *args: Any) -> list[WeightUse]:
    """Returns the uses of the leaves of `weights` in `fn(weights, *args)`."""
    jaxpr, block = jax.make_jaxpr(fn)(weights, *args), BlockBuilder()
    arguments = [Value(to_tensor_type(aval)) for aval in jaxpr.in_avals]
    results = _OpaqueCallReader().read_jaxpr(jaxpr, arguments, block, None)
    graph = MutableGraph(block.build_subgraph(arguments, results), links_scans=False)
    weight_count = len(jax.tree.leaves(weights))
    return list_weight_uses(DefUseIndex(graph), graph.body.arguments[:weight_count])


class _OpaqueCallReader(JaxprReader):
    """Inlines only the calls that `_Rewriter` enters, so a matmul in any other is not matched."""

    def _read_equation(
        self, equation: Any, inputs: list[Operand], block: BlockBuilder, source: SourceLine
    ) -> Sequence[Operand]:
        if equation.primitive.name in _REWRITTEN_CALLS:
            return super()._read_equation(equation, inputs, block, source)
        return block.add_op(self._ops.get_op(equation, inputs), inputs, source)


def replace_weight_matmuls(
    fn: Callable[..., Any], weights: Any, replacement: Replacement
) -> Callable[..., Any]:
    """Returns `fn` with a list of leaves for `weights`, of which any may be a `ReplacedWeight`."""

    def call_rewritten(leaves: Sequence[Any], *args: Any) -> Any:
        jaxpr, outputs = jax.make_jaxpr(fn, return_shape=True)(weights, *args)
        results = _Rewriter(replacement).run_jaxpr(jaxpr, *leaves, *jax.tree.leaves(args))
        return jax.tree.structure(outputs).unflatten(results)

    return call_rewritten


class _Rewriter:
    def __init__(self, replacement: Replacement) -> None:
        self._replacement = replacement
        self._get_jitted = functools.cache(self._jit_jaxpr)  # Equal layers are traced once.

    def run_jaxpr(self, jaxpr: Any, *args: Any) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *args), strict=True))

        def read_atoms(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for equation in jaxpr.eqns:
            with named_as(source_line(equation, None)), equation.ctx.manager:
                results = self._run_equation(equation, read_atoms(equation.invars))
            values.update(zip(equation.outvars, results))
        return read_atoms(jaxpr.outvars)

    def _run_equation(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        i = next((i for i, x in enumerate(operands) if isinstance(x, ReplacedWeight)), None)
        if i is None:
            return _bind_equation(equation, operands)
        if equation.primitive.name in _REWRITTEN_CALLS:
            return self._run_call(equation, operands)

        def run_original(weight: jax.Array) -> jax.Array:
            return _bind_equation(equation, [*operands[:i], weight, *operands[i + 1 :]])[0]

        weight = operands[i]
        if len(operands) == 1:  # A cast or a transpose.
            return [ReplacedWeight(jax.tree.map(run_original, weight.array), weight.parts)]
        types = (to_tensor_type(x.aval) for x in (equation.invars[i], equation.outvars[0]))
        matmul = WeightMatmul(equation.params, i, *types)
        return [self._replacement(matmul, operands[1 - i], weight, run_original)]

    def _run_call(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            return self._get_jitted(params["jaxpr"], params["name"])(*operands)
        body = functools.partial(self.run_jaxpr, params["jaxpr"])
        if name == "remat2":
            prevent_cse = bool(jax.tree.reduce(max, params["prevent_cse"]))
            return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(*operands)
        counts = dict(zip(("constants", "carried"), count_scan_operands(equation)))
        return run_control_flow(
            ControlFlowNode(ControlFlowKind.SCAN, [], [], params=params | counts), operands, [body]
        )

    def _jit_jaxpr(self, jaxpr: Any, name: str) -> Callable[..., Any]:
        def run_body(*args: Any) -> list[Any]:
            return self.run_jaxpr(jaxpr, *args)

        run_body.__name__ = name
        return jax.jit(run_body)


def _bind_equation(equation: Any, operands: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
