"""One of three processes of test_pipelines.py, which send over JAX's DCN transfer server."""

from processes import compute_local_error, join_job, write_report

output_directory = join_job(device_count=1, uses_transfer_server=True)

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from harness import sample_normal  # noqa: E402
from pipeline_models import assert_stages_balanced, make_low_bandwidth_cluster  # noqa: E402

import shardplan  # noqa: E402
from shardplan.executor.pipelines.links import Link  # noqa: E402

del Link._send_by_permute  # Every send must be a `jax.device_put`.


@jax.value_and_grad
def compute_gradients(weights, x):
    """All activations have one shape, so that a mismatched transfer would go unnoticed by JAX."""
    x = skip = jnp.tanh(x @ weights[0])
    for w in weights[1:]:
        x = jnp.tanh(x @ w)
    return (x * skip).sum()  # The first stage also sends to the last.


step = shardplan.parallelize(
    compute_gradients, make_low_bandwidth_cluster(3), stages=3, microbatches=4
)
weights, errors = [sample_normal(32, 32, seed=i) / 6 for i in range(6)], []
assert_stages_balanced(step.plan(weights, sample_normal(24, 32)), 3)
for seed in range(2):  # Unequal counters may only show in the second call.
    x = sample_normal(24, 32, seed=seed)
    errors.append(compute_local_error(step(weights, x), jax.jit(compute_gradients)(weights, x)))
write_report(output_directory, {"errors": errors})
