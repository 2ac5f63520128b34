"""Builds a PyTorch module without weights from the fields of a `config.json`."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto

from ...errors import ShardplanError, create_unknown_name_error
from ...frontends.pytorch.buffers import compute_derived_buffers
from ...frontends.pytorch.calls import call_checkpointed
from ..configs.ignored_fields import is_never_applied
from ..configs.reader import MAX_CONFIG_SIZE
from ..transformer import MAX_LAYERS

# For a config that names no class, the first of these tasks that its model type has.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM CAUSAL_LM IMAGE_CLASSIFICATION CTC".split()
)
_LAYER_COUNT_KEYS = "num_hidden_layers num_decoder_layers encoder_layers decoder_layers".split()
_LIMITS_BY_SUFFIX = {
    ("_layers", "n_layer"): MAX_LAYERS,
    ("_dim", "_heads", "_experts"): MAX_CONFIG_SIZE,
    ("_size",): 2**31 - 1,
}
_LOADER_KEY_SUFFIXES = "_implementation", "trust_remote_code", "auto_map", "quantization_config"


def find_model_class(path: Path, fields: dict[str, Any]) -> Any:
    """Returns a class of `transformers` itself. The config's `auto_map` is ignored."""
    names, family = fields.get("architectures"), fields.get("model_type")
    if not names:
        tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
        tables.append(modeling_auto.MODEL_MAPPING_NAMES)
        names = [table[family] for table in tables if family in table]
        if not names:
            raise ShardplanError(
                f"{path}: {create_unknown_name_error('model_type', str(family), tables[-1])}"
            )
    name = names[0] if isinstance(names[0], str) else names[0][0]
    model_type = getattr(transformers, name, None) if name[:1].isupper() else None
    if not isinstance(model_type, type) or not issubclass(model_type, transformers.PreTrainedModel):
        raise ShardplanError(
            f"{path}: transformers {transformers.__version__} has no architecture {name!r}, and a "
            "repository's own code is never run; upgrade transformers, or build the model in a "
            "file with shardplan.from_torch and name it as file.py:factory"
        )
    return model_type


def build_config(path: Path, module_class: Any, fields: dict[str, Any], layers: int | None) -> Any:
    fields = _filter_config_fields(path, fields)
    try:
        config = module_class.config_class.from_dict(fields)
    except Exception as error:
        raise _create_build_error(path, module_class, error) from error
    text = config.get_text_config() if getattr(config, "text_config", None) else config
    depths = {key: n for key in _LAYER_COUNT_KEYS if isinstance(n := getattr(text, key, None), int)}
    if layers and not depths:
        raise ShardplanError(f"{path} has no number of layers for --layers to change")
    if layers and layers > MAX_LAYERS:
        raise ShardplanError(f"--layers is {layers}; set it to at most {MAX_LAYERS}")
    if layers:
        for key, value in list(vars(text).items()):
            if key.endswith("types") and isinstance(value, list) and len(value) in depths.values():
                setattr(text, key, (value * layers)[:layers])
        for key in depths:
            setattr(text, key, layers)
    return config


def list_unapplied_fields(config: Any, fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns by dotted path the `fields` that shardplan disables or `config` does not declare."""
    declared_keys = {*config.attribute_map.values(), *(x.name for x in dataclasses.fields(config))}
    unapplied = {}
    for key, value in (fields | vars(config)).items():
        if isinstance(value, transformers.PreTrainedConfig):
            unapplied |= list_unapplied_fields(value, fields.get(key) or {}, f"{prefix}{key}.")
        elif is_never_applied(key) or (key in fields and _is_loader_key(key)):
            unapplied[prefix + key] = fields.get(key, value)
        elif key in fields and key in vars(config) and key not in declared_keys:
            unapplied[prefix + key] = fields[key]
    return unapplied


def build_meta_module(path: Path, module_class: Any, config: Any, dtype: str) -> Any:
    """Its parameters are on the meta device, and its buffers have values."""
    try:
        with torch.device("meta"):
            module = module_class._from_config(
                copy.deepcopy(config), dtype=getattr(torch, dtype)
            ).eval()
        derived = compute_derived_buffers(module)
    except Exception as error:
        raise _create_build_error(path, module_class, error) from error
    for submodule in module.modules():
        for name, x in submodule._buffers.items():
            if x is not None and x.is_meta:
                zeros = torch.zeros_like(x, device="cpu")
                submodule._buffers[name] = derived.get(id(x), zeros + ("var" in name))
    return module


def checkpoint_layers(module: Any, policy: Any) -> bool:
    """Returns whether `module` has any layer that supports checkpointing."""
    layers: list[Any] = []
    for path, submodule in module.named_modules():
        if isinstance(submodule, GradientCheckpointingLayer) and not path.startswith(tuple(layers)):
            layers.append(f"{path}.")
            submodule.forward = functools.partial(call_checkpointed, policy, submodule.forward)
    return bool(layers)


def _filter_config_fields(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the fields that select kernels or loaders, which may refer to code on the Hub."""
    filtered = {}
    for key, value in fields.items():
        for suffixes, limit in _LIMITS_BY_SUFFIX.items():
            if key.endswith(suffixes) and type(value) is int and value > limit:
                raise ShardplanError(f'{path}: "{key}" is {value}; set it to at most {limit}')
        if not _is_loader_key(key):
            is_nested = isinstance(value, dict)
            filtered[key] = (
                _filter_config_fields(path, value) if is_nested else copy.deepcopy(value)
            )
    return filtered


def _is_loader_key(key: str) -> bool:
    return key.startswith("_") or key.endswith(_LOADER_KEY_SUFFIXES)


def _create_build_error(path: Path, module_class: Any, error: Exception) -> ShardplanError:
    reason = " ".join(str(error).split())[:400]
    return ShardplanError(
        f"{path}: transformers cannot build {module_class.__name__} from it: {reason}"
    )
