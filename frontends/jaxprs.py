"""Converts a jaxpr's equations to nodes. Inlines calls, and keeps loops and branches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import NamedSharding

from ..errors import ShardplanError
from ..graph import control_flow
from ..graph.builder import BlockBuilder, Operand
from ..graph.ir import ControlFlowNode, Pins, Value
from ..graph.sources import SourceLine, source_line
from ..jax_compat.jaxprs import (
    CALLEE_PARAMS,
    count_scan_operands,
    eliminate_dead_code,
    is_ordered,
    strip_manual_mesh,
)
from ..layouts import Pin, TensorType
from ..layouts.jax_sharding import to_pin
from ..ops_info import OpInfo
from ..ops_info.structural import Identity
from .decompositions import find_decomposition
from .explicit_sharding import to_reshard_constraint
from .host_memory import is_on_host, move_to_memory, to_placed_type
from .primitives import PrimitiveOpCache, is_host_scalar
from .rolls import match_roll
from .shard_maps import build_manual_region
from .shard_primitive import shard_p

_UNSUPPORTED = {
    "new_ref": "mutable array references cannot be planned; return the new value instead",
    "custom_lin": "jax.jvp cannot pass through a custom_vjp function; use jax.grad or jax.vjp",
    "create_token": "tokens cannot be planned; order the ops by data dependencies instead",
}


def to_tensor_type(aval: Any) -> TensorType:
    return TensorType(tuple(aval.shape), aval.dtype)


class JaxprReader:
    """Converts jaxprs to one graph. Equal equations share an op-info."""

    def __init__(self) -> None:
        self.meshes: dict[Any, None] = {}
        self.hides_derivative_rules = False
        self._ops = PrimitiveOpCache()
        self._regions: dict[Any, tuple[OpInfo, Pins]] = {}
        self._decompositions: dict[Any, Any] = {}
        self._constants: dict[Any, Value] = {}

    def read_jaxpr(
        self, jaxpr: Any, inputs: Sequence[Operand], block: BlockBuilder, caller: SourceLine | None
    ) -> list[Operand]:
        env: dict[Any, Operand] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            env[var] = self._get_constant(var.aval, constant)

        def read_atom(atom: Any) -> Operand:
            return (
                self._get_constant(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]
            )

        for equation in jaxpr.eqns:
            source = source_line(equation, caller)
            operands = [read_atom(atom) for atom in equation.invars]
            # `device_put` copies from the operand's actual memory, regardless of its type.
            typed = equation.outvars if equation.primitive.name == "device_put" else equation.invars
            operands = _move_to_typed_memory(operands, typed, block, source)
            results = self._read_equation(equation, operands, block, source)
            env.update(zip(equation.outvars, results, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def build_pin(self, sharding: Any, rank: int, location: object) -> Pin:
        if not isinstance(sharding, NamedSharding):
            raise ShardplanError(f"{location}: cannot pin to {sharding!r}; use a NamedSharding")
        self.meshes[sharding.mesh] = None
        try:
            return to_pin(sharding, rank)
        except ShardplanError as error:
            raise ShardplanError(f"{location}: {error}") from None

    def _get_constant(self, aval: Any, constant: Any) -> Value:
        key = (aval, np.asarray(constant).tobytes()) if is_host_scalar(constant) else id(constant)
        if key not in self._constants:
            self._constants[key] = Value(to_placed_type(aval), constant=strip_manual_mesh(constant))
        return self._constants[key]

    def _read_equation(
        self, equation: Any, inputs: list[Operand], block: BlockBuilder, source: SourceLine
    ) -> Sequence[Operand]:
        name, params = equation.primitive.name, equation.params
        if name == "jit" and len(inputs) == 1 and (roll := match_roll(equation, inputs[0].type)):
            return block.add_op(roll, inputs, source)
        if name == "custom_linear_solve":  # Only derivatives use its other jaxprs.
            self.hides_derivative_rules = True
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            operands = [*inputs[start : start + counts.solve], *inputs[sum(counts) :]]
            return self.read_jaxpr(params["jaxprs"].solve, operands, block, source)
        if name in CALLEE_PARAMS:
            self.hides_derivative_rules |= name in ("custom_jvp_call", "custom_vjp_call", "remat2")
            if name == "remat2" and params["differentiated"]:
                inputs = _insert_barrier(inputs, params["prevent_cse"], block, source)
                source = source.mark_checkpoint()
            elif name == "jit":
                source = source.enter_scope(f"jit({params['name']})")
            elif name == "xla_metadata_call":
                source = source.with_metadata(params["xla_metadata"])
            return self.read_jaxpr(params[CALLEE_PARAMS[name]], inputs, block, source)
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
            return self.read_jaxpr(
                control_flow.reduce_while_predicate(equation), inputs, block, source
            )
        if name in ("scan", "while", "cond", "optimization_barrier"):
            control = self._read_control_flow(
                equation, [block.materialize_value(x) for x in inputs], source
            )
            block.ops.append(control)
            return control.outputs
        if name == "shardplan_op":  # A named op carries its op-info as a parameter.
            inputs = [move_to_memory(x, False, block, source) for x in inputs]
            return block.add_op(params["info"], inputs, params["source"] or source, params["pins"])
        if name == "shard_map":
            return self._read_shard_map(equation, inputs, block, source)
        if name == "device_put":
            return inputs
        if name == "reshard":
            name, params = (
                "sharding_constraint",
                {"sharding": to_reshard_constraint(params["dst_sharding"])},
            )
        if name in (shard_p.name, "sharding_constraint"):
            if not inputs[0].type.size or params == {"sharding": None}:
                return inputs  # The array is empty, or there is no constraint.
            tensor = inputs[0].type
            cuts: Any = params.get("cuts")
            pin = (
                self.build_pin(params["sharding"], tensor.rank, source)
                if cuts is None
                else Pin(cuts)
            )
            return block.add_op(_build_identity(tensor), inputs, source, ((0, pin),))
        if name in _UNSUPPORTED:
            raise ShardplanError(f"{source}: {_UNSUPPORTED[name]}")
        if is_ordered(equation):
            raise ShardplanError(
                f"{source}: JAX cannot order {name} on several devices; pass ordered=False"
            )
        if jaxpr := self._get_decomposition(equation):
            self.hides_derivative_rules = True
            return self.read_jaxpr(jaxpr, inputs, block, source)
        return block.add_op(self._ops.get_op(equation, inputs), inputs, source)

    def _read_shard_map(
        self, equation: Any, inputs: list[Operand], block: BlockBuilder, source: SourceLine
    ) -> Sequence[Operand]:
        self.hides_derivative_rules = True
        self.meshes[equation.params["mesh"]] = None
        key = (equation.primitive, *equation.params.items())
        if key not in self._regions:
            jaxpr, inner = equation.params["jaxpr"], BlockBuilder()
            arguments = [Value(to_placed_type(var.aval)) for var in jaxpr.invars]
            # The region's kernel already runs under `source`'s scopes, so its body starts without.
            results = self.read_jaxpr(jaxpr, arguments, inner, SourceLine(None, source))
            body = inner.build_subgraph(arguments, results)
            self._regions[key] = build_manual_region(
                equation, [x.type for x in inputs], body, source
            )
        op, pins = self._regions[key]
        return block.add_op(op, inputs, source.enter_scope("shard_map"), pins)

    def _get_decomposition(self, equation: Any) -> Any:
        """Returns the cached jaxpr to plan instead of `equation`, or None."""
        if (function := find_decomposition(equation)) is None:
            return None
        avals = [atom.aval for atom in equation.invars]
        key = (equation.primitive, equation.ctx, *avals, *equation.params.items())
        if key not in self._decompositions:
            with equation.ctx.manager:
                jaxpr = jax.make_jaxpr(function)(*avals)
            self._decompositions[key] = eliminate_dead_code(jaxpr)
        return self._decompositions[key]

    def _read_control_flow(
        self, equation: Any, inputs: list[Value], source: SourceLine
    ) -> ControlFlowNode:
        def read_block(jaxpr: Any) -> control_flow.BareBlock:
            inner = BlockBuilder()
            arguments = [Value(to_placed_type(var.aval)) for var in jaxpr.invars]
            results = self.read_jaxpr(jaxpr, arguments, inner, source)
            results = _move_to_typed_memory(results, jaxpr.outvars, inner, source)
            return control_flow.BareBlock(
                arguments, inner.ops, list(map(inner.materialize_value, results))
            )

        params = equation.params
        outputs = [Value(to_placed_type(var.aval)) for var in equation.outvars]
        match equation.primitive.name:
            case "scan":
                loop_params = {key: params[key] for key in ("length", "reverse", "unroll")}
                loop_params["constants"], loop_params["carried"] = count_scan_operands(equation)
                return control_flow.build_scan(
                    read_block(params["jaxpr"]), inputs, loop_params, source, outputs
                )
            case "while":
                condition, loop = read_block(params["cond_jaxpr"]), read_block(params["body_jaxpr"])
                return control_flow.build_while_loop(condition, loop, inputs, source, outputs)
            case "cond":
                branches = [read_block(jaxpr) for jaxpr in params["branches"]]
                loop_params = {"platforms": params.get("branches_platforms")}
                return control_flow.build_cond(branches, inputs, loop_params, source, outputs)
            case _:
                return control_flow.build_barrier(inputs, source)


def _move_to_typed_memory(
    operands: Sequence[Operand], atoms: Sequence[Any], block: BlockBuilder, source: SourceLine
) -> list[Operand]:
    """Copies each operand to the memory space of its atom's type."""
    return [
        move_to_memory(x, is_on_host(atom.aval), block, source) for x, atom in zip(operands, atoms)
    ]


@functools.lru_cache(maxsize=1024)
def _build_identity(tensor: TensorType) -> OpInfo:
    return Identity([tensor], [tensor], lambda x: x, name="shard")


def _insert_barrier(
    inputs: list[Operand],
    prevent_cse: bool | Sequence[bool],
    block: BlockBuilder,
    source: SourceLine,
) -> list[Operand]:
    flags = [prevent_cse] * len(inputs) if isinstance(prevent_cse, bool) else prevent_cse
    guarded = [i for i, flag in enumerate(flags) if flag]
    if not guarded:
        return inputs
    control = control_flow.build_barrier(
        [block.materialize_value(inputs[i]) for i in guarded], source
    )
    control.params = {"checkpoint": True}
    block.ops.append(control)
    replaced = dict(zip(guarded, control.outputs))
    return [replaced.get(i, operand) for i, operand in enumerate(inputs)]
