"""Runs a plan and the unsharded function, and compares their results."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...errors import VerificationError
from ...graph import Value
from ...planner.pipelines.plan import PipelinePlan
from ...planner.plan import Plan
from ..autodiff.gradients import compute_sum_gradients, is_differentiable
from ..compiler_options import get_compiler_options
from ..devices import get_device_platform
from ..jobs.consensus import reduce_max_across_processes
from ..jobs.resharding import get_local_shards, reshard_array
from ..pipelines.jitted import Jitted, JittedPipeline
from ..sharded import ShardedFunction

_TOLERANCE_ULPS = 1000  # In float32, a relative error of 1.2e-4.
_MAX_RELATIVE_TOLERANCE = 0.03
_NOISE_FACTOR = 10
_UPDATE_ULPS = 2  # Applying an update rounds the state, whatever the size of the update.
_PERTURBATION_PERIOD = 10_007  # A prime, so that the repeating signs align with no dimension.


class Comparison(NamedTuple):
    """`max_error` is the largest absolute difference; `worst_result` is nearest its tolerance."""

    matches: bool
    max_error: float
    worst_result: str
    results: Any
    all_nan: list[str]  # Results that are entirely NaN, so that a match is uninformative.


class GradientRequest(NamedTuple):
    """Requests the gradients of flat result `output`'s sum. `argnums` maps names to leaves."""

    output: int
    argnums: Mapping[str, int]


class _ValuesAndGradients(NamedTuple):
    values: Any
    gradients: dict[str, Any]


def compare_with_one_device(
    plan: Plan,
    leaves: Sequence[Any],
    steps: int = 1,
    gradients: GradientRequest | None = None,
    runner: type[ShardedFunction] = ShardedFunction,
) -> Comparison:
    """`leaves` are the flat traced arguments. Each step's state feeds the next step."""
    traced = plan.traced
    sharded: Any = JittedPipeline(plan) if isinstance(plan, PipelinePlan) else runner(plan)

    def run_step(is_sharded: bool, *leaves: Any) -> Any:
        if gradients is None:
            return traced.result_tree.unflatten(
                (sharded.call_flat if is_sharded else traced.unsharded_function)(*leaves)
            )
        run = (
            sharded.compute_sum_gradients
            if is_sharded
            else partial(compute_sum_gradients, traced.unsharded_function)
        )
        values, leaf_gradients = run(leaves, gradients.output, list(gradients.argnums.values()))
        return _ValuesAndGradients(
            traced.result_tree.unflatten(values), dict(zip(gradients.argnums, leaf_gradients))
        )

    def jit_step(is_sharded: bool, **options: Any) -> Any:
        """Donates state, since only the host copies of a step's arguments are used again."""
        donated = () if gradients else sorted(plan.graph.donated)
        settings = get_compiler_options(plan, get_device_platform(jax.devices()[0]))
        fn = partial(run_step, is_sharded)
        return jax.jit(fn, donate_argnums=donated, compiler_options=settings, **options)

    sharded_step, unsharded_step = partial(run_step, True), jit_step(False)
    if plan.stages == 1:
        sharded_step = jit_step(True, in_shardings=jax.tree.leaves(sharded.in_shardings))
    leaves, max_epsilon = jax.device_get(list(leaves)), _find_max_epsilon(plan)
    return compare_results(
        _run_steps(sharded_step, plan, leaves, steps),
        _run_steps(unsharded_step, plan, leaves, steps),
        lambda: _run_steps(
            unsharded_step, plan, [_perturb_array(x, max_epsilon / 16) for x in leaves], steps
        ),
        max_epsilon,
    )


def _run_steps(step: Callable[..., Any], plan: Plan, leaves: Sequence[Any], steps: int) -> Any:
    results = None
    for _ in range(steps):
        results = jax.block_until_ready(step(*leaves))
        leaves = plan.graph.get_next_arguments(leaves, jax.tree.leaves(results))
    return results


def verify_call(jitted: Jitted, leaves: Sequence[Any]) -> float:
    """Runs the compiled plan and the traced function on `leaves`, which are left unchanged.

    Returns the largest absolute difference. Raises VerificationError, in every process, if any
    result differs by more than rounding.
    """
    plan, traced = jitted.plan, jitted.plan.traced
    graph, epsilon = traced.graph.original or traced.graph, _find_max_epsilon(plan)
    host_leaves = [_copy_to_host(x) for x in leaves]
    unsharded = jax.jit(lambda *xs: traced.result_tree.unflatten(traced.unsharded_function(*xs)))
    typed = plan.typed_shardings.arguments if plan.typed_shardings else [None] * len(leaves)

    def run_unsharded(values: Sequence[Any]) -> Any:
        placed = map(_place_argument, values, typed, graph.body.arguments)
        return jax.tree.map(_copy_to_host, unsharded(*placed))

    def run_perturbed() -> list[Any]:
        """The state's own perturbation is subtracted, so only its effect on the update remains."""
        perturbed = [_perturb_array(x, epsilon / 16) for x in host_leaves]
        results = jax.tree.leaves(run_unsharded(perturbed))
        for i, j in state.items():
            results[j] = _to_numpy(results[j]) - (
                _to_numpy(perturbed[i]) - _to_numpy(host_leaves[i])
            )
        return results

    state = {
        i: j for i, j in graph.state.items() if is_differentiable(graph.body.arguments[i].type)
    }
    expected = run_unsharded(host_leaves)
    copies = [jax.device_put(x, may_alias=False) if isinstance(x, jax.Array) else x for x in leaves]
    actual = jitted(traced.argument_tree.unflatten(copies))
    initial_state = {j: host_leaves[i] for i, j in state.items()}
    comparison = compare_results(actual, expected, run_perturbed, epsilon, initial_state)
    if reduce_max_across_processes(lambda: int(not comparison.matches)):
        location = "a result in another process" if comparison.matches else comparison.worst_result
        raise VerificationError(
            f"{location} differs from one device's by more than rounding (largest absolute "
            f"difference in this process: {comparison.max_error:.3g}). If the function is "
            "deterministic, this is a bug in shardplan; stages=1, microbatches=1 and "
            "recompute='as-written' each disable some of the plan's rewrites"
        )
    if comparison.all_nan:
        warnings.warn(
            f"{', '.join(comparison.all_nan[:3])}: every entry is NaN on one device too, so the "
            "comparison shows nothing; verify with arguments that give finite results",
            stacklevel=3,
        )
    return comparison.max_error


def _copy_to_host(leaf: Any) -> Any:
    """An array that spans several processes is replicated first."""
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        replicated = NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec())
        leaf = reshard_array(leaf, replicated).addressable_data(0)
    return jax.device_get(leaf)


def _place_argument(value: Any, typed_sharding: Any, argument: Value) -> Any:
    """An explicit sharding or a memory space is part of an argument's type, and must be kept."""
    if typed_sharding is not None:
        return jax.device_put(value, typed_sharding)
    return jax.device_put(value, jax.memory.Space.Host) if argument.type.on_host else value


def compare_results(
    actual: Any,
    expected: Any,
    run_perturbed: Callable[[], Any],
    max_epsilon: float = 0,
    initial_state: Mapping[int, Any] | None = None,
) -> Comparison:
    """Floats may differ by rounding; other dtypes must be equal.

    Some results, such as Adam's update for a zero gradient, consist of amplified rounding error.
    If a result exceeds its tolerance, `run_perturbed` returns one device's results for inputs
    perturbed in their last bit, and the tolerance grows by `_NOISE_FACTOR` times the change.

    `initial_state` maps the index of a flat result to the argument that it updates. Its tolerance
    is relative to the update, so that a small learning rate does not hide a wrong gradient.
    """
    initial_state = initial_state or {}
    paths, expected_leaves = (
        zip(*jax.tree.leaves_with_path(expected)) if jax.tree.leaves(expected) else ((), ())
    )
    errors = np.array(
        [
            _compute_max_error(x, y)
            for x, y in zip(jax.tree.leaves(actual), expected_leaves, strict=True)
        ]
    )
    tolerances = np.array(
        [
            _compute_tolerance(y, max_epsilon, initial_state.get(j))
            for j, y in enumerate(expected_leaves)
        ]
    )
    names = [f"result{jax.tree_util.keystr(path)}" for path in paths]
    all_nan = [name for name, y in zip(names, expected_leaves) if _is_all_nan(y)]
    if suspects := {
        i: expected_leaves[i] for i in np.flatnonzero((errors > tolerances) & (tolerances > 0))
    }:
        del (
            expected,
            expected_leaves,
        )  # A large model's results would otherwise be held three times.
        perturbed = jax.tree.leaves(run_perturbed())
        for i, y in suspects.items():
            noise = _compute_max_error(perturbed[i], y)
            tolerances[i] += _NOISE_FACTOR * noise if np.isfinite(noise) else 0
    worst = names[np.argmax(errors / (tolerances + 1e-300))] if names else "result"
    matches = bool((errors <= tolerances).all())
    return Comparison(matches, float(errors.max(initial=0)), worst, actual, all_nan)


def _is_all_nan(x: Any) -> bool:
    entries = _to_numpy(x).reshape(-1)
    return bool(entries.size and np.isnan(entries[0]) and np.isnan(entries).all())


def _to_numpy(x: Any) -> np.ndarray:
    x = np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)
    return x if x.dtype.kind in "fc" and x.dtype.itemsize > 2 else x.astype(np.float64)


def _compute_max_error(x: Any, y: Any) -> float:
    """Compares shard by shard, which checks every replica and builds no global array."""
    y = _to_numpy(y)
    if isinstance(x, jax.Array) and x.shape == y.shape:
        indices = x.sharding.devices_indices_map(x.shape)
        shards = get_local_shards(x).items()
        return max(
            (_compute_max_difference(_to_numpy(s), y[indices[d]]) for d, s in shards), default=0
        )
    return _compute_max_difference(_to_numpy(x), y)


def _compute_max_difference(x: np.ndarray, y: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        if np.isfinite(difference := abs(x - y).max(initial=0)):
            return float(difference)
    differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
    return float(
        np.nan_to_num(abs(x[differs] - y[differs]), nan=np.inf, posinf=np.inf).max(initial=0)
    )


def _compute_tolerance(y: Any, max_epsilon: float, initial: Any = None) -> float:
    if not is_differentiable(y):
        return 0
    epsilon, magnitude = float(jnp.finfo(y.dtype).eps), _get_magnitude(_to_numpy(y))
    relative = min(_TOLERANCE_ULPS * max(epsilon, max_epsilon), _MAX_RELATIVE_TOLERANCE)
    if initial is None:
        return relative * magnitude
    with np.errstate(invalid="ignore", over="ignore"):
        update = _get_magnitude(_to_numpy(y) - _to_numpy(initial))
    return min(relative * magnitude, relative * update + _UPDATE_ULPS * epsilon * magnitude)


def _get_magnitude(x: np.ndarray) -> float:
    return float(abs(x).max(initial=1e-30, where=np.isfinite(x)))


def _find_max_epsilon(plan: Plan) -> float:
    """A float32 result that is computed from 16-bit values has only their precision."""
    dtypes = {x.dtype for kernel, _ in plan.schedule.iter_kernels() for x in kernel.node.op.inputs}
    epsilons = [
        float(jnp.finfo(dtype).eps) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)
    ]
    return max(epsilons, default=0)


def _perturb_array(x: Any, min_step: float) -> Any:
    if not isinstance(x, np.ndarray) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    step = max(min_step, float(jnp.finfo(jnp.result_type(x)).eps))
    factors = 1 + step * np.random.default_rng(0).integers(-1, 2, min(x.size, _PERTURBATION_PERIOD))
    # As a device array it can be donated, and is then not held twice.
    return jnp.array(x * np.resize(factors.astype(x.dtype), x.shape))
