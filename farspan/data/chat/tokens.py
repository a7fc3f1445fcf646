"""From a record that holds a conversation, or ready-made ids, to what a shard keeps of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farspan.data.chat.messages import LISTS, MASKS, Unfit, parse, unpacked
from farspan.data.chat.render import Rendered, renderer_of
from farspan.data.chat.targets import Written
from farspan.data.tokenizer import Tokenizer

IGNORED = -100  # the label of a token that is no target


@dataclass(frozen=True)
class Conversation:
    place: str
    fields: dict[str, Any]  # as the record has them, without the null ones

    def __len__(self) -> int:
        """Roughly its size in bytes."""
        return len(repr(self.fields))

    def read(self, tokenizer: Tokenizer) -> tuple[Rendered | Written, bytes]:
        """With what tells it from others, which is the same in every form of record and under every template."""
        if self._is_ready_made:
            rendered = _ready_made(self.fields, tokenizer)
            return rendered, rendered.ids.tobytes()
        chat = parse(self.fields)
        try:
            identity = json.dumps([chat.messages, chat.options], ensure_ascii=False, sort_keys=True, default=str)
            encoded = identity.encode()
            return renderer_of(tokenizer).write(chat), encoded
        except UnicodeEncodeError as error:
            raise Unfit(f"holds {identity[error.start]!a}, half of a surrogate pair; mend the record") from None
        except RecursionError:
            raise Unfit("is nested too deeply; mend the record") from None

    @property
    def text(self) -> str:
        """For a new tokenizer to learn from."""
        try:
            messages = [] if self._is_ready_made else parse(self.fields).messages
        except Unfit:
            return ""
        return "\n".join(str(message["content"]) for message in messages).encode(errors="replace").decode()

    @property
    def _is_ready_made(self) -> bool:
        """Ids that come beside messages may be another tokenizer's, so the messages count."""
        return "input_ids" in self.fields and self.fields.keys().isdisjoint([*LISTS, "prompt"])


def tokenize_all(conversations: Sequence[Conversation], tokenizer: Tokenizer) -> list[tuple[Rendered, bytes] | Unfit]:
    """For each, its tokens and what tells it from others, or else why it cannot be trained on."""
    results: list = []
    written: dict[int, Written] = {}
    for number, conversation in enumerate(conversations):
        try:
            content, identity = conversation.read(tokenizer)
        except Unfit as error:
            results.append(error)
            continue
        results.append((content, identity))
        if isinstance(content, Written):
            written[number] = content
    if written:  # ready-made ids need no template
        for number, rendered in zip(written, renderer_of(tokenizer).encode(list(written.values())), strict=True):
            _, identity = results[number]
            results[number] = rendered, identity
    return results


def _ready_made(fields: dict[str, Any], tokenizer: Tokenizer) -> Rendered:
    ids = _numbers(fields, "input_ids")
    unknown = ids[(ids < 0) | (ids >= tokenizer.size)]
    if len(unknown):
        raise Unfit(f"has the id {unknown[0]}, and the tokenizer has {tokenizer.size:,}; use the model's tokenizer")

    targets = np.ones(len(ids), bool)
    if "labels" in fields:
        labels = _numbers(fields, "labels", len(ids))
        targets = labels != IGNORED
    for name in fields.keys() & MASKS:
        targets &= _numbers(fields, name, len(ids)) != 0
    kept = np.ones(len(ids), bool)
    if "attention_mask" in fields:
        kept = _numbers(fields, "attention_mask", len(ids)) != 0
    if "labels" in fields and (labels != ids)[targets & kept].any():
        raise Unfit(f"has a label that is not its token; make each label its own input id or {IGNORED}, unshifted")

    ids, targets = ids[kept], targets[kept]
    targets[:1] = False  # nothing predicts the first token
    if not targets.any():
        raise Unfit(f"has no target after its first token; give some token a label other than {IGNORED}")
    return Rendered(ids, targets)


def _numbers(fields: dict[str, Any], name: str, count: int | None = None) -> np.ndarray:
    values = unpacked(fields[name], name)
    if not isinstance(values, list) or not all(isinstance(value, int) and abs(value) < 2**63 for value in values):
        raise Unfit(f"has {values!r:.60} as its {name}; make that a list of whole numbers")
    if count not in (None, len(values)):
        raise Unfit(f"has {count:,} input_ids and {len(values):,} {name}; give it one for each token")
    return np.array(values, np.int64)
