"""Tokenizing a long stretch that has no safe cut, such as Chinese or DNA, in windows that overlap.

A window's first and last tokens may be wrong, as it lacks the text around it. Where two windows agree on a run of
tokens, they are spliced. That is exact for BPE, in which a sequence is right if each pair of neighbours in it is.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from farspan.errors import require

WINDOW = 2**15  # characters of new text in each window
OVERLAP, AGREED = 256, 32  # tokens that two windows share, and those in the middle on which they must agree
MAX_WINDOW = 2**26  # characters; the tokenizer needs about 100 bytes of memory for each


class _Window:
    def __init__(self, raw: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        require(
            self.end - start <= MAX_WINDOW,
            f"the text at {text[start : start + 40]!r} runs for over {MAX_WINDOW:,} characters with no place where "
            "this tokenizer can be cut; split its document",
        )
        # Unlike `encode`, this call lets other threads run.
        self.encoding: Any = raw.encode_batch([text[start:end]], add_special_tokens=False)[0]
        self.ids: list[int] = self.encoding.ids

    def place(self, token: int) -> int:
        return self.start + self.encoding.token_to_chars(token)[0]

    def run(self, first: int) -> list[Any]:
        """The ids of AGREED tokens, their places in the text, and how the pre-tokenizer grouped them."""
        word = self.encoding.token_to_word
        tokens = range(first, min(first + AGREED, len(self.ids)))
        return [(self.ids[token], self.place(token), word(token) - word(first)) for token in tokens]


def encode(raw: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Runs of ids that together are those of the whole text."""
    return (window.ids[tokens] for window, tokens in _spliced(raw, text))


def encode_with_offsets(raw: tokenizers.Tokenizer, text: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids [T], and the characters [T, 2] at which each starts and ends."""
    ids, offsets = [], []
    for window, tokens in _spliced(raw, text):
        ids.append(np.array(window.ids[tokens], np.int64))
        offsets.append(window.start + np.array(window.encoding.offsets[tokens], np.int64).reshape(-1, 2))
    return np.concatenate(ids), np.concatenate(offsets)


def _spliced(raw: tokenizers.Tokenizer, text: str) -> Iterator[tuple[_Window, slice]]:
    """Each window, with the tokens that are taken from it."""
    size = WINDOW if isinstance(raw.model, tokenizers.models.BPE) else len(text)
    left, given = _Window(raw, text, 0, size), 0
    while left.end < len(text):
        seam = len(left.ids) - OVERLAP // 2
        if seam - OVERLAP > given:
            right = _Window(raw, text, left.place(len(left.ids) - OVERLAP), left.end + WINDOW)
            if (match := _match(left, seam, right, text)) is not None:
                yield left, slice(given, seam)
                left, given = right, match
                continue
        left = _Window(raw, text, left.start, 2 * left.end - left.start)
    yield left, slice(given, None)


def _match(left: _Window, seam: int, right: _Window, text: str) -> int | None:
    """The token of `right` that is token `seam` of `left`, if the two agree from there."""
    # How whitespace is grouped depends on what follows it, however far off.
    if not text[left.place(seam) : left.place(seam + AGREED - 1)].strip():
        return None
    wanted, place = left.run(seam), left.place(seam)
    candidates = range(min(OVERLAP, len(right.ids)))
    return next((token for token in candidates if right.place(token) == place and right.run(token) == wanted), None)
