"""Absent, null, unknown and unapplied fields of a config. Needs no `transformers`."""

import json
from pathlib import Path

import jax
import pytest

from shardplan import ShardplanError
from shardplan.cli import main
from shardplan.models.builtin import configure_model
from shardplan.models.huggingface import from_config

SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 24}


def read_design(fields):
    return from_config(Path("config.json"), fields)


@pytest.mark.parametrize(
    "family, key, attribute, if_absent, if_null",
    [
        ("mistral", "sliding_window", "window", 4096, None),
        ("mixtral", "sliding_window", "window", None, None),
        ("mistral", "num_key_value_heads", "kv_heads", 8, 32),
        ("llama", "num_key_value_heads", "kv_heads", 32, 32),
    ],
)
def test_absent_key_differs_from_null(family, key, attribute, if_absent, if_null):
    assert getattr(read_design({"model_type": family}), attribute) == if_absent
    assert getattr(read_design({"model_type": family, key: None}), attribute) == if_null


@pytest.mark.parametrize(
    "fields, mode, expected",
    [
        (LLAMA | {"use_cache": True, "attention_dropout": 0.0, "rope_scaling": None}, "train", []),
        (LLAMA | {"new_feature": False, "other": None}, "train", ["new_feature", "other"]),
        (LLAMA | {"attention_dropout": 0.1}, "train", ["attention_dropout"]),
        (LLAMA | {"attention_dropout": 0.1}, "decode", []),
        (LLAMA | {"sliding_window": 4}, "decode", ["sliding_window"]),
        (LLAMA | {"partial_rotary_factor": 0.5}, "decode", ["partial_rotary_factor"]),
        (LLAMA | {"rope_scaling": {"type": "new"}}, "decode", ["rope_scaling"]),
        (LLAMA | {"rope_parameters": {"factor": 2}}, "decode", ["rope_parameters.factor"]),
        (
            LLAMA | {"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 5}},
            "decode",
            ["rope_parameters"],
        ),
        (SIZES | {"model_type": "gpt2", "attn_pdrop": 0}, "train", ["embd_pdrop", "resid_pdrop"]),
        (
            SIZES | {"model_type": "gpt2", "scale_attn_weights": False},
            "decode",
            ["scale_attn_weights"],
        ),
        ({"model_type": "mixtral", "num_hidden_layers": 1}, "train", ["num_experts_per_tok"]),
    ],
)
def test_unapplied_fields_are_listed(fields, mode, expected):
    model = configure_model("config", read_design(fields), mode=mode)
    assert list(model.ignored_config_fields) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "plan --lora 2 --html {page}",
        "simulate --mode decode --weights int8 --html {page}",
        "run --mode prefill",
        "plan --mode serve",
    ],
)
def test_reports_name_ignored_fields(arguments, tmp_path, capsys):
    jax.devices()  # Starts JAX, so that `run` cannot lower the device count for other tests.
    config_path, page_path = tmp_path / "config.json", tmp_path / "page.html"
    config_path.write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "awq"}}))
    argv = [*arguments.format(page=page_path).split(), str(config_path), "--devices=1", "--seq=8"]
    assert main(argv) == 0
    assert 'quantization_config: {"quant_method": "awq"}' in capsys.readouterr().out
    assert "--html" not in argv or "quantization_config" in page_path.read_text()
    assert main([*argv, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert list(summary["ignored_config_fields"]) == ["quantization_config"]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"tie_word_embeddings": None}, '"tie_word_embeddings" is null; set it to true or false'),
        ({"model_type": "qwen2"}, '"num_key_value_heads" is missing, which means 32'),
        ({"rope_scaling": "linear"}, '"rope_scaling" is "linear"; set it to an object'),
        ({"rope_scaling": {"type": "linear"}}, '"rope_scaling.factor" is missing'),
        ({"rope_theta": 10**400}, '"rope_theta" is 1000.*a positive number'),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}},
            '"rope_parameters.short_factor" .* a list of 4 positive numbers',
        ),
    ],
)
def test_invalid_field_is_named(fields, message):
    with pytest.raises(ShardplanError, match=message):
        read_design(LLAMA | fields)
