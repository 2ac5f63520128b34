"""Architectures from `transformers` at small sizes, through `from_torch` and `parallelize`.

    python benchmarks/transformers_models.py [MODEL_TYPE ...]

Each gets seeded weights and a padded batch. Its loss and gradients on 8 emulated devices are
compared with PyTorch's. The cluster has slow devices, or a model this small would be replicated.
It counts as split if, by XLA's count, a device executes at most a quarter of the FLOPs.
A model type that is not listed here gets the same reduced sizes, which suit most types.
"""

import sys
import time
import warnings

import jax
import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import shardplan

DEVICES, BATCH, SEQ, VOCAB = 8, 8, 16, 96
TOLERANCE = 1e-3  # Relative to the largest gradient.
CLUSTER = {
    "device": {"flops": 1e8, "memory": 8e10, "memory_bandwidth": 1e8},
    "levels": [{"size": DEVICES, "bandwidth": 5e10, "latency": 1e-9}],
}
# Each override applies to the configs that have its key.
SMALL = {
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 64,
    "sliding_window": 8,
    "image_size": 32,
    "patch_size": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "head_dim": 8,
    "d_kv": 8,
    "rotary_dim": 4,
    "n_group": 2,
    "topk_group": 1,
    "word_embed_proj_dim": 32,
    "num_mel_bins": 8,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 8),
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 1}
AUDIO_ENCODER = {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
ARCHITECTURES = {
    "CausalLM": {
        "llama": {},
        "gpt2": {},
        "gpt_neox": {},
        "opt": {},
        "bloom": {},
        "falcon": {},
        "phi3": {},
        "gemma3_text": {},
        "mamba": {},
        "mixtral": {},
        "qwen3_moe": {},
        "deepseek_v3": {},
        "gpt_oss": {},
    },
    "MaskedLM": {"bert": {}, "roberta": {}, "deberta-v2": {}, "modernbert": {}},
    "Seq2SeqLM": {"t5": {}, "bart": {}, "switch_transformers": {"num_sparse_encoder_layers": 1}},
    "ImageClassification": {
        "vit": {},
        "swin": {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2},
        "convnext": STAGES | {"num_stages": 2, "patch_size": 4},
        "resnet": STAGES,
    },
    "SpeechSeq2Seq": {"whisper": {"max_source_positions": 16}},
    "CTC": {"wav2vec2": {}},
}
# A model type that supports several tasks uses the first that is listed.
TASK_TABLES = {
    "CTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def get_task(family):
    for task, table in TASK_TABLES.items():
        if family in table:
            return task
    sys.exit(f"transformers has no model type {family!r} for {', '.join(TASK_TABLES)}")


def shrink_config(config):
    config_fields = config.to_dict()
    overrides = (
        SMALL
        | (LATENT if "kv_lora_rank" in config_fields else {})
        | (AUDIO_ENCODER if "conv_dim" in config_fields else {})
    )
    sizes = {config.attribute_map.get(key, key): size for key, size in overrides.items()}
    fields = {key: size for key, size in sizes.items() if key in config_fields}
    if len(kinds := list(dict.fromkeys(config_fields.get("layer_types") or []))) > 1:
        fields["layer_types"] = kinds[:2]
    for name in config.sub_configs:
        if sub_config := getattr(config, name, None):
            fields[name] = shrink_config(sub_config) | {"model_type": sub_config.model_type}
    return fields


def build_small_model(family, **overrides):
    task, kind = get_task(family), transformers.CONFIG_MAPPING[family]
    config = kind(**shrink_config(kind()) | ARCHITECTURES[task].get(family, {}) | overrides)
    config.decoder_start_token_id = 1
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # Many start at zero, which would mask gradient errors.
            weight += 0.05 * torch.randn_like(weight)
    return model


def make_batch(task):
    rng = np.random.default_rng(0)
    tokens = rng.integers(3, VOCAB, size=(BATCH, SEQ))
    is_real = np.arange(SEQ) < rng.integers(SEQ // 2, SEQ + 1, size=(BATCH, 1))
    labels = np.where(is_real, tokens, -100)

    def sample_noise(*shape):
        return rng.standard_normal((BATCH, *shape), np.float32)

    if task == "ImageClassification":
        return {"pixel_values": sample_noise(3, 32, 32), "labels": tokens[:, 0] % 2}
    if task == "SpeechSeq2Seq":
        return {"input_features": sample_noise(8, 32), "labels": labels}
    if task == "CTC":
        return {"input_values": sample_noise(400), "labels": labels}
    return {"input_ids": tokens * is_real, "attention_mask": is_real * 1, "labels": labels}


def compute_gradient_error(model, grads):
    expected = {name: x.grad for name, x in model.named_parameters()}
    largest = max(float(x.abs().max()) for x in expected.values() if x is not None)
    errors = [abs(grads[k] - (0 if x is None else x.numpy())).max() for k, x in expected.items()]
    return np.max(errors) / largest


def compare_with_torch(model, batch):
    """Returns the relative errors of the loss and gradients, and one device's FLOP fraction."""
    expected = model(**{name: torch.from_numpy(x) for name, x in batch.items()}).loss
    expected.backward()
    apply, params = shardplan.from_torch(model)
    step = jax.jit(jax.value_and_grad(lambda params, batch: apply(params, **batch)["loss"]))
    sharded_step = shardplan.parallelize(step, cluster=CLUSTER, microbatches=1)
    loss, grads = jax.device_get(sharded_step(params, batch))
    total_flops, device_flops = (
        x.lower(params, batch).cost_analysis()["flops"] for x in (step, sharded_step)
    )
    return (
        abs(loss / expected.item() - 1),
        compute_gradient_error(model, grads),
        device_flops / total_flops,
    )


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    shardplan.emulate_devices(DEVICES)
    print("| Model type | Task | Loss error | Gradient error | Matches | FLOPs | Split | CPU |")
    print("|---" * 8 + "|")
    passed = []
    for family in names or [x for families in ARCHITECTURES.values() for x in families]:
        task, start = get_task(family), time.process_time()
        try:
            *errors, flop_fraction = compare_with_torch(build_small_model(family), make_batch(task))
        except Exception as error:  # One failure should not hide the other rows.
            print(f"| `{family}` | {task} | {' '.join(repr(error).split())[:300]} |", flush=True)
            passed.append(False)
            continue
        checks = [np.max(errors) < TOLERANCE, flop_fraction <= 1 / 4]
        passed.append(all(checks))
        matches, is_split = ("yes" if x else "no" for x in checks)
        print(
            f"| `{family}` | {task} | {errors[0]:.0e} | {errors[1]:.0e} | {matches} "
            f"| {flop_fraction:.0%} | {is_split} | {time.process_time() - start:.0f} s |",
            flush=True,
        )
        jax.clear_caches()
    print(f"\n{sum(passed)} of {len(passed)} match PyTorch and are split.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
