"""The command line: its output, its JSON and its exit status."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

from shardplan.cli import main

CLI = ROOT / "cli.py"
MATMUL = "op MatMul --shape 64x32 32x16 --devices 8"
MODEL = """
import jax, jax.numpy as jnp
print("loading")

def build():
    x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    return lambda params, x: jnp.tanh(x @ params["[bold]w"]).sum(), ({"[bold]w": x}, x)

def broken():
    return lambda x: x @ x, (jnp.ones((2, 3)),)

def undefined():
    return lambda x: jnp.log(-abs(x)), (jax.ShapeDtypeStruct((8,), "float32"),)

def adam():
    import optax
    w = jax.ShapeDtypeStruct((8, 8), "float32")
    state = jax.eval_shape(optax.adam(1).init, w)
    return lambda g, s: optax.adam(1).update(g, s)[0].sum(), (w, state)

def lonely():
    return build
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    Path("model.py").write_text(MODEL)
    device = {"flops": 989, "memory": 8e10, "memory_bandwidth": 3e12}
    Path("slow.json").write_text(json.dumps({"device": device, "levels": []}))
    Path("typo.py").write_text("def build(:\n")

    def run_command(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_command


def test_op_prints_the_slice_of_each_rank(cli):
    status, out, _ = cli(f"{MATMUL} --strategy [[2,2],[2,1]]")
    assert status == 0
    assert "all-reduce of 2.05 kB in {0,2} {1,3} {4,6} {5,7}" in out
    assert "│ 32:64 │ 4,5  │ 6,7   │" in out


def test_op_json_has_the_inferred_fields_and_device_shapes(cli):
    info = json.loads(cli(f"{MATMUL} --strategy [[2,2],[2,1]] --format TPU_8x128 --json")[1])
    assert (info["dev_matrix"], info["loss_divisor"]) == ([2, 2, 1, 2], 4)
    assert info["input_tensor_maps"] == [[3, 2], [2, 1]]
    assert info["output_device_shapes"] == [[4, 1, 8, 128]]


def test_op_lists_strategies_and_names(cli):
    listed = json.loads(cli("op Softmax --shape 6x4 --devices 4 --attr axis=0 --json")[1])
    assert [entry["strategy"] for entry in listed["strategies"]][:2] == [[[2, 2]], [[2, 1]]]
    assert "LayerNorm" in cli("op --list")[1]


def test_op_in_a_checkout_does_not_import_jax(tmp_path):
    command = [sys.executable, "-X", "importtime", CLI, *MATMUL.split(), "--json"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout)["strategies"]
    assert "jaxlib" not in process.stderr and "ml_dtypes" not in process.stderr


def test_plan_folds_layers_and_names_source_lines(cli):
    status, out, _ = cli("plan gpt2-tiny --layers 3 --devices 4 --all")
    assert status == 0
    for part in ("data parallel", "per device", "['layers'][0..2]", "transformer.py:"):
        assert part in out


def test_json_is_alone_on_stdout_and_names_stay_text(cli):
    summary = json.loads(cli("plan model.py:build --cluster cpu:8 --json")[1])
    assert {
        "step_seconds",
        "wire_bytes",
        "peak_bytes",
        "search_seconds",
        "gap",
        "fallbacks",
    } <= summary.keys()
    assert "params['[bold]w']" in cli("plan model.py:build --cluster cpu:8")[1]


def test_run_emulates_devices_by_itself_and_says_so():
    command = [
        sys.executable,
        CLI,
        *"run gpt2-tiny --layers 1 --devices 12 --steps 2 --json".split(),
    ]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["matches"] and result["emulated"] and result["collectives"] > 0


def test_seeded_optimizer_state_is_usable(cli):
    assert json.loads(cli("run model.py:adam --devices 2 --json")[1])["matches"]


def test_solve_writes_its_choices(cli):
    nodes = {"intervals": [[0, 2], [1, 3]], "costs": [[1, 5], [2, 4]], "usages": [[9, 1], [9, 1]]}
    edges = {"nodes": [[0, 1]], "costs": [[0, 1, 9, 9]]}
    Path("p.json").write_text(
        json.dumps({"problem": {"nodes": nodes, "edges": edges, "usage_limit": 10}})
    )
    result = json.loads(cli("solve p.json --time-limit 9999 --out s.json --json")[1])
    assert (result["cost"], result["lower_bound"]) == (6, 6)
    assert json.loads(Path("s.json").read_text()) == [0, 1]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (
            f"{MATMUL} --strategy [[3,1],[1,1]]",
            2,
            "size 64, which 3 does not divide; [[2, 1], [1, 1]]",
        ),
        (f"{MATMUL} --strategy [[2,", 2, "is not a strategy"),
        ("op Matmull --shape 2x2 --devices 2", 2, "did you mean 'MatMul'"),
        ("op MatMul --shape 2xx2 --devices 2", 2, "is not a shape"),
        ("op MatMul", 2, "device count"),
        ("plan gpt3", 2, "did you mean 'gpt2'"),
        ("plan gpt2 --devices 0", 2, "'0' is not a positive integer"),
        ("plan gpt2 --devices -8", 2, "'-8' is not a positive integer"),
        ("plan gpt2 --devices 99999999", 2, "from 1 to 1048576"),
        ("plan gpt2 --cluster h100:0", 2, "is 0; give an integer"),
        ("plan gpt2 --cluster h100", 2, "as in h100:8"),
        ("plan gpt2 --cluster h1000:8", 2, "did you mean 'h100'"),
        ("plan gpt2 --cluster absent.json", 2, "cannot read absent.json"),
        ("plan gpt2 --clutser h100:8", 2, "did you mean --cluster"),
        ("plan gpt2 --memory-limit 16XB", 2, "'16XB'"),
        ("plan gpt2 --out absent/plan.json", 2, "cannot write absent/plan.json"),
        ("plan model.py", 2, "as in model.py:build"),
        ("plan absent.py:build", 2, "there is no file absent.py"),
        ("plan model.py:biuld", 2, "did you mean 'build'"),
        ("plan model.py:lonely", 2, "must return (fn, args)"),
        ("plan model.py:broken", 2, "model.py:10: TypeError"),
        ("run model.py:undefined --devices 2", 2, "all NaN on one device too"),
        ("plan slow.json", 2, "add --cluster slow.json"),
        ("plan gpt2 --cluster slow.json", 2, "as in 989 TFLOP/s"),
        ("plan typo.py:build", 2, "typo.py:1:"),
        ("plan model.py:build --cluster cpu:2 --memory-limit 1MB", 1, "no plan fits in 1 MB"),
        ("run gpt2-tiny --devices 5000", 2, "the limit is 1024"),
        ("solve model.py", 2, "model.py"),
    ],
)
def test_invalid_input_gives_a_message_and_an_exit_status(cli, command, status, message):
    actual_status, out, err = cli(command)
    assert (actual_status, out) == (status, "")
    assert message in err
    assert "Traceback" not in err
