"""How a layer knows where its tokens are: RoPE with its scalings, ALiBi, or no positions."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from farspan.batch import Batch
from farspan.config.model import Layer, ModelConfig, RopeConfig

BIAS_WIDTH = 8  # the most gaps in a document; fused kernels take a head's width in multiples of this


class PositionTables(NamedTuple):
    """What a layer does to its queries and keys. All fp32, and None where it does not apply."""

    cos: Tensor | None = None  # [T, 1, D]
    sin: Tensor | None = None  # [T, 1, D], with its first half negated
    query_scale: Tensor | None = None  # [T, 1, 1]
    # The product of these two is added to a score. It is how the key of a stand-in counts for many.
    query_bias: Tensor | None = None  # [T, 1, BIAS_WIDTH]
    key_bias: Tensor | None = None  # the same shape


def frequencies(rope: RopeConfig, head_dim: int, extents: Tensor) -> Tensor:
    """Radians per token in fp64: [D / 2], or [T, D / 2] under dynamic scaling, which reads each document's length."""
    index = torch.arange(head_dim // 2, dtype=torch.float64, device=extents.device)
    base = rope.theta ** (-2 * index / head_dim)
    original = rope.original_length or 1
    match rope.scaling:
        case "none":
            return base
        case "linear":
            return base / rope.factor
        case "dynamic":
            stretch = rope.factor * extents.clamp_min(original).double() / original - (rope.factor - 1)
            return base * stretch[:, None] ** (-2 * index / max(head_dim - 2, 1))
        case "yarn":
            fast, slow = (
                head_dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
            slowed = (index - low) / (high - low or 0.001)
        case "llama3":
            turns = original * base / (2 * math.pi)
            slowed = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(base, base / rope.factor, slowed.clamp(0, 1))


def position_tables(config: ModelConfig, batch: Batch) -> list[PositionTables]:
    """For each layer. Layers with the same positions share them."""
    tables: dict[Hashable, PositionTables] = {}
    by_layer = []
    for layer in config.schedule:
        # A local layer never meets a long distance, so it does not skip.
        skips = batch.skips if layer.window is None else None
        key = layer.positions, layer.rope, skips is None
        if key not in tables:
            positions = batch.positions if skips is None else batch.positions + skips
            tables[key] = _tables(config, layer, replace(batch, positions=positions))
            if skips is not None and batch.gaps is not None and batch.stands_for is not None:
                tables[key] = _with_stand_ins(tables[key], batch.gaps, batch.stands_for)
        by_layer.append(tables[key])
    return by_layer


def _tables(config: ModelConfig, layer: Layer, batch: Batch) -> PositionTables:
    if layer.rope:
        # In fp32 the angle at position 1,000,000 is off by 0.03 radians.
        angles = batch.positions[:, None] * frequencies(layer.rope, config.head_dim, batch.extents)
        cos = (angles.cos() * layer.rope.amplitude).float()[:, None]
        sin = (angles.sin() * layer.rope.amplitude).float()[:, None]
        return PositionTables(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
    if layer.positions == "none" and config.positions.scale_length:
        scale = batch.positions.float().log1p() / math.log(config.positions.scale_length)
        return PositionTables(query_scale=scale.clamp_min(1)[:, None, None])
    return PositionTables()


def _with_stand_ins(tables: PositionTables, gaps: Tensor, stands_for: Tensor) -> PositionTables:
    """A key that counts n times has log(n) added to its score, by every query past the key's gap.

    >>> tables = _with_stand_ins(PositionTables(), torch.tensor([0, 0, 1]), torch.tensor([0, 9, 0]))
    >>> (tables.query_bias[:, 0] @ tables.key_bias[:, 0].T).exp().round().tolist()
    [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0], [1.0, 10.0, 1.0]]
    """
    gap = torch.arange(BIAS_WIDTH, device=gaps.device)
    is_past, is_in = gaps[:, None, None] > gap, gaps[:, None, None] == gap
    return tables._replace(query_bias=is_past.float(), key_bias=is_in * stands_for.float().log1p()[:, None, None])


def with_bias(q: Tensor, k: Tensor, v: Tensor, query_bias: Tensor, key_bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Wider heads whose scores hold the bias, so that no kernel has to know of it. Cut the output to the old width."""
    head_dim = q.shape[-1]
    # Kernels divide the scores by the root of the new width.
    q = _appended(q, query_bias * head_dim**0.5) * ((head_dim + BIAS_WIDTH) / head_dim) ** 0.5
    return q, _appended(k, key_bias), _appended(v, torch.zeros_like(key_bias))


def _appended(x: Tensor, to_each_head: Tensor) -> Tensor:
    return torch.cat([x, to_each_head.to(x.dtype).expand(-1, x.shape[1], -1)], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + D / 2) of x [T, heads, D]."""
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin).to(x.dtype)


@cache
def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for the largest power of two, and the values between its terms for the other heads.

    >>> alibi_slopes(3, torch.device("cpu")).tolist()
    [0.0625, 0.00390625, 0.25]
    """
    whole = 2 ** (heads.bit_length() - 1)
    steps = [head + 1.0 for head in range(whole)] + [head + 0.5 for head in range(heads - whole)]
    return torch.tensor([2 ** (-8 * step / whole) for step in steps], dtype=torch.float32, device=device)
