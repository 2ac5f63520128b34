"""Models from `transformers`, converted as they are or built from a config."""

import importlib.util
import json

import jax
import numpy as np
import pytest
from harness import ALL_STRATEGIES, assert_same
from paths import ROOT

import shardplan
from shardplan import ShardplanError
from shardplan.models.load import load_model
from shardplan.report.attention import summarize_attention

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

spec = importlib.util.spec_from_file_location("zoo", ROOT / "benchmarks" / "transformers_models.py")
spec.loader.exec_module(zoo := importlib.util.module_from_spec(spec))
TASKS = {family: task for task, families in zoo.ARCHITECTURES.items() for family in families}
GEMMA = {
    "model_type": "gemma3_text",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"],
}


def load_config(tmp_path, fields, **options):
    (path := tmp_path / "config.json").write_text(json.dumps(fields))
    return load_model(str(path), **options)


@pytest.mark.parametrize("family", TASKS if ALL_STRATEGIES else ["qwen3_moe"])
def test_loss_and_gradients_match_and_the_work_is_split(family):
    model = zoo.build_small_model(family, **{} if ALL_STRATEGIES else {"num_hidden_layers": 1})
    loss_error, gradient_error, work_fraction = zoo.compare_with_torch(
        model, zoo.make_batch(TASKS[family])
    )
    assert loss_error < 1e-5 and gradient_error < 1e-4 and work_fraction < 1 / 4


def test_a_checkpointed_moe_keeps_its_router_loss():
    model = zoo.build_small_model(
        "qwen3_moe", num_hidden_layers=1, output_router_logits=True
    ).train()
    model.activation_checkpointing_enable()
    tokens = zoo.make_batch("CausalLM")["input_ids"]
    apply, params = shardplan.from_torch(model)
    step = jax.jit(lambda p, x: apply(p, x, labels=x).aux_loss)
    assert all(name in str(step.trace(params, tokens).jaxpr) for name in ("ragged_dot", "remat"))
    expected = model(x := torch.from_numpy(tokens), labels=x).aux_loss
    assert_same(step(params, tokens), expected.detach().numpy())


def test_a_returned_cache_is_accepted_as_an_argument():
    model = zoo.build_small_model("llama", num_hidden_layers=1)
    tokens = np.arange(3, 13).reshape(2, 5)
    apply, params = shardplan.from_torch(model)
    cache = jax.jit(apply)(params, tokens[:, :4])["cache"]
    actual = jax.jit(apply)(params, tokens[:, 4:], cache=cache)["logits"]
    assert_same(actual, model(torch.from_numpy(tokens)).logits[:, 4:].detach().numpy())


def test_a_meta_model_gets_the_buffers_that_no_checkpoint_holds():
    model = zoo.build_small_model("llama")
    with torch.device("meta"):
        empty = type(model)(model.config)
    assert_same(*(shardplan.from_torch(x)[0].buffers for x in (empty, model)))


def test_a_configs_causal_and_sliding_attention_reach_cudnn(tmp_path):
    model = load_config(tmp_path, GEMMA, seq=512, recompute="full")
    plan = shardplan.plan(model.function.fn, *model.args, cluster="h100:1", recompute="as-written")
    rows = [(row["source"], row["kernel"]) for row in summarize_attention(plan)]
    assert rows == [("model.layers.*.self_attn", "cuDNN")]
    weights = 64 * 32 + 2 * (3 * 32 * 48 + 2 * 32 * 32 + 2 * 32 * 16)
    scores = 512 * 513 // 2 + 128 * 129 // 2 + 384 * 128
    assert model.model_flops == 3 * 8 * (2 * 512 * weights + 4 * 32 * scores)


def test_decode_preserves_the_cache_shapes(tmp_path):
    model = load_config(tmp_path, GEMMA, seq=256, mode="decode")
    cache, logits = jax.eval_shape(model.function.fn, *model.args)
    assert cache == model.args[1] and logits.shape == (8, 64)
    assert {x.shape[2] for x in jax.tree.leaves(cache) if x.ndim == 4} == {128, 256}


@pytest.mark.parametrize(
    ("name", "published"), [("gemma-3-27b", 27_432_406_640), ("deepseek-v3", 671_026_404_352)]
)
def test_large_configs_have_their_published_sizes(name, published):
    from shardplan.models.from_transformers import modules

    path = ROOT / "examples" / "configs" / f"{name}.json"
    model_type = modules.find_model_class(path, fields := json.loads(path.read_text()))
    config = modules.build_config(path, model_type, fields, layers=None)
    assert (
        modules.build_meta_module(path, model_type, config, "bfloat16").num_parameters()
        == published
    )


def test_a_repositorys_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote_code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    with pytest.raises(ShardplanError, match=r"no architecture 'Model'.*never run"):
        load_config(tmp_path, remote_code | {"architectures": ["Model"], "model_type": "own"})
    kernels = {"attn_implementation": "flash_attention_2", "_attn_implementation_internal": "own"}
    assert load_config(tmp_path, GEMMA | remote_code | kernels, layers=1, seq=8).parameters == 9_904
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"model_type": "gema3"}, {}, "did you mean 'gemma3'"),
        ({"hidden_size": "wide"}, {}, "cannot build Gemma3ForCausalLM.*hidden_size"),
        ({"num_hidden_layers": 10**9, "layer_types": None}, {}, "at most 10000"),
        ({}, {"scan": True}, "--scan is not supported for"),
        ({"model_type": "bert"}, {"mode": "decode"}, "is for decoders"),
    ],
)
def test_a_bad_config_or_option_is_explained(change, options, message, tmp_path):
    with pytest.raises(ShardplanError, match=message):
        load_config(tmp_path, GEMMA | change, **options)
