"""From a config.json to the keys of ModelConfig, and back. What we cannot compute exactly is refused by name."""

import json
import math
from dataclasses import replace
from typing import Any

from farspan.config.limits import MAX_LENGTH
from farspan.config.model import ModelConfig, RopeConfig
from farspan.config.reach import context_length, reach
from farspan.errors import require
from farspan.hf import layers
from farspan.hf.families import FAMILIES, Family
from farspan.hf.layers import FULL, SLIDING, supported

Tree = dict[str, Any]

NAMES = {
    "layers": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
# Keys that change the arithmetic of any class, with the one value that we compute.
ONLY = {
    "mlp_bias": False,
    "quantization_config": None,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    "is_causal": True,
}


def from_config(config: Tree) -> Tree:
    """`config` must have its class's defaults filled in."""
    family = FAMILIES[config["model_type"]]
    for key, only in (ONLY | family.fixed).items():
        supported(config.get(key) in (None, only), key, config.get(key), "none" if only is None else json.dumps(only))
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    config = config | {"head_dim": head_dim}

    settings: Tree = {ours: config[theirs] for ours, theirs in NAMES.items()} | {"family": family.model_type}
    if family.attention_bias:
        settings["qkv_bias"] = settings["out_bias"] = config["attention_bias"]
    settings |= family.switches | family.read(config)
    if math.isclose(settings.get("attention_scale", 0), head_dim**-0.5):
        del settings["attention_scale"]

    types = _layer_types(family, config)
    kinds = "".join("L" if kind == SLIDING else "F" for kind in types)
    settings["pattern"] = layers.shortest_unit(kinds)
    if "L" in kinds:
        settings["window"] = config["sliding_window"]

    ropes = _layer_ropes(family, config, types)
    settings |= layers.position_settings(ropes, kinds, family.rope_by_type)
    # A scaling's range can exceed max_position_embeddings, and servers then take the range.
    ranges = [reach(rope) for rope in ropes if rope and rope.scaling != "llama3"]
    settings["context_length"] = max([config["max_position_embeddings"], *ranges])
    return settings


def _layer_types(family: Family, config: Tree) -> list[str]:
    windowed = family.windows != "none" and config["sliding_window"]
    if family.windows == "switched":
        windowed = windowed and config["use_sliding_window"]
    types = config.get("layer_types") or [SLIDING if windowed else FULL] * config["num_hidden_layers"]
    supported(set(types) <= {SLIDING, FULL}, "layer_types", sorted(set(types)), f"only {SLIDING} and {FULL}")
    require(
        windowed or SLIDING not in types,
        f"layer_types has {SLIDING}, but this {family.model_type} model has no window in force; remove layer_types, "
        "and set model.pattern and model.window",
    )
    return types


def _layer_ropes(family: Family, config: Tree, types: list[str]) -> list[RopeConfig | None]:
    def read(parameters: Tree) -> RopeConfig:
        length = config["max_position_embeddings"]
        rope = layers.read_rope(parameters, length)
        if rope.scaling == "linear" and family.linear_length_is_scaled:
            return replace(rope, original_length=int(length / rope.factor))
        return rope

    if family.rope_by_type:
        return [read(config["rope_parameters"][kind]) for kind in types]
    rope = read(config["rope_parameters"])
    thetas = family.thetas(config) if family.thetas else [rope.theta] * len(types)
    require(len(thetas) >= len(types), f"it gives positions for {len(thetas)} layers; give all {len(types)}")
    return [replace(rope, theta=theta) if theta else None for theta in thetas[: len(types)]]


def to_config(family: Family, model: ModelConfig) -> Tree:
    """The config.json of this class that comes nearest to the model. `choose` finds a class where it is exact."""
    config = {"architectures": [family.architecture], "model_type": family.model_type, **family.fixed}
    config |= {theirs: getattr(model, ours) for ours, theirs in NAMES.items()}
    if family.attention_bias:
        config["attention_bias"] = model.qkv_bias or model.out_bias
    return config | _window_keys(family, model) | _rope_keys(family, model) | family.write(model)


def held_by(family: Family, model: ModelConfig) -> ModelConfig:
    """The model that comes back from an export as this class."""
    return ModelConfig.of(from_config(to_config(family, model)))


def _window_keys(family: Family, model: ModelConfig) -> Tree:
    windows = layers.windows_of(model)
    window = max(filter(None, windows), default=None)
    types = [SLIDING if size else FULL for size in windows]
    match family.windows:
        case "none":
            return {}
        case "all":
            return {"sliding_window": window}
        case "switched":
            return {"layer_types": types, "sliding_window": window, "use_sliding_window": window is not None}
        case "by layer":
            # These classes build the window's mask even if no layer uses it.
            return {"layer_types": types, "sliding_window": window or MAX_LENGTH}


def _rope_keys(family: Family, model: ModelConfig) -> Tree:
    """A class with one RoPE takes the full layers'."""
    ropes = {SLIDING: model.ropes.get("L"), FULL: model.ropes.get("F")}
    rope = ropes[FULL] or ropes[SLIDING] or RopeConfig()
    parameters = layers.write_rope(rope)
    if family.rope_by_type:
        for layer, window in zip(model.schedule, layers.windows_of(model), strict=True):
            ropes[SLIDING if window else FULL] = layer.rope
        rope = ropes[FULL] or rope
        parameters = {kind: layers.write_rope(own or rope) for kind, own in ropes.items()}

    length = context_length(model) or MAX_LENGTH
    for own in filter(None, ropes.values()):
        if own.scaling == "dynamic":
            length = own.original_length or length  # transformers starts to scale there
    if rope.scaling == "linear" and not family.linear_length_is_scaled:
        length = math.ceil(length / rope.factor)  # vLLM and SGLang multiply it by the factor
    keys = {"max_position_embeddings": length, "rope_parameters": parameters}

    # transformers 4, and the converters that follow it, read these two.
    scaling = layers.write_rope(rope)
    keys["rope_theta"] = scaling.pop("rope_theta")
    keys["rope_scaling"] = None if rope.scaling == "none" else scaling
    return keys
