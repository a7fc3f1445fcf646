"""Parameters, FLOPs, the serving cache and the traffic between ranks."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from farspan.config.model import Layer, ModelConfig
from farspan.config.schema import Config
from farspan.kernels.mask import first_visible
from farspan.kernels.sizes import chunks
from farspan.parallel.shares import Box, full_shares, head_shares, shards


def letters(model: ModelConfig) -> str:
    return "".join(layer.kind for layer in model.schedule)


def layer_matrices(model: ModelConfig) -> int:
    return model.dim * (2 * (model.heads + model.kv_heads) * model.head_dim + 3 * model.mlp_dim)


def embedding(model: ModelConfig) -> int:
    return (model.vocab_size or 0) * model.dim


def parameters(model: ModelConfig) -> int:
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    vectors = (4 if model.norms == "both" else 2) * model.dim
    if model.qk_norm:
        vectors += q + kv if model.qk_norm_over == "all" else 2 * model.head_dim
    if model.qkv_bias:
        vectors += q + 2 * kv
    if model.out_bias:
        vectors += model.dim
    if model.learned_sinks:
        vectors += model.heads
    tables = 1 if model.tie_embeddings else 2
    return model.layers * (layer_matrices(model) + vectors) + model.dim + tables * embedding(model)


def trained_parameters(config: Config) -> int:
    """All of them, or under LoRA the adapters: for each of seven projections, the rank times its inputs and outputs."""
    model, rank = config.model, config.train.lora.rank
    if not rank:
        return parameters(model)
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    return model.layers * rank * (7 * model.dim + 2 * q + 2 * kv + 3 * model.mlp_dim)


def checkpoint_bytes(config: Config) -> int:
    return 12 * trained_parameters(config)  # fp32 weights and two moments


def visible_pairs(length: int, layer: Layer) -> int:
    """Of a query and a key, in one document.

    >>> visible_pairs(4, Layer(None, 0, "none", None)), visible_pairs(4, Layer(2, 0, "none", None))
    (10, 7)
    """
    reach = length if layer.window is None else min(layer.window + layer.sink_tokens, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def training_flops(model: ModelConfig, bounds: Sequence[int], frozen: bool = False) -> float:
    """Forward and backward for one row: 6 for each matrix weight and token, and 12 H D for each visible pair.

    A `frozen` weight takes 4. Work that is done twice, or on masked pairs, does not count.
    """
    lengths = Counter(end - start for start, end in pairwise(bounds))
    pairs = 0
    for layer, layers in Counter(model.schedule).items():
        pairs += layers * sum(documents * visible_pairs(length, layer) for length, documents in lengths.items())
    weights = model.layers * layer_matrices(model) + embedding(model)
    return (4.0 if frozen else 6.0) * weights * bounds[-1] + 12.0 * model.heads * model.head_dim * pairs


def cache_values(model: ModelConfig, length: int) -> int:
    """The numbers in the keys and values kept to generate after `length` tokens."""
    kept = (length if layer.window is None else layer.window - 1 + layer.sink_tokens for layer in model.schedule)
    return sum(min(length, tokens) for tokens in kept) * 2 * model.kv_heads * model.head_dim


def sp_values_sent(config: Config, keep_attention: Collection[int] = ()) -> int:
    """The numbers that the busiest rank sends for one row that is one document, forward and backward."""
    model, sp, row = config.model, config.parallel.sp, range(config.data.length)
    if sp == 1:
        return 0
    sent = [0] * sp

    def send(tokens: range, heads: int, wanted: Sequence[Box], there: int, back: int) -> None:
        """Count the ranks' shards of `tokens` going `there` to those that want them, and coming `back`."""
        for source, shard in enumerate(shards(tokens, sp)):
            for target, box in enumerate(wanted):
                if source != target:
                    size = (Box(shard, range(heads)) & box).size
                    sent[source] += size * there
                    sent[target] += size * back

    # Each kind of layer, whether it is recomputed, and whether it is the last, whose first pass needs no queries.
    kinds = Counter(
        (layer, config.train.recompute and index not in keep_attention, index == model.layers - 1)
        for index, layer in enumerate(model.schedule)
    )
    for tokens in chunks(row, config.train.chunk or len(row), sp):
        first_pass = tokens.stop < len(row)
        for (layer, recomputed, last), count in kinds.items():
            queries, keys = _wanted(config, layer, tokens)
            forwards = 1 + recomputed + first_pass
            # Queries and the output's gradient go there; the output and the queries' gradient come back.
            query_trips = count * (forwards + 1 - (first_pass and last))
            send(tokens, model.heads, queries, query_trips, query_trips)
            for wanted in keys:
                send(tokens, model.kv_heads, wanted, 2 * count * forwards, 2 * count)
    return max(sent) * model.head_dim


def _wanted(config: Config, layer: Layer, tokens: range) -> tuple[Sequence[Box], list[Sequence[Box]]]:
    """By rank, the queries that it fetches, and each set of keys."""
    model, sp, bounds = config.model, config.parallel.sp, (0, config.data.length)
    if config.train.chunk:
        queries, key_heads = head_shares(bounds, tokens, layer.window, sp, model.heads, model.kv_heads)
        return queries, [[Box(tokens, heads) for heads in key_heads]]
    if layer.window is None:
        queries, keys = full_shares(bounds, sp, model.heads, model.kv_heads)
        return queries, [keys]
    heads = range(model.kv_heads)
    halos = [range(first_visible(bounds, shard.start, layer.window), shard.start) for shard in shards(tokens, sp)]
    sinks = [range(min(layer.sink_tokens, halo.start)) for halo in halos]
    return [], [[Box(run, heads) for run in sinks], [Box(run, heads) for run in halos]]


def zero_bytes_sent(config: Config, world: int, passes: int, size: int) -> int:
    """By one rank in a step: gradients are reduced in fp32, and weights are gathered in their own type."""
    zero, trained = config.parallel.zero, trained_parameters(config)
    chunk_count = -(-config.data.length // (config.train.chunk or config.data.length))
    backward_passes = passes * chunk_count
    reduced = 4 * trained * (1 if zero == 1 else backward_passes)
    gathered = size * trained
    if zero == 3:
        first_passes = backward_passes - passes
        gathered = size * parameters(config.model) * (2 * backward_passes + first_passes)
    return (reduced + gathered) * (world - 1) // world
