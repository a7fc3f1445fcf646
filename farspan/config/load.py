"""Defaults, then a pretrained model's shape, then YAML, then a stage, then dotted overrides."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from farspan import store
from farspan.config import saved
from farspan.config.model import SECTIONS, ModelConfig, RopeConfig
from farspan.config.parse import parse
from farspan.config.pretrained import RECIPES, settings_of
from farspan.config.reach import check_skips, extended
from farspan.config.schema import SHAPING, Config, TrainConfig
from farspan.config.tree import Tree, differences, flatten, literal, merge
from farspan.errors import UserError, require
from farspan.hf.families import FAMILIES

# One run has one folder, one seed and one tokenizer.
_FIXED = (
    "run",
    "wandb",
    "model.pretrained",
    "data.tokenizer",
    "data.chat_template",
    "data.vocab_size",
    "data.validation",
    "train.lora",
)

# On a command line these are taken as typed. YAML would read `007` as a number and cut `a #b` short.
_TEXT = (
    "run.dir",
    "model.pretrained",
    "data.cache",
    "data.chat_template",
    "data.column",
    "data.tokenizer",
    "data.validation_from",
    "parallel.offload_keys",
    "wandb.entity",
    "wandb.name",
    "wandb.project",
)


def load_stages(source: str | Path | None, overrides: Sequence[str] = ()) -> list[Config]:
    """One whole Config for each stage of a YAML file or bundled recipe. Without `stages` there is one."""
    common: Tree = {}
    listed: list[Tree] = []
    if source is not None:
        path = _find(str(source), Path())
        common, listed = _read(path, ())
        common = merge(_default_folder(path), common)
    listed = listed or [{}]
    for_all, for_each = _overrides(overrides, len(listed))
    stacks = [[common, stage, for_all, own] for stage, own in zip(listed, for_each, strict=True)]
    try:
        brought = _pretrained(merge(*stacks[0]), resumable=source is not None)
        stages = [_build(brought, layers) for layers in stacks]
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0]}") from None
    _check_stages(stages)
    for key, value in flatten(for_all).items():
        if value == {}:  # a merge cannot take keys away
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


def from_manifest(tree: Tree) -> Config:
    """The config that a checkpoint recorded. A key that its release did not have had its default."""
    try:
        return _typed(Config, literal(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"the checkpoint's {error.full_key} is not a setting of this farspan; upgrade it") from None


def _find(name: str, beside: Path) -> Path:
    for path in (beside / Path(name).expanduser(), RECIPES / f"{name}.yaml"):
        if path.is_file():
            return path.parent.resolve() / path.name
    recipes = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
    raise UserError(f"{name} is neither a YAML file nor a bundled recipe ({recipes})")


def _default_folder(path: Path) -> Tree:
    name = path.parent.name if path.stem == "config" and path.parent.name else path.stem
    return {"run": {"dir": literal(f"runs/{name}")}}


def _read(path: Path, readers: tuple[Path, ...]) -> tuple[Tree, list[Tree]]:
    """What a file and its bases set for all stages, and for each. Without `stages` the list is empty."""
    require(path.resolve() not in readers, f"{path} builds on itself through `base`; break the circle")
    try:
        with path.open("rb") as file:
            tree = parse(file) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    require(isinstance(tree, dict), f"{path} must hold `key: value` lines, such as `train: {{steps: 100}}`")
    has_stages, listed = "stages" in tree, tree.pop("stages", None) or []
    require(isinstance(listed, list), "stages must be a list, with one `-` entry for each stage")
    stages = [_clean(stage, Config) for stage in listed]
    if saved.belongs_to_run(path):
        common, *stages = (saved.at_home(each, path.parent) for each in [_clean(tree, Config), *stages])
        return common, stages

    base = tree.pop("base", None)
    if base is None:
        return _clean(tree, Config), stages
    inherited, inherited_stages = _read(_find(str(base), path.resolve().parent), (*readers, path.resolve()))
    for each in (inherited, *inherited_stages):
        each.get("run", {}).pop("dir", None)  # two files with one base are two runs
    return merge(inherited, _clean(tree, Config)), stages if has_stages else inherited_stages


def _pretrained(tree: Tree, resumable: bool) -> Tree:
    """What model.pretrained says of itself. A run that has saved keeps a copy, and no longer needs the source."""
    if not tree.get("model", {}).get("pretrained"):
        return {}
    resolved = OmegaConf.merge(_structured(Config), tree)
    name, run = resolved.model.pretrained, Path(resolved.run.dir).expanduser()
    if not name:
        return {}
    kept = saved.read_pretrained(run) if resumable and store.checkpoints(run) else {}
    return {"model": literal(kept.get(name) or settings_of(name))}


def _overrides(overrides: Sequence[str], stages: int) -> tuple[Tree, list[Tree]]:
    """What the command line sets for all stages, and for each."""
    for_all: Tree = {}
    for_each: list[Tree] = [{} for _ in range(stages)]
    for override in overrides:
        if match := re.fullmatch(r"stages\.(\d+)\.(.*)", override):
            number = int(match[1])
            require(number < stages, f"`{override}` names no stage; they are numbered 0 to {stages - 1}")
            for_each[number] = merge(for_each[number], _override(match[2]))
        else:
            for_all = merge(for_all, _override(override))
    return for_all, for_each


def _override(override: str) -> Tree:
    key, value = _parse(override)
    for part in reversed(key.split(".")):
        value = {part: value}
    return _clean(value, Config)


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals and key and key[0] != "-", f"`{override}` is not a setting; write key=value, as in train.steps=100")
    if key in _TEXT and text != "null" and (text or key == "run.dir"):
        return key, text
    if key in ("data.path", "data.validation_path") and text and (text.endswith(":") or os.path.lexists(text)):
        return key, text
    try:
        return key, parse(text)
    except (yaml.YAMLError, ValueError):
        return key, text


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
    if schema is TrainConfig and "steps" in cleaned:
        require(cleaned.get("epochs") is None, "train.epochs stands in place of train.steps; set only one of them")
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
            checked = _typed(Config, {"model": {"rope": literal(own)}}).model.rope
            own.update({key: getattr(checked, key) for key in own})
    for entry in config.train.earlier:
        known = {key: value for key, value in entry.items() if key in SHAPING}
        checked = _typed(TrainConfig, literal(known))
        entry.update({key: getattr(checked, key) for key in known})
    config.check()
    family = config.model.family
    require(family is None or family in FAMILIES, f"model.family={family} is none of {', '.join(FAMILIES)}")
    said = merge(*layers).get("model", {})
    if brought and said.keys() - {"pretrained"}:
        for key in {"window", "sink_tokens"} & said.keys():
            require(
                "pattern" in said or "L" in config.model.pattern,
                f"model.{key} has no effect, as {config.model.pretrained} has only full layers; "
                "add a pattern such as model.pattern=LLLF",
            )
        pretrained = _typed(ModelConfig, brought["model"])
        _check_shape(pretrained, config.model)
        config = replace(config, model=extended(pretrained, config.model, said))
    if config.data.skip_positions:
        check_skips(config.model, config.data)
    return config


def _check_shape(pretrained: ModelConfig, model: ModelConfig) -> None:
    changed = differences(pretrained.shape, model.shape)
    if model.learned_sinks:  # these can be added
        changed.pop("learned_sinks", None)
    if (model.vocab_size or 0) > (pretrained.vocab_size or 0):  # and so can tokens
        changed.pop("vocab_size")
    listed = "; ".join(f"model.{change}" for change in changed.values())
    require(not changed, f"the weights of {model.pretrained} do not fit the change {listed}; leave that out")


def _check_stages(stages: list[Config]) -> None:
    for number, stage in enumerate(stages[1:], 2):
        changed = differences(asdict(stages[0]), asdict(stage))
        fixed = [change for key, change in changed.items() if key.startswith(_FIXED)]
        fixed += [f"model.{change}" for change in differences(stages[0].model.shape, stage.model.shape).values()]
        require(not fixed, f"stage {number} cannot change {'; '.join(fixed)}; set it once, above `stages`")
