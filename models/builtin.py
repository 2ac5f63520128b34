"""The built-in models, and the options that modify a model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import ShardplanError, create_unknown_name_error
from .dlrm import DLRM
from .language import LanguageModel, create_gpt2
from .lora import add_lora_adapters
from .model import Model
from .quantization import quantize_model
from .resnet import ResNet
from .rope import Rope

if TYPE_CHECKING:
    from .from_transformers.steps import TransformersModel

Architecture = LanguageModel | ResNet | DLRM

_INFERENCE_BATCH = {"prefill": 8, "decode": 64}  # Upper bounds of the default batch size.
_LLAMA3 = LanguageModel(
    vocab=128256,
    width=4096,
    layers=32,
    heads=32,
    kv_heads=8,
    head_width=128,
    hidden=14336,
    rope=Rope(theta=5e5),
    batch=64,
    seq=8192,
    recompute="full",
)
BUILT_IN: dict[str, Architecture] = {
    "gpt2-tiny": create_gpt2(vocab=1536, width=192, heads=6, layers=2, positions=64, batch=24),
    "gpt2": create_gpt2(vocab=50257, width=768, heads=12, layers=12, positions=1024, batch=8),
    "llama3-8b": _LLAMA3,
    "llama3-70b": replace(_LLAMA3, width=8192, layers=80, heads=64, hidden=28672, batch=512),
    "llama3-405b": replace(_LLAMA3, width=16384, layers=126, heads=128, hidden=53248, batch=2048),
    "mixtral-8x7b": replace(
        _LLAMA3, vocab=32000, rope=Rope(theta=1e6), experts=8, chosen_experts=2, seq=4096
    ),
    "resnet50": ResNet(),
    "dlrm": DLRM(),
}


def build_named_model(name: str, **options: Any) -> Model:
    if name not in BUILT_IN:
        raise create_unknown_name_error("model", name, BUILT_IN)
    return configure_model(name, BUILT_IN[name], **options)


def configure_model(
    name: str,
    architecture: "Architecture | TransformersModel",
    lora: int | None = None,
    weights: str | None = None,
    **options: Any,
) -> Model:
    """`options` are the command line's: batch, seq, layers, mode, dtype, recompute and scan."""
    for option, value in ("lora", lora), ("weights", weights):
        if value and not hasattr(architecture, "mode"):
            options[option] = value  # The next loop rejects it.
    if options.get("mode") == "train":  # The default, and the only mode of some models.
        del options["mode"]
    for option in options:
        if not hasattr(architecture, option):
            raise ShardplanError(
                f"--{option} is for transformers; {name} accepts only --batch and --dtype"
            )
    if mode := options.get("mode"):
        options.setdefault("batch", min(architecture.batch, _INFERENCE_BATCH[mode]))
        if options.setdefault("recompute", "none") != "none":
            raise ShardplanError(f"--mode {mode} has no backward pass; leave out --recompute")
        if lora:
            raise ShardplanError("--lora is for training; leave it out, or leave out --mode")
    elif weights and not lora:
        raise ShardplanError(
            f"{weights} weights cannot be trained; add --lora RANK to freeze them, or --mode serve"
        )
    architecture = replace(architecture, **options)
    model = architecture.build_model(name)
    if lora:
        return add_lora_adapters(model, lora, architecture.dtype, weights)
    return quantize_model(model, weights) if weights else model
