"""`shardplan simulate`: metrics, recipe comparison, output files and sweeps."""

import json

import pytest
from harness import make_slow_cluster

from shardplan.cli import main
from shardplan.cluster import load_cluster
from shardplan.frontends.tracing import trace_function
from shardplan.models.load import load_model
from shardplan.planner.recipes.recipes import DATA_PARALLEL, RecipePlanner
from shardplan.report.comparison import compare_recipes
from shardplan.report.metrics import Workload, compute_metrics, simulate_workload

LLAMA = ["llama3-8b", "--layers", "1", "--batch", "4", "--seq", "512"]


def run_simulate(capsys, *argv, status=0):
    assert main(["simulate", *map(str, argv), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_metrics_agree_with_each_other_and_with_the_trace(capsys, tmp_path):
    trace_file = tmp_path / "trace.json"
    data = run_simulate(
        capsys, *LLAMA, "--cluster", "h100:2", "--memory-limit", "16GB", "--trace", trace_file
    )
    step, model = data["step_seconds"], load_model("llama3-8b", layers=1, batch=4, seq=512)
    assert step == pytest.approx(data["compute_seconds"] + data["exposed_comm_seconds"])
    assert data["tokens_per_second"] == pytest.approx(4 * 512 / step)
    peak = load_cluster("h100:2").device.get_peak_flops("bfloat16")
    assert data["mfu"] == pytest.approx(model.model_flops / (2 * peak * step))
    assert sum(data["memory_by_kind"].values()) == data["peak_bytes"] <= 16e9
    assert {"weights", "optimizer state"} <= data["memory_by_kind"].keys()

    recipes = {row["name"]: row for row in data["recipes"]}
    assert "of optimizer state" in recipes["data parallel"]["verdict"]
    assert not recipes["data parallel"]["fits"] and recipes["FSDP"]["fits"]
    assert recipes["FSDP"]["step_seconds"] > step and "slower" in recipes["FSDP"]["verdict"]
    assert {"ZeRO-1", "tensor parallel 2", "tensor and sequence parallel 2"} <= recipes.keys()

    events = [e for e in json.loads(trace_file.read_text())["traceEvents"] if e["ph"] == "X"]
    assert max(e["ts"] + e["dur"] for e in events) == pytest.approx(step * 1e6, rel=1e-3)


def test_a_recipe_faster_than_the_plan_is_reported():
    model = load_model("llama3-8b", layers=1, batch=4, seq=512)
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    slow_plan = RecipePlanner(traced, model.roles).plan_recipe(
        DATA_PARALLEL, load_cluster("h100:2"), 8e10
    )
    workload = Workload(model.roles)
    metrics = compute_metrics(slow_plan, simulate_workload(slow_plan, workload), workload)
    rows = {
        row["name"]: row for row in compare_recipes(slow_plan, metrics, workload, lambda _: None)
    }
    assert rows["data parallel"]["verdict"] == "as fast as the plan"
    assert rows["tensor parallel 2"]["beats_plan"]
    assert "BEATS the plan" in rows["tensor parallel 2"]["verdict"]


def test_a_sweep_reports_on_the_fewest_devices_that_fit(capsys):
    argv = [*LLAMA, "--mode", "decode", "--cluster", "h100", "--memory-limit", "2GB"]
    data = run_simulate(capsys, *argv, "--sweep", "4,1,2")
    fits = [(row["devices"], row["fits"]) for row in data["sweep"]]
    assert fits == [(1, False), (2, True), (4, True)]
    assert data["devices"] == 2
    assert "no plan fits" in run_simulate(capsys, *argv, "--sweep", "1", status=1)["error"]
    assert (
        "leave out" in run_simulate(capsys, *argv, "--sweep", "2", "--plan", "p", status=2)["error"]
    )


@pytest.mark.parametrize("preset", ["TPU_v5e", "tpu v5e:8"])
def test_a_sweep_takes_every_spelling_of_a_preset(capsys, tmp_path, preset):
    (tmp_path / "model.py").write_text(
        "import numpy as np\ndef make():\n    return lambda x: x @ x, (np.ones((16, 16)),)\n"
    )
    data = run_simulate(capsys, tmp_path / "model.py:make", "--cluster", preset, "--sweep", "2")
    assert data["cluster"] == "tpu-v5e:2"


def test_a_sweep_grows_a_cluster_file_at_its_outermost_level(capsys, tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(make_slow_cluster(1, 2)))
    (tmp_path / "model.py").write_text(
        "import numpy as np\ndef make():\n    return lambda x: x @ x, (np.ones((16, 16)),)\n"
    )
    argv = [tmp_path / "model.py:make", "--cluster", tmp_path / "cluster.json", "--sweep"]
    assert main(["simulate", *map(str, argv), "2,4"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "device counts that fits is 2" in text and "cannot apply" in text
    assert "units of 2 devices" in run_simulate(capsys, *argv, "3", status=2)["error"]


@pytest.mark.parametrize("argv", ["simulate --trace", "simulate --html", "plan --html"])
def test_an_output_path_is_checked_before_the_model_loads(capsys, tmp_path, argv):
    assert main([*argv.split(), str(tmp_path / "missing/out"), "no-such-model"]) == 2
    assert "cannot write" in capsys.readouterr().err


def test_an_explicit_recipe_is_simulated_unchanged(capsys):
    argv = "gpt2 --layers 8 --batch 16 --seq 128 --cluster h100:16 --recompute none".split()
    data = run_simulate(capsys, *argv, "--recipe", "tp=2,cp=2,pp=2,dp=2,chunks=2,microbatch=2")
    assert (data["stages"], data["microbatches"], data["pipeline"]["chunks"]) == (2, 4, 2)
    assert all(part in data["notation"] for part in ("PP 2", "CP 2", "TP 2"))
    assert not data["recipes"]


@pytest.mark.parametrize(
    "recipe, message",
    [
        ("tp=2", "= 2 devices, but the cluster has 8; set dp=4"),
        ("dp=8", "8 rows do not divide the batch of 4"),
        ("tp=8,chunks=2", "no pipeline"),
        ("tp=8,tp=1", "gives tp twice"),
        ("tensor=8", "recipe key"),
        ("tp=0", "give a whole number"),
    ],
)
def test_an_invalid_recipe_is_refused(capsys, recipe, message):
    argv = *LLAMA, "--cluster", "h100:8", "--recipe", recipe
    assert message in run_simulate(capsys, *argv, status=2)["error"]
