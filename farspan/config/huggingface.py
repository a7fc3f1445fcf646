"""A Hugging Face config.json as our model settings. What we cannot compute exactly is refused by name."""

import json
import math
from pathlib import Path
from typing import Any

from farspan.config.limits import MAX_LENGTH
from farspan.config.model import ROPE_KEYS, Layer
from farspan.errors import UserError, require

Tree = dict[str, Any]

SLIDING, FULL = "sliding_attention", "full_attention"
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
ORIGINAL = "original_max_position_embeddings"
INERT_SINKS = "farspan_inert_sinks"  # granite_swa always has sink logits; this marks those that only fill the place

# What each class assumes for a key that config.json leaves out.
_USUAL = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 1e4, "max_position_embeddings": 32768}
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_TIED = {"num_key_value_heads": 4, "tie_word_embeddings": True}
_DEFAULTS: dict[str, Tree] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "smollm3": _TIED | {"rope_theta": 2e6, "no_rope_layer_interval": 4},
    "granite_swa": _TIED | {"rms_norm_eps": 1e-5, "sliding_window": 128, "max_position_embeddings": 8192},
}
# Keys that change the arithmetic, with the one value that we compute.
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    "is_causal": True,
}


def window_of(layer: Layer) -> int | None:
    """No row is longer than MAX_LENGTH, so such a window is none."""
    return layer.window if layer.window and layer.window < MAX_LENGTH else None


def read_config(folder: Path) -> Tree:
    """config.json, with its class's defaults filled in."""
    file = folder / "config.json"
    try:
        raw = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object ({error}); mend it or fetch it again") from None
    family = str(raw.get("model_type"))
    require(family in _DEFAULTS, f"{file} has model_type {family}; use a model of type {', '.join(_DEFAULTS)}")
    return _USUAL | _DEFAULTS[family] | raw


def read_settings(folder: Path) -> Tree:
    """The keys of ModelConfig."""
    raw = read_config(folder)
    try:
        return _settings(raw)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} has no {error}; add it, or fetch the file again") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{folder / 'config.json'} has an impossible value ({error}); mend it") from None


def _supported(condition: Any, key: str, value: Any, instead: Any) -> None:
    require(condition, f"{key}={json.dumps(value):.80} is not supported; use a model that has {instead}")


def _settings(raw: Tree) -> Tree:
    family = raw["model_type"]
    for key, only in _ONLY.items():
        _supported(raw.get(key) in (None, only), key, raw.get(key), "none" if only is None else json.dumps(only))
    raw["head_dim"] = raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
    raw["num_key_value_heads"] = raw.get("num_key_value_heads") or raw["num_attention_heads"]
    if family == "granite_swa":
        scale = raw.get("attention_multiplier", 1.0)
        _supported(math.isclose(scale, raw["head_dim"] ** -0.5), "attention_multiplier", scale, "1 / sqrt(head_dim)")
    settings = {ours: raw[theirs] for ours, theirs in NAMES.items()}
    settings |= {"qk_norm": family == "qwen3", "qkv_bias": family == "qwen2"}
    settings["learned_sinks"] = family == "granite_swa" and not raw.get(INERT_SINKS)

    rope = _rope(raw)
    thetas = _thetas(raw, rope["theta"])
    local = _local_layers(raw, thetas)
    if not any(local) and len(set(thetas)) > 1:
        # Positions go by layer type. SmolLM3 mixes them among full layers, so one sort is local with no real limit.
        local, raw["sliding_window"] = [theta == max(thetas) for theta in thetas], MAX_LENGTH
    settings["pattern"] = _unit("".join("L" if is_local else "F" for is_local in local))
    if any(local):
        settings["window"] = raw["sliding_window"]
    theta_of = dict(zip(local, thetas, strict=True))
    alike = all(theta_of[is_local] == theta for is_local, theta in zip(local, thetas, strict=True))
    key = "no_rope_layers" if family == "smollm3" else "layer_rope_theta"
    _supported(alike, key, raw.get(key), "one value for all sliding layers and one for all full layers")
    rope["theta"] = theta_of.get(False) or theta_of.get(True) or rope["theta"]
    if theta_of.get(True) not in (None, 0, rope["theta"]):
        rope["local"] = {"theta": theta_of[True]}
    positions = {"local" if is_local else "full": "none" for is_local, theta in theta_of.items() if not theta}
    return settings | {"rope": rope, "positions": positions}


def _rope(raw: Tree) -> Tree:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    given = {key: value for key, value in dict(given).items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    scaling = "none" if kind == "default" else kind
    _supported(scaling in ROPE_KEYS, "rope_type", kind, "default, linear, dynamic, yarn or llama3")
    length, stated = raw["max_position_embeddings"], given.pop(ORIGINAL, None)
    if scaling in ("yarn", "llama3"):  # the others do not read the key
        length = raw.get(ORIGINAL) or stated or length
    rope = {"theta": given.pop("rope_theta", raw["rope_theta"]), "scaling": scaling, "original_length": length}
    rope |= {key: given.pop(key) for key in ROPE_KEYS[scaling] if key in given}
    if scaling != "none" and "factor" not in rope:
        require(scaling == "yarn", f"rope_type {kind} has no factor; add it")
        rope["factor"] = raw["max_position_embeddings"] / length
    for key, value in given.items():
        harmless = (key, value) in (("partial_rotary_factor", 1), ("truncate", True))
        _supported(harmless, f"the RoPE key {key}", value, "no such key")
    return rope


def _per_layer(raw: Tree, key: str, default: list[Any]) -> list[Any]:
    values = raw.get(key) or default
    require(len(values) >= len(default), f"{key} has {len(values)} entries; give one for each of {len(default)} layers")
    return values[: len(default)]


def _thetas(raw: Tree, theta: float) -> list[float]:
    """Of each layer, and 0 where it has no RoPE."""
    layers = range(raw["num_hidden_layers"])
    if raw["model_type"] == "smollm3":  # in no_rope_layers, 1 means that the layer does use RoPE
        usual = [(index + 1) % raw["no_rope_layer_interval"] for index in layers]
        return [theta * bool(used) for used in _per_layer(raw, "no_rope_layers", usual)]
    same = [theta] * len(layers)
    return _per_layer(raw, "layer_rope_theta", same) if raw["model_type"] == "granite_swa" else same


def _local_layers(raw: Tree, thetas: list[float]) -> list[bool]:
    family, layers = raw["model_type"], range(len(thetas))
    switched = family in ("qwen2", "qwen3", "smollm3")
    on = family != "llama" and raw.get("sliding_window") and (raw.get("use_sliding_window") or not switched)
    match family:
        case "qwen2" | "qwen3":
            usual = [index >= raw["max_window_layers"] for index in layers]
        case "smollm3":
            usual = [not theta for theta in thetas]
        case _:
            usual = [family != "granite_swa" or index % 4 > 0 for index in layers]
    types = _per_layer(raw, "layer_types", [SLIDING if on and local else FULL for local in usual])
    _supported(set(types) <= {SLIDING, FULL}, "layer_types", sorted(set(types)), f"only {SLIDING} and {FULL}")
    require(
        on or SLIDING not in types,
        f"layer_types has {SLIDING}, but this {family} model has no window in force; remove layer_types, "
        "and set model.pattern and model.window",
    )
    return [kind == SLIDING for kind in types]


def _unit(pattern: str) -> str:
    """
    >>> _unit("LLFLLFLL"), _unit("FFFF"), _unit("FFL")
    ('LLF', 'F', 'FFL')
    """
    return next(pattern[:n] for n in range(1, len(pattern) + 1) if pattern.startswith(pattern[n:]))
