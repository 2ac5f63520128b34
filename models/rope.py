"""Rotary position embeddings (RoPE), with the frequency scalings that transformers defines."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Unscaled RoPE. `attention_factor` multiplies the rotated queries and keys."""

    theta: float = 10_000
    attention_factor: float = 1

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        """Returns `head_dim // 2` angles per position. `context_length` is traced in decode."""
        return self.theta ** -np.linspace(0, 1, head_dim // 2, endpoint=False)


@dataclass(frozen=True, kw_only=True)
class LinearRope(Rope):
    """Divides frequencies by `factor`, and rotates only the first `rotary_fraction` of a head."""

    factor: float
    rotary_fraction: float = 1

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        is_rotated = np.arange(head_dim // 2) < self.rotary_fraction * head_dim // 2
        return is_rotated * super().compute_frequencies(head_dim, context_length) / self.factor


@dataclass(frozen=True, kw_only=True)
class DynamicRope(Rope):
    """Raises `theta` once the context exceeds `original_length` (dynamic NTK scaling)."""

    factor: float
    original_length: int

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        growth = 1 + self.factor * jnp.maximum(context_length / self.original_length - 1, 0)
        exponents = np.linspace(0, 1, head_dim // 2, dtype=np.float32)
        return super().compute_frequencies(head_dim, context_length) * growth**-exponents


@dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """Divides each frequency by its own factor: the long one beyond `original_length`."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_length: int

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        unscaled = super().compute_frequencies(head_dim, context_length)
        is_long = context_length > self.original_length
        return jnp.where(is_long, unscaled / self.long_factors, unscaled / self.short_factors)


@dataclass(frozen=True, kw_only=True)
class Llama3Rope(Rope):
    """Divides low frequencies by `factor`, keeps high ones, and interpolates between them.

    The two thresholds count full rotations within `original_length` positions.
    """

    factor: float
    low_rotation_count: float
    high_rotation_count: float
    original_length: int

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        unscaled = super().compute_frequencies(head_dim, context_length)
        rotation_counts = unscaled * self.original_length / math.tau
        thresholds = self.low_rotation_count, self.high_rotation_count
        return unscaled * np.interp(rotation_counts, thresholds, (1 / self.factor, 1))


@dataclass(frozen=True, kw_only=True)
class YarnRope(Llama3Rope):
    """Interpolates over frequency indices. `truncate` rounds the threshold indices outward."""

    truncate: bool

    def compute_frequencies(self, head_dim: int, context_length: Any) -> Any:
        start, stop = (
            head_dim / 2 * math.log(self.original_length / (math.tau * count), self.theta)
            for count in (self.high_rotation_count, self.low_rotation_count)
        )
        if self.truncate:
            start, stop = math.floor(start), math.ceil(stop)
        start, stop = max(start, 0), min(stop, head_dim - 1)
        ramp = np.clip((np.arange(head_dim // 2) - start) / (stop - start or 1e-3), 0, 1)
        unscaled = Rope.compute_frequencies(self, head_dim, context_length)
        return unscaled * (1 - ramp + ramp / self.factor)
