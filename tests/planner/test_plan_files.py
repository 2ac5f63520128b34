"""A saved plan runs again with no search, and only for the model that it was made for."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, compute_work_fraction, make_slow_cluster, sample_normal
from jax.sharding import NamedSharding, PartitionSpec
from paths import PLAN_SAMPLES
from plan_samples import attention_in_microbatches
from plan_samples.model import build, step

import shardplan
from shardplan import ShardplanError, cli
from shardplan.frontends.signature import Function
from shardplan.frontends.tracing import trace_function
from shardplan.graph import builder
from shardplan.ops_info.structural import Identity
from shardplan.planner.serialization.deserializer import restore_plan
from shardplan.planner.serialization.file_format import PlanDocument
from shardplan.planner.serialization.serializer import serialize_plan
from shardplan.planner.sharding import mesh_search

CLUSTER = make_slow_cluster(2, 4)
ARGS = build()[1]
X, W = sample_normal(16, 32), sample_normal(32, 32)


class State(NamedTuple):
    w: jax.Array
    key: jax.Array
    nothing: None = None


def add_noise(state, x):
    key, subkey = jax.random.split(state.key)
    return State(state.w + x.T @ jax.random.normal(subkey, x.shape), key)


def apply_layer(x, w):
    return jnp.tanh(x @ w)


@pytest.fixture(scope="module")
def plan():
    return shardplan.plan(step, *ARGS, cluster=CLUSTER)


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.fixture
def no_search(monkeypatch):
    return lambda: monkeypatch.setattr(mesh_search.MeshSearch, "__init__", None)


def edit_plan_file(path, change, signed=False):
    """With `signed`, also updates the checksum, to mimic a file that another release wrote."""
    data = json.loads(path.read_text())
    change(data)
    if signed:
        data["checksum"] = PlanDocument.model_validate(data).compute_checksum()
    path.write_text(json.dumps(data))


def get_metrics(plan):
    return plan.step_seconds, plan.wire_bytes, plan.peak_bytes, plan.in_specs, plan.out_specs


def test_plan_loaded_plan_and_path_run_without_search(plan, path, no_search):
    no_search()
    loaded = shardplan.load_plan(path)
    assert get_metrics(loaded) == get_metrics(plan) and loaded.cluster == plan.cluster
    assert loaded.abstract_args == plan.abstract_args
    for source in plan, loaded, path:
        parallel = shardplan.parallelize(step, plan=source)
        assert get_metrics(parallel.plan(*ARGS)) == get_metrics(plan)
    assert compute_work_fraction(parallel.plan(*ARGS)) < 0.3
    assert_same(parallel(*ARGS), jax.jit(step)(*ARGS))


def test_regathering_and_kept_layouts_are_restored(no_search):
    def run_step(ws, x):
        def compute_loss(ws, x):
            for w in ws:
                x = apply_layer(x, w)
            return x.sum()

        return jax.tree.map(jnp.subtract, ws, jax.grad(compute_loss)(ws, x))

    function, args = Function(run_step), ([W] * 12, sample_normal(64, 32))
    with pytest.raises(shardplan.NoPlanFitsError) as error:
        shardplan.plan(run_step, *args, cluster=make_slow_cluster(8), memory_limit=4000)
    lowest_memory = error.value.leanest
    assert (
        lowest_memory.decisions.retained_bytes == 0
        and lowest_memory.decisions.sharding.storage_layouts
    )
    no_search()
    reloaded = restore_plan(
        serialize_plan(lowest_memory), trace_function(function, function.split_call(args, {})[0])
    )
    assert get_metrics(reloaded) == get_metrics(lowest_memory)
    assert (
        serialize_plan(reloaded).document.checksum
        == serialize_plan(lowest_memory).document.checksum
    )


@pytest.mark.filterwarnings("ignore:.*replanned")
@pytest.mark.parametrize(
    "sample", sorted(PLAN_SAMPLES.glob("version?.json")), ids=lambda path: path.name
)
def test_samples_of_every_version_still_run(sample, tmp_path):
    saved = shardplan.load_plan(sample)
    saved.save(tmp_path / "again.json")
    reloaded, stored = (json.loads(file.read_text()) for file in (tmp_path / "again.json", sample))
    if stored["version"] == 1:
        assert (reloaded.pop("retained_bytes") == 0) == stored.pop("thrifty")
    assert reloaded == stored | {"version": 2}
    assert saved.document.compute_checksum() == saved.document.checksum
    parallel = shardplan.parallelize(step, plan=saved)
    plan = parallel.plan(*ARGS)
    assert (plan.in_specs, plan.graph.padding) == (saved.in_specs, {255: 256})
    assert compute_work_fraction(plan) < 0.3
    if saved.document.written_by["jax"] == jax.__version__:
        assert serialize_plan(plan).document.fingerprint == saved.document.fingerprint
    assert_same(parallel(*ARGS), jax.jit(step)(*ARGS))


@pytest.mark.parametrize("rewrite", ["microbatches", "stages"])
def test_released_plans_with_attention_in_microbatches_give_right_gradients(rewrite, no_search):
    no_search()
    fn, args = attention_in_microbatches.build()
    parallel = shardplan.parallelize(fn, plan=PLAN_SAMPLES / f"version2_attention_{rewrite}.json")
    plan = parallel.plan(*args)
    assert plan.microbatches == 2 and compute_work_fraction(plan) < 0.7
    assert_same(parallel(*args), jax.jit(fn)(*args), 1e-4)


def test_comments_names_constants_and_donation_may_change(path, no_search):
    source = (PLAN_SAMPLES / "model.py").read_text()
    source = source.replace("def loss", "# A comment.\n\n\ndef loss").replace("0.1 *", "0.3 *")
    scope = {}
    exec(source.replace("params", "weights"), scope)
    no_search()
    parallel = shardplan.parallelize(scope["step"], plan=path, donate_argnums=0)
    assert_same(parallel(*ARGS), jax.jit(scope["step"])(*ARGS))


def test_pins_in_any_order_of_axes_need_not_be_repeated(plan):
    pin = NamedSharding(plan.mesh, PartitionSpec(plan.mesh.axis_names[::-1]))
    pinned = shardplan.plan(apply_layer, X, W, cluster=CLUSTER, in_shardings=(pin, None))
    parallel = shardplan.parallelize(apply_layer, plan=pinned)
    assert parallel.plan(X, W).in_shardings[0].is_equivalent_to(pin, 2)
    assert_same(parallel(X, W), apply_layer(X, W))
    replicated = NamedSharding(plan.mesh, PartitionSpec())
    with pytest.raises(ShardplanError, match=r"has x as .* now pinned to the shard counts"):
        shardplan.parallelize(apply_layer, plan=pinned, in_shardings=(replicated, None))(X, W)


@pytest.mark.filterwarnings("ignore:.*replanned")
def test_python_number_for_an_array():
    def apply_scaled_layer(x, w, rate):
        return apply_layer(x, w) * rate

    plan = shardplan.plan(apply_scaled_layer, X, W, jnp.float32(2), cluster=CLUSTER)
    assert_same(
        shardplan.parallelize(apply_scaled_layer, plan=plan)(X, W, 2.0), apply_layer(X, W) * 2
    )


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (apply_layer, (X, W), {}, r"x is float32\[16,32\], but float32\[32,32\] in the plan"),
        (apply_layer, (W, W.astype("float16")), {}, r"w is float16\[32,32\], but float32"),
        (lambda x, w, b: x @ w, (W, W, W), {}, r"b is float32\[32,32\], but missing in the plan"),
        (lambda x, w: (x @ w).sum(), (W, W), {}, r"result is float32\[\], but float32\[32,32\]"),
        (lambda x, w: jnp.sin(x @ w), (W, W), {}, r"sin\(.* at test_plan_files.py:\d+.*\n.*tanh"),
        (lambda x, w: apply_layer(w, x), (W, W), {}, "different connections or parameters"),
        (apply_layer, (W, W), {"cluster": "h100:4"}, "made for 8 devices, not 4"),
        (apply_layer, (W, W), {"memory_limit": 100}, "but the limit is 100"),
    ],
)
def test_changes_are_refused_with_what_differs(fn, args, options, message):
    plan = shardplan.plan(apply_layer, W, W, cluster=make_slow_cluster(8))
    with pytest.raises(ShardplanError, match=message):
        shardplan.parallelize(fn, plan=plan, **options)(*args)


def test_other_tracing_keeps_what_matches_and_says_so(plan, path, monkeypatch):
    add = builder.BlockBuilder.add_op

    def add_with_copy(self, op, inputs, source, pins=()):
        results = add(self, op, inputs, source, pins)
        if op.name != "tanh":
            return results
        return add(
            self, Identity(op.outputs, op.outputs, lambda x: x, name="copy"), results, source
        )

    monkeypatch.setattr(builder.BlockBuilder, "add_op", add_with_copy)
    parallel = shardplan.parallelize(step, plan=path)
    with pytest.warns(UserWarning, match=r"no layouts for \d+ of the \d+ ops"):
        reloaded = parallel.plan(*ARGS)
    assert reloaded.in_specs == plan.in_specs and reloaded.step_seconds < 1.2 * plan.step_seconds
    assert_same(parallel(*ARGS), jax.jit(step)(*ARGS))


def test_under_another_jax_the_matmuls_detect_a_changed_model(tmp_path):
    path, rows = (
        tmp_path / "plan.json",
        NamedSharding(jax.make_mesh((8,), ("a",)), PartitionSpec("a")),
    )
    shardplan.plan(apply_layer, X, W, cluster=make_slow_cluster(8), in_shardings=(None, rows)).save(
        path
    )
    edit_plan_file(path, lambda data: data["written_by"].update(jax="0.1"))
    parallel = shardplan.parallelize(lambda x, w: jnp.sin(x @ w), plan=path)
    with pytest.warns(UserWarning, match="jax 0.1.* such as sin"):
        assert_same(parallel(X, W), jnp.sin(X @ W))
    assert parallel.plan(X, W).in_specs[1] == PartitionSpec("x", None)
    with pytest.raises(ShardplanError, match=r"dot_general on .*: 2 here, 1 in the plan"):
        shardplan.parallelize(lambda x, w: apply_layer(x @ w, w), plan=path)(X, W)


def find_matmul(data):
    return next(op for op in data["ops"] if op["op"] == "dot_general")


def drop_partial_sum(data):
    find_matmul(data).update(inputs=["[-, x]", "[x, -]"], outputs=["[-, -]"])


def test_strategy_that_a_release_has_dropped_is_planned_anew(path):
    edit_plan_file(path, drop_partial_sum, signed=True)
    with pytest.warns(UserWarning, match="no layouts for 1 of"):
        assert_same(shardplan.parallelize(step, plan=path)(*ARGS), jax.jit(step)(*ARGS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_partial_sum, r"not a valid strategy for dot_general at model.py:\d+"),
        (lambda d: find_matmul(d).update(outputs=["[x, x]"]), "each at most once"),
        (lambda d: find_matmul(d).update(outputs=[]), "one layout for each type"),
        (lambda d: find_matmul(d).update(kept=["[q, -]"]), "only axes of the mesh"),
        (
            lambda d: find_matmul(d).update(op="product"),
            "was edited, and has no layouts for dot_gen",
        ),
        (
            lambda d: d["arguments"][1].update(layout="[-, x]"),
            r"not shard float32\[32,255\] evenly",
        ),
        (lambda d: d["arguments"][3].update(layout="[-, -]+x"), "x cannot be a partial sum"),
        (lambda d: d["arguments"][3].update(type="real[8,32]"), "unknown dtype 'real'"),
        (lambda d: d["results"][0].update(layout="[x, -, -]"), "one is the new value of the other"),
        (lambda d: d.update(argument_tree="exit()"), "argument_tree must nest"),
        (lambda d: d.update(padding=[[255, 8]]), "cannot shrink"),
        (lambda d: d.update(mesh=[["x", 4]]), "the cluster's 8 devices"),
        (lambda d: d["order"].append(999), "order names op 999"),
        (lambda d: d.pop("retained_bytes"), "retained_bytes: Field required"),
        (lambda d: d.update(version=3), "format version 3, but this release reads versions 1 to 2"),
        (lambda d: d.pop("format"), "is not a plan file"),
    ],
)
def test_edited_files_are_refused(path, change, message):
    edit_plan_file(path, change)
    with pytest.raises(ShardplanError, match=f"plan.json.*{message}"):
        shardplan.parallelize(step, plan=path)(*ARGS)


def test_damaged_and_missing_files(plan, path):
    path.with_suffix("").write_text(path.read_text()[:900])
    with pytest.raises(ShardplanError, match=r"plan:\d+:\d+: not valid JSON"):
        shardplan.load_plan(path.with_suffix(""))
    with pytest.raises(ShardplanError, match=r"cannot read .*No such file"):
        shardplan.parallelize(step, plan=path.with_name("other.json"))
    with pytest.raises(ShardplanError, match="create its directory"):
        plan.save(path.parent / "none" / "plan.json")


def test_shardings_work_with_plain_jit(path):
    saved = shardplan.load_plan(path)
    plain = jax.jit(step, in_shardings=saved.in_shardings, out_shardings=saved.out_shardings)
    actual = plain(*ARGS)
    assert_same(actual, jax.jit(step)(*ARGS))
    assert actual[0]["layers"].sharding == NamedSharding(saved.mesh, saved.out_specs[0]["layers"])
    assert not actual[0]["layers"].sharding.is_fully_replicated


@pytest.mark.parametrize("key", ["w", "'''\"\nraise SystemExit  # {x} \u2028\\"])
def test_code_runs_when_pasted(key, tmp_path):
    def run_program(states, x):
        return {key: add_noise(states[key], x)}

    args = {key: State(W, jax.random.key(0))}, X
    plan = shardplan.plan(run_program, *args, cluster=make_slow_cluster(8))
    scope = {}
    exec(shardplan.to_code(plan), scope)
    step = scope["jit"](run_program, *args).lower(*args).compile()
    assert_same(step(*args), run_program(*args))
    assert not all(x.is_fully_replicated for x in jax.tree.leaves(step.input_shardings))
    plan.save(tmp_path / "plan.json")
    loaded = shardplan.load_plan(tmp_path / "plan.json")
    assert loaded.abstract_args[0] == {key: tuple(plan.abstract_args[0][key])}


def test_commands(tmp_path, monkeypatch, capsys, no_search):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PLAN_SAMPLES / "model.py", "sampled.py")
    Path("cluster.json").write_text(json.dumps(make_slow_cluster(8)))

    def run_command(command, *options):
        return cli.main([command, "sampled.py:build", *options]), *capsys.readouterr()

    assert run_command("plan", "--cluster", "cluster.json", "--out", "plan.json")[0] == 0
    saved = shardplan.load_plan("plan.json")
    no_search()
    summary = json.loads(run_command("run", "--plan", "plan.json", "--json")[1])
    assert summary["matches"] and summary["wire_bytes"] == saved.wire_bytes > 0
    for argv, message in [
        (("run", "--plan", "plan.json", "--devices", "4"), "made for 8 devices, not 4"),
        (("simulate", "--plan", "cluster.json"), "cluster.json is not a plan file"),
        (("plan", "--out", "none/plan.json"), "create its directory"),
    ]:
        status, _, error = run_command(*argv)
        assert status == 2 and message in error
