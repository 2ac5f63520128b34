"""Named ops in Python, graph files, and `run` with real arrays."""

import json
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from harness import assert_same, check_parallelized, make_slow_cluster, sample_normal
from paths import ROOT

import shardplan
from shardplan import ShardplanError, StrategyError, ops
from shardplan._support import documents, files
from shardplan.cli import main
from shardplan.models.load import load_model

SMALL = """\
inputs:
  x: [8, 16]
parameters:
  w: [16, 8]
  gamma: [8]
ops:
  - name: product
    op: MatMul
    inputs: [x, w]
    strategy: [[2, 2], [2, 1]]
  - name: normed
    op: LayerNorm
    inputs: [product, gamma, gamma]
    attrs: {epsilon: 1e-1}
outputs: [normed, product]
"""
ARRAYS = {"x": sample_normal(8, 16), "w": sample_normal(16, 8), "gamma": sample_normal(8)}


def compute_reference(x, w, gamma):
    h = x @ w
    return (h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 0.1) * gamma + gamma


def get_shard_counts(plan, name, side="inputs"):
    """Returns the operands' shard counts for the one kernel whose op name or source is `name`."""
    (kernel,) = [
        kernel
        for kernel, _ in plan.schedule.iter_kernels()
        if name in (kernel.node.op.name, str(kernel.node.source))
    ]
    return [list(buffer.layout.get_shard_counts(plan.matrix)) for buffer in getattr(kernel, side)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command on a graph in a temporary directory. Returns its exit status and JSON."""
    monkeypatch.chdir(tmp_path)

    def run(*options, text=SMALL, name="graph.yaml", command="run"):
        Path(name).write_bytes(text.encode())
        status = main(
            [command, name.replace(".py", ".py:build"), "--cluster", "h100:4", "--json", *options]
        )
        return status, json.loads(capsys.readouterr().out)

    return run


def test_named_op_runs_and_transforms_on_one_device():
    def apply_named_ops(x, w):
        return ops.ReLU(ops.MatMul(x, w, transpose_b=True, strategy=[[2, 1], [4, 1]])).sum()

    def apply_jax_ops(x, w):
        return jax.nn.relu(x @ w.T).sum()

    x, w = sample_normal(8, 16), sample_normal(4, 16)
    assert_same(apply_named_ops(x, w), apply_jax_ops(x, w))
    batched = (
        jax.jit(jax.vmap(jax.grad(fn, (0, 1)), (0, None)))
        for fn in (apply_named_ops, apply_jax_ops)
    )
    assert_same(*(fn(np.stack([x, x + 1]), w) for fn in batched))
    assert ops.Mul(x.astype(jnp.bfloat16), 0.5).dtype == jnp.bfloat16


def test_strategy_holds_in_a_training_step():
    def compute_loss(w, x):
        values, _ = ops.TopK(ops.MatMul(x, w, strategy=[[1, 2], [2, 4]]), k=2)
        return jnp.square(values).sum()

    plan = check_parallelized(
        jax.value_and_grad(compute_loss), sample_normal(16, 32), sample_normal(8, 16)
    )
    assert get_shard_counts(plan, "MatMul") == [[1, 2], [2, 4]]


def test_strategy_may_shard_the_output():
    def apply_one_hot(ids):
        return ops.OneHot(ids, 1.0, 0.0, depth=16, strategy=[[2, 4], [], []])

    assert get_shard_counts(
        check_parallelized(apply_one_hot, np.arange(8) * 2), "OneHot", "outputs"
    ) == [[2, 4]]


def test_strategy_of_a_composition_shards_its_inputs():
    name = "BCEWithLogitsLoss"
    assert name in shardplan.ops_info.COMPOSITIONS
    x = sample_normal(8, 16)
    plan = check_parallelized(lambda x, y: getattr(ops, name)(x, y, strategy=[[2, 4]] * 2), x, x)
    assert [b.layout.get_shard_counts(plan.matrix) for b in plan.schedule.program.arguments] == [
        (2, 4)
    ] * 2
    with pytest.raises(StrategyError, match=f"{name}.* size 8, which 3 does not divide"):
        getattr(ops, name)(x, x, strategy=[[3, 1], [1, 1]])


def test_equal_ops_share_an_op_info():
    def apply_softmaxes(x):
        return ops.Softmax(ops.Softmax(ops.Softmax(x, axis=[0]), axis=[0]), axis=[1])

    first, second, third = (
        e.params["info"] for e in jax.make_jaxpr(apply_softmaxes)(sample_normal(4, 4)).eqns
    )
    assert first is second is not third


def test_bad_calls_name_the_op():
    x = sample_normal(8, 8)
    with pytest.raises(AttributeError, match="did you mean 'MatMul'"):
        ops.Matmull(x, x)
    with pytest.raises(StrategyError, match=r"MatMul .* has 4 shards, but it moves with"):
        ops.MatMul(x, x, strategy=[[1, 2], [4, 1]])
    with pytest.raises(StrategyError, match=r"test_graph_files.py:\d+: Exp .* 8 devices.* the 6"):
        shardplan.plan(lambda x: ops.Exp(x, strategy=[[2, 4]]), x, cluster=make_slow_cluster(6))


@pytest.mark.parametrize("path", sorted((ROOT / "examples/graphs").iterdir()), ids=lambda p: p.name)
def test_shipped_graph_runs_split_under_its_strategies(path):
    model = load_model(str(path))
    plan = check_parallelized(model.function.fn, *model.make_args(), sizes=(8,), tolerance=1e-4)
    pinned = [op for op in documents.read_document(path)["ops"] if "strategy" in op]
    assert len(pinned) >= 2
    for op in pinned:
        assert get_shard_counts(plan, f"op {op['name']!r}") == op["strategy"]


def test_run_takes_and_saves_arrays_and_gradients(run):
    np.savez("in.npz", **ARRAYS)
    status, data = run("--grad", "--inputs", "in.npz", "--outputs", "out.npz")
    assert (status, data["matches"], data["seeded"]) == (0, True, [])
    assert data["collectives"] and data["gradients"]["of"] == "normed"
    x, w, gamma = ARRAYS.values()
    grads = jax.grad(lambda *args: compute_reference(x, *args).sum(), (0, 1))(w, gamma)
    expected = {"normed": compute_reference(x, w, gamma), "product": x @ w}
    assert_same(
        dict(np.load("out.npz")), expected | {"grad/w": grads[0], "grad/gamma": grads[1]}, 1e-4
    )
    assert sorted(os.listdir()) == ["graph.yaml", "in.npz", "out.npz"]


def test_run_says_which_arrays_were_seeded(run):
    np.savez("in.npz", x=ARRAYS["x"])
    assert run("--inputs", "in.npz")[1]["seeded"] == ["gamma", "w"]


def test_run_differentiates_a_python_model_by_its_own_rules(run):
    text = "import jax, numpy\ndef build(): return lambda x: jax.nn.relu(x), (numpy.zeros(8, 'f'),)"
    status, data = run("--grad", "--outputs", "out.npz", text=text, name="model.py")
    assert (status, data["gradients"]["for"]) == (0, ["x"])
    assert not np.load("out.npz")["grad/x"].any()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": sample_normal(8, 8)}, r"'x' is .*\[8,8\], but the model expects .*\[8,16\]"),
        ({"x": np.zeros((8, 16))}, r"astype\('float32'\)"),
        ({"gama": sample_normal(8)}, "did you mean 'gamma'"),
        ({"x": np.array([{}])}, "not an .npz file of plain arrays"),
    ],
)
def test_wrong_arrays_are_refused(run, arrays, message):
    np.savez("in.npz", **arrays)
    status, data = run("--inputs", "in.npz")
    assert status == 2 and re.search(message, data["error"])


@pytest.mark.parametrize("path", ["missing/out.npz", ".", "graph.yaml/out.npz"])
def test_unwritable_output_is_reported_first(run, path):
    status, data = run("--outputs", path, text="not a graph")
    assert status == 2 and data["error"].startswith(f"cannot write {path}")


def test_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "plan", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(ShardplanError, match="No space left"):
        files.write_atomically(tmp_path / "plan", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def _make_reversed_json():
    document = yaml.safe_load(SMALL)  # PyYAML parses 1e-1 as a string.
    return json.dumps(document | {"ops": document["ops"][::-1]}, indent="\t")


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", SMALL),
        ("YML", "\ufeff" + SMALL.replace("\n", "\r\n")),
        ("json", "\ufeff" + _make_reversed_json()),
        (
            "yaml",
            SMALL.replace("[8, 16]", "8x16").replace("[16, 8]", "(16, 8)").replace("[8]", "8"),
        ),
        ("yaml", SMALL.replace("[[2, 2], [2, 1]]", "((2, 2), (2, 1))").replace("[x, w]", "x, w")),
        ("yaml", SMALL.replace("[x, w]", "[x, w]\n    attrs: {transpose_a: no}\n    outputs:")),
        (
            "yaml",
            SMALL.replace("x: [8, 16]", "x: &x {shape: [8, 16]}").replace(
                "w: [16, 8]", "w: {<<: *x, shape: [016, 8]}"
            ),
        ),
    ],
    ids=["clean", "windows", "json", "shapes", "tuples", "flags", "aliases"],
)
def test_equivalent_notations_give_the_same_graph(tmp_path, suffix, text):
    path = tmp_path / f"graph.{suffix}"
    path.write_bytes(text.encode())
    model = load_model(str(path))
    args = [{name: ARRAYS[name] for name in group} for group in model.args]
    assert jax.tree.map(np.shape, args) == jax.tree.map(np.shape, list(model.args))
    assert_same(jax.jit(model.function.fn)(*args)["normed"], compute_reference(**ARRAYS))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("op: MatMul", "op: MatMull", "op 'product': unknown op 'MatMull'; did you mean 'MatMul'"),
        ("[x, w]", "[normed, w]", "'product' -> 'normed' -> 'product' form a cycle"),
        ("[x, w]", "[x, ww]", "op 'product': unknown tensor 'ww'; did you mean 'w'"),
        ("[normed, product]", "[norm]", "outputs: unknown tensor 'norm'"),
        ("name: normed", "name: product", "two ops are named 'product'"),
        ("name: normed", "name: w", "'w' is both a parameter and an output of op 'w'"),
        ("gamma: [8]", "w: [8]", "'w' appears twice, on lines 4 and 5"),
        ("strategy:", "stratgy:", "op 'product': unknown key 'stratgy'; did you mean 'strategy'"),
        ("    op: MatMul\n", "", "op 'product': the key 'op' is missing"),
        ("epsilon", "epsilom", "op 'normed': .* did you mean 'epsilon'"),
        ("[x, w]", "[x, w]\n    attrs: {transpose_a: flase}", "op 'product': .* true or false"),
        ("[x, w]", "[x, w]\n    outputs: [product, b]", "op 'product' names 2 outputs"),
        ("[16, 8]", "[12, 8]", "op 'product': .* 16 columns, but .* 12 rows"),
        ("[16, 8]", "[16, -8]", r"parameters.w.shape\[1\]: .* but is -8"),
        ("[16, 8]", "{shape: 8, dtype: flaot32}", "parameters.w: dtype 'flaot32' is not one of"),
        ("[2, 1]]", "[2, 3]]", "op 'product': .* size 8, which 3 does not divide"),
        ("[2, 1]]", "[2, 2]]", "op 'product': .* need 8 devices, which exceeds the 4"),
        (
            "[[2, 2], [2, 1]]",
            "[2, 2]",
            "op 'product': strategy: .* one list of shard counts per input",
        ),
        ("[x, w]", "[x, w", r"graph.yaml:10:\d+: not valid YAML"),
        ("  x:", "\tx:", "line 2 has a tab"),
        (SMALL, "", "give a mapping with the keys"),
    ],
    ids=lambda text: text[:16],
)
def test_errors_name_their_location(run, old, new, message):
    status, data = run(text=SMALL.replace(old, new), command="plan")
    assert status == 2 and re.search(message, data["error"]), data["error"]


_EXPONENTIAL_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)
)


@pytest.mark.parametrize(
    ("name", "make_text", "message"),
    [
        ("g.yaml", lambda: " " * (documents.MAX_BYTES + 1), "limit of 32 MiB"),
        ("g.yaml", lambda: "[" * 65 + "]" * 65, "more than 64 deep"),
        ("g.yaml", lambda: "[" * 100_000, "nest"),
        ("g.json", lambda: "[" * 100_000, "more than 64 deep"),
        ("g.json", lambda: "[" * 65 + "]" * 65, "more than 64 deep"),
        ("g.yaml", lambda: _EXPONENTIAL_ALIASES, "over 1,000,000 values"),
        ("g.yaml", lambda: "ops: &ops [*ops]", "over 1,000,000 values"),
        ("g.json", lambda: json.dumps({"ops": [{}] * 20_001}), "the limit is 20,000"),
        ("g.json", lambda: '{"ops": [], "ops": []}', "'ops' appears twice"),
    ],
)
def test_limits(run, name, make_text, message):
    status, data = run(text=make_text(), name=name, command="plan")
    assert status == 2 and message in data["error"]


def test_examples_in_the_manual_run(run):
    page = (ROOT / "docs/models.md").read_text()
    (graph,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert run(text=graph, command="plan")[0] == 0
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.DOTALL)[1]
    exec(code, {})
