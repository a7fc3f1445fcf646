"""Defaults, then a pretrained model's shape, then YAML, then a stage, then dotted overrides."""

import copy
import difflib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from farspan import store
from farspan.config.model import ROPE_KEYS, SCALING_KEYS, SECTIONS, ModelConfig, RopeConfig
from farspan.config.parse import parse
from farspan.config.pretrained import settings_of
from farspan.config.schema import Config
from farspan.errors import UserError, require

Tree = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, checkout
KEPT = "pretrained.json"  # in the run folder
# One run has one folder, one seed and one tokenizer.
_FIXED = ("run", "wandb", "model.pretrained", "data.tokenizer", "data.vocab_size", "data.validation")

# On a command line these are taken as typed. YAML would read `007` as a number and cut `a #b` short.
_TEXT = "run.dir model.pretrained data.cache data.column data.tokenizer wandb.entity wandb.name wandb.project"


def load_stages(source: str | Path | None, overrides: Sequence[str] = ()) -> list[Config]:
    """One whole Config for each stage of a YAML file or bundled recipe. Without `stages` there is one."""
    try:
        tree = {} if source is None else _read(_find(str(source), Path()), ())
        listed = tree.pop("stages", None) or [{}]
        require(isinstance(listed, list), "stages must be a list, with one `-` entry for each stage")
        general, own = dict[str, Any](), [dict[str, Any]() for _ in listed]
        for override in overrides:
            if match := re.fullmatch(r"stages\.(\d+)\.(.*)", override):
                number = int(match[1])
                require(number < len(listed), f"`{override}` names no stage; they are numbered 0 to {len(listed) - 1}")
                own[number] = merge(own[number], _override(match[2]))
            else:
                general = merge(general, _override(override))
        emptied = [key for key, value in flatten(general).items() if value == {}]
        stacks = [
            [_clean(tree, Config), _clean(stage, Config), general, last]
            for stage, last in zip(listed, own, strict=True)
        ]
        brought = _pretrained(merge(*stacks[0]), resumable=source is not None)
        stages = [_build(brought, layers) for layers in stacks]
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    _check_stages(stages)
    for key in emptied:  # a merge cannot take keys away
        bare = all(flatten(asdict(stage)).get(key) == {} for stage in stages)
        require(bare, f"an empty {key} has no effect; set the keys inside it one by one")
    return stages


def load_config(source: str | Path | None, overrides: Sequence[str] = ()) -> Config:
    """The last stage, which describes the model that the run ends with."""
    return load_stages(source, overrides)[-1]


def load_model(model: str | Path, overrides: Sequence[str], *also: str) -> Config:
    """A MODEL with its overrides, where nothing is trained. `also` names the other keys that the caller reads."""
    config, keys = load_config(None, [f"model.pretrained={model}", *overrides]), ("train.precision", *also)
    for override in overrides:
        key = override.partition("=")[0]
        require(
            key in keys or (key.startswith("model.") and key not in ("model.pretrained", "model.init_std")),
            f"`{override}` has no effect here; give the model's own model.* keys, or {', '.join(keys)}",
        )
    return config


def to_yaml(stages: Sequence[Config]) -> str:
    """Every key spelt out. Loading it gives the same stages."""
    tree = asdict(stages[0]) if len(stages) == 1 else {"stages": [asdict(stage) for stage in stages]}
    return OmegaConf.to_yaml(tree)


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """
    >>> flatten({"model": {"rope": {"theta": 5}}, "data": {"path": {"a.txt": 1}}})
    {'model.rope.theta': 5, 'data.path': {'a.txt': 1}}
    """
    flat: Tree = {}
    for name, value in tree.items():
        nested = isinstance(value, dict) and value and name != "path"
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def differences(before: Tree, after: Tree) -> dict[str, str]:
    """
    >>> differences({"train": {"lr": 1, "rows": 2}}, {"train": {"lr": 3, "rows": 2}})
    {'train.lr': 'train.lr: 1 -> 3'}
    """
    old, new = flatten(before), flatten(after)
    return {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)}


def _find(name: str, beside: Path) -> Path:
    for path in (beside / Path(name).expanduser(), RECIPES / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    recipes = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
    raise UserError(f"{name} is neither a YAML file nor a bundled recipe ({recipes})")


def _read(path: Path, readers: tuple[Path, ...]) -> Tree:
    require(path not in readers, f"{path} builds on itself through `base`; break the circle")
    try:
        with path.open("rb") as file:
            tree = parse(file) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    require(isinstance(tree, dict), f"{path} must hold `key: value` lines, such as `train: {{steps: 100}}`")
    base, stages = tree.pop("base", None), {"stages": tree.pop("stages")} if "stages" in tree else {}
    inherited = {} if base is None else _read(_find(str(base), path.parent), (*readers, path))
    return merge(inherited, _clean(tree, Config)) | stages


def _pretrained(tree: Tree, resumable: bool) -> Tree:
    """What model.pretrained says of itself. A run that has saved keeps a copy, and no longer needs the source."""
    if not tree.get("model", {}).get("pretrained"):
        return {}
    resolved = OmegaConf.merge(_structured(Config), tree)
    name, run = resolved.model.pretrained, Path(resolved.run.dir).expanduser()
    kept = (
        json.loads((run / KEPT).read_bytes()) if resumable and store.checkpoints(run) and (run / KEPT).exists() else {}
    )
    return {"model": kept.get(name) or settings_of(name)} if name else {}


def _override(override: str) -> Tree:
    key, value = _parse(override)
    for part in reversed(key.split(".")):
        value = {part: value}
    return _clean(value, Config)


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals and key and key[0] != "-", f"`{override}` is not a setting; write key=value, as in train.steps=100")
    if key in _TEXT.split() and text != "null" and (text or key == "run.dir"):
        return key, text
    if key == "data.path" and text and (text.endswith(":") or os.path.lexists(text)):
        return key, text
    try:
        return key, parse(text)
    except (yaml.YAMLError, ValueError):
        return key, text


def merge(*trees: Tree) -> Tree:
    """Later trees win. A mixture under `path` is one value, so it replaces the one before."""
    merged: Tree = {}
    for tree in trees:
        for name, value in tree.items():
            both = isinstance(value, dict) and isinstance(merged.get(name), dict) and name != "path"
            if both and "scaling" in value and merged[name].get("scaling", "none") not in ("none", value["scaling"]):
                # Another scaling starts afresh. One kind of layer drops only the keys that it would not read.
                kept = [] if name == "rope" else ROPE_KEYS.get(str(value["scaling"]), [])
                merged[name] = _unscaled(merged[name], kept)
            merged[name] = merge(merged[name], value) if both else copy.deepcopy(value)
    return merged


def _unscaled(rope: Tree, kept: list[str]) -> Tree:
    """Without its factor and ramp. Layers with a scaling of their own keep what they took from it."""
    left = {key: value for key, value in rope.items() if key in kept or key not in SCALING_KEYS}
    for name in SECTIONS.values():
        if own := rope.get(name):
            taken = {key: rope[key] for key in ROPE_KEYS.get(str(own.get("scaling")), []) if key in rope}
            left[name] = taken | own if "scaling" in own else _unscaled(own, [])
    return left


def _clean(tree: Any, schema: Any, prefix: str = "") -> Tree:
    """Refuse unknown keys, and take the harmless spellings: an empty section, and 1e3 or "1000" for 1000."""
    require(tree is None or isinstance(tree, dict), f"{prefix[:-1] or 'a stage'} must hold keys, not the value {tree}")
    types = {key.name: key.type for key in fields(schema)}
    if prefix.endswith(("rope.local.", "rope.full.")):
        del types["local"], types["full"]
    cleaned = {}
    for name, value in (tree or {}).items():
        if name not in types:
            raise UserError(f"unknown key {prefix}{name}; {_suggest(prefix, str(name), list(types))}")
        section = RopeConfig if schema is RopeConfig and name in ("local", "full") else types[name]
        if is_dataclass(section):
            value = _clean(value, section, f"{prefix}{name}.")
        elif isinstance(value, bool) and "bool" not in str(types[name]):
            raise UserError(f"{prefix}{name} is not a yes-or-no setting; docs/configuration.md lists its values")
        elif isinstance(value, float) and value.is_integer() and "int" in str(types[name]):
            value = int(value)
        elif name == "window" and isinstance(value, str) and value.isdecimal():
            value = int(value)  # OmegaConf converts quoted numbers everywhere but in a union
        cleaned[name] = value
    return cleaned


def _suggest(prefix: str, name: str, siblings: list[str]) -> str:
    elsewhere = [key for key in flatten(asdict(Config())) if f".{key}".endswith(f".{name}")]
    near = elsewhere or [prefix + key for key in difflib.get_close_matches(name.lower(), siblings, 1)]
    return f"did you mean {' or '.join(near)}?" if near else f"the keys there are {', '.join(siblings)}"


_structured = cache(OmegaConf.structured)  # three quarters of the work, and a merge leaves it unchanged


def _typed(schema: Any, tree: Tree) -> Any:
    return OmegaConf.to_object(OmegaConf.merge(_structured(schema), tree))


def _build(brought: Tree, layers: list[Tree]) -> Config:
    """`brought` is what a pretrained model says, and `layers` what the user says."""
    config: Config = _typed(Config, merge(brought, *layers))
    rope = config.model.rope
    for name in SECTIONS.values():  # OmegaConf has resolved their values, but knows no types for them
        if own := getattr(rope, name):
            checked = _typed(Config, {"model": {"rope": own}}).model.rope
            own.update({key: getattr(checked, key) for key in own})
    config.check()
    said = merge(*layers).get("model", {})
    if brought and said.keys() - {"pretrained"}:
        for key in {"window", "sink_tokens"} & said.keys():
            require(
                "pattern" in said or "L" in config.model.pattern,
                f"model.{key} has no effect, as {config.model.pretrained} has only full layers; "
                "add a pattern such as model.pattern=LLLF",
            )
        _check_shape(_typed(ModelConfig, brought["model"]), config.model)
    return config


def _check_shape(pretrained: ModelConfig, model: ModelConfig) -> None:
    changed = differences(pretrained.shape, model.shape)
    if model.learned_sinks:  # these can be added
        changed.pop("learned_sinks", None)
    listed = "; ".join(f"model.{change}" for change in changed.values())
    require(not changed, f"the weights of {model.pretrained} do not fit the change {listed}; leave that out")


def _check_stages(stages: list[Config]) -> None:
    for number, stage in enumerate(stages[1:], 2):
        changed = differences(asdict(stages[0]), asdict(stage))
        fixed = [change for key, change in changed.items() if key.startswith(_FIXED)]
        fixed += [f"model.{change}" for change in differences(stages[0].model.shape, stage.model.shape).values()]
        require(not fixed, f"stage {number} cannot change {'; '.join(fixed)}; set it once, above `stages`")
