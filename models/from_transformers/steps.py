"""The training, prefill and decode steps of a `transformers` model."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from ...cluster import load_cluster
from ...errors import ShardplanError
from ...frontends.pytorch.apply import Apply
from ...frontends.signature import Function
from ...frontends.tracing import trace_function
from ...graph.analysis.liveness import Liveness
from ...layouts.layout import MAX_TENSOR_BYTES
from ...passes.manager import fuse_ops
from ..configs.ignored_fields import describe_ignored_fields
from ..model import Decoding, Model, build_inference_model
from ..training import build_training_model, compute_cross_entropy
from ..transformer import CHECKPOINT_POLICIES
from ..weights import Params, initialize_weights
from .inputs import infer_input_shapes, sample_inputs
from .modules import (
    build_config,
    build_meta_module,
    checkpoint_layers,
    find_model_class,
    list_unapplied_fields,
)


@dataclass(frozen=True, kw_only=True)
class TransformersModel:
    path: Path
    fields: dict[str, Any]
    dtype: str
    batch: int
    seq: int | None = None
    layers: int | None = None
    mode: str = "train"
    recompute: str = "none"
    scan: bool = False

    def build_model(self, name: str) -> Model:
        if self.scan or self.recompute == "attention":
            option = "--scan" if self.scan else "--recompute attention"
            raise ShardplanError(f"{option} is not supported for {name}, which transformers builds")
        module_class = find_model_class(self.path, self.fields)
        config = build_config(self.path, module_class, self.fields, self.layers)
        module = build_meta_module(self.path, module_class, config, self.dtype)
        inputs = infer_input_shapes(module, self.batch, self.seq, self.dtype)
        self._check_length(config, inputs)
        steps = {
            "train": self._build_training,
            "prefill": self._build_prefill,
            "decode": self._build_decode,
        }
        if self.mode != "train" and not (module.can_generate() and list(inputs) == ["input_ids"]):
            raise ShardplanError(
                f"--mode {self.mode} is for decoders; {module_class.__name__} only trains"
            )
        try:
            model = steps[self.mode](name, module, inputs)
        except RuntimeError as error:
            # PyTorch has no exception class for a tensor whose size overflows an int64.
            if "overflow" not in str(error):
                raise
            raise ShardplanError(
                f"{name}: a tensor exceeds the limit of {MAX_TENSOR_BYTES} bytes "
                f"({str(error).splitlines()[0]}); lower --batch or --seq"
            ) from error
        settings = [self.mode, self.dtype, f"batch {self.batch}"]
        settings += [f"seq {x.shape[1]}" for x in _list_token_inputs(inputs)[-1:]]
        ignored_fields = describe_ignored_fields(
            list_unapplied_fields(config, self.fields),
            self.mode == "train",
            default_reason=f"not declared by {type(config).__name__}, so it may have no effect",
        )
        settings.append(f"transformers' {module_class.__name__}")
        return replace(model, settings=", ".join(settings), ignored_config_fields=ignored_fields)

    def _check_length(self, config: Any, inputs: Params) -> None:
        if self.seq and not _list_token_inputs(inputs) and "input_values" not in inputs:
            raise ShardplanError(f"--seq is for text and audio; {self.path} sets its input's size")

    def _build_training(self, name: str, module: Any, inputs: Params) -> Model:
        policy = CHECKPOINT_POLICIES.get(self.recompute)
        if policy and not checkpoint_layers(module, policy):
            raise ShardplanError(f"{name} marks no layers to recompute; use --recompute auto")
        for submodule in module.modules():
            submodule.training = isinstance(submodule, torch.nn.modules.batchnorm._BatchNorm)
        apply = Apply(module)
        options: Params = {"use_cache": False} if module.can_generate() else {}

        @jax.jit  # Traced once for both the FLOP count and the step.
        def predict_logits(params: Params, inputs: Params) -> jax.Array:
            outputs, _ = apply(params, **inputs, **options, buffers=apply.buffers)
            return outputs["logits"] if "logits" in outputs else jax.tree.leaves(outputs)[0]

        def compute_loss(params: Params, batch: Params) -> jax.Array:
            logits = predict_logits(params, {key: batch[key] for key in inputs})
            return compute_cross_entropy(logits.astype(jnp.float32), batch["targets"])

        weights = {k: x.update(dtype=jnp.float32) for k, x in apply.get_parameters().items()}
        logits = predict_logits.eval_shape(weights, inputs)
        targets = {"targets": jax.ShapeDtypeStruct(logits.shape[:-1], jnp.int32)}
        token_inputs = _list_token_inputs(inputs)
        return build_training_model(
            name,
            compute_loss,
            weights,
            inputs | targets,
            lambda rng: (
                sample_inputs(inputs, _get_vocab_size(module), rng)
                | sample_inputs(targets, logits.shape[-1], rng)
            ),
            _count_matmul_flops(predict_logits, weights, inputs),
            tokens=token_inputs[-1].size if token_inputs else self.batch,
            unit="tokens" if token_inputs else "samples",
        )

    def _build_prefill(self, name: str, module: Any, inputs: Params) -> Model:
        apply, tokens = Apply(module), inputs["input_ids"]

        @jax.jit
        def run_prefill(params: Params, tokens: jax.Array) -> tuple[Any, jax.Array]:
            return _extend_cache(apply, module, params, None, tokens)

        return _build_inference(
            name, module, Function(run_prefill), apply.get_parameters(), (), tokens
        )

    def _build_decode(self, name: str, module: Any, inputs: Params) -> Model:
        apply, length = Apply(module), inputs["input_ids"].shape[1]

        def fill_cache(params: Params, tokens: jax.Array) -> Any:
            empty = transformers.StaticCache(module.config, max_cache_len=length)
            return _extend_cache(apply, module, params, empty, tokens)

        @jax.jit
        def run_decode(params: Params, cache: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
            new_cache, logits = _extend_cache(apply, module, params, cache, tokens)
            # Some caches keep a Python token count in their pytree, which would force a retrace.
            return jax.tree.structure(cache).unflatten(jax.tree.leaves(new_cache)), logits

        weights, tokens = apply.get_parameters(), jax.ShapeDtypeStruct((self.batch, 1), jnp.int32)
        prompts = tokens.update(shape=(self.batch, max(1, length - 1)))
        cache, _ = jax.eval_shape(fill_cache, weights, prompts)
        model = _build_inference(
            name, module, Function(run_decode, donate_argnums=1), weights, (cache,), tokens
        )
        return replace(model, decoding=Decoding(fill_cache, length, _get_vocab_size(module)))


def _extend_cache(
    apply: Apply, module: Any, params: Params, cache: Any, tokens: jax.Array
) -> tuple[Any, jax.Array]:
    """Returns `cache` with `tokens` appended, and the next token's logits."""
    parameters = inspect.signature(module.forward).parameters
    name = next((x for x in ("cache", "cache_params") if x in parameters), "past_key_values")
    options: Params = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    outputs = apply(params, input_ids=tokens, use_cache=True, **{name: cache}, **options)
    new_cache = next(
        outputs[x] for x in ("cache", "cache_params", "past_key_values") if x in outputs
    )
    return new_cache, outputs["logits"][:, -1]


def _build_inference(
    name: str,
    module: Any,
    function: Function,
    weights: Params,
    caches: tuple[Any, ...],
    tokens: Any,
) -> Model:
    def make_args() -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        text = sample_inputs({"ids": tokens}, _get_vocab_size(module), rng)["ids"]
        return initialize_weights(weights, rng), *initialize_weights(caches, rng), text

    args = weights, *caches, tokens
    return build_inference_model(
        name, function, args, make_args, model_flops=_count_matmul_flops(function.fn, *args)
    )


def _list_token_inputs(inputs: Params) -> list[Any]:
    return [x for name, x in inputs.items() if name.endswith("input_ids")]


def _get_vocab_size(module: Any) -> int:
    return getattr(module.config.get_text_config(), "vocab_size", 1)


def _count_matmul_flops(fn: Any, *args: Any) -> int:
    """Attention is fused first, so that masked scores are not counted."""
    function = Function(fn)
    graph = trace_function(function, function.split_call(args, {})[0]).graph
    runs = Liveness(fuse_ops(graph, load_cluster("h100:1"))).runs
    return round(sum(node.op.flops() * n for node, n in runs.items() if node.op.is_matmul))
