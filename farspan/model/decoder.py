"""The decoder: pre-norm, RMSNorm, grouped-query attention and SwiGLU, on one flat token axis.

T tokens, H query heads, G key/value heads, D head width.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from farspan.batch import Batch
from farspan.config.model import ModelConfig
from farspan.errors import require
from farspan.kernels.choose import choose
from farspan.kernels.fused import rms_norm, swiglu
from farspan.kernels.linear import linear
from farspan.kernels.loss import compiled
from farspan.kernels.sizes import CPU_SLICE
from farspan.model.attend import Attend, Packed, Rule
from farspan.model.positions import Turn, alibi_slopes, rotate, turn

# From the last hidden states [T, dim] and the output matrix [vocabulary, dim] to a loss, scores or logits.
# It runs inside the model because that is the only place where ZeRO-3 has the matrix whole.
Head = Callable[[Tensor, Tensor], Tensor]


def _parameter(*shape: int, wanted: bool = True) -> nn.Parameter:
    """Without values: model/weights.py has those."""
    return nn.Parameter(torch.empty(shape)) if wanted else None  # type: ignore[return-value]


# The two halves of a layer are pure functions, since torch.compile cannot see through ZeRO-3's hooks on a module.
def _before_attention(
    x: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    query_scale: Tensor | None,
    *,
    weights: Sequence[Tensor],
    heads: int,
    kv_heads: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    norm, qkv, bias, q_norm, k_norm = weights
    projected = linear(rms_norm(x, norm, eps), qkv, bias).unflatten(1, (heads + 2 * kv_heads, -1))
    q, k, v = projected.split([heads, kv_heads, kv_heads], 1)
    if q_norm is not None:
        q, k = rms_norm(q, q_norm, eps), rms_norm(k, k_norm, eps)
    if cos is not None and sin is not None:
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    if query_scale is not None:
        q = (q * query_scale).to(k.dtype)
    return q, k, v.contiguous()  # a view would keep all of `projected` alive


def _after_attention(x: Tensor, attended: Tensor, *, weights: Sequence[Tensor], eps: float) -> tuple[Tensor]:
    out, norm, gate_up, down = weights
    x = x + linear(attended.flatten(1), out)
    return (x + swiglu(linear(rms_norm(x, norm, eps), gate_up), down),)


def _by_token(
    half: Callable[..., Sequence[Tensor]], x: Tensor, *more: Tensor | None, **settings: Any
) -> Sequence[Tensor]:
    """Neither half mixes tokens, so a CPU can take them a cache-sized slice at a time."""
    if not x.is_cpu or len(x) <= CPU_SLICE:
        return half(x, *more, **settings)
    slices = zip(*(repeat(None) if column is None else column.split(CPU_SLICE) for column in (x, *more)), strict=False)
    return [torch.cat(column) for column in zip(*(half(*columns, **settings) for columns in slices), strict=True)]


@cache
def _slopes(heads: int, device: torch.device) -> Tensor:
    return torch.tensor(alibi_slopes(heads), dtype=torch.float32, device=device)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, index: int, compile: bool) -> None:
        super().__init__()
        self.config, self.index, self.layer = config, index, config.schedule[index]
        # Not compiled yet: ZeRO-3 has replaced torch's constructors, and the compiler would remember the replacements.
        self.compiles = compile
        width = (config.heads + 2 * config.kv_heads) * config.head_dim
        self.attention_norm = _parameter(config.dim)
        self.qkv = _parameter(width, config.dim)
        self.qkv_bias = _parameter(width, wanted=config.qkv_bias)
        self.q_norm = _parameter(config.head_dim, wanted=config.qk_norm)
        self.k_norm = _parameter(config.head_dim, wanted=config.qk_norm)
        self.sinks = _parameter(config.heads, wanted=config.learned_sinks)
        self.out = _parameter(config.dim, config.heads * config.head_dim)
        self.mlp_norm = _parameter(config.dim)
        self.gate_up = _parameter(2 * config.mlp_dim, config.dim)
        self.down = _parameter(config.dim, config.mlp_dim)

    def rule(self, device: torch.device, dtype: torch.dtype) -> Rule:
        c, layer, alibi = self.config, self.layer, self.layer.positions == "alibi"
        kernel = choose(c.kernel, device, dtype, c.heads, c.kv_heads, c.head_dim, layer.window, alibi)
        slopes = _slopes(c.heads, device) if alibi else None
        return Rule(self.index, kernel, layer.window, layer.sink_tokens, slopes, self.sinks)

    def forward(self, x: Tensor, turn: Turn, attend: Attend, keys_only: bool) -> Tensor:
        c, halves = self.config, (_before_attention, _after_attention)
        before, after = map(compiled, halves) if self.compiles else halves
        weights = self.attention_norm, self.qkv, self.qkv_bias, self.q_norm, self.k_norm
        q, k, v = _by_token(before, x, *turn, weights=weights, heads=c.heads, kv_heads=c.kv_heads, eps=c.norm_eps)
        attended = attend(q[:0] if keys_only else q, k, v, self.rule(x.device, x.dtype))
        if keys_only:
            return x
        return _by_token(
            after, x, attended, weights=(self.out, self.mlp_norm, self.gate_up, self.down), eps=c.norm_eps
        )[0]


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, recompute: bool = False, compile: bool = False) -> None:
        super().__init__()
        assert config.vocab_size, "the tokenizer's size fills in model.vocab_size"
        self.config, self.recompute, self.schedule = config, recompute, config.schedule
        self.embed = _parameter(config.vocab_size, config.dim)
        self.blocks = nn.ModuleList(Block(config, index, compile) for index in range(config.layers))
        self.norm = _parameter(config.dim)
        self.head = _parameter(config.vocab_size, config.dim, wanted=not config.tie_embeddings)

    def forward(self, batch: Batch, attend: Attend, head: Head | None) -> Tensor:
        """What `head` makes of the batch. With no head, only fills the cache behind `attend`."""
        turns = {kind: turn(self.config, kind, batch) for kind in {layer.kind for layer in self.schedule}}
        # A CPU sums the table's gradient in the table's own type, and in bf16 a frequent token's sum stalls.
        widen = self.embed.is_cpu and self.embed.dtype == torch.bfloat16 and torch.is_grad_enabled()
        x = F.embedding(batch.tokens, self.embed.float() if widen else self.embed).to(self.norm.dtype)
        for block, layer in zip(self.blocks, self.schedule, strict=True):
            arguments = x, turns[layer.kind], attend, head is None and block is self.blocks[-1]
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(*arguments)
        if head is None:
            return x
        return head(rms_norm(x, self.norm, self.config.norm_eps), self.output)

    @property
    def output(self) -> Tensor:
        return self.embed if self.head is None else self.head

    def logits(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """One document: [T] to [T, vocabulary]."""
        ids = torch.as_tensor(tokens).cpu()
        require(ids.ndim == 1 and len(ids), f"logits takes one document, of shape [T]; got {list(ids.shape)}")
        require(0 <= ids.min() <= ids.max() < len(self.embed), f"token ids must be from 0 to {len(self.embed) - 1}")
        batch = Batch.pack([ids.numpy()]).to(self.embed.device)
        return self(batch, Packed(batch.bounds), linear)
