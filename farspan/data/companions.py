"""What comes with a tokenizer besides its vocabulary, and goes into every checkpoint and export with it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from farspan.errors import UserError, require

Tree = dict[str, Any]

SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
TOKEN_IDS = "token_ids.json"  # where a checkpoint, which has no config.json, keeps that file's special ids
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
VERBATIM = (TEMPLATE, "special_tokens_map.json", "added_tokens.json", "tokenizer.model")
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def listed(ids: int | list[int] | None) -> list[int]:
    """
    >>> listed(None), listed(2), listed([0, 2])
    ([], [2], [0, 2])
    """
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


@dataclass(frozen=True)
class Companions:
    settings: Tree = field(default_factory=dict)  # tokenizer_config.json
    generation: Tree = field(default_factory=dict)  # generation_config.json: stop tokens and sampling defaults
    token_ids: Tree = field(default_factory=dict)  # the special ids of the model's config.json
    verbatim: dict[str, bytes] = field(default_factory=dict)  # files that are copied unread

    @classmethod
    def read(cls, files: dict[str, Path]) -> Self:
        """`files` are those that may be read, by their names in the folder."""
        settings = _json(files.get(SETTINGS))
        model = _json(files.get("config.json") or files.get(TOKEN_IDS))
        token_ids = _special_ids(model.get("text_config") or {}) | _special_ids(model)
        verbatim = {name: files[name].read_bytes() for name in VERBATIM if name in files}

        templates = {path.stem: path.read_bytes() for name, path in files.items() if name.startswith(MORE_TEMPLATES)}
        if templates:
            # A checkpoint has no subfolders, so named templates take transformers' other form, a list in the settings.
            if TEMPLATE in verbatim:
                templates["default"] = verbatim.pop(TEMPLATE)
            settings["chat_template"] = [{"name": name, "template": text.decode()} for name, text in templates.items()]
        elif "chat_template.json" in files and "chat_template" not in settings:
            settings |= _json(files["chat_template.json"])  # where a multimodal model's processor keeps it
        return cls(settings, _json(files.get(GENERATION)), token_ids, verbatim)

    def files(self) -> dict[str, bytes]:
        trees = {SETTINGS: self.settings, GENERATION: self.generation, TOKEN_IDS: self.token_ids}
        return {name: json.dumps(tree, indent=2).encode() for name, tree in trees.items() if tree} | self.verbatim

    @property
    def stops(self) -> list[int]:
        return listed(_special_ids(self.generation).get("eos_token_id", self.token_ids.get("eos_token_id")))

    def stopping_at(self, stops: list[int]) -> Self:
        """With these stop tokens as well as its own."""
        added = [token for token in stops if token not in self.stops]
        if not added:
            return self
        every = self.stops + added
        return replace(self, generation=self.generation | {"eos_token_id": every if len(every) > 1 else every[0]})

    def completed(self, model: "Companions") -> Self:
        """For a tokenizer that takes the place of a model's own: whatever it does not bring stays the model's."""
        settings, verbatim = dict(model.settings), dict(model.verbatim)
        if "chat_template" in self.settings:
            verbatim.pop(TEMPLATE, None)  # transformers would prefer the file
        settings.pop("added_tokens_decoder", None)  # a copy of the old vocabulary's list
        merged = replace(
            self,
            settings=settings | self.settings,
            generation=self.generation | model.generation,
            token_ids=self.token_ids | model.token_ids,
            verbatim=verbatim | self.verbatim,
        )
        return merged.stopping_at(self.stops)

    def without_sampling(self) -> Self:
        """For a new model: the sampling defaults were tuned for the one that the tokenizer came from."""
        return replace(self, generation=_special_ids(self.generation))


def _special_ids(tree: Tree) -> Tree:
    ids = {key: tree[key] for key in ID_KEYS if tree.get(key) is not None}
    for key, value in ids.items():
        whole = all(isinstance(token, int) for token in listed(value))
        require(whole, f"the model's {key} is {json.dumps(value):.80}; make it a token id, or a list of them")
    return ids


def _json(file: Path | None) -> Tree:
    try:
        return dict(json.loads(file.read_bytes())) if file else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object ({error}); mend it or fetch it again") from None
