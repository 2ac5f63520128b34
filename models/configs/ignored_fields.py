"""Which of the fields that a model does not apply are reported, and with what reason.

A field is reported unless it is listed here as having no effect on a step's cost or result.
"""

import re
from collections.abc import Mapping
from typing import Any

from .reader import format_value

_NO_EFFECT_KEYS = frozenset(
    # Provenance and initialization.
    """_name_or_path name_or_path _commit_hash transformers_version model_type architectures dtype
    torch_dtype initializer_range tokenizer_class task_specific_params finetuning_task prefix n_ctx
    pretraining_tp return_dict torchscript use_bfloat16 tf_legacy_loss
    _attn_implementation_autoset""".split()
    # Classification heads, which a language model does not have.
    + """id2label label2id num_labels _num_labels problem_type summary_type summary_use_proj
    summary_activation summary_proj_to_labels summary_first_dropout""".split()
    # The coefficient is used only with `output_router_logits`, which is reported.
    + ["router_aux_loss_coef"]
    # Tokenization and sampling.
    + """bos_token_id eos_token_id sep_token_id decoder_start_token_id use_cache max_length
    min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
    encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores
    return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens""".split()
)
# These have no effect if they are null, false, 0 or empty.
_OPTIONAL_FEATURE_KEYS = frozenset(
    """quantization_config auto_map rope_scaling rope_parameters output_router_logits
    router_jitter_noise scale_attn_by_inverse_layer_idx reorder_and_upcast_attn pruned_heads
    output_attentions output_hidden_states is_encoder_decoder is_decoder add_cross_attention
    cross_attention_hidden_size tie_encoder_decoder chunk_size_feed_forward
    gradient_checkpointing""".split()
)
_NEUTRAL_VALUES = {
    "scale_attn_weights": (True,),
    "is_causal": (True,),
    "partial_rotary_factor": (None, 1),
    "pad_token_id": (None,),
}
_DROPOUT_KEY = re.compile(r"dropout|pdrop$|layerdrop$|drop_path")
_REASONS = {
    "quantization_config": "weights are not quantized as it specifies; see --weights",
    "auto_map": "the repository's own code is not run",
    "gradient_checkpointing": "recomputation is set by --recompute",
}
_TRAINING_REASONS = {
    "output_router_logits": "the router's auxiliary loss is not computed",
    "router_jitter_noise": "no noise is added to the router's input",
    "pad_token_id": "this token's embedding receives gradients",
}


def describe_ignored_fields(
    fields: Mapping[str, Any], is_training: bool, default_reason: str = "not applied"
) -> dict[str, str]:
    """Maps each of the unapplied `fields` that may have an effect to its value and a reason.

    A nested field's name is its dotted path.
    """
    descriptions = {}
    for name, value in fields.items():
        key = name.rpartition(".")[2]
        training_reason = (
            "no dropout is applied" if _is_dropout(key) else _TRAINING_REASONS.get(key)
        )
        if _has_effect(key, value) and (is_training or not training_reason):
            reason = training_reason or _REASONS.get(key, default_reason)
            descriptions[name] = f"{format_value(value)} ({reason})"
    return descriptions


def is_never_applied(key: str) -> bool:
    """Returns whether `key` is also ignored in a model that transformers builds."""
    return _is_dropout(key) or key in (*_REASONS, "output_router_logits", "router_jitter_noise")


def _is_dropout(key: str) -> bool:
    return bool(_DROPOUT_KEY.search(key))


def _has_effect(key: str, value: Any) -> bool:
    if key in _NO_EFFECT_KEYS:
        return False
    if key in _OPTIONAL_FEATURE_KEYS or _is_dropout(key):
        return bool(value)
    return value not in _NEUTRAL_VALUES.get(key, ())
