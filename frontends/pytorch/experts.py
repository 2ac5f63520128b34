"""Lowers the experts of a `transformers` MoE layer to a sort and grouped matmuls.

The library's loop over experts cannot be traced, because its shapes depend on the routing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import lax

from .calls import call_jax_function


class _Routing:
    """A permutation with one row per (token, selected expert) pair, sorted by expert."""

    def __init__(self, choices: Any, expert_count: int) -> None:
        self._choices = choices
        self._order = call_jax_function(lambda x: jnp.argsort(x.ravel()), choices)
        self._sizes = call_jax_function(
            lambda x: jnp.bincount(x.ravel(), length=expert_count), choices
        ).int()

    def get_expert_ids(self) -> Any:
        return self._choices.flatten()[self._order]

    def dispatch_tokens(self, tokens: Any) -> Any:
        return call_jax_function(
            lambda x, order: x[order // self._choices.shape[1]], tokens, self._order
        )

    def multiply_groups(self, rows: Any, weights: Any) -> Any:
        """`weights` is [expert, input, output]."""
        return call_jax_function(lax.ragged_dot, rows.to(weights.dtype), weights, self._sizes)

    def combine_rows(self, rows: Any, gates: Any) -> Any:
        rows = call_jax_function(lambda x, order: x[jnp.argsort(order)], rows, self._order)
        return (rows.view(*self._choices.shape, -1) * gates[..., None]).sum(1)


def get_grouped_forward(module: torch.nn.Module) -> Callable[..., Any] | None:
    """Returns a replacement for `module.forward`, or None if `module` is not a set of experts."""
    # `transformers.integrations.use_experts_implementation` sets these on most expert modules.
    if all(hasattr(module, x) for x in ("has_gate", "has_bias", "is_transposed", "down_proj")):
        return functools.partial(_run_stacked_experts, module)
    legacy_forward = {
        "DbrxExperts": _run_dbrx_experts,
        "SwitchTransformersExperts": _run_switch_experts,
    }.get(type(module).__name__)
    is_transformers = type(module).__module__.startswith("transformers.")
    return functools.partial(legacy_forward, module) if legacy_forward and is_transformers else None


def _run_stacked_experts(
    module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    routing = _Routing(top_k_index, len(module.down_proj))

    def project_rows(name: str, rows: Any) -> Any:
        weights = getattr(module, name)
        rows = routing.multiply_groups(rows, weights if module.is_transposed else weights.mT)
        if not module.has_bias:
            return rows
        return rows + getattr(module, f"{name}_bias")[routing.get_expert_ids()]

    rows = routing.dispatch_tokens(hidden_states)
    if module.has_gate:
        rows = module._apply_gate(project_rows("gate_up_proj", rows))
    else:
        rows = module.act_fn(project_rows("up_proj", rows))
    rows = project_rows("down_proj", rows)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routing.get_expert_ids())
    return routing.combine_rows(rows, top_k_weights).to(hidden_states.dtype)


def _run_dbrx_experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    routing, mlp = _Routing(top_k_index, module.num_experts), module.mlp
    gate, up, down = (x.unflatten(0, (module.num_experts, -1)) for x in (mlp.w1, mlp.v1, mlp.w2))
    rows = routing.dispatch_tokens(hidden_states.flatten(0, -2))
    activations = mlp.activation_fn(routing.multiply_groups(rows, gate.mT))
    rows = routing.multiply_groups(activations * routing.multiply_groups(rows, up.mT), down)
    return routing.combine_rows(rows, top_k_weights).view_as(hidden_states)


def _run_switch_experts(
    module: Any, hidden_states: Any, selected_experts: Any, routing_weights: Any
) -> Any:
    """`selected_experts` is one-hot, or all zeros for a token beyond its expert's capacity."""
    routing, first = _Routing(selected_experts.argmax(-1), module.num_experts), module.expert_0
    up = torch.stack([expert.wi.weight.T for expert in module.values()])
    down = torch.stack([expert.wo.weight.T for expert in module.values()])
    rows = routing.dispatch_tokens(hidden_states)
    rows = first.dropout(first.act(routing.multiply_groups(rows, up)))
    gates = routing_weights * selected_experts.any(-1)
    return routing.combine_rows(routing.multiply_groups(rows, down), gates).to(hidden_states.dtype)
