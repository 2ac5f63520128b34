"""Draws a model and a combination of rewrites, and compares its gradients with one device's.

    python tests/rewrite_combinations.py --count 2000

prints each failing seed, and how often each pair of rewrites was reached. `--start SEED --count 1`
repeats one seed.
"""

import argparse
import contextlib
import functools
import itertools
import random
import sys
import traceback
from collections import Counter

import conftest  # noqa: F401  It configures JAX and enables the verifiers.
import jax
import numpy as np
from harness import assert_replicas_agree, compute_work_fraction, make_slow_cluster, sample_plan
from numpy_backend import use_numpy_backend
from random_models import draw_model, list_microbatch_counts
from random_rewrites import draw_early_passes, draw_recomputation

from shardplan import NoPlanFitsError, StrategyError
from shardplan.cluster import load_cluster
from shardplan.cost_model import CostModel
from shardplan.executor.pipelines.jitted import jit_plan
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.layouts import Network
from shardplan.ops_info.families.nn.attention import Attention
from shardplan.ops_info.families.nn.experts import RoutedExperts
from shardplan.passes.base import Candidate, PassContext
from shardplan.passes.manager import fuse_ops
from shardplan.passes.microbatching.selection import LossChunking, Microbatching
from shardplan.passes.remat.choice import RecomputationSearch
from shardplan.passes.size_padding import SizePadding
from shardplan.planner.driver.search import search_plan
from shardplan.planner.pipelines.builder import PipelineBuilder
from shardplan.planner.pipelines.shape import PipelineShape
from shardplan.planner.search_options import DEFAULT_OPTIONS, SearchOptions
from shardplan.planner.serialization.deserializer import restore_plan
from shardplan.planner.serialization.serializer import serialize_plan
from shardplan.planner.sharding.mesh_search import SearchResult
from shardplan.planner.sharding.mesh_sweep import find_coarsest_meshes
from shardplan.planner.sharding.space import SearchSpace
from shardplan.schedule.pipeline.ordering import ScheduleKind

REWRITES = (
    "attention,experts,user scan,checkpoint,padding,pin,loss chunks,microbatches,stages,"
    "recomputation,tight limit"
).split(",")
# The planner refuses stages for a function with pins, and puts no loss chunks in a pipeline.
EXCLUSIVE_PAIRS = {("pin", "stages"), ("loss chunks", "stages")}
# Consecutive seeds share a model, so that it is traced and run on one device only once.
SEEDS_PER_MODEL = 10
# Of the error's norm over the gradient's. A lost or repeated term is off by 1/8 at least.
TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}


@functools.lru_cache(maxsize=1)
def prepare_model(model_seed):
    model = draw_model(random.Random(f"model {model_seed}"))
    function, arguments = Function(model.compute_gradients), model.make_arguments()
    signature = function.split_call(arguments, {})[0]
    traced = trace_function(function, signature)
    expected = jax.jit(traced.unsharded_function)(*jax.tree.leaves(arguments))
    compile_plan = functools.partial(jit_plan, function, signature, DEFAULT_OPTIONS)
    return model, traced, lambda plan: compile_plan(plan)(arguments), expected


def draw_cluster(rng, stage_count):
    sizes = rng.choice([(2,)] * 5 + [(4,), (2, 2)] + [(2, 3)] * (stage_count == 1))
    cluster = make_slow_cluster(*[stage_count] * (stage_count > 1), *sizes)
    cluster["levels"][-1]["latency"] = rng.choice([1e-9, 1e-9, 1e-3])  # It merges collectives.
    cluster["device"] |= {"overlaps": rng.random() < 0.5}
    if rng.random() < 0.3:  # The tiles, splits and accumulation that a GPU would get.
        cluster["device"]["fused_attention"] = True
    return load_cluster(cluster)


def draw_padding(rng, model):
    sizes = [model.vocab_size, model.seq_length, model.batch_size]
    return {n: n + -n % 12 for n in sizes if n % 2 and rng.random() < 0.8}


def draw_forced_plan(rng, model, traced, cluster, microbatch_count, stage_count):
    """Random rewrites and random strategies, most of which no search would select."""
    context = PassContext(
        cluster, rng.choice([1e4, 1e9]) if stage_count > 1 else 1e9, rng.random() < 0.5
    )
    manager, padding = draw_early_passes(rng, traced.graph, context), draw_padding(rng, model)

    def draw_sharding(space, stage, _=None):
        return SearchResult(
            sample_plan(
                rng, space, Network(CostModel(stage), find_coarsest_meshes(space, stage)[0])
            ),
            0,
            0,
        )

    if stage_count > 1:
        chunk_count = rng.choice([1, 1, 2]) if microbatch_count % stage_count == 0 else 1
        kind = rng.choice(list(ScheduleKind))
        shape = PipelineShape(stage_count, microbatch_count, chunk_count, kind)
        return (
            PipelineBuilder(traced, manager)
            .plan_shape(shape, draw_sharding, 1, lambda _: padding)
            .plan
        )
    manager = manager.apply(Microbatching, Candidate(microbatch_count))
    if rng.random() < 0.5:
        with contextlib.suppress(StrategyError):
            chunk_count = rng.choice([2, 4, microbatch_count + 1])
            manager = manager.apply(LossChunking, Candidate(chunk_count))
    if rng.random() < 0.6:
        manager = draw_recomputation(rng, manager)
    graph = manager.apply(SizePadding, Candidate(tuple(padding.items()))).run_remaining_passes()
    space = SearchSpace(traced._replace(graph=graph), tie_layers=False)
    return draw_sharding(space, cluster).plan


def draw_searched_plan(rng, traced, cluster, microbatch_count, stage_count):
    """The planner's own plan, and whether its limit was tight. Some pass through a plan file."""
    is_tight = rng.random() < 0.7
    limit = cluster.device.memory
    if is_tight:
        graph = fuse_ops(traced.graph, cluster)
        limit = RecomputationSearch(graph, cluster).fastest.peak_bytes * rng.uniform(0.3, 0.9)
    pinned_count = microbatch_count if microbatch_count > 1 else None
    options = SearchOptions(rng.choice(["auto"] * 3 + ["as-written"]), pinned_count, stage_count)
    try:
        plan = search_plan(traced, cluster, limit, options)
    except NoPlanFitsError as error:
        plan = error.leanest
    return (restore_plan(serialize_plan(plan), traced) if rng.random() < 0.3 else plan), is_tight


def draw_combination(seed):
    """A plan for the seed's model, and the rewrites that it really has."""
    rng = random.Random(seed)
    model, traced, _, _ = prepare_model(seed // SEEDS_PER_MODEL)
    stage_count = rng.choice([1, 1, 1, 1, 2, 2, 3]) if not model.pin else 1
    counts = list_microbatch_counts(model.batch_size)
    microbatch_count = rng.choice([*counts, model.scan_length] + [1] * (stage_count == 1))
    arguments = traced, draw_cluster(rng, stage_count), microbatch_count, stage_count
    if rng.random() < 0.12:
        plan, is_tight = draw_searched_plan(rng, *arguments)
    else:
        plan, is_tight = draw_forced_plan(rng, model, *arguments), False
    kernels = [kernel for kernel, _ in plan.schedule.iter_kernels()]
    attentions = [k for k in kernels if isinstance(k.node.op.original, Attention)]
    rewrites = plan.graph.rewrites
    is_reached = {
        "attention": attentions,
        "experts": any(isinstance(k.node.op.original, RoutedExperts) for k in kernels),
        "user scan": model.scans_layers or model.user_scan,
        "checkpoint": model.checkpoint,
        "padding": plan.graph.padding,
        "pin": model.pin,
        "loss chunks": rewrites.loss_chunks > 1,
        "microbatches": plan.microbatches > 1,
        "stages": plan.stages > 1,
        "recomputation": rewrites.recomputed,
        "tight limit": is_tight,
    }
    splits = {x for k in attentions for x in k.node.op.original.list_sharded_dims(k.shard)}
    return plan, [name for name in REWRITES if is_reached[name]], splits


def check_combination(seed, uses_xla):
    """Returns the rewrites and the attention splits that were reached."""
    model, _, run_plan, expected = prepare_model(seed // SEEDS_PER_MODEL)
    plan, rewrites, splits = draw_combination(seed)
    assert compute_work_fraction(plan) < 1, f"seed {seed}: no op is sharded"
    with contextlib.nullcontext() if uses_xla else use_numpy_backend():
        results = jax.tree.leaves_with_path(run_plan(plan))
    for (path, result), reference in zip(results, expected, strict=True):
        assert_replicas_agree(jax.numpy.asarray(result))
        error = np.linalg.norm(np.asarray(result, "float64") - reference) / np.linalg.norm(
            reference
        )
        assert error < TOLERANCES[model.dtype], (
            f"seed {seed}: result{jax.tree_util.keystr(path)} is off by {error:.1e} "
            f"with {', '.join(rewrites)} in {model}"
        )
    return rewrites, splits


def format_pair_counts(pair_counts):
    rows = [
        f"{first:14}" + "".join(f"{pair_counts[second, first]:6}" for second in REWRITES[:index])
        for index, first in enumerate(REWRITES)
    ]
    return "\n".join([" " * 14 + "".join(f"{name[:5]:>6}" for name in REWRITES[:-1]), *rows[1:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many plans to compare")
    parser.add_argument("--xla", action="store_true", help="compile each plan, which is slower")
    options = parser.parse_args()
    outcomes, pair_counts, split_counts = Counter(), Counter(), Counter()
    for seed in itertools.count(options.start):
        if outcomes["matched"] + outcomes["failed"] == options.count:
            break
        if seed % 200 == 0:  # Thousands of executables would exhaust the memory mappings.
            jax.clear_caches()
        try:
            rewrites, splits = check_combination(seed, options.xla)
        except StrategyError as error:  # Such as more stages than the model has matmuls.
            outcomes["refused"] += 1
            print(f"seed {seed} refused: {error}", flush=True)
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed} FAILED\n{traceback.format_exc(-4)}", flush=True)
        else:
            outcomes["matched"] += 1
            pair_counts.update(itertools.combinations(rewrites, 2))
            split_counts.update(splits)
            print(f"seed {seed} matched: {', '.join(rewrites)}", flush=True)
    print(format_pair_counts(pair_counts))
    print("Attention split by", ", ".join(f"{name}: {n}" for name, n in split_counts.items()))
    print(", ".join(f"{outcomes[name]} {name}" for name in ("matched", "failed", "refused")))
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
