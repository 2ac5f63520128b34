"""Plan reports: the parallelism notation, the bottleneck, and tables at 80 columns."""

import io
import json

import jax
import jax.numpy as jnp
import pytest
from rich.console import Console

import shardplan
from shardplan.cli import main
from shardplan.cluster import load_cluster
from shardplan.frontends.tracing import trace_function
from shardplan.models.load import load_model
from shardplan.planner.recipes.recipes import DATA_PARALLEL, FSDP, ZERO_1, RecipePlanner
from shardplan.report.plan_summary import summarize_plan
from shardplan.report.terminal import render_table

MODEL = """
import jax, jax.numpy as jnp

def step(x, state):
    weights, momenta = state
    grads = jax.grad(lambda w: (jnp.tanh(x @ w[0]) @ w[1]).var())(weights)
    momenta = [0.9 * m + g for m, g in zip(momenta, grads)]
    return [w - 0.1 * m for w, m in zip(weights, momenta)], momenta

def build():
    weights = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(512, 2048), (2048, 512)]]
    return step, (jax.ShapeDtypeStruct((4096, 512), "float32"), (weights, weights))
"""


def summarize_recipe(recipe, cluster, **options):
    model = load_model("llama3-8b", **{"layers": 1, "batch": 16, "seq": 512} | options)
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    return summarize_plan(RecipePlanner(traced, model.roles).plan_recipe(recipe, cluster, 8e10))


@pytest.mark.parametrize(
    "recipe, notation",
    [
        (DATA_PARALLEL, "DP 16"),
        (ZERO_1, "ZeRO-1 16"),
        (FSDP.add_tensor_parallelism(2), "FSDP 8 x TP 2"),
    ],
)
def test_a_recipe_is_reported_in_its_own_notation(recipe, notation):
    summary = summarize_recipe(recipe, load_cluster("h100:16"))
    assert summary["notation"] == notation
    assert sum(summary["bottleneck"]["seconds"].values()) == pytest.approx(summary["step_seconds"])


def test_the_advised_change_saves_at_most_the_reported_bound():
    slow, faster = (
        summarize_recipe(FSDP, load_cluster(f"h100:16,network={n}Gb/s")) for n in (5, 10)
    )
    bottleneck = slow["bottleneck"]
    assert next(iter(bottleneck["seconds"])) == "waiting for network"
    assert bottleneck["change"] == "twice the bandwidth on network"
    saved = slow["step_seconds"] - faster["step_seconds"]
    assert 0.9 < saved / bottleneck["saves_up_to_seconds"] < 1.01


@pytest.mark.parametrize(
    "rows, limit, change",
    [
        (8192, "matmuls", "matmuls in bfloat16"),
        (1, "memory traffic", "weights in bfloat16"),
    ],
)
def test_one_matmul_is_compute_bound_or_memory_bound(rows, limit, change):
    args = (jax.ShapeDtypeStruct((n, 8192), "float32") for n in (rows, 8192))
    bottleneck = summarize_plan(shardplan.plan(jnp.matmul, *args, cluster="h100:1"))["bottleneck"]
    assert (list(bottleneck["seconds"]), bottleneck["change"]) == ([limit], change)


def test_recipes_apply_to_a_users_function(tmp_path, capsys):
    (tmp_path / "momentum.py").write_text(MODEL)

    def run_simulate(*argv):
        model = f"{tmp_path}/momentum.py:build"
        main(["simulate", model, "--cluster", "h100:4", "--json", *argv])
        return json.loads(capsys.readouterr().out)

    rows = {row["name"]: row for row in run_simulate()["recipes"] if row["applies"]}
    peaks = [rows[name]["memory_by_kind"] for name in ("data parallel", "ZeRO-1", "FSDP")]
    assert peaks[0]["optimizer state"] == 4 * peaks[1]["optimizer state"]
    assert peaks[1]["weights"] == 4 * peaks[2]["weights"]
    assert "ZeRO-1" not in [
        row["name"] for row in run_simulate("--roles", "batch, weights")["recipes"]
    ]
    assert "1 roles were given for 2 arguments" in run_simulate("--roles", "batch")["error"]


def test_a_long_name_wraps_between_its_keys():
    keys = ["state", "['decoder_layers']", "[0..79]", ".self_attention", "['query_projection']"]
    row = ["".join(keys), "f32[128256,4096]", "my_transformer_model.py:1234"]
    console = Console(file=io.StringIO(), width=80, markup=False)
    console.print(render_table("Layouts", ["argument", "type", "source"], [row]))
    text = console.file.getvalue()
    assert row[0] not in text and all(word in text for word in keys + row[1:])
