"""The families that are built in JAX read a config as `transformers` does."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from harness import assert_same

from shardplan import ShardplanError
from shardplan.models.configs.defaults import ALIASES, DEFAULTS
from shardplan.models.huggingface import read_config
from shardplan.models.load import load_model
from shardplan.models.transformer import ACTIVATIONS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [*range(2, 10)]}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
ALTERNATING = {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}


def write_config(directory, fields):
    (directory / "config.json").write_text(json.dumps(fields))
    return str(directory)


@pytest.mark.parametrize("family", DEFAULTS)
def test_defaults_and_aliases_equal_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family)
    expected = {key: getattr(type(config), key, None) for key in DEFAULTS[family]}
    for key in expected.keys() & config.attribute_map.keys():
        expected[key] = getattr(config, key)
    if family != "gpt2":
        expected["rope_theta"] = config.rope_parameters["rope_theta"]
    assert DEFAULTS[family] == expected
    aliases = ALIASES.get(family, {})
    assert set(map(frozenset, aliases.items())) == set(map(frozenset, config.attribute_map.items()))


@pytest.mark.parametrize("family", DEFAULTS)
def test_empty_config_equals_the_saved_default_config(family, tmp_path):
    """Also fails if transformers adds a field that is neither read nor known to have no effect."""
    empty = read_config(write_config(tmp_path, {"model_type": family}))
    transformers.AutoConfig.for_model(family).to_json_file(tmp_path / "config.json", use_diff=False)
    saved = read_config(str(tmp_path))
    assert replace(saved, unapplied_fields=None) == replace(empty, unapplied_fields=None)
    ignored_fields = load_model(str(tmp_path), mode="decode", layers=1).ignored_config_fields
    assert ignored_fields.keys() <= {"num_experts_per_tok"}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_equals_that_of_transformers(name):
    x = np.linspace(-6, 6, 49, dtype=np.float32)
    expected = transformers.activations.ACT2FN[name](torch.from_numpy(x)).numpy()
    assert_same(ACTIVATIONS[name](x), expected)


def convert_weights(module):
    """Returns the weights of a Llama-like `module` without experts, in the JAX model's tree."""

    def convert_part(part):
        arrays = {name: x.detach().numpy() for name, x in part.named_parameters()}
        if not isinstance(part, torch.nn.Linear):
            return {"scale": arrays["weight"]}
        return {"w": arrays["weight"].T} | ({"b": arrays["bias"]} if "bias" in arrays else {})

    names = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
    names |= {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
    names |= {"input_layernorm": "norm1", "post_attention_layernorm": "norm2"}
    names |= {"q_norm": "query_norm", "k_norm": "key_norm"}
    return {
        "embed": module.model.embed_tokens.weight.detach().numpy(),
        "unembed": module.lm_head.weight.detach().numpy(),
        "norm": convert_part(module.model.norm),
        "layers": [
            {
                names[name]: convert_part(part)
                for path, part in layer.named_modules()
                if (name := path.rpartition(".")[2]) in names
            }
            for layer in module.model.layers
        ],
    }


@pytest.mark.parametrize(
    "family, fields",
    [
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_type": "default"}}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_theta": 500}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "mlp_bias": True}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}, "max_position_embeddings": 4}),
        ("llama", {"rope_scaling": LLAMA3, "attention_bias": True}),
        ("llama", {"rope_scaling": LLAMA3 | {ORIGINAL_LENGTH: 8}, ORIGINAL_LENGTH: 32}),
        ("llama", {"rope_parameters": LONGROPE | {ORIGINAL_LENGTH: 7}}),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.3}}),
        ("qwen2", {"rope_scaling": YARN} | SLIDING | {"max_window_layers": 1}),
        ("qwen2", {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 1, "truncate": False}}),
        ("qwen3", SLIDING),
        ("mistral", ALTERNATING | {"head_dim": 16}),
    ],
    ids=str,
)
def test_prefill_and_decode_logits_equal_those_of_transformers(family, fields, tmp_path):
    directory = write_config(tmp_path, {"model_type": family} | SIZES | fields)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(directory)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    tokens = torch.randint(48, (2, 8))
    with torch.no_grad():
        prefill = module(tokens[:, :7], use_cache=True)
        cache = next(x for x in prefill.values() if isinstance(x, transformers.Cache))
        cache_name = next(name for name, x in prefill.items() if x is cache)
        decode = module(tokens[:, 7:], **{cache_name: cache})

    design = replace(read_config(directory), dtype="float32", batch=2, seq=8, mode="decode")
    model, params = design.build_model(family), convert_weights(module)
    assert not model.ignored_config_fields
    cache, logits = jax.jit(design.run_prefill)(params, tokens[:, :7].numpy())
    assert_same(logits, prefill.logits[:, -1].numpy(), 1e-4)

    def pad_to_shape(x, full):
        return np.pad(x, [(0, m - n) for n, m in zip(x.shape, full.shape)]) if x.ndim else x

    cache = jax.tree.map(pad_to_shape, cache, model.args[1])
    _, logits = jax.jit(design.run_decode)(params, cache, tokens[:, 7:].numpy())
    assert_same(logits, decode.logits[:, -1].numpy(), 1e-4)


def test_other_architectures_list_ignored_fields(tmp_path):
    fields = SIZES | {"model_type": "gemma", "head_dim": 8, "num_hidden_layers": 1}
    fields |= {"quantization_config": {"bits": 4}, "attention_dropout": 0.1, "new_feature": 1}
    fields |= {"rope_theta": 50.0, "torch_dtype": "float32", "use_cache": True}
    model = load_model(write_config(tmp_path, fields), seq=8)
    expected = {"quantization_config", "attention_dropout", "new_feature"}
    assert model.ignored_config_fields.keys() == expected


@pytest.mark.parametrize(
    "fields, options, message",
    [
        ({"head_dim": 10**10}, {}, '"head_dim" is 10000000000; set it to at most'),
        ({}, {"batch": 2**40, "seq": 2**28}, "lower --batch or --seq"),
        ({}, {"batch": 2**40, "seq": 2**16}, "lower --batch or --seq"),
    ],
)
def test_other_architectures_refuse_overflowing_sizes(fields, options, message, tmp_path):
    with pytest.raises(ShardplanError, match=message):
        load_model(write_config(tmp_path, {"model_type": "gemma"} | SIZES | fields), **options)
