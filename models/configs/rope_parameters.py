"""A config's RoPE, from `rope_parameters` or from the older `rope_scaling` and `rope_theta`."""

import math
from dataclasses import replace
from typing import Any

from ..rope import DynamicRope, LinearRope, Llama3Rope, LongRope, Rope, YarnRope
from .reader import ConfigReader, is_positive_number


def read_rope(config: ConfigReader, head_dim: int) -> tuple[Rope, dict[str, Any]]:
    """Returns the RoPE, and the fields of its JSON object that were not applied."""
    # As in transformers, a non-empty `rope_scaling` replaces all of `rope_parameters`.
    key = "rope_scaling" if config.get_value("rope_scaling") else "rope_parameters"
    if not isinstance(fields := config.get_value(key) or {}, dict):
        raise config.create_error(key, 'an object such as {"rope_type": "linear", "factor": 2}')
    defaults = {"rope_type": fields.get("type", "default")}
    parameters = ConfigReader(config.path, fields, defaults, prefix=f"{key}.")
    parameters.accessed_keys.add("type")
    config.accessed_keys.add("rope_theta")
    theta = (parameters if "rope_theta" in fields else config).read_number("rope_theta")
    if (rope := _read_scaling(config, parameters, head_dim)) is None:
        return Rope(theta=theta), {key: fields}
    if isinstance(rope, YarnRope) and theta == 1:
        raise parameters.create_error("rope_type", 'another type, or raise "rope_theta" above 1')
    return replace(rope, theta=theta), parameters.list_unread_fields()


def _read_scaling(config: ConfigReader, parameters: ConfigReader, head_dim: int) -> Rope | None:
    """Returns None for an unknown `rope_type`."""
    match parameters.get_value("rope_type"):
        case "default":
            return Rope()
        case "linear":
            return LinearRope(factor=parameters.read_number("factor"))
        case "proportional":
            key = "partial_rotary_factor"
            source = parameters if key in parameters.fields else config
            return LinearRope(
                factor=parameters.read_optional_number("factor") or 1,
                rotary_fraction=1 if source.get_value(key) is None else source.read_number(key),
            )
        case "dynamic":
            return DynamicRope(
                factor=parameters.read_number("factor"),
                original_length=config.read_size("max_position_embeddings"),
            )
        case "llama3":
            return _read_llama3(config, parameters)
        case "yarn":
            return _read_yarn(config, parameters)
        case "longrope":
            return _read_longrope(config, parameters, head_dim)
    return None


def _read_llama3(config: ConfigReader, parameters: ConfigReader) -> Rope:
    low, high = map(parameters.read_number, ("low_freq_factor", "high_freq_factor"))
    if high < low:
        raise parameters.create_error("high_freq_factor", f'at least "low_freq_factor" ({low})')
    return Llama3Rope(
        factor=parameters.read_number("factor"),
        low_rotation_count=low,
        high_rotation_count=high,
        original_length=_read_original_length(config, parameters),
    )


def _read_yarn(config: ConfigReader, parameters: ConfigReader) -> Rope:
    factor = _read_extension_factor(config, parameters)
    mscale, mscale_all_dim = map(parameters.read_optional_number, ("mscale", "mscale_all_dim"))
    slope = 0.1 * math.log(max(factor, 1))
    attention_factor = (
        (1 + slope * mscale) / (1 + slope * mscale_all_dim)
        if mscale and mscale_all_dim
        else 1 + slope
    )
    return YarnRope(
        factor=factor,
        attention_factor=parameters.read_optional_number("attention_factor") or attention_factor,
        low_rotation_count=parameters.read_optional_number("beta_slow") or 1,
        high_rotation_count=parameters.read_optional_number("beta_fast") or 32,
        original_length=_read_original_length(config, parameters),
        truncate="truncate" not in parameters.fields or parameters.read_flag("truncate"),
    )


def _read_longrope(config: ConfigReader, parameters: ConfigReader, head_dim: int) -> Rope:
    def read_factors(key: str) -> tuple[float, ...]:
        factors, count = parameters.get_value(key), head_dim // 2
        is_valid = isinstance(factors, list) and all(map(is_positive_number, factors))
        if not is_valid or len(factors) != count:
            raise parameters.create_error(key, f"a list of {count} positive numbers")
        return tuple(map(float, factors))

    original_length = _read_original_length(config, parameters)
    factor = max(_read_extension_factor(config, parameters), 1)
    attention_factor = math.sqrt(1 + math.log(factor, original_length))
    return LongRope(
        attention_factor=parameters.read_optional_number("attention_factor") or attention_factor,
        short_factors=read_factors("short_factor"),
        long_factors=read_factors("long_factor"),
        original_length=original_length,
    )


def _read_extension_factor(config: ConfigReader, parameters: ConfigReader) -> float:
    ratio = config.read_size("max_position_embeddings") / _read_original_length(config, parameters)
    return parameters.read_optional_number("factor") or ratio


def _read_original_length(config: ConfigReader, parameters: ConfigReader) -> int:
    """Returns the pretraining context length. A top-level key takes precedence."""
    key = "original_max_position_embeddings"
    parameters.accessed_keys.add(key)
    for source in config, parameters:
        if key in source.fields:
            return source.read_size(key, minimum=2)
    return config.read_size("max_position_embeddings", minimum=2)
