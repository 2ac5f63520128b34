"""A model: a function, with arguments for planning and running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..frontends.roles import Role, Roles
from ..frontends.signature import Function
from .weights import count_parameters


class Training(NamedTuple):
    """A loss function of weights and a batch, and a generator of random batches."""

    loss: Callable[[Any, Any], Any]
    make_batch: Callable[[Any], Any]


class Decoding(NamedTuple):
    """`prefill` maps weights and prompts to their cache entries and the next token's logits."""

    prefill: Callable[[Any, Any], Any]
    length: int
    vocab: int


@dataclass(frozen=True)
class Model:
    """`args` may be shapes, and `make_args` returns arrays. The other fields are optional."""

    name: str
    function: Function
    args: tuple[Any, ...]
    make_args: Callable[[], tuple[Any, ...]]
    roles: Roles = None  # One per entry of `args`.
    parameters: int | None = None
    tokens: int | None = None  # Per step, counted in `unit`.
    unit: str = "tokens"
    model_flops: int | None = None  # Matmul FLOPs per step, without recomputation.
    settings: str = ""  # The effective options, for display.
    training: Training | None = None
    decoding: Decoding | None = None
    # The value of each config field that the model does not apply, with the reason.
    ignored_config_fields: dict[str, str] = field(default_factory=dict)

    def get_metadata(self) -> dict[str, Any]:
        """Returns the first keys of every command's JSON."""
        return {
            "model": self.name,
            "settings": self.settings,
            "parameters": self.parameters,
            "ignored_config_fields": self.ignored_config_fields,
        }


def build_inference_model(
    name: str,
    function: Function,
    args: tuple[Any, ...],
    make_args: Callable[[], tuple[Any, ...]],
    **fields: Any,
) -> Model:
    """`args` are the weights, any caches, and the tokens. `fields` are passed to `Model`."""
    weights, *caches, tokens = args
    roles = Role.WEIGHTS, *(Role.CACHE for _ in caches), Role.BATCH
    return Model(
        name, function, args, make_args, roles, count_parameters(weights), tokens.size, **fields
    )
