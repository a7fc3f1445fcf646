"""The settings that a run folder holds: `config.yaml`, and what its pretrained model said of itself."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from farspan import store
from farspan.config.schema import Config
from farspan.config.tree import Tree, literal
from farspan.errors import UserError

CONFIG = "config.yaml"
PRETRAINED = "pretrained.json"
HEADER = "# Written by farspan: this run's settings, with every key spelt out.\n"
THIS_RUN = "."  # as data.validation_from in a run's config.yaml


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        """Only names go unquoted, since our reader takes more spellings for numbers than PyYAML does."""
        plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
        return self.represent_scalar("tag:yaml.org,2002:str", value, style=None if plain else "'")

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.text)


def write_config(run: Path, stages: Sequence[Config]) -> None:
    """It names no run.dir, so that a copy of it never leads back to this folder."""
    trees = [asdict(stage) for stage in stages]
    for tree in trees:
        del tree["run"]["dir"]
        if tree["train"]["epochs"] is not None:
            del tree["train"]["steps"]
    whole = trees[0] if len(trees) == 1 else {"stages": trees}
    store.replace_file(run / CONFIG, HEADER + yaml.dump(whole, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


def has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER.encode()


def belongs_to_run(path: Path) -> bool:
    """Whether a config file is the one in a run folder."""
    if path.name != CONFIG:
        return False
    saved = any((folder / store.MANIFEST).exists() for folder in store.checkpoints(path.parent))
    return saved or (has_header(path) and (path.parent / "metrics.jsonl").exists())


def at_home(tree: Tree, run: Path) -> Tree:
    """One stage of a run's config.yaml, for the folder where it lies now. Nothing in it is interpolated."""
    tree = tree | {"run": tree.get("run", {}) | {"dir": str(run)}}
    if tree.get("data", {}).get("validation_from") == THIS_RUN:
        tree["data"] = tree["data"] | {"validation_from": str(run)}
    if "positions" in tree.get("model", {}):
        # Format 1 had no such key. Its positions followed model.pattern, whatever model.pretrained now says.
        tree["model"] = tree["model"] | {"positions": {"pattern": None} | tree["model"]["positions"]}
    return literal(tree)


def read_pretrained(run: Path) -> dict[str, Tree]:
    """The settings of model.pretrained, by each name under which the run has known it."""
    path = store.own(run / PRETRAINED)
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged; delete it, and model.pretrained will be read again") from None


def write_pretrained(run: Path, settings: dict[str, Tree]) -> None:
    store.replace_file(run / PRETRAINED, json.dumps(settings))
