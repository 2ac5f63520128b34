"""Measures the wall-clock time of a GPT training step on two hosts with a slow link.

    sudo python benchmarks/slow_link.py [MBIT ...]

A host is a process with one core. The link is the loopback device of a network namespace, which
this script creates, throttles and removes. It needs Linux with iproute2, and an idle machine.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardplan
from shardplan.models.language import create_gpt2

MODEL = create_gpt2(batch=16, vocab=2048, width=384, heads=6, layers=8, positions=128)
CORE = {"flops": "130 GFLOP/s", "memory": "8GB", "memory_bandwidth": "20GB/s"}
ADDRESS, TIMED_STEPS = "127.0.0.1:24680", 5


def generate_variants(model, mbit):
    """Yields each variant's name, step function and argument shardings."""
    mesh, fn = Mesh(np.array(jax.devices()), "hosts"), model.function.fn
    replicated, sharded = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("hosts",)))
    baselines = {
        "each host alone": (replicated, replicated),
        "data parallel": (replicated, sharded),
        "FSDP": (sharded, sharded),
    }
    for name, (weights, rows) in baselines.items():
        state = jax.tree.map(
            lambda x, sharding=weights: sharding if x.ndim else replicated, model.args[:2]
        )
        step = jax.jit(fn, out_shardings=(*state, replicated), donate_argnums=(0, 1))
        yield name, step, (*state, jax.tree.map(lambda _, rows=rows: rows, model.args[2]))
    # Both hosts send through one queue, so each gets half the bandwidth.
    link = {"size": 2, "bandwidth": f"{mbit / 2}Mb/s", "latency": "300us"}
    for name, stages in ("shardplan, `stages=1`", 1), ("shardplan", None):
        cluster = {"device": CORE, "levels": [link]}
        step = shardplan.parallelize(fn, cluster, stages=stages, donate_argnums=(0, 1))
        yield name, step, step.plan(*model.args).in_shardings


def run_host(process_index, mbit):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[process_index]])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(ADDRESS, 2, process_index, cluster_detection_method="deactivate")
    model, medians, expected_loss = MODEL.build_model("gpt"), {}, None
    arrays = model.make_args()
    for name, step, shardings in generate_variants(model, mbit):
        *state, batch = jax.tree.map(
            lambda x, sharding: jax.make_array_from_callback(
                x.shape, sharding, x.__getitem__, x.dtype
            ),
            arrays,
            shardings,
        )
        ends = []
        for _ in range(1 + TIMED_STEPS):
            *state, loss = jax.block_until_ready(step(*state, batch))
            ends.append(time.perf_counter())
        expected_loss = expected_loss or float(loss)
        np.testing.assert_allclose(float(loss), expected_loss, rtol=1e-4, err_msg=name)
        medians[name] = statistics.median(np.diff(ends))
    print(json.dumps(medians))


@contextlib.contextmanager
def create_throttled_link(mbit):
    """Yields the command prefix that runs a process in a namespace throttled to `mbit` Mbit/s."""
    name = f"shardplan-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        queue = f"qdisc add dev lo root tbf rate {mbit}mbit burst 256kb latency 400ms"
        subprocess.run(["tc", "-n", name, *queue.split()], check=True)
        yield ["ip", "netns", "exec", name]
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def measure_slower_host(mbit):
    with create_throttled_link(mbit) as prefix:
        commands = ([*prefix, sys.executable, __file__, "host", i, str(mbit)] for i in "01")
        hosts = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        outputs = [process.communicate()[0] for process in hosts]
    if any(process.returncode for process in hosts):
        sys.exit("a host failed")
    first, second = (json.loads(text.splitlines()[-1]) for text in outputs)
    return {name: max(first[name], second[name]) for name in first}


if __name__ == "__main__":
    if sys.argv[1:2] == ["host"]:
        run_host(*map(int, sys.argv[2:]))
    else:
        columns = {
            rate: measure_slower_host(int(rate)) for rate in sys.argv[1:] or ("400", "10000")
        }
        print("| Seconds |", *(f"{rate} Mbit/s |" for rate in columns))
        print("|---" + "|--:" * len(columns) + "|")
        for name in next(iter(columns.values())):
            print(f"| {name} |", *(f"{column[name]:.2f} |" for column in columns.values()))
