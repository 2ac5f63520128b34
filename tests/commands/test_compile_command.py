"""`shardplan compile`. `make test-compile` runs these tests with XLA's GPU compiler."""

import json
import re

import jax
import pytest
from conftest import HAS_GPU_COMPILER

import shardplan
from shardplan.cli import main
from shardplan.commands import compile as command
from shardplan.executor.memory_limit import get_compiled_peak
from shardplan.jax_compat.xla import estimate_cudnn_workspace

LLAMA = ["llama3-8b", "--layers", "2", "--seq", "1024", "--batch", "4", "--cluster", "h100:2"]
TINY = ["gpt2-tiny", "--layers", "1", "--cluster", "h100:2"]


def run_compile(capsys, *options):
    status = main(["compile", *options, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_compiled_and_predicted_memory_are_both_reported(capsys, monkeypatch, tmp_path):
    if not HAS_GPU_COMPILER:
        monkeypatch.setattr(command, "compile_only_devices", lambda *_: jax.devices()[:2])
    plan, text = tmp_path / "plan.json", tmp_path / "step.hlo"
    status, data = run_compile(capsys, *TINY, "--out", str(plan), "--hlo", str(text))
    assert (status, data["fits"]) == (0, True)
    assert data["predicted_peak_bytes"] == shardplan.load_plan(plan).peak_bytes
    parts = sum(data[f"{part}_bytes"] for part in ("argument", "result", "temporary"))
    assert data["peak_bytes"] == parts > 0 and "HloModule" in text.read_text()
    status, data = run_compile(capsys, *TINY, "--memory-limit", "1MB")
    assert (status, data["fits"]) == (1, False)
    assert data["peak_bytes"] > 1e6 and "no plan fits in 1 MB" in data["error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "as in --cluster h100:64"),
        (["--cluster", "tpu-v5e:8"], "cannot tell which NVIDIA GPU"),
        (["--cluster", "h100:8", "--gpu", "h10"], "did you mean 'h100'"),
        *[(["--cluster", "h100:8"], "pip install '.[compile]'")] * (not HAS_GPU_COMPILER),
    ],
)
def test_invalid_input_is_named_in_the_error(capsys, options, message):
    status, data = run_compile(capsys, "gpt2-tiny", *options)
    assert status == 2 and message in data["error"]


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("memory_limit", ["60GB", "2.5GB"])
def test_xla_prefetches_only_the_weight_that_the_plan_does(memory_limit):
    def apply_layers(weights, x):
        for w in weights:
            x = shardplan.shard(jax.numpy.tanh(x @ shardplan.shard(w, (1, 1))), (16, 1))
        return x

    devices = shardplan.compile_only_devices("h100:16")
    rows = jax.NamedSharding(jax.sharding.Mesh(devices, "d"), jax.P("d"))
    x = jax.ShapeDtypeStruct((16384, 16384), "bfloat16")
    step = shardplan.parallelize(
        apply_layers, "h100:16", memory_limit, devices=devices, in_shardings=rows
    )
    compiled = step.lower([x] * 24, x).compile()
    # One gathered weight is in use and the next is in flight. All 24 would take 13 GB.
    assert compiled.memory_analysis().temp_size_in_bytes // (x.size * x.dtype.itemsize) == 2
    assert get_compiled_peak(compiled) == pytest.approx(step.plan([x] * 24, x).peak_bytes, rel=0.05)


def test_compiler_error_is_reported_without_a_traceback(capsys, monkeypatch):
    def raise_compiler_error(*_):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no kernel\n  stack frame")

    monkeypatch.setattr(command, "compile_only_devices", lambda *_: jax.devices()[:2])
    monkeypatch.setattr(jax.stages.Lowered, "compile", raise_compiler_error)
    status, data = run_compile(capsys, *TINY)
    assert status == 2 and "for h100:2 without a GPU: UNIMPLEMENTED: no kernel. " in data["error"]


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("stage_count", [1, 2])
def test_compiled_step_calls_cudnn_and_cublas(capsys, tmp_path, stage_count):
    """A fallback to other kernels would report the memory of a different program."""
    hlo_path = tmp_path / "step.hlo"
    status, data = run_compile(capsys, *LLAMA, "--stages", str(stage_count), "--hlo", str(hlo_path))
    assert (status, data["fits"]) == (0, True)
    targets = set(re.findall(r'custom_call_target="(.*?)"', hlo_path.read_text()))
    assert targets >= {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward", "__cublas$lt$matmul"}
    assert data["peak_bytes"] == pytest.approx(data["predicted_peak_bytes"], rel=0.1)
    assert data["cudnn_workspace_bytes"] > 0


@pytest.mark.gpu_compiler
def test_serving_compiles(capsys):
    status, data = run_compile(capsys, *LLAMA, "--mode", "serve")
    assert (status, data["fits"]) == (0, True)
    assert data["peak_bytes"] == pytest.approx(data["predicted_peak_bytes"], rel=0.1)


@pytest.mark.gpu_compiler
def test_cudnn_workspace_is_one_shard_of_the_query_gradient_in_float32():
    def compute_loss(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, is_causal=True).sum()

    devices = shardplan.compile_only_devices("h100:2")
    by_batch = jax.NamedSharding(jax.sharding.Mesh(devices, "d"), jax.P("d"))
    query = jax.ShapeDtypeStruct((4, 2048, 8, 128), "bfloat16")
    key = jax.ShapeDtypeStruct((4, 2048, 2, 128), "bfloat16")
    for function, expected_bytes in (compute_loss, 0), (jax.grad(compute_loss), query.size * 2):
        step = shardplan.parallelize(function, "h100:2", devices=devices, in_shardings=by_batch)
        compiled = step.lower(query, key, key).compile()
        assert "__cudnn$fmhaSoftmax" in compiled.as_text()
        assert estimate_cudnn_workspace(compiled) == expected_bytes
