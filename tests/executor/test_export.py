"""Partition rules and exported programs, which run without shardplan."""

import json
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from harness import assert_same, make_slow_cluster
from hypothesis import given, settings
from hypothesis import strategies as st

import shardplan
from shardplan import cli
from shardplan.cluster import load_cluster
from shardplan.executor.measure.compiled_cost import estimate_compiled_cost
from shardplan.frontends.roles import Role, assign_leaf_roles
from shardplan.frontends.tracing import trace_function
from shardplan.layouts import DeviceMatrix
from shardplan.models.load import load_model
from shardplan.planner.recipes.partition_rules import build_partition_rules

MODEL = """
import jax, jax.numpy as jnp, numpy as np

def step(params, x):
    def loss(params):
        y = x
        for layer in params["layers"]:
            y += jnp.tanh(y @ layer["up"]) @ layer["down"]
        return y.var()

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

def build():
    def normal(*shape):
        return np.random.default_rng(0).standard_normal(shape, np.float32) / 16

    layers = [{"up": normal(64, 256), "down": normal(256, 64)} for _ in range(3)]
    return step, ({"layers": layers}, normal(512, 64))
"""


@pytest.fixture
def run_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "carried.py").write_text(MODEL)
    (tmp_path / "cluster.json").write_text(json.dumps(make_slow_cluster(4)))

    def run_command(*options):
        argv = ["plan", "carried.py:build", "--cluster", "cluster.json", "--json", *options]
        assert cli.main(argv) == 0
        return json.loads(capsys.readouterr().out)

    return run_command


def test_rules_are_few_shard_the_batch_and_match_their_reported_cost(run_plan):
    summary, scope = run_plan("--code"), {}
    exec(MODEL + summary["code"], scope)
    fn, args = scope["build"]()
    compiled = scope["jit"](fn, *args).lower(*args).compile()
    assert len(scope["RULES"]) <= 4
    (params, x), _ = compiled.input_shardings
    assert not x.is_fully_replicated and compiled.output_shardings[0] == params
    assert_same(compiled(*args), jax.jit(fn)(*args))
    best, *others = summary["rules"]
    cost = estimate_compiled_cost(compiled, load_cluster("cluster.json"))
    assert cost.wire_bytes == best["wire_bytes"] > 0
    assert others and all(best["step_seconds"] <= other["step_seconds"] for other in others)


def test_an_exported_program_runs_without_shardplan(run_plan):
    check = """
fn, args = build()
got = step(*args)
assert len(got[0]["layers"][0]["up"].sharding.device_set) == 4
assert "all-" in step.lower(*args).compile().as_text()
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, jax.jit(fn)(*args))
"""
    preamble = "import sys, jax\nsys.modules['shardplan'] = None\n"
    preamble += "jax.config.update('jax_num_cpu_devices', 4)\n"
    loader = run_plan("--export", "step.bin", "--stages", "1")["code"]
    script = preamble + MODEL.replace("step", "written") + loader + check
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_classes_are_exported_as_flat_lists():
    class Pair(NamedTuple):
        w: jax.Array
        x: jax.Array

    pair = Pair(jnp.eye(64), jnp.arange(64.0 * 64).reshape(64, 64))
    plan = shardplan.plan(lambda p: p.x @ p.w, pair, cluster=make_slow_cluster(4))
    program = jax.export.deserialize(shardplan.export(plan).serialize())
    in_shardings = program.in_shardings_jax(plan.mesh)
    (actual,) = jax.jit(program.call, in_shardings=in_shardings)(*pair)
    assert not actual.sharding.is_fully_replicated
    np.testing.assert_array_equal(actual, pair.x)


def test_cudnn_is_exported_with_no_gpu_and_a_callback_is_refused():
    x = jax.ShapeDtypeStruct((64, 1024, 8, 64), "bfloat16")
    plan = shardplan.plan(jax.nn.dot_product_attention, x, x, x, cluster="h100:64")
    assert "__cudnn$fmhaSoftmax" in shardplan.export(plan).mlir_module()
    plan = shardplan.plan(lambda x: jax.pure_callback(np.sin, x, x), x, cluster="cpu:2")
    with pytest.raises(shardplan.ShardplanError, match="calls back into Python"):
        shardplan.export(plan)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.lists(
            st.sampled_from(["w", "w_1", "0", "12", "a.b", '"\n']), min_size=1, max_size=4
        ).map(tuple),
        st.sampled_from([(), ((0,),), ((), (1,)), ((1,), (0,))]),
        min_size=1,
    )
)
def test_rules_give_every_array_its_own_layout(layouts):
    matrix = DeviceMatrix((2, 4))
    rules = build_partition_rules(
        matrix, [*layouts], [*layouts.values()], [Role.WEIGHTS] * len(layouts)
    )
    sizes = dict(zip(rules.matrix.names, rules.matrix.sizes)) | {None: 1}
    assert len(rules.rules) == len(set(layouts.values()))
    for path, dims in layouts.items():
        assert [sizes[axis] for axis in rules.find_spec(path)] == [
            matrix.count_devices(axes) for axes in dims
        ]


@pytest.mark.parametrize("options", [{}, {"scan": True}, {"mode": "decode"}, {"mode": "prefill"}])
def test_inferred_roles_equal_those_of_the_built_in_models(options):
    model = load_model("gpt2-tiny", layers=2, **options)
    traced = trace_function(model.function, model.function.split_call(model.args, {})[0])
    triples = zip(
        traced.jaxpr.in_avals, *(assign_leaf_roles(traced, r) for r in (None, model.roles))
    )
    assert all(guessed is stated for x, guessed, stated in triples if x.ndim)


def test_roles_within_one_state_and_given_ones():
    adam = optax.adam(1e-3)

    def run_step(state, x, y):
        w, moments = state
        updates, moments = adam.update(jax.grad(lambda w: ((x @ w - y) ** 2).sum())(w), moments)
        return w + updates, moments

    w, x = jnp.ones((8, 8)), jnp.ones((8, 8))
    traced = shardplan.plan(run_step, (w, adam.init(w)), x, x, cluster="cpu:1").traced
    assert assign_leaf_roles(traced, None) == [
        "weights",
        *["optimizer state"] * 3,
        "batch",
        "batch",
    ]
    assert assign_leaf_roles(traced, [None, "weights", None])[-2:] == ["weights", "batch"]
    with pytest.raises(shardplan.ShardplanError, match="2 roles were given for 3 arguments"):
        assign_leaf_roles(traced, ["weights", "batch"])
