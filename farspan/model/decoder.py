"""The decoder: RMSNorm, grouped-query attention and a gated MLP, on one flat token axis.

T tokens, H query heads, G key/value heads, D head width. Parameters are made without values: weights.py has those.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from farspan.batch import Batch
from farspan.config.model import Layer, ModelConfig
from farspan.errors import require
from farspan.kernels.attention import Memo
from farspan.kernels.choose import choose
from farspan.kernels.dense import compiled, recomputed
from farspan.kernels.ops import linear, ops
from farspan.model.attend import Attend, AttentionSpec, WholeRow
from farspan.model.modules import Embedding, Linear, RMSNorm
from farspan.model.positions import BIAS_WIDTH, PositionTables, alibi_slopes, position_tables, rotate, with_bias
from farspan.model.wanted import NO_TOKENS, Wanted

# From the last hidden states [T, dim] and the output matrix [vocabulary, dim] to a loss, scores or logits.
# It runs inside the model because that is the only place where ZeRO-3 has the matrix whole.
Head = Callable[[Tensor, Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": F.silu, "geglu": partial(F.gelu, approximate="tanh")}


def hidden_states(hidden: Tensor, _: Tensor) -> Tensor:
    """The `Head` of a teacher, whose logits the loss makes a slice at a time."""
    return hidden


def _norm(config: ModelConfig, width: int, present: bool = True) -> nn.Module:
    return RMSNorm(width, config.norm_eps) if present else nn.Identity()


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Attention(nn.Module):
    """The projections around attention. Attention itself is an `Attend`, which knows where earlier keys are."""

    def __init__(self, config: ModelConfig, index: int, layer: Layer) -> None:
        super().__init__()
        self.config, self.index, self.layer = config, index, layer
        self.head_dim = config.head_dim
        q_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        self.qkv = Linear(config.dim, [q_width, kv_width, kv_width], config.qkv_bias)
        over_all_heads = config.qk_norm_over == "all"
        self.q_norm = _norm(config, q_width if over_all_heads else config.head_dim, config.qk_norm)
        self.k_norm = _norm(config, kv_width if over_all_heads else config.head_dim, config.qk_norm)
        self.sinks = nn.Parameter(torch.empty(config.heads)) if config.learned_sinks else None
        self.out = Linear(q_width, [config.dim], config.out_bias)
        # Kernels divide the scores by sqrt(D), so any other scale goes on the queries.
        self.query_scale = config.attention_scale * config.head_dim**0.5 if config.attention_scale else 1.0

    def project(self, x: Tensor, tables: PositionTables) -> tuple[Tensor, Tensor, Tensor]:
        """q [T, H, D], and k and v [T, G, D]. Tables with a bias widen D."""
        q, k, v = self.qkv(x).split(self.qkv.widths, -1)
        q = self.q_norm(q).unflatten(-1, (-1, self.head_dim))
        k = self.k_norm(k).unflatten(-1, (-1, self.head_dim))
        v = v.unflatten(-1, (-1, self.head_dim))
        if tables.cos is not None and tables.sin is not None:
            q = rotate(q, tables.cos, tables.sin)
            k = rotate(k, tables.cos, tables.sin)
        if tables.query_scale is not None:
            q = (q * tables.query_scale).to(k.dtype)
        q = _scaled(q, self.query_scale)
        if tables.query_bias is not None and tables.key_bias is not None:
            return with_bias(q, k, v, tables.query_bias, tables.key_bias)
        return q, k, v.contiguous()  # a view would keep the whole projection alive

    def spec(
        self,
        device: torch.device,
        dtype: torch.dtype,
        memo: Memo | None = None,
        wanted: tuple[range, ...] | None = None,
        biased: bool = False,
    ) -> AttentionSpec:
        config, layer = self.config, self.layer
        alibi = layer.positions == "alibi"
        width = self.head_dim + BIAS_WIDTH if biased else self.head_dim
        kernel = choose(config.kernel, device, dtype, config.heads, config.kv_heads, width, layer.window, alibi)
        slopes = alibi_slopes(config.heads, device) if alibi else None
        return AttentionSpec(self.index, kernel, layer.window, layer.sink_tokens, slopes, self.sinks, memo, wanted)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.gate_up = Linear(config.dim, [config.mlp_dim, config.mlp_dim])
        self.down = Linear(config.mlp_dim, [config.dim])

    def forward(self, x: Tensor) -> Tensor:
        # The activation is cheaper to compute again than to keep. Recomputation stops once it has the input of
        # `down`, so that product does not run twice.
        return recomputed(self.activate_and_project, self.gate_up(x))

    def activate_and_project(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return self.down(self.activation(gate) * up)


class Block(nn.Module):
    """One layer. Its halves before and after attention do not mix tokens, so they compile once for all documents."""

    def __init__(self, config: ModelConfig, index: int, layer: Layer, compile: bool = False) -> None:
        super().__init__()
        self.compiles = compile
        self.recompute = False  # run the layer again in the backward pass
        self.keep_attention = False  # but not its attention
        self.residual_scale = config.residual_scale
        pre_norm = config.norms in ("pre", "both")
        post_norm = config.norms in ("post", "both")
        self.attention_norm = _norm(config, config.dim, pre_norm)
        self.attention = Attention(config, index, layer)
        self.attention_post_norm = _norm(config, config.dim, post_norm)
        self.mlp_norm = _norm(config, config.dim, pre_norm)
        self.mlp = MLP(config)
        self.mlp_post_norm = _norm(config, config.dim, post_norm)

    def forward(self, x: Tensor, tables: PositionTables, attend: Attend, wanted: Wanted | None = None) -> Tensor:
        """The output of every token, or only of those that are `wanted`."""
        memo: Memo | None = {} if self.keep_attention else None
        biased = tables.key_bias is not None
        spec = self.attention.spec(x.device, x.dtype, memo, wanted.runs if wanted else None, biased)
        if self.recompute:
            return recomputed(self._layer, x, tables, attend, spec, wanted)
        return self._layer(x, tables, attend, spec, wanted)

    def _layer(
        self, x: Tensor, tables: PositionTables, attend: Attend, spec: AttentionSpec, wanted: Wanted | None
    ) -> Tensor:
        q, k, v = self._by_token(Block.before_attention, x, *tables)
        if wanted is None:
            (x,) = self._by_token(Block.after_attention, x, attend(q, k, v, spec))
            return x
        if not len(wanted.rows):  # only this layer's keys are needed, for a cache
            attend(q[:0], k, v, spec)
            return x[:0]
        # The number of wanted tokens changes from pass to pass, so they are not worth compiling for.
        attended = attend(q, k, v, spec)
        (x,) = ops(x).by_token(self.after_attention, x[wanted.rows], attended[wanted.rows])
        return x

    def before_attention(self, x: Tensor, *tables: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return self.attention.project(self.attention_norm(x), PositionTables(*tables))

    def after_attention(self, x: Tensor, attended: Tensor) -> tuple[Tensor]:
        branch = self.attention.out(attended[..., : self.attention.head_dim].flatten(1))
        x = x + _scaled(self.attention_post_norm(branch), self.residual_scale)
        branch = self.mlp(self.mlp_norm(x))
        x = x + _scaled(self.mlp_post_norm(branch), self.residual_scale)
        return (x,)

    def _by_token(self, half: Callable[..., Sequence[Tensor]], x: Tensor, *more: Tensor | None) -> Sequence[Tensor]:
        """Run one of the halves. It gives a tuple, each tensor of which has a row for each token."""
        # Compiling waits until here: while a model is built, ZeRO-3 replaces functions that the compiler remembers.
        half = compiled(half) if self.compiles else half
        return ops(x).by_token(partial(half, self), x, *more)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, compile: bool = False) -> None:
        super().__init__()
        assert config.vocab_size, "the tokenizer's size fills in model.vocab_size"
        self.config, self.schedule = config, config.schedule
        self.embed = Embedding(config.vocab_size, config.dim)
        self.blocks = nn.ModuleList(Block(config, index, layer, compile) for index, layer in enumerate(self.schedule))
        self.norm = RMSNorm(config.dim, config.norm_eps)
        self.head = None if config.tie_embeddings else Linear(config.dim, [config.vocab_size])

    def forward(self, batch: Batch, attend: Attend, head: Head | None, wanted: Wanted | None = None) -> Tensor:
        """What `head` makes of the batch, or of its `wanted` tokens. With no head, it only fills a cache."""
        if head is None:
            wanted = NO_TOKENS
        x = self.embedded(batch.tokens)
        for block, tables in zip(self.blocks, position_tables(self.config, batch), strict=True):
            # Earlier layers make the keys of every token for the next.
            x = block(x, tables, attend, wanted if block is self.blocks[-1] else None)
        if head is None:
            return x
        return head(self.last_hidden(x), self.output)

    def embedded(self, tokens: Tensor) -> Tensor:
        return _scaled(self.embed(tokens), self.config.embedding_scale)

    def last_hidden(self, x: Tensor) -> Tensor:
        """From the last block's output to the input of the output matrix."""
        return _scaled(self.norm(x), self.config.logit_scale)

    def logits(self, tokens: Tensor | Sequence[int]) -> Tensor:
        """One document: [T] to [T, vocabulary]."""
        ids = torch.as_tensor(tokens).cpu()
        vocabulary = self.embed.num_embeddings
        require(ids.ndim == 1 and len(ids), f"logits takes one document, of shape [T]; got {list(ids.shape)}")
        require(0 <= ids.min() <= ids.max() < vocabulary, f"token ids must be from 0 to {vocabulary - 1}")
        batch = Batch.pack([ids.numpy()]).to(self.device)
        return self(batch, WholeRow(batch.bounds), linear)

    def recompute(self, keep_attention: Collection[int] = ()) -> None:
        """Keep only each layer's input for the backward pass, and in the layers named, attention's results too."""
        for index, block in enumerate(cast(Sequence[Block], self.blocks)):
            block.recompute = True
            block.keep_attention = index in keep_attention

    @property
    def output(self) -> Tensor:
        """The output matrix [vocabulary, dim]."""
        return self.embed.weight if self.head is None else self.head.weight

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embed.weight.dtype
