"""Telling the control tokens that a template writes from the same letters inside a message.

Before the template runs, each control token in a message gets the prefix SPELT. Afterwards those lose it, and all the
others get the prefix REAL. A copy of the tokenizer then knows control tokens only with that prefix.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from farspan.data import windows
from farspan.data.chat import targets
from farspan.data.encode import Encoder
from farspan.data.tokenizer import Tokenizer

# Random, so that no message holds it, and plain letters and digits, which `tojson` and the like leave alone.
NONCE = secrets.token_hex(8)
SPELT, REAL = f"Z{NONCE}s", f"Z{NONCE}r"


def any_of(spellings: Iterable[str]) -> str:
    """A regular expression that takes the longest."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


class ControlTokens:
    """The special tokens, and the other added tokens that `template` names, such as Qwen's <tool_call>."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        added = tokenizer.raw.get_added_tokens_decoder()
        named = {index for index, token in added.items() if token.content.strip() and token.content in template}
        tokens = {index: added[index] for index in sorted(added.keys() & (tokenizer.special | named))}
        self.ids = {token.content: index for index, token in tokens.items()}
        self.pattern = re.compile(any_of(self.ids))

        self._eos = tokenizer.eos
        self._raw = tokenizers.Tokenizer.from_str(tokenizer.raw.to_str())
        self._raw.post_processor = None  # it may trim the offsets
        self._raw.add_special_tokens([_like(token, token.content, special=True) for token in tokens.values()])
        self._raw.add_tokens([_like(token, REAL + token.content, special=False) for token in tokens.values()])
        self._raw.encode_special_tokens = True  # without the prefix they are text
        new_ids = {token.content: index for index, token in self._raw.get_added_tokens_decoder().items()}
        aliases = [new_ids[REAL + spelling] for spelling in self.ids]
        self._true_ids = np.arange(max([tokenizer.size, *aliases]) + 1)
        self._true_ids[aliases] = list(self.ids.values())

    def escape(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """A JSON value in which only the `allowed` control tokens will be taken for tokens."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: found[0] if found[0] in allowed else SPELT + found[0], value)
        if isinstance(value, list):
            return [self.escape(item, allowed) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, allowed): self.escape(item, allowed) for key, item in value.items()}
        return value

    def resolve(self, rendered: str) -> str:
        """From what the template wrote to what `encode` takes."""
        prefixed = self.pattern.sub(lambda found: REAL + found[0], rendered)
        return prefixed.replace(SPELT + REAL, "").replace(SPELT, "")

    def encode(self, text: str) -> list[int]:
        return [index for run in windows.encode(self._raw, text) for index in self._true_ids[run].tolist()]

    def encode_with_targets(self, conversations: Sequence[targets.Written]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self._true_ids[ids], scored) for ids, scored in targets.encode(self._encoder, conversations)]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(Tokenizer(self._raw, self._eos))


def _like(token: tokenizers.AddedToken, content: str, special: bool) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized, special=special
    )
