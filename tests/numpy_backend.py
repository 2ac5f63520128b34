"""Evaluates the jaxpr that XLA would compile for a plan, with NumPy, on one coroutine per device.

XLA takes seconds to compile even a tiny sharded transformer, and this a fraction of one. Primitives
that are not listed here run in JAX, one at a time.
"""

import contextlib
import functools
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from shardplan.executor.jitted import JittedPlan
from shardplan.executor.pipelines.programs import TaskProgram, get_boundary_type


def broadcast_in_dim(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def dot_general(x, y, dimension_numbers, **_):
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_labels, y_labels = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for i, j in zip((*x_summed, *x_batch), (*y_summed, *y_batch)):
        y_labels[j] = i
    free = [i for i in x_labels + y_labels if (i in x_labels) != (i in y_labels)]
    return np.einsum(x, x_labels, y, y_labels, [*x_batch, *free], optimize=True)


def clamp_window(shape, starts, sizes):
    starts = [min(max(int(start), 0), n - size) for start, n, size in zip(starts, shape, sizes)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def dynamic_update_slice(x, update, *starts):
    x = x.copy()
    x[clamp_window(x.shape, starts, update.shape)] = update
    return x


def divide(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


ELEMENTWISE = {
    **{name: getattr(np, name) for name in "abs exp log sign square sqrt tanh".split()},
    **{
        "add": np.add,
        "add_any": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": divide,
        "rem": np.fmod,
    },
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "neg": np.negative},
    **{"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], lambda x: x),
    "is_finite": np.isfinite,
    "one_minus_square": lambda x: 1 - x * x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda i, *xs: np.where(i, xs[1], xs[0]) if len(xs) == 2 else np.choose(i, xs),
}
# These compute narrow floats in float32, and the result is rounded to its declared type.
ARITHMETIC = {
    **{name: lambda *xs, fn=fn, **_: fn(*xs) for name, fn in ELEMENTWISE.items()},
    "dot_general": dot_general,
    "reduce_and": lambda x, axes: x.all(axes),
    "reduce_or": lambda x, axes: x.any(axes),
    "reduce_max": lambda x, axes, **_: x.max(axes),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
}
MOVEMENT = {
    "bitcast_convert_type": lambda x, new_dtype: (
        np.ascontiguousarray(x).reshape(-1).view(new_dtype)
    ),
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[clamp_window(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": dynamic_update_slice,
    "iota": lambda shape, dimension, **_: broadcast_in_dim(
        np.arange(shape[dimension]), shape, [dimension]
    ),
    "optimization_barrier": lambda *xs: xs,
    "reshape": lambda x, dimensions, **_: x.transpose(dimensions) if dimensions else x,
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, **_: x,
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: np.unstack(x, axis=axis),
}


def all_gather(xs, all_gather_dimension, tiled, **_):
    return [(np.concatenate if tiled else np.stack)(xs, all_gather_dimension)] * len(xs)


def all_to_all(xs, split_axis, concat_axis, tiled, **_):
    assert tiled or split_axis == concat_axis
    pieces = [np.split(x, len(xs), split_axis) for x in xs]
    return [np.concatenate(received, concat_axis) for received in zip(*pieces)]


def permute(xs, perm, **_):
    senders = {receiver: sender for sender, receiver in perm}
    return [xs[senders[i]] if i in senders else np.zeros_like(x) for i, x in enumerate(xs)]


def all_reduce(combine, xs, **_):
    return [functools.reduce(combine, xs)] * len(xs)


COLLECTIVES = {
    "all_gather": all_gather,
    "all_to_all": all_to_all,
    "pmax": functools.partial(all_reduce, np.maximum),
    "pmin": functools.partial(all_reduce, np.minimum),
    "ppermute": permute,
    "psum": functools.partial(all_reduce, np.add),
    "reduce_scatter": lambda xs, scatter_dimension, **_: np.split(
        np.asarray(functools.reduce(np.add, xs)), len(xs), scatter_dimension
    ),
}
CALLS = {"jit": "jaxpr", "shardplan_call": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def interpret(jaxpr, arguments, device):
    """A coroutine that yields at each collective. `device` maps axis names to (index, size)."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(inner.invars, arguments, strict=True))
    values.update(zip(inner.constvars, map(np.asarray, getattr(jaxpr, "consts", ()))))

    def read(atom):
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in inner.eqns:
        results = yield from apply_equation(equation, [*map(read, equation.invars)], device)
        for variable, result in zip(equation.outvars, results, strict=True):
            aval = variable.aval
            values[variable] = np.asarray(result).astype(aval.dtype, copy=False).reshape(aval.shape)
    return [*map(read, inner.outvars)]


def apply_equation(equation, inputs, device):
    name, params = equation.primitive.name, equation.params
    if name in ARITHMETIC:
        is_narrow = (x.dtype in (jnp.bfloat16, np.float16) for x in inputs)
        widened = [x.astype("float32") if narrow else x for x, narrow in zip(inputs, is_narrow)]
        result = ARITHMETIC[name](*widened, **params)
    elif name in MOVEMENT:
        result = MOVEMENT[name](*inputs, **params)
    elif name in COLLECTIVES:
        results = []
        for x in inputs:
            results.append((yield equation, x))
        return results
    elif name in CALLS:
        return (yield from interpret(params[CALLS[name]], inputs, device))
    elif name in CONTROL_FLOW:
        return (yield from CONTROL_FLOW[name](equation, inputs, device))
    elif name == "shard_map":
        return run_shard_map(equation, inputs)
    elif name == "axis_index":
        result = get_position(device, params["axis_name"])[0]
    else:
        result = equation.primitive.bind(*inputs, **params)
    return result if equation.primitive.multiple_results else [result]


def run_scan(equation, inputs, device):
    body, length = equation.params["jaxpr"], equation.params["length"]
    sliced_count = sum(x.ndim > aval.ndim for x, aval in zip(inputs, body.in_avals))
    carry_count = sum(y.aval.ndim == aval.ndim for y, aval in zip(equation.outvars, body.out_avals))
    end = len(inputs) - sliced_count
    constants, carry, rows = inputs[: end - carry_count], inputs[end - carry_count : end], {}
    for i in range(length)[:: -1 if equation.params["reverse"] else 1]:
        slices = [x[i, ...] for x in inputs[end:]]
        results = yield from interpret(body, [*constants, *carry, *slices], device)
        carry, rows[i] = results[:carry_count], results[carry_count:]
    return [*carry, *map(np.stack, zip(*(rows[i] for i in range(length))))]


def run_while(equation, inputs, device):
    params = equation.params
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = inputs[start:]
    while (yield from interpret(params["cond_jaxpr"], inputs[:middle] + carry, device))[0]:
        carry = yield from interpret(params["body_jaxpr"], inputs[middle:start] + carry, device)
    return carry


def run_cond(equation, inputs, device):
    branches = equation.params["branches"]
    return interpret(branches[np.clip(inputs[0], 0, len(branches) - 1)], inputs[1:], device)


CONTROL_FLOW = {"scan": run_scan, "while": run_while, "cond": run_cond}


def list_axis_names(names):
    return [names] if isinstance(names, str) else list(names or ())


def get_position(device, names):
    """The device's index among those along the axes `names`, and their count."""
    coordinates = [device[name] for name in list_axis_names(names)]
    index = functools.reduce(lambda total, axis: total * axis[1] + axis[0], coordinates, 0)
    return index, math.prod(size for _, size in coordinates)


def get_shard_slices(device, spec, shape):
    positions = [get_position(device, names) for names in spec]
    return *(
        slice(i * n // count, (i + 1) * n // count) for (i, count), n in zip(positions, shape)
    ), ...


def run_shard_map(equation, inputs):
    params, sizes = equation.params, equation.params["mesh"].shape
    indices = itertools.product(*map(range, sizes.values()))
    devices = [dict(zip(sizes, zip(index, sizes.values()))) for index in indices]
    coroutines = []
    for device in devices:
        shards = [
            x[get_shard_slices(device, s, x.shape)] for x, s in zip(inputs, params["in_specs"])
        ]
        coroutines.append(interpret(params["jaxpr"], shards, device))
    outputs = [np.zeros(y.aval.shape, y.aval.dtype) for y in equation.outvars]
    for output, spec, shards in zip(
        outputs, params["out_specs"], zip(*run_all(coroutines, devices))
    ):
        slices = [get_shard_slices(device, spec, output.shape) for device in devices]
        for index, shard in zip(slices, shards):
            output[index] = shard
        for index, shard in zip(slices, shards):
            assert output[index].tobytes() == shard.tobytes(), "the replicas of a result differ"
    return outputs


def run_all(coroutines, devices):
    """Runs a collective once every device of its group waits at it."""
    received, waiting, results = dict.fromkeys(range(len(devices))), {}, {}
    while received:
        rank, value = received.popitem()
        try:
            equation, operand = coroutines[rank].send(value)
        except StopIteration as stop:
            results[rank] = stop.value
            continue
        device, params = devices[rank], equation.params
        names = list_axis_names(params.get("axis_name", params.get("axes")))
        assert not params.get("axis_index_groups")
        if equation.primitive.name == "ppermute":  # JAX numbers its devices in the mesh's order.
            names = [name for name in device if name in names]
        key = id(equation), *(x for name, x in device.items() if name not in names)
        position, count = get_position(device, names)
        waiting.setdefault(key, {})[position] = rank, operand
        if len(waiting[key]) == count:
            ranks, operands = zip(*(member for _, member in sorted(waiting.pop(key).items())))
            received.update(zip(ranks, COLLECTIVES[equation.primitive.name](operands, **params)))
    assert not waiting, "deadlock: only some devices reach a collective"
    return [results[rank] for rank in range(len(devices))]


def evaluate_jaxpr(jaxpr, arguments):
    with np.errstate(all="ignore"):
        coroutine = interpret(jaxpr, [*map(np.asarray, arguments)], {})
        return run_all([coroutine], [{}])[0]


@contextlib.contextmanager
def use_numpy_backend():
    """Plans are traced as usual, and a pipeline's runtime still orders and sends its arrays."""

    def call_plan(jitted, arguments):
        jaxpr = jax.make_jaxpr(jitted._sharded)(*arguments)
        results = evaluate_jaxpr(jaxpr, jax.tree.leaves(arguments))
        return jitted.plan.traced.result_tree.unflatten(results)

    def call_task(program, *arguments):
        jaxpr = program.jitted.trace(*arguments).jaxpr
        shardings = [
            get_boundary_type(x, program._plan).to_struct(program.mesh).sharding
            for x in program._results
        ]
        return jax.device_put(evaluate_jaxpr(jaxpr, arguments), shardings)

    compiled = property(lambda program: functools.partial(call_task, program))
    with (
        mock.patch.object(JittedPlan, "__call__", call_plan),
        mock.patch.object(TaskProgram, "compiled", compiled),
    ):
        yield
