"""Starts a `jax.distributed` job of CPU processes whose sockets are all on loopback."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jaxlib import _jax

LOOPBACK = "127.0.0.1"


def find_free_address():
    with socket.create_server((LOOPBACK, 0)) as server:
        return f"{LOOPBACK}:{server.getsockname()[1]}"


def run_job(script_name, process_count, output_directory, timeout=240):
    """Every process must exit with code 0. Returns the report that each one wrote."""
    address = find_free_address()
    command = [sys.executable, Path(__file__).with_name(script_name), address, output_directory]
    indices = range(process_count)
    processes = [subprocess.Popen([*command, str(process_count), str(i)]) for i in indices]
    try:
        exit_codes = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert exit_codes == [0] * process_count, exit_codes
    return [json.loads((output_directory / f"report{i}.json").read_text()) for i in indices]


def join_job(device_count, uses_transfer_server=False):
    """Called by a script of `run_job` before it uses any device. Returns the output directory."""
    address, output_directory, process_count, index = sys.argv[1:]
    # After an uncaught exception, JAX's exit handler would wait five minutes for the others.
    sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    if uses_transfer_server:
        # JAX publishes this address as it is given, so its port cannot be 0.
        jax.config.update("jax_cross_host_transfer_socket_address", find_free_address())
        jax.config.update("jax_cross_host_transport_addresses", f"{LOOPBACK}:0")
    # JAX has no option for Gloo's address, which defaults to that of the machine's host name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=LOOPBACK
    )
    jax.distributed.initialize(
        address,
        int(process_count),
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    return Path(output_directory)


def write_report(output_directory, report):
    (output_directory / f"report{jax.process_index()}.json").write_text(json.dumps(report))


def compute_local_error(arrays, expected):
    """The largest absolute error in this process's shards."""
    pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(expected), strict=True)
    return max(
        float(abs(np.asarray(shard.data) - np.asarray(y)[shard.index]).max())
        for x, y in pairs
        for shard in x.addressable_shards
    )
