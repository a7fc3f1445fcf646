"""Parameters, FLOPs, the serving cache and the traffic between ranks."""

from collections.abc import Sequence
from itertools import pairwise

from farspan.config.model import SECTIONS, ModelConfig
from farspan.config.schema import Config
from farspan.parallel.shares import Box, full_shares, shards


def letters(model: ModelConfig) -> str:
    return "".join(layer.kind for layer in model.schedule)


def layer_matrices(model: ModelConfig) -> int:
    return model.dim * (2 * (model.heads + model.kv_heads) * model.head_dim + 3 * model.mlp_dim)


def embedding(model: ModelConfig) -> int:
    return (model.vocab_size or 0) * model.dim


def parameters(model: ModelConfig) -> int:
    vectors = 2 * model.dim + model.qk_norm * 2 * model.head_dim + model.learned_sinks * model.heads
    vectors += model.qkv_bias * (model.heads + 2 * model.kv_heads) * model.head_dim
    return model.layers * (layer_matrices(model) + vectors) + model.dim + embedding(model) * (2 - model.tie_embeddings)


def _pairs(length: int, reach: int | None) -> int:
    """
    >>> _pairs(4, None), _pairs(4, 2)
    (10, 7)
    """
    reach = min(reach or length, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


def training_flops(model: ModelConfig, bounds: Sequence[int]) -> float:
    """Forward and backward for one row: 6 for each matrix weight and token, and 12 H D for each visible pair.

    Work that is done twice, or on masked pairs, does not count.
    """
    reaches = [layer.window and layer.window + layer.sink_tokens for layer in model.schedule]
    pairs = sum(reaches.count(reach) * _pairs(b - a, reach) for reach in set(reaches) for a, b in pairwise(bounds))
    dense = model.layers * layer_matrices(model) + embedding(model)
    return 6.0 * dense * bounds[-1] + 12.0 * model.heads * model.head_dim * pairs


def cache_values(model: ModelConfig, length: int) -> int:
    """The numbers in the keys and values kept to generate after `length` tokens."""
    kept = (length if layer.window is None else layer.window - 1 + layer.sink_tokens for layer in model.schedule)
    return sum(min(length, tokens) for tokens in kept) * 2 * model.kv_heads * model.head_dim


def sp_values_sent(config: Config) -> int:
    """The numbers that the busiest rank sends for one row that is one document, forward and backward."""
    model, sp, length = config.model, config.parallel.sp, config.data.length
    held = shards(length, sp)
    queries, keys = full_shares((0, length), sp, model.heads, model.kv_heads)
    sent, forwards = [0] * sp, 1 + config.train.recompute

    def route(heads: int, wanted: list[Box], there: int, back: int) -> None:
        for source, tokens in enumerate(held):
            for target, box in enumerate(wanted):
                size = (Box(tokens, range(heads)) & box).size * (source != target)
                sent[source] += size * there
                sent[target] += size * back

    for layer in set(model.schedule):
        count = model.schedule.count(layer)
        wants = [keys]
        if layer.window is None:  # queries go out and outputs come back
            route(model.heads, queries, count * (forwards + 1), count * (forwards + 1))
        else:
            firsts = [(max(0, tokens.start - layer.window + 1), tokens.start) for tokens in held]
            sinks = [Box(range(min(layer.sink_tokens, first)), range(model.kv_heads)) for first, _ in firsts]
            wants = [sinks, [Box(range(*ends), range(model.kv_heads)) for ends in firsts]]
        for wanted in wants:
            route(model.kv_heads, wanted, 2 * count * forwards, 2 * count)
    return max(sent) * model.head_dim


def zero_bytes_sent(config: Config, world: int, rows: int, size: int) -> int:
    """By one rank in a step: gradients are reduced in fp32, and weights are gathered in their own type."""
    chunks = -(-config.data.length // (config.train.chunk or config.data.length))
    passes, zero = -(-rows // config.micro_rows) * chunks, config.parallel.zero
    gathers = passes * (2 + (chunks > 1)) if zero == 3 else 1
    return parameters(config.model) * (4 * (passes if zero > 1 else 1) + size * gathers) * (world - 1) // world


def warnings(config: Config, dp: int) -> list[str]:
    """Settings that work but are probably not what was meant."""
    model, length, found = config.model, config.data.length, []
    windows = [layer.window for layer in model.schedule if layer.window]
    if windows and min(windows) >= length:
        found.append(f"model.window={model.window} is no shorter than data.length={length}, so no layer is local")
    if model.receptive_field and model.receptive_field < length:
        found.append(
            f"no layer is full, so a token can draw on only the last {model.receptive_field:,} of a row's {length:,}; "
            "for retrieval, put an F in model.pattern"
        )
    if len(model.pattern) > model.layers:
        found.append(f"model.pattern={model.pattern} is longer than model.layers, so the layers are {letters(model)}")
    for kind, name in SECTIONS.items():
        rope = model.ropes.get(kind)
        if getattr(model.rope, name) and not rope:
            found.append(f"model.rope.{name} has no effect, as no {name} layer uses RoPE")
        if rope and rope.scaling not in ("none", "dynamic") and rope.factor == 1:
            found.append(f"the {rope.scaling} scaling of {name} layers extends nothing until model.rope.factor is set")
    if model.sink_tokens and not windows:
        found.append("model.sink_tokens has no effect, as no layer is local")
    if config.train.warmup > config.train.steps:
        found.append(f"train.warmup={config.train.warmup:.0f} outlasts train.steps, so train.lr is never reached")
    if config.train.schedule != "wsd" and config.train.decay != Config().train.decay:
        found.append("train.decay has no effect without train.schedule=wsd")
    if config.eval.tasks and not config.eval.every:
        found.append("eval.tasks has no effect with eval.every=0")
    if config.train.rows % dp:
        found.append(f"train.rows={config.train.rows} leaves ranks idle; use a multiple of {dp}, or raise parallel.sp")
    return found
