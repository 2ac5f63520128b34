"""A training job from planning to resumption, on CPU devices that emulate a cluster.

It plans without devices and saves the plan. Two processes of four devices then initialize sharded
state, train and write a checkpoint. Two devices resume from it. Losses must match one device's.

pip install ".[checkpoints]" optax
python examples/whole_job.py
"""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import shardplan

BATCH, FEATURES, WIDTH, STEPS, TIMEOUT_SECONDS = 256, 64, 512, 3, 120
OPTIMIZER = optax.adam(1e-3)


def describe_cluster(*sizes):
    """Describes slow devices, so that sharding speeds up even this small model."""
    levels = [{"size": size, "bandwidth": 1e10, "latency": 1e-6} for size in sizes]
    return {"device": {"flops": 1e9, "memory": 1e9, "memory_bandwidth": 1e9}, "levels": levels}


def init_state(key):
    shapes = {"in": (FEATURES, WIDTH), "hidden": (WIDTH, WIDTH), "out": (WIDTH, FEATURES)}
    keys = dict(zip(shapes, jax.random.split(key, len(shapes))))
    params = {name: jax.random.normal(keys[name], n) / n[0] ** 0.5 for name, n in shapes.items()}
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


def train_step(state, batch):
    def compute_loss(params):
        hidden = jnp.tanh(jnp.tanh(batch["x"] @ params["in"]) @ params["hidden"])
        return jnp.square(hidden @ params["out"] - batch["y"]).mean()

    loss, grads = jax.value_and_grad(compute_loss)(state["params"])
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, loss


def load_batch(step_index, rows):
    """A stub data loader, which reads only the requested `rows`."""
    x = np.stack([np.random.default_rng([step_index, row]).normal(size=FEATURES) for row in rows])
    return {"x": x.astype("float32"), "y": np.sin(x[:, ::-1]).astype("float32")}


def get_abstract_args():
    batch = jax.ShapeDtypeStruct((BATCH, FEATURES), "float32")
    return jax.eval_shape(lambda: init_state(jax.random.key(0))), {"x": batch, "y": batch}


def run_steps(step, state, batch_like, step_indices):
    rows, losses = shardplan.local_rows(batch_like), []
    for step_index in step_indices:
        state, loss = step(state, shardplan.global_batch(load_batch(step_index, rows), batch_like))
        losses.append(float(loss))
    return state, losses


def run_host(directory, address, process):
    """The program that each host of a real cluster would run."""
    shardplan.emulate_devices(4)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    step = shardplan.parallelize(train_step, plan=directory / "plan.json", donate_argnums=0)
    state_like, batch_like = step.plan(*get_abstract_args()).abstract_args
    state = shardplan.initialize(init_state, jax.random.key(0), like=state_like)
    state, losses = run_steps(step, state, batch_like, range(STEPS))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", state)
    (directory / f"losses{process}.json").write_text(json.dumps(losses))


def train_on_two_hosts(directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, __file__, directory, address, i]) for i in "01"]
    try:
        if any(process.wait(TIMEOUT_SECONDS) for process in hosts):
            sys.exit("A host failed.")
    finally:
        for process in hosts:
            process.kill()
    return json.loads((directory / "losses0.json").read_text())


def resume_on_two_devices(directory):
    step = shardplan.parallelize(train_step, describe_cluster(2), donate_argnums=0)
    state_like, batch_like = step.plan(*get_abstract_args()).abstract_args
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(directory / "checkpoint", state_like)
    return run_steps(step, state, batch_like, range(STEPS, 2 * STEPS))[1]


def train_on_one_device():
    state, step, losses = jax.jit(init_state)(jax.random.key(0)), jax.jit(train_step), []
    for step_index in range(2 * STEPS):
        state, loss = step(state, load_batch(step_index, range(BATCH)))
        losses.append(float(loss))
    return losses


def main(directory):
    shardplan.emulate_devices(2)
    plan = shardplan.plan(
        train_step, *get_abstract_args(), cluster=describe_cluster(2, 4), donate_argnums=0
    )
    plan.save(directory / "plan.json")
    print(f"{plan}, with the weights as {plan.in_specs[0]['params']}")
    actual = train_on_two_hosts(directory) + resume_on_two_devices(directory)
    expected = train_on_one_device()
    print("step  one device  shardplan")
    for i, (expected_loss, actual_loss) in enumerate(zip(expected, actual, strict=True)):
        phase = "2 processes x 4 devices" if i < STEPS else "resumed on 2 devices"
        print(f"{i + 1:4}  {expected_loss:10.6f}  {actual_loss:9.6f}  {phase}")
    if not np.allclose(actual, expected, rtol=1e-4):
        sys.exit("The losses differ.")
    print("The losses match.")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    if len(sys.argv) > 1:
        run_host(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
