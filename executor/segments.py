"""Runs a device's program as consecutive `jax.shard_map`s, if it has very many operands.

XLA's partitioner takes time quadratic in the operand count of one `shard_map`. XLA inlines the
segments afterwards, so it still fuses and schedules one program.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, Literal
from jax.sharding import PartitionSpec

from ..layouts import Array

# Below this count, the quadratic cost is no more than that of tracing the program a second time.
MAX_UNSEGMENTED_OPERANDS = 2048
_OPERANDS_PER_SEGMENT = 256


class _Segment(NamedTuple):
    equations: list[Any]
    inputs: list[Any]  # Program arguments, and variables that earlier segments define.
    live_outs: list[Any]  # Variables that later segments use.
    results: list[int]  # Indices of the program results that this segment returns.


def shard_program(
    local: Callable[..., Any], mesh: Any, in_specs: Sequence[PartitionSpec], out_specs: Any
) -> Callable[..., Any]:
    """Like `jax.shard_map(check_vma=False)`, for a function of arrays."""
    result_specs, tree = jax.tree.flatten(out_specs)
    if len(in_specs) + len(result_specs) <= MAX_UNSEGMENTED_OPERANDS:
        return _jit_shard_map(local, mesh, in_specs, out_specs)

    def run_segments(*arguments: Array) -> Any:
        jaxpr = _trace_local_jaxpr(local, mesh, in_specs, arguments)
        arrays = dict(zip(jaxpr.invars, arguments))
        specs, results = dict(zip(jaxpr.invars, in_specs)), {}
        # Between segments, a value's shards are stacked along a new leading dimension.
        stacked = PartitionSpec(mesh.axis_names)
        for segment in _split_segments(jaxpr):
            input_specs = [specs.get(x, stacked) for x in segment.inputs]
            output_specs = (
                [stacked] * len(segment.live_outs),
                [result_specs[j] for j in segment.results],
            )
            run_segment = _jit_shard_map(
                _build_segment_function(segment, jaxpr, specs), mesh, input_specs, output_specs
            )
            live_outs, outputs = run_segment(*(arrays[x] for x in segment.inputs))
            arrays.update(zip(segment.live_outs, live_outs))
            results.update(zip(segment.results, outputs))
        return tree.unflatten(results[j] for j in range(len(results)))

    return run_segments


def _jit_shard_map(local: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any) -> Any:
    """Jitted, so that evaluating an enclosing jaxpr does not retrace `local`."""
    options = {"in_specs": tuple(in_specs), "out_specs": out_specs}
    return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=False, **options))


def _trace_local_jaxpr(local: Any, mesh: Any, in_specs: Any, arguments: Sequence[Array]) -> Jaxpr:
    jaxprs = []
    traced = _jit_shard_map(
        lambda *xs: jaxprs.append(jax.make_jaxpr(local)(*xs)), mesh, in_specs, None
    )
    traced.trace(*arguments)
    return jaxprs[0]


def _split_segments(jaxpr: Jaxpr) -> Iterator[_Segment]:
    # A step is an equation or a result index. Each result directly follows its producer.
    constants, producers = set(jaxpr.constvars), {}
    for position, equation in enumerate(jaxpr.eqns):
        producers.update(dict.fromkeys(equation.outvars, position))
    positioned: list[Any] = [
        (i, equation, equation.invars) for i, equation in enumerate(jaxpr.eqns)
    ]
    for j, y in enumerate(jaxpr.outvars):
        positioned.append((-1 if isinstance(y, Literal) else producers.get(y, -1), j, [y]))
    steps = [
        (step, [x for x in uses if not isinstance(x, Literal) and x not in constants])
        for _, step, uses in sorted(positioned, key=lambda entry: entry[0])
    ]
    last_use = {x: time for time, (_, uses) in enumerate(steps) for x in uses}

    equations, results, inputs, live = [], [], {}, {}
    for time, (step, uses) in enumerate(steps):
        inputs.update((x, None) for x in uses if x not in live)
        for x in uses:
            if last_use[x] == time:
                live.pop(x, None)
        if isinstance(step, int):
            results.append(step)
        else:
            equations.append(step)
            live.update((y, None) for y in step.outvars if y in last_use)
        if (
            len(inputs) + len(live) + len(results) >= _OPERANDS_PER_SEGMENT
            or time == len(steps) - 1
        ):
            yield _Segment(equations, list(inputs), list(live), results)
            equations, results, inputs, live = [], [], {}, {}


def _build_segment_function(segment: _Segment, jaxpr: Jaxpr, arguments: Any) -> Callable[..., Any]:
    count = len(segment.live_outs)
    outvars = [*segment.live_outs, *(jaxpr.outvars[j] for j in segment.results)]
    inputs, names = [*jaxpr.constvars, *segment.inputs], jaxpr.debug_info.with_unknown_names()
    segment_jaxpr = Jaxpr([], inputs, outvars, segment.equations, debug_info=names)

    def run_segment(*operands: Array) -> tuple[list[Array], list[Array]]:
        shards = [
            x if var in arguments else x.squeeze(0) for var, x in zip(segment.inputs, operands)
        ]
        values = eval_jaxpr(segment_jaxpr, [], *jaxpr.consts, *shards)
        return [jax.lax.expand_dims(y, [0]) for y in values[:count]], values[count:]

    return run_segment
