"""The transformers class that holds a model exactly, or the overrides that give the nearest model that has one.

A class holds a model if the config.json that we would write for it reads back as the same model. Imports no torch.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from farspan.config.model import SECTIONS, ModelConfig
from farspan.errors import UserError
from farspan.hf import servers
from farspan.hf.families import FAMILIES, Family
from farspan.hf.fold import folded
from farspan.hf.layers import in_effect, kinds_of, windows_of
from farspan.hf.settings import held_by

SWITCHES = ["dim", "norms", "activation", "qk_norm", "qk_norm_over"]
OPTIONAL = ["qkv_bias", "out_bias", "learned_sinks"]  # a class that has them holds a model without, with inert values
SCALES = ["embedding_scale", "residual_scale", "logit_scale", "attention_scale"]


class Change(NamedTuple):
    """What a class cannot hold, and the key and value that do away with it."""

    obstacle: str
    key: str
    value: Any

    @property
    def override(self) -> str:
        value = "null" if self.value is None else self.value
        return f"model.{self.key}={str(value).lower() if isinstance(value, bool) else value}"


def choose(model: ModelConfig) -> Family:
    """Of the families that are exact, the one that the most servers run as trained. model.family wins a tie."""
    model, _ = folded(model)
    families = [FAMILIES[model.family]] if model.family else []
    families += [family for family in FAMILIES.values() if family.offered(model)]
    needed = [_changes(family, model) for family in families]
    exact = [family for family, changes in zip(families, needed, strict=True) if not changes]
    if exact:
        return min(exact, key=lambda family: servers.harm(family, model))

    def cost(changes: list[Change]) -> tuple[int, int]:
        return sum(change.key in SWITCHES + OPTIONAL for change in changes), len(changes)

    changes = min(needed, key=cost)
    obstacles = " or ".join(dict.fromkeys(change.obstacle for change in changes))
    overrides = " ".join(change.override for change in changes)
    if cost(changes)[0]:
        advice = "That is another architecture, so train it from the start"
    else:
        advice = "That changes what it computes, so train with it in a last stage, or evaluate it first"
    raise UserError(
        f"no transformers class has {obstacles} with this model's other settings; "
        f"the nearest model that can be exported has `{overrides}`. {advice}"
    )


def named(model_type: str, model: ModelConfig) -> Family:
    """The family that a user asks for, whatever the servers make of it."""
    family = FAMILIES[model_type]
    if _changes(family, folded(model)[0]):
        chosen = choose(model).model_type
        raise UserError(
            f"a {model_type} model cannot compute this one; leave model.family out, and it exports as {chosen}"
        )
    return family


def describe(model: ModelConfig) -> tuple[str | None, str]:
    """The class that a model exports as, if any, and a sentence for a person who is about to train it."""
    try:
        family = choose(model)
    except UserError as error:
        return None, f"it cannot be exported: {error}"
    said = f"it exports as {family.architecture}"
    if faults := servers.faults(family, folded(model)[0]):
        said += f", but {servers.sentence(faults)}"
    return family.architecture, said


def _changes(family: Family, model: ModelConfig) -> list[Change]:
    """All that stands between a model and a class."""
    changes = list(_for_any_class(model))
    if model.positions.local == "alibi":
        model = replace(model, positions=replace(model.positions, local="rope"))
    if model.positions.full == "alibi":
        model = replace(model, positions=replace(model.positions, full="rope"))
    held = held_by(family, model)
    changes += _in_the_block(model, held)
    if kinds_of(model) != kinds_of(held):
        changes.append(Change("these windows", "pattern", held.pattern))
    return changes + _in_positions(family, model)


def _for_any_class(model: ModelConfig) -> Iterator[Change]:
    if any(layer.sink_tokens for layer in model.schedule):
        yield Change("sink tokens", "sink_tokens", 0)
    windows = set(filter(None, windows_of(model)))
    if len(windows) > 1:
        yield Change("windows of several sizes", "window", max(windows))
    schemes = {layer.positions for layer in model.schedule}
    for section in SECTIONS.values():
        if "alibi" in schemes and getattr(model.positions, section) == "alibi":
            yield Change("ALiBi", f"positions.{section}", "rope")
    if model.positions.scale_length and "none" in schemes:
        yield Change("queries scaled by position", "positions.scale_length", None)


def _in_the_block(model: ModelConfig, held: ModelConfig) -> Iterator[Change]:
    for key in SWITCHES + OPTIONAL + SCALES:
        ours, theirs = getattr(model, key), getattr(held, key)
        if key in SCALES:
            usual = model.head_dim**-0.5  # what a null attention_scale means
            same = math.isclose(ours or usual, theirs or usual)
        elif key in OPTIONAL:
            same = theirs or not ours
        else:
            same = ours == theirs
        if not same:
            yield Change(Change("", key, ours).override, key, theirs)


def _in_positions(family: Family, model: ModelConfig) -> list[Change]:
    held = held_by(family, model)
    pattern = model.positions.pattern or model.pattern
    # What the class gives the layers that take our local positions, and those that take our full ones.
    given: dict[str, list[dict[str, Any] | None]] = {}
    for index, layer in enumerate(held.schedule):
        given.setdefault(pattern[index % len(pattern)], []).append(in_effect(layer.rope) if layer.rope else None)

    mixed = any(rope != ropes[0] for ropes in given.values() for rope in ropes)
    if mixed and model.positions.pattern:
        following = replace(model, positions=replace(model.positions, pattern=None))
        change = Change("positions that do not follow the windows", "positions.pattern", None)
        return [change, *_in_positions(family, following)]
    changes = [change for kind, ropes in given.items() for rope in ropes for change in _in_rope(model, kind, rope)]
    return list(dict.fromkeys(changes))


def _in_rope(model: ModelConfig, kind: str, theirs: dict[str, Any] | None) -> Iterator[Change]:
    section = SECTIONS[kind]
    has_rope = getattr(model.positions, section) == "rope"
    if theirs is None:
        if has_rope:
            yield Change(f"RoPE on {section} layers", f"positions.{section}", "none")
        return
    if not has_rope:
        yield Change("layers without RoPE", f"positions.{section}", "rope")
    ours = in_effect(model.rope.of(kind))
    for key, value in theirs.items():
        if key not in ours or ours[key] != value:
            obstacle = "a theta" if key == "theta" else "a RoPE scaling"
            yield Change(f"{obstacle} for each type of layer", f"rope.{section}.{key}", value)
