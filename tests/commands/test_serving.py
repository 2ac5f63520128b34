"""`--mode serve`, `--lora` and `--weights`, on a small built-in model."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster

import shardplan
from shardplan.cli import main
from shardplan.executor.measure.verify import compare_with_one_device
from shardplan.models.load import load_model
from shardplan.models.serving import build_server

TINY = {"layers": 1, "seq": 16, "batch": 8}
MODEL_ARGUMENTS = ["gpt2-tiny", *(f"--{key}={n}" for key, n in TINY.items())]


def run_command(capsys, *argv, status=0):
    assert main([*map(str, argv), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_a_server_has_one_layout_and_matches_one_device(capsys, tmp_path):
    (cluster := tmp_path / "slow.json").write_text(json.dumps(make_slow_cluster(4)))
    data = run_command(
        capsys, "run", *MODEL_ARGUMENTS, "--mode=serve", "--prompt=6", "--cluster", cluster
    )
    prefill, decode = (
        {x["name"]: x["layout"] for x in data[name]["arguments"] if "params" in x["name"]}
        for name in ("prefill", "decode")
    )
    assert data["matches"] and prefill == decode
    assert any("x" in layout for layout in decode.values())
    assert data["time_to_first_token_seconds"] > 0 and data["time_per_token_seconds"] > 0


def test_the_largest_batch_fits_and_a_much_larger_one_does_not(capsys):
    argv = "plan gpt2 --layers 1 --mode serve --cluster h100:1 --memory-limit 1GB".split()
    largest_batch = run_command(capsys, *argv, "--batch", 4)["largest_batch"]
    assert run_command(capsys, *argv, "--batch", largest_batch)["fits"]
    assert (
        "fits" in run_command(capsys, *argv, "--batch", largest_batch * 5 // 4, status=1)["error"]
    )


def test_recipe_rejects_fp8_weights_on_a_device_without_fp8(capsys):
    options = "--mode decode --weights fp8 --cluster a100:8 --recipe dp=8".split()
    assert (
        "has no fp8"
        in run_command(capsys, "simulate", *MODEL_ARGUMENTS, *options, status=2)["error"]
    )


def test_prefill_fills_only_its_own_row_of_the_cache():
    prefill = build_server(load_model("gpt2-tiny", mode="decode", **TINY), 6).prefill
    _, before, _, row = args = prefill.make_args()
    after, _ = jax.jit(prefill.function.fn)(*args)
    changed = (after["layers"][0]["key"] != before["layers"][0]["key"]).any((2, 3))
    assert changed[row, :6].all() and not np.delete(changed, row, 0).any()


@pytest.mark.parametrize("format, tolerance", [("int8", 0.05), ("fp8", 0.15)])
def test_quantized_weights_give_nearly_the_same_logits(format, tolerance):
    plain, quantized = (
        load_model("gpt2-tiny", mode="prefill", weights=w, **TINY) for w in (None, format)
    )
    assert sum(x.dtype.itemsize == 1 for x in jax.tree.leaves(quantized.args[0])) >= 4
    expected, actual = (jax.jit(x.function.fn)(*x.make_args())[1] for x in (plain, quantized))
    assert 0 < jnp.linalg.norm(actual - expected) < tolerance * jnp.linalg.norm(expected)


def test_adapters_of_zero_leave_the_loss_as_it_was():
    plain, tuned = (load_model("gpt2-tiny", lora=rank, **TINY) for rank in (None, 2))
    adapters, adam, base, batch = tuned.make_args()
    zeros = jax.tree.map(np.zeros_like, adapters)
    loss = jax.jit(tuned.function.fn)(zeros, adam, base, batch)[2]
    assert_same(loss, jax.jit(plain.training.loss)(base, batch))
    assert plain.model_flops / 2 < tuned.model_flops < plain.model_flops * 0.8


def test_fine_tuning_on_a_quantized_base_is_split_and_matches_one_device():
    model = load_model("gpt2-tiny", lora=2, weights="int8", **TINY)
    plan = shardplan.plan(model.function.fn, *model.args, cluster=make_slow_cluster(4))
    assert compute_work_fraction(plan) < 0.3
    assert compare_with_one_device(plan, jax.tree.leaves(model.make_args())).matches


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--weights fp8", "add --lora RANK"),
        ("--lora 2 --mode decode", "--lora is for training"),
        ("--lora 9999", "has a rank above"),
        ("--prompt 4", "--prompt is for --mode serve"),
        ("--mode serve --prompt 16", "no slot for output"),
        ("--mode serve --stages 2", "--stages is for one step"),
        ("--mode decode --weights fp8 --cluster a100:8", "no fp8 matmuls"),
    ],
)
def test_conflicting_options_are_named(capsys, argv, message):
    assert (
        message in run_command(capsys, "plan", *MODEL_ARGUMENTS, *argv.split(), status=2)["error"]
    )
