"""How long a context a model handles, and what a change to its RoPE does to that."""

from dataclasses import replace
from typing import Any

from farspan.config.data import DataConfig
from farspan.config.model import SECTIONS, ModelConfig, RopeConfig
from farspan.errors import require


def reach(rope: RopeConfig) -> int:
    """The range that a RoPE is set for, or 0 if it names none.

    >>> reach(RopeConfig(scaling="yarn", factor=4, original_length=8192))
    32768
    """
    factor = 1 if rope.scaling == "none" else rope.factor
    return int((rope.original_length or 0) * factor)


def widest_rope(model: ModelConfig) -> RopeConfig:
    return max(map(model.rope.of, model.ropes), key=reach, default=RopeConfig())


def context_length(model: ModelConfig) -> int:
    """0 for a new model whose settings say nothing of it."""
    return model.context_length or reach(widest_rope(model))


def extended(pretrained: ModelConfig, model: ModelConfig, said: dict[str, Any]) -> ModelConfig:
    """`model` with the context length that its RoPE gives the pretrained one. `said` holds the user's own keys."""
    before, after, length = widest_rope(pretrained), widest_rope(model), pretrained.context_length
    if not length or said.get("context_length") or not model.ropes:
        return model
    if after.scaling == "none":
        return model if before.scaling == "none" else replace(model, context_length=before.original_length or length)
    if after.scaling == before.scaling and reach(after) == reach(before):
        return model
    if after.scaling == before.scaling and reach(after) > reach(before):
        return replace(model, context_length=max(reach(after), length))

    rope = said.get("rope", {})
    chose_original = any("original_length" in keys for keys in (rope, *(rope.get(x, {}) for x in SECTIONS.values())))
    if after.original_length and not chose_original:
        factor = after.factor * length / after.original_length
        require(
            reach(after) >= length,
            f"{model.pretrained} handles {length:,} tokens, and this RoPE scaling only {reach(after):,}, because its "
            f"factor counts from original_length={after.original_length}. For {after.factor:g} times its length set "
            f"model.rope.factor={factor:g}; if you mean the shorter one, set model.context_length={reach(after)}",
        )
    return replace(model, context_length=reach(after) or length)


def check_skips(model: ModelConfig, data: DataConfig) -> None:
    """What data.skip_positions and data.stand_ins need."""
    ropes = [layer.rope for layer in model.schedule if layer.window is None]
    require(
        ropes and all(rope and rope.scaling != "dynamic" for rope in ropes),
        "data.skip_positions acts on full layers whose RoPE has a fixed scaling, and this model's do not; leave it out",
    )
    require(
        context_length(model) > data.length,
        f"data.skip_positions has nothing to skip, as rows of data.length={data.length} fill the model's context; "
        "extend it with model.rope or model.context_length, or use shorter rows",
    )
    require(
        not data.stand_ins or model.head_dim < 256,
        f"data.stand_ins widens heads, and kernels take none past 256; with model.head_dim={model.head_dim} use 0",
    )
