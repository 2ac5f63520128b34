"""Reads a Hugging Face `config.json` as a `LanguageModel`, or delegates it to `transformers`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._support.documents import read_document
from ..errors import ShardplanError
from ..frontends.torch_modules import require_extra
from .builtin import BUILT_IN
from .configs.defaults import ALIASES, DEFAULTS
from .configs.reader import ConfigReader
from .configs.rope_parameters import read_rope
from .language import LanguageModel, create_gpt2
from .transformer import ACTIVATIONS, FEED_FORWARD, MAX_LAYERS, PROJECTIONS
from .weights import count_parameters

if TYPE_CHECKING:
    from .from_transformers.steps import TransformersModel

_FAMILIES = {
    "GPT2LMHeadModel": "gpt2",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}
_ANY_FAMILY = f"one of {', '.join(_FAMILIES.values())}"
_BATCH, _MAX_DEFAULT_SEQ = 8, 4096
_RECOMPUTE_FROM_PARAMETERS = 10**9


def read_config(spec: str) -> "LanguageModel | TransformersModel | None":
    """Returns the model of a config file or directory, or None if `spec` is neither."""
    path = Path(spec)
    # A built-in model takes precedence over a directory of the same name.
    is_directory = spec not in BUILT_IN and os.path.isdir(spec)
    if is_directory:
        path /= "config.json"
    elif path.suffix.lower() != ".json":
        return None
    document = read_document(path)
    if isinstance(document, dict) and ("model_type" in document or "architectures" in document):
        return from_config(path, document)
    if is_directory:
        raise ShardplanError(f'{path}: "model_type" is missing; set it to {_ANY_FAMILY}')
    return None


def from_config(path: Path, document: dict[str, Any]) -> "LanguageModel | TransformersModel":
    if (family := _read_family(ConfigReader(path, document))) is None:
        return _delegate_to_transformers(ConfigReader(path, document))
    config = ConfigReader(path, document, DEFAULTS[family], ALIASES.get(family, {}))
    architecture = _read_gpt2(config) if family == "gpt2" else _read_llama_like(config, family)
    architecture = replace(
        architecture,
        seq=min(architecture.seq, _MAX_DEFAULT_SEQ),
        tied=config.read_flag("tie_word_embeddings"),
        dtype=_read_dtype(config, architecture.dtype),
    )
    return replace(
        architecture,
        recompute="full"
        if count_parameters(architecture.build_weight_shapes()) >= _RECOMPUTE_FROM_PARAMETERS
        else "none",
        unapplied_fields=config.list_unread_fields() | (architecture.unapplied_fields or {}),
    )


def _read_dtype(config: ConfigReader, default: str) -> str:
    for key in "dtype", "torch_dtype":
        if config.get_value(key) is not None:
            return config.read_choice(key, ("float32", "bfloat16", "float16"))
    return default


def _delegate_to_transformers(config: ConfigReader) -> "TransformersModel":
    name = (config.get_value("architectures") or [config.fields["model_type"]])[0]
    require_extra(f"{config.path}: the architecture {name!r}", "torch", "torchax", "transformers")
    from .from_transformers.steps import TransformersModel

    dtype = _read_dtype(config, "bfloat16")
    return TransformersModel(
        path=config.path, fields=dict(config.fields), dtype=dtype, batch=_BATCH
    )


def _read_family(config: ConfigReader) -> str | None:
    """Returns None for a family that `LanguageModel` does not implement."""
    names, family = config.get_value("architectures") or [], config.get_value("model_type")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.create_error("architectures", 'a list such as ["LlamaForCausalLM"]')
    if not names and not isinstance(family, str):
        raise config.create_error("model_type", _ANY_FAMILY)
    detected = _FAMILIES.get(names[0]) if names else family
    if detected not in _FAMILIES.values():
        return None
    if family not in (None, detected):
        expected = f'"{detected}", to agree with "architectures" ({names[0]})'
        raise config.create_error("model_type", expected)
    return str(detected)


def _read_gpt2(config: ConfigReader) -> LanguageModel:
    architecture = create_gpt2(
        vocab=config.read_size("vocab_size"),
        width=config.read_size("n_embd"),
        heads=config.read_divisor("n_head", "n_embd"),
        layers=config.read_size("n_layer", maximum=MAX_LAYERS),
        positions=config.read_size("n_positions"),
        batch=_BATCH,
    )
    if config.read_flag("add_cross_attention"):
        expected = "false, as there is no encoder to attend to"
        raise config.create_error("add_cross_attention", expected)
    config.accessed_keys.add("pad_token_id")  # GPT-2's embedding has no padding index.
    return replace(
        architecture,
        hidden=config.read_optional_size("n_inner") or architecture.hidden,
        epsilon=config.read_number("layer_norm_epsilon"),
        activation=config.read_choice("activation_function", ACTIVATIONS),
    )


def _read_llama_like(config: ConfigReader, family: str) -> LanguageModel:
    heads = kv_heads = config.read_size("num_attention_heads")
    if config.get_value("num_key_value_heads") is not None:
        kv_heads = config.read_divisor("num_key_value_heads", "num_attention_heads")
    layers = config.read_size("num_hidden_layers", maximum=MAX_LAYERS)
    head_width = _read_head_width(config, family)
    rope, unapplied_rope_fields = read_rope(config, head_width)
    return LanguageModel(
        vocab=config.read_size("vocab_size"),
        width=config.read_size("hidden_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        hidden=config.read_size("intermediate_size"),
        rope=rope,
        epsilon=config.read_number("rms_norm_eps"),
        head_norm=family.startswith("qwen3"),
        activation=config.read_choice("hidden_act", ACTIVATIONS),
        biased=_read_biased_layers(config, family),
        batch=_BATCH,
        seq=config.read_size("max_position_embeddings"),
        unapplied_fields=unapplied_rope_fields,
        **_read_window(config, layers),
        **_read_moe(config, family, layers),
    )


def _read_moe(config: ConfigReader, family: str, layers: int) -> dict[str, Any]:
    if "num_experts_per_tok" not in config.defaults:
        return {}
    experts = config.read_size("num_local_experts" if family == "mixtral" else "num_experts")
    top_k = config.read_size("num_experts_per_tok", maximum=experts)
    if family == "mixtral":
        return {"experts": experts, "chosen_experts": top_k}
    dense, step = config.get_value("mlp_only_layers"), config.read_size("decoder_sparse_step")
    if not isinstance(dense, list | None) or any(type(i) is not int for i in dense or ()):
        raise config.create_error("mlp_only_layers", "a list of layer indices, such as [0, 1]")
    return {
        "experts": experts,
        "chosen_experts": top_k,
        "expert_hidden": config.read_size("moe_intermediate_size"),
        "dense_layers": frozenset(dense or ()).union(i for i in range(layers) if (i + 1) % step),
        "dropless": True,
        "normalized_gates": config.read_flag("norm_topk_prob"),
    }


def _read_head_width(config: ConfigReader, family: str) -> int:
    if family == "qwen3" or config.get_value("head_dim") is not None:
        width = config.read_size("head_dim")
    else:
        if family == "llama":  # The other families round the quotient down.
            config.read_divisor("num_attention_heads", "hidden_size")
        width = config.read_size("hidden_size") // config.read_size("num_attention_heads")
    if width % 2 or not width:
        expected = f"an even number: RoPE rotates pairs, and the head dimension is {width}"
        raise config.create_error("head_dim", expected)
    return width


def _read_biased_layers(config: ConfigReader, family: str) -> tuple[str, ...]:
    if family == "qwen2":
        return "query", "key", "value"
    has_attention_bias, has_mlp_bias = (
        key in config.defaults and config.read_flag(key) for key in ("attention_bias", "mlp_bias")
    )
    return PROJECTIONS * has_attention_bias + FEED_FORWARD * has_mlp_bias


def _read_window(config: ConfigReader, layers: int) -> dict[str, Any]:
    """A family reads only those window keys that it has a default for."""
    keys = config.defaults.keys()
    if "sliding_window" not in keys:
        return {}
    full, sliding = known = "full_attention", "sliding_attention"
    layer_types = config.get_value("layer_types") if "layer_types" in keys else None
    if layer_types is not None and not (
        isinstance(layer_types, list)
        and len(layer_types) == layers
        and all(k in known for k in layer_types)
    ):
        raise config.create_error("layer_types", f"a list of {layers}, each {full} or {sliding}")
    config.accessed_keys.update(keys & {"sliding_window", "max_window_layers"})
    is_enabled = "use_sliding_window" not in keys or config.read_flag("use_sliding_window")
    if not is_enabled or not (window := config.read_optional_size("sliding_window")):
        return {}
    if layer_types is None and "max_window_layers" in keys:
        layer_types = [full] * config.read_size("max_window_layers", minimum=0, maximum=MAX_LAYERS)
    unwindowed = frozenset(i for i, kind in enumerate((layer_types or [])[:layers]) if kind == full)
    return {"window": window, "unwindowed": unwindowed}
