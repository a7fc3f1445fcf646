"""Settings as nested dictionaries: how they merge, and how they differ."""

import copy
import re
from typing import Any

from farspan.config.model import ROPE_KEYS, SCALING_KEYS, SECTIONS

Tree = dict[str, Any]
PATHS = ("path", "validation_path")  # a mapping under one of these is one value, and not a section


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """
    >>> flatten({"model": {"rope": {"theta": 5}}, "data": {"path": {"a.txt": 1}}})
    {'model.rope.theta': 5, 'data.path': {'a.txt': 1}}
    """
    flat: Tree = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value and name not in PATHS:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def differences(before: Tree, after: Tree) -> dict[str, str]:
    """
    >>> differences({"train": {"lr": 1, "rows": 2}}, {"train": {"lr": 3, "rows": 2}})
    {'train.lr': 'train.lr: 1 -> 3'}
    """
    old, new = flatten(before), flatten(after)
    return {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)}


def literal(value: Any) -> Any:
    """Escaped, so that OmegaConf reads no `${...}` in it. Stored text may be someone else's, and must stay text."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def merge(*trees: Tree) -> Tree:
    """Later trees win.

    >>> merge({"train": {"steps": 5, "lr": 1}}, {"train": {"epochs": 2}})
    {'train': {'lr': 1, 'epochs': 2}}
    """
    merged: Tree = {}
    for tree in trees:
        for name, value in tree.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict) and name not in PATHS:
                merged[name] = merge(_surviving(name, merged[name], value), value)
            else:
                merged[name] = copy.deepcopy(value)
    return merged


def _surviving(name: str, old: Tree, new: Tree) -> Tree:
    """The section `old`, without the keys that `new` stands in for."""
    if name == "train" and ("steps" in new or new.get("epochs") is not None):
        return {key: value for key, value in old.items() if key not in ("steps", "epochs")}
    if "scaling" in new and old.get("scaling", "none") not in ("none", new["scaling"]):
        # Another scaling starts afresh. One kind of layer drops only the keys that it would not read.
        return _unscaled(old, [] if name == "rope" else ROPE_KEYS.get(str(new["scaling"]), []))
    return old


def _unscaled(rope: Tree, kept: list[str]) -> Tree:
    """Without its factor and ramp. Layers with a scaling of their own keep what they took from it."""
    left = {key: value for key, value in rope.items() if key in kept or key not in SCALING_KEYS}
    for name in SECTIONS.values():
        if own := rope.get(name):
            taken = {key: rope[key] for key in ROPE_KEYS.get(str(own.get("scaling")), []) if key in rope}
            left[name] = taken | own if "scaling" in own else _unscaled(own, [])
    return left
