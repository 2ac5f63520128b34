"""One of the two processes of test_jobs.py. Writes its results to a JSON report."""

from processes import join_job, write_report

output_directory = join_job(device_count=4)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from harness import make_slow_cluster, sample_normal  # noqa: E402

import shardplan  # noqa: E402
from shardplan.executor import parallelized, plan_source  # noqa: E402
from shardplan.executor.jobs import consensus  # noqa: E402

CLUSTER, X, W = make_slow_cluster(2, 4), sample_normal(64, 16), sample_normal(16, 16)
process = jax.process_index()
report, search = {}, plan_source.search_plan


def compute_loss(w, x):
    return jnp.tanh(x @ w).sum()


def try_planning(name, fn=compute_loss, args=(W, X), cluster=CLUSTER, **options):
    try:
        plan = shardplan.parallelize(fn, cluster, **options).plan(*args)
        report[name] = [str(plan.in_specs), plan.step_seconds]
    except Exception as error:
        report[name] = f"{type(error).__name__}: {error}"


step = shardplan.parallelize(compute_loss, CLUSTER)
w_like, x_like = step.plan(W, X).abstract_args
rows = shardplan.local_rows(x_like)
w = shardplan.initialize(
    lambda key: jax.random.normal(key, W.shape), jax.random.key(0), like=w_like
)
report["rows"] = rows.tolist()
report["losses"] = [float(step(w, x)) for x in (shardplan.global_batch(X[rows], x_like), X)]
gradients = jax.grad(step)(w, shardplan.global_batch(X[rows], x_like))
report["slope"] = float(jnp.abs(gradients).sum())
report["levels"] = [x.size for x in shardplan.parallelize(compute_loss).plan(W, X).cluster.levels]


def compute_checked_loss(w, x):
    return compute_loss(
        w, jax.pure_callback(lambda x: x if x.min() > 0 else 1 / 0, jax.typeof(x), x)
    )


try:
    jax.block_until_ready(shardplan.parallelize(compute_checked_loss, CLUSTER)(W, X))
except Exception as error:
    report["callback"] = str(error)
jax._src.dispatch.runtime_tokens.clear()  # JAX would raise it again at exit, and not shut down.

try_planning("shape", args=(W, X[: 32 << process]))
try_planning("function", lambda w, x: compute_loss(w, jnp.sin(x) if process else x))
try_planning("limit", memory_limit=[1e9, 10][process])
try_planning("option", microbatches=[None, 1][process])
try_planning("raises", lambda w, x: compute_loss(w, x) * (1 / (1 - process)))
try_planning("nothing fits", memory_limit=10)
try_planning("few devices", cluster=make_slow_cluster(4))
if process == 0:
    step.plan(W, X).save(output_directory / "0.json")
try_planning("file", plan=output_directory / f"{process}.json")

# The second process's search finds another plan.
replicated = shardplan.plan(
    compute_loss, W, X, cluster=CLUSTER, in_shardings=w_like.sharding.update(spec=jax.P())
)
plan_source.search_plan = lambda *args: replicated if process else search(*args)
try_planning("ties")
report["own plan"] = str(step.plan(W, X).in_specs)

# Only the second process's compiler finds the first plan too large.
limits, peaks = [], iter([4100 * process, 0])
plan_source.search_plan = lambda *args: limits.append(args[2]) or search(*args[:2], 4000)
parallelized.get_compiled_peak = lambda _: next(peaks)
try_planning("compiled", memory_limit=4000)
report["limits"] = list(limits)

if process == 0:
    consensus.TIMEOUT_SECONDS = 1
    try_planning("alone")
write_report(output_directory, report)
