"""One of the two processes of test_pipelines.py. Writes its results to a JSON report."""

import functools
import time

from processes import compute_local_error, join_job, write_report

output_directory = join_job(device_count=2)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402
import pipeline_models as models  # noqa: E402
from harness import sample_normal  # noqa: E402

import shardplan  # noqa: E402
from shardplan.executor.jobs import failures  # noqa: E402

DEVICES, KEY, report = jax.devices(), jax.random.key(1), {}

for body, devices in [
    (models.apply_layers, DEVICES[1:3]),
    (models.scan_layers, DEVICES[1:]),
    (models.apply_layers, DEVICES),
]:
    stages = len(devices)
    step = shardplan.parallelize(
        models.make_training_step(body),
        models.make_low_bandwidth_cluster(stages),
        devices=devices,
        stages=stages,
        microbatches=4,
        donate_argnums=0,
    )
    state = models.init_state(body, jax.random.key(1))
    plan = step.plan(state, models.BATCH)
    models.assert_stages_balanced(plan, stages)
    state_like, batch_like = plan.abstract_args
    if body is models.scan_layers:
        state = shardplan.initialize(
            functools.partial(models.init_state, body), KEY, like=state_like
        )
    rows = shardplan.local_rows(batch_like)
    batch = shardplan.global_batch(
        jax.tree.map(lambda x, rows=rows: x[rows], models.BATCH), batch_like
    )
    state, loss, _ = step(step(state, models.BATCH)[0], batch)
    expected, expected_loss, _ = models.run_two_steps(body)
    weights = jax.tree.leaves(state["weights"])
    local_size = sum(s.data.size for x in weights for s in x.addressable_shards)
    report[stages] = {
        "loss": float(loss),
        "expected loss": float(expected_loss),
        "error": compute_local_error(state["weights"], expected["weights"]),
        "local fraction": local_size / sum(x.size for x in weights),
    }

# Reshards the last pipeline's weights to an unpipelined plan, directly and through a checkpoint.
weights, expected = (x["weights"]["layers"][::5] for x in (state, expected))
negated = shardplan.parallelize(
    lambda w: jax.tree.map(lambda x: -x, w), models.make_low_bandwidth_cluster(4)
)
report["moved error"] = compute_local_error(negated(negated(weights)), expected)
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(output_directory / "weights", weights)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(
        output_directory / "weights", negated.plan(weights).abstract_args[0]
    )
report["restored error"] = compute_local_error(restored, expected)


def reject_negative(x):
    if x < 0:
        raise ValueError("a stage failed")
    return x


def run_failing_step(layers, x, scale):
    x = x * jax.experimental.io_callback(reject_negative, scale, scale)
    return functools.reduce(lambda x, w: jax.numpy.tanh(x @ w), layers, x).sum()


failures._POLL_SECONDS = 0.1
step = shardplan.parallelize(
    run_failing_step,
    models.make_low_bandwidth_cluster(2),
    devices=DEVICES[1:3],
    stages=2,
    microbatches=2,
)
arguments = [sample_normal(8, 8)] * 4, sample_normal(6, 8)
step(*arguments, np.float32(1))
for name in "failure", "afterwards":
    try:
        step(*arguments, np.float32(-1))
    except Exception as caught:
        report[name] = str(caught)
write_report(output_directory, report)


class SlowFinalizer:
    def __del__(self, sleep=time.sleep):
        sleep(3)


# Process 0 exits while this one finalizes, which wakes any thread that the failed step left.
finalizer = SlowFinalizer() if jax.process_index() == 1 else None
