"""Model settings as the config.json of a stock transformers class, or the reason why no class can hold them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from farspan.config.huggingface import FULL, INERT_SINKS, NAMES, ORIGINAL, SLIDING, window_of
from farspan.config.limits import MAX_LENGTH
from farspan.config.model import SECTIONS, ModelConfig, RopeConfig
from farspan.errors import require

CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
    "granite_swa": "GraniteSWA",
}
DRAFT = ".farspan-draft"  # where an export is written until it has passed its check


def check_target(folder: Path) -> None:
    taken = folder.exists() and (not folder.is_dir() or any(path.name != DRAFT for path in folder.iterdir()))
    require(not taken, f"{folder} exists and is not an empty folder; name a new one, or remove it")


def check_exportable(model: ModelConfig) -> None:
    """Refuses with every obstacle at once, and the overrides that give the nearest model without them."""
    qwen, ropes = model.qk_norm or model.qkv_bias, model.ropes
    require(
        model.qk_norm + model.qkv_bias + model.learned_sinks <= 1,
        "no transformers class has more than one of model.qk_norm, model.qkv_bias and model.learned_sinks; "
        "train a model with only one",
    )
    with_qwen = " together with QK-norm or biases"
    obstacles: dict[str, list[str]] = {}
    if any(layer.sink_tokens for layer in model.schedule):
        obstacles["sink tokens"] = ["sink_tokens=0"]
    if len(windows := {window for window in map(window_of, model.schedule) if window}) > 1:
        obstacles["windows of several sizes"] = [f"window={max(windows)}"]
    schemes = {SECTIONS[layer.kind]: layer.positions for layer in model.schedule}
    for section, scheme in schemes.items():
        if scheme == "alibi" or (scheme == "none" and qwen):
            reason = "ALiBi" if scheme == "alibi" else f"layers without RoPE{with_qwen}"
            obstacles.setdefault(reason, []).append(f"positions.{section}=rope")
    if model.positions.scale_length and "none" in schemes.values():
        obstacles["queries scaled by position"] = ["positions.scale_length=null"]
    if len(ropes) == 2:
        local, full = asdict(ropes["L"]), asdict(ropes["F"])
        changes = {key: f"rope.local.{key}={'null' if v is None else v}" for key, v in full.items() if v != local[key]}
        if (theta := changes.pop("theta", None)) and qwen:
            obstacles[f"a theta for each type of layer{with_qwen}"] = [theta]
        if ropes["L"].scaled != ropes["F"].scaled:
            obstacles["a RoPE scaling for each type of layer"] = list(changes.values())
    nearest = " ".join(f"model.{change}" for changes in obstacles.values() for change in changes)
    require(
        not obstacles,
        f"no transformers class has {' or '.join(obstacles)}; the nearest model that can be exported has `{nearest}`. "
        "That changes what it computes, so train with it in a last stage, or evaluate it first",
    )


def _family(model: ModelConfig, thetas: list[float], windows: list[int | None]) -> str:
    """The most widely served class that is exact."""
    if model.qk_norm or model.qkv_bias:
        return "qwen3" if model.qk_norm else "qwen2"
    if model.learned_sinks or len(set(thetas) - {0}) > 1:
        return "granite_swa"
    if 0 in thetas:
        return "smollm3"
    if len(set(windows)) > 1:
        return "ministral"
    return "mistral" if any(windows) or model.dim % model.heads else "llama"  # llama refuses such a width


def to_config(model: ModelConfig, length: int) -> dict[str, Any]:
    """`length` is the context that the model is known to handle. An extension by RoPE scaling may raise it."""
    check_exportable(model)
    ropes, windows = model.ropes, [window_of(layer) for layer in model.schedule]
    thetas = [ropes[layer.kind].theta if layer.kind in ropes else 0 for layer in model.schedule]
    family, rope = _family(model, thetas, windows), ropes.get("F") or ropes.get("L") or RopeConfig()
    scaling = {key: value for key, value in rope.scaled.items() if value is not None}
    scaling["rope_type"] = scaling.pop("scaling").replace("none", "default")
    original = scaling.pop("original_length", None)
    if rope.scaling == "dynamic":
        length = original  # where transformers starts to scale
    elif original:
        scaling[ORIGINAL], length = original, max(length, int(original * rope.factor))

    config = {"architectures": [f"{CLASSES[family]}ForCausalLM"], "model_type": family, "hidden_act": "silu"}
    config |= {theirs: getattr(model, ours) for ours, theirs in NAMES.items()}
    settings: dict[str, Any] = {"max_position_embeddings": length}
    settings["rope_parameters"] = {"rope_theta": rope.theta, **scaling}
    settings |= {"rope_theta": rope.theta, "rope_scaling": None if rope.scaling == "none" else scaling}  # older readers
    if family != "llama":
        settings["sliding_window"] = next(filter(None, windows), None)
    if family not in ("llama", "mistral"):
        settings["layer_types"] = [SLIDING if window else FULL for window in windows]
    if family in ("qwen2", "qwen3", "smollm3"):
        settings["use_sliding_window"] = any(windows)
    if family == "smollm3":
        settings["no_rope_layers"] = [int(theta > 0) for theta in thetas]
    if family == "granite_swa":
        settings |= {"layer_rope_theta": thetas, "attention_multiplier": model.head_dim**-0.5}
        settings[INERT_SINKS] = not model.learned_sinks
        settings["sliding_window"] = settings["sliding_window"] or MAX_LENGTH  # it builds that mask in any case
    return config | settings
