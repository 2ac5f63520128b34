"""Ctrl-C is never swallowed."""

import signal
import subprocess
import sys
import time

import jax.numpy as jnp
import pytest
from paths import ROOT

import shardplan

MODEL = """
import signal

class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def factory():
    Finalizer()
    return abs, (1.0,)
"""


@pytest.fixture(autouse=True)
def default_handler():
    """A background test run starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_a_command_exits_when_interrupted_in_a_finalizer(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    command = [sys.executable, ROOT / "cli.py", "plan", "model.py:factory"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


@pytest.mark.parametrize("call", [shardplan.plan, lambda f, x: shardplan.parallelize(f)(x)])
def test_an_interrupt_dropped_while_tracing_is_raised_again(call):
    scope = {}
    exec(MODEL, scope)

    def trace_slowly(x):
        scope["factory"]()
        for _ in range(1000):
            time.sleep(0.01)
        return x

    with pytest.raises(KeyboardInterrupt):
        call(trace_slowly, jnp.ones(2))
