import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, check_parallelized, sample_normal

from shardplan import ShardplanError
from shardplan.cli import main
from shardplan.models.builtin import BUILT_IN, configure_model
from shardplan.models.dlrm import DLRM
from shardplan.models.experts import apply_capacity_moe, apply_dropless_moe, select_experts
from shardplan.models.huggingface import from_config
from shardplan.models.load import load_model
from shardplan.models.resnet import ResNet
from shardplan.models.transformer import Transformer
from shardplan.models.weights import initialize_weights


def make_gpt2_config(vocab, width, layers, heads, positions):
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "n_positions": positions}
    return {"model_type": "gpt2", "vocab_size": vocab, "n_inner": None, **sizes}


def make_llama_config(family, vocab, width, layers, heads, kv_heads, hidden, **overrides):
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": hidden,
        **overrides,
    }


TINY = {
    "gpt2": make_gpt2_config(48, 16, 1, 4, 8),
    "llama": make_llama_config("llama", 48, 16, 1, 4, 2, 24, attention_bias=True, mlp_bias=True),
    "mistral": make_llama_config("mistral", 48, 16, 1, 4, 2, 24, sliding_window=3),
    "mixtral": make_llama_config("mixtral", 48, 16, 1, 4, 2, 24, num_local_experts=4),
    "qwen2": make_llama_config(
        "qwen2", 48, 16, 2, 4, 2, 24, use_sliding_window=True, sliding_window=3, max_window_layers=1
    ),
    "qwen3": make_llama_config("qwen3", 48, 16, 1, 4, 2, 24, head_dim=8, tie_word_embeddings=True),
    "qwen3_moe": make_llama_config("qwen3_moe", 48, 16, 2, 4, 2, 24, mlp_only_layers=[0])
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def make_tiny_design(family, **options):
    design = from_config(Path("config.json"), TINY[family])
    return replace(design, **{"batch": 4, "seq": 8, "dtype": "float32", **options})


def make_large_weights(design):
    """Returns weights large enough that an error in attention changes the logits."""
    params = initialize_weights(design.build_weight_shapes(), np.random.default_rng(0))
    return jax.tree.map(lambda w: 15 * w if w.ndim > 1 + design.scan else w, params)


def check_split(design, tolerance=1e-4):
    model = design.build_model("tiny")
    args = model.make_args()
    assert jax.eval_shape(lambda: args) == model.args
    assert len(model.roles) == len(args)
    donated = model.function.donate_argnums
    return check_parallelized(
        model.function.fn, *args, sizes=(4,), tolerance=tolerance, donate_argnums=donated
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"recompute": "attention"}),
        ("llama", {"recompute": "full", "scan": True, "layers": 2}),
        ("mixtral", {"recompute": "selective"}),
        ("mistral", {"mode": "prefill"}),
        ("qwen2", {"mode": "decode"}),
        ("qwen3_moe", {"mode": "decode"}),
        ("qwen3", {"mode": "decode", "scan": True, "layers": 2}),
    ],
    ids=str,
)
def test_a_transformer_splits_and_matches_one_device(family, options):
    assert not check_split(make_tiny_design(family, **options)).fallbacks


def test_resnet_splits_and_matches_one_device():
    check_split(ResNet(blocks=(1,), width=4, image=16, classes=8, batch=8))


def test_dlrm_splits_and_matches_one_device():
    check_split(DLRM(tables=2, rows=32, width=8, bottom=(), top=(16,), batch=16))


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_decoding_after_a_prefill_is_a_longer_prefill(family):
    design = make_tiny_design(family)
    params, tokens = make_large_weights(design), np.random.default_rng(0).integers(48, size=(4, 8))
    cache, _ = jax.jit(design.run_prefill)(params, tokens[:, :7])
    cache_shapes = replace(design, mode="decode").build_model(family).args[1]
    cache = jax.tree.map(
        lambda x, full: (
            np.pad(x, [(0, m - n) for n, m in zip(x.shape, full.shape)]) if x.ndim else x
        ),
        cache,
        cache_shapes,
    )
    assert_same(
        jax.jit(design.run_decode)(params, cache, tokens[:, 7:]),
        jax.jit(design.run_prefill)(params, tokens),
    )


def test_a_sliding_window_sees_just_its_tokens_at_relative_positions():
    design = make_tiny_design("mistral")
    params, tokens = make_large_weights(design), np.random.default_rng(0).integers(48, size=(4, 8))
    full_logits, window, short_logits = (
        jax.jit(design.run_prefill)(params, tokens[:, -n:])[1] for n in (8, 3, 2)
    )
    assert_same(window, full_logits)
    assert abs(short_logits - full_logits).max() > 0.1


def test_tokens_reach_their_two_best_experts_until_those_are_full():
    x, scores = sample_normal(2, 8, 3), sample_normal(2, 8, 4) + np.float32([3, 0, 0, 0])
    actual = jax.jit(
        lambda x, scores: apply_capacity_moe(x, scores, 2, lambda y: (y.T * jnp.arange(1, 5)).T)
    )(x, scores)
    expected, load = np.zeros_like(x), np.zeros((2, 4), int)
    for index in np.ndindex(2, 8):
        best = np.argsort(scores[index])[-2:]
        for expert, gate in zip(
            best, np.exp(scores[index][best]) / np.exp(scores[index][best]).sum()
        ):
            load[index[0], expert] += 1
            expected[index] += (load[index[0], expert] <= 5) * gate * (expert + 1) * x[index]
    assert load.max() > 5
    assert_same(actual, expected)


@pytest.mark.parametrize("normalized", [False, True])
def test_dropless_routing_skips_no_token(normalized):
    x, scores, w = (
        sample_normal(2, 8, 3),
        sample_normal(2, 8, 4) + np.float32([3, 0, 0, 0]),
        sample_normal(4, 3, 3),
    )

    def apply_moe(x, scores):
        gates, experts = select_experts(scores, 2, normalized)
        return apply_dropless_moe(x, gates, experts, 4, lambda layer, rows: layer({"w": w}, rows))

    gates = np.exp(scores) * (scores >= np.sort(scores)[..., -2:-1])
    gates /= (gates if normalized else np.exp(scores)).sum(-1, keepdims=True)
    assert_same(jax.jit(apply_moe)(x, scores), np.einsum("bte,btw,ewv->btv", gates, x, w))


def count_matmul_flops(jaxpr):
    total = sum(map(count_matmul_flops, list_subjaxprs(jaxpr)))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            depth = np.prod([equation.invars[0].aval.shape[dim] for dim in summed])
            total += 2 * depth * equation.outvars[0].aval.size
    return total


def list_subjaxprs(jaxpr):
    return [equation.params["jaxpr"] for equation in jaxpr.eqns if "jaxpr" in equation.params]


def count_traced_flops(design):
    model = design.build_model("tiny")
    return count_matmul_flops(jax.make_jaxpr(model.function.fn)(*model.args)), model.model_flops


def test_model_flops_are_those_of_the_matmuls_without_recomputation():
    scores = 2 * 4 * 8 * 8 * 4 * 8
    masked = 2 * scores * 28 // 64  # 28 of 8 x 8 pairs, in the key matmul and the value matmul.
    for mode, omitted in ("prefill", masked), ("decode", 0):
        traced, declared = count_traced_flops(make_tiny_design("qwen3", mode=mode))
        assert declared == traced - omitted
    (none, attention, selective, full), declared = zip(
        *(
            count_traced_flops(make_tiny_design("qwen3", recompute=r))
            for r in ("none", "attention", "selective", "full")
        )
    )
    assert set(declared) == {none - 3 * masked}
    assert attention == selective == none + scores < full


def test_sixteen_bit_training_keeps_float32_state_and_traces_one_layer(monkeypatch):
    dtypes, layer = [], Transformer._apply_layer
    monkeypatch.setattr(
        Transformer, "_apply_layer", lambda *args: dtypes.append(args[5].dtype) or layer(*args)
    )
    model = load_model("llama3-8b")
    results = jax.eval_shape(model.function.fn, *model.args)
    assert dtypes == [jnp.bfloat16]
    assert results[:2] == model.args[:2]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"float32"}


PUBLISHED = {
    "gpt2": (124_439_808, make_gpt2_config(50257, 768, 12, 12, 1024)),
    "distilgpt2": (81_912_576, make_gpt2_config(50257, 768, 6, 12, 1024)),
    "llama3-8b": (8_030_261_248, make_llama_config("llama", 128256, 4096, 32, 32, 8, 14336)),
    "llama3-70b": (70_553_706_496, make_llama_config("llama", 128256, 8192, 80, 64, 8, 28672)),
    "llama3-405b": (405_853_388_800, make_llama_config("llama", 128256, 16384, 126, 128, 8, 53248)),
    "mistral-7b": (7_241_732_096, make_llama_config("mistral", 32000, 4096, 32, 32, 8, 14336)),
    "mixtral-8x7b": (
        46_702_792_704,
        make_llama_config("mixtral", 32000, 4096, 32, 32, 8, 14336, num_local_experts=8),
    ),
    "qwen2-0.5b": (
        494_032_768,
        make_llama_config("qwen2", 151936, 896, 24, 14, 2, 4864, tie_word_embeddings=True),
    ),
    "qwen3-8b": (
        8_190_735_360,
        make_llama_config("qwen3", 151936, 4096, 36, 32, 8, 12288, head_dim=128),
    ),
    "qwen3-30b-a3b": (
        30_532_122_624,
        make_llama_config("qwen3_moe", 151936, 2048, 48, 32, 4, 6144, head_dim=128)
        | {"num_experts": 128, "moe_intermediate_size": 768},
    ),
}


def write_config(directory, config):
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory / "config.json")


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_are_the_published_ones(name, tmp_path):
    parameters, config = PUBLISHED[name]
    assert load_model(write_config(tmp_path, config)).parameters == parameters
    assert load_model(str(tmp_path), mode="decode", scan=True, seq=128).parameters == parameters
    if name in BUILT_IN:
        assert load_model(name).parameters == parameters


def test_resnet50_has_the_published_size():
    model = load_model("resnet50", batch=1)
    assert model.parameters == 25_557_032
    assert model.model_flops / 6 == pytest.approx(4.09e9, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "burt"}, "'burt'"),
        ({"architectures": ["T55Model"]}, "architecture 'T55Model'"),
        ({"architectures": ["GPT2LMHeadModel"]}, '"model_type" is "mixtral"; set it to "gpt2"'),
        ({"hidden_size": None}, '"hidden_size" is null; set it to an integer'),
        ({"vocab_size": "48"}, '"vocab_size" is "48"; set it to an integer'),
        ({"num_hidden_layers": 10**9}, '"num_hidden_layers" is 1000000000; set it to'),
        ({"num_key_value_heads": 3}, r'is 3; set it to a divisor of "num_attention_heads" \(4\)'),
        ({"num_experts_per_tok": 5}, '"num_experts_per_tok" is 5; set it to .* from 1 to 4'),
        ({"head_dim": 3}, '"head_dim" is 3; set it to an even number'),
        ({"hidden_act": ["silu"]}, '"hidden_act" is .*; set it to one of silu'),
        ({"rms_norm_eps": -1}, '"rms_norm_eps" is -1; set it to a positive number'),
        (TINY["qwen3_moe"] | {"mlp_only_layers": 0}, '"mlp_only_layers" is 0; set it to a list'),
        ({"model_type": "qwen3", "head_dim": None}, '"head_dim" is null'),
    ],
)
def test_a_bad_config_names_the_file_the_key_and_a_fix(change, message, tmp_path):
    with pytest.raises(ShardplanError, match=f"config.json: .*{message}"):
        load_model(write_config(tmp_path, TINY["mixtral"] | change))


def test_options_that_do_not_apply_are_refused():
    with pytest.raises(ShardplanError, match="--seq is for transformers"):
        load_model("resnet50", seq=8)
    with pytest.raises(ShardplanError, match="leave out --recompute"):
        load_model("gpt2", mode="decode", recompute="full")
    with pytest.raises(ShardplanError, match="use --no-scan"):
        configure_model("qwen2", make_tiny_design("qwen2"), scan=True)


def test_the_command_line_plans_a_config_in_a_directory(tmp_path, capsys):
    write_config(tmp_path, PUBLISHED["llama3-8b"][1])
    options = "--mode decode --dtype float16 --layers 2 --scan --cluster h100:2 --json"
    assert main(["plan", str(tmp_path), *options.split(), "--memory-limit", "2.5GB"]) == 0
    assert 1.5e9 < json.loads(capsys.readouterr().out)["peak_bytes"] <= 2.5e9


def run_command(command):
    jax.devices()  # Once JAX has started, the command cannot lower the device count.
    return main(["run", *command.split()])


def test_a_bfloat16_step_with_float32_state_matches_one_device(capsys):
    assert (
        run_command("gpt2-tiny --layers 1 --batch 8 --seq 16 --dtype bfloat16 --devices 2 --json")
        == 0
    )
    assert json.loads(capsys.readouterr().out)["collectives"]


@pytest.mark.parametrize(
    ("command", "fix"),
    [
        ("llama3-405b --devices 8", "free; use `shardplan plan`"),
        ("gpt2-tiny --mode decode --layers 1 --dtype float16 --devices 1", "use bfloat16"),
    ],
)
def test_a_run_that_this_machine_cannot_do_is_refused(command, fix, capsys):
    assert run_command(command) == 2
    assert fix in capsys.readouterr().err
