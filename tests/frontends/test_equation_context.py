"""An op's context (config flags, name scopes, XLA metadata) reaches the compiled program."""

import os
import re
import subprocess
import sys

import jax
from harness import check_parallelized, make_slow_cluster, sample_normal
from jax.experimental.xla_metadata import set_xla_metadata

import shardplan

X, W = sample_normal(16, 32), sample_normal(32, 32) / 6


def test_random_bits_match_under_either_threefry_setting():
    def run_program(key, x):
        with jax.threefry_partitionable(False):
            old = jax.random.bits(key, x.shape), jax.random.key_data(jax.random.split(key, 8))
        return old, jax.random.bits(key, x.shape), x @ W

    check_parallelized(run_program, jax.random.key(0), X, max_fraction=0.6)


def test_64_bit_types_inside_a_block_are_kept():
    def run_program(x):
        with jax.enable_x64():
            wide = x.astype("float64")
            return ((wide * 1e-12 + 1).sum(0) - len(x)).astype("float32") @ W

    check_parallelized(run_program, X, tolerance=1e-2)


def apply_layers(w, x):
    for i in range(3):
        with jax.named_scope(f"layer{i}"), set_xla_metadata(depth=i):
            x = jax.nn.silu(x @ w)
    return x.sum()


def test_scopes_and_metadata_reach_the_program_while_layers_share_their_ops():
    step = shardplan.parallelize(jax.grad(apply_layers), cluster=make_slow_cluster(8))
    lowered = step.lower(W, X)
    assert set(re.findall(r'depth = "(\d)"', lowered.as_text())) == {"0", "1", "2"}
    names = " ".join(re.findall(r'op_name="(.*?)"', lowered.compile().as_text()))
    for name in "/jvp(layer0)/dot_general", "/transpose(jvp(layer2))/dot", "layer1)/jit(silu)/":
        assert name in names
    kernels = shardplan.plan(
        apply_layers, W, X, cluster=make_slow_cluster(8)
    ).schedule.iter_kernels()
    assert len({k.node.op for k, _ in kernels if k.node.op.is_matmul}) == 1


def test_source_lines_skip_libraries_that_are_installed_anywhere(tmp_path):
    for directory in "library", "library-1.0.dist-info":
        (tmp_path / "elsewhere" / directory).mkdir(parents=True)
    (tmp_path / "elsewhere/library/__init__.py").write_text("def square(x):\n    return x @ x\n")
    (tmp_path / "model.py").write_text(
        "import sysconfig; sysconfig.get_path = lambda *_, **__: '/nowhere'\n"
        "import jax, library; from shardplan.frontends import signature, tracing\n"
        "f = signature.Function(lambda x: library.square(x))\n"
        "traced = tracing.trace_function(f, f.split_call([jax.numpy.eye(2)], {})[0])\n"
        "print(traced.graph.body.ops[0].source)\n"
    )
    path = os.pathsep.join([str(tmp_path / "elsewhere"), os.environ.get("PYTHONPATH", "")])
    command, env = [sys.executable, tmp_path / "model.py"], os.environ | {"PYTHONPATH": path}
    assert subprocess.check_output(command, env=env, text=True).strip() == "model.py:3"
