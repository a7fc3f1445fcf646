"""Where text can be cut without changing its tokens.

Tokens never cross the pieces that a pre-tokenizer makes. Where its rules are known to end a piece between two given
bytes, whatever surrounds them, the two sides can be tokenized apart. Text is never cut for any other tokenizer.
"""

import json
import re
import string
from itertools import pairwise
from typing import Any

import numpy as np

from farspan.data.tokenizer import Tokenizer

# Bytes that cannot end, and that cannot start, a whitespace character in UTF-8.
SPACE_ENDS = {*range(0x80, 0x8B), 0x8E, 0x9F, 0xA0, 0xA8, 0xA9, 0xAF}
INK_ENDS = [*range(33, 127), *(byte for byte in range(0x80, 0xC0) if byte not in SPACE_ENDS)]
INK_STARTS = [*range(33, 127), *range(0xC3, 0xE1), *range(0xE4, 0xF5)]
ALPHANUMERIC, PUNCTUATION = list((string.ascii_letters + string.digits).encode()), list(string.punctuation.encode())
# The expressions of Llama 3 and OLMo 2, and of Qwen, which takes digits one at a time.
LLAMA = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
EXPRESSIONS = LLAMA, LLAMA.replace("{1,3}", "")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return "gpt2" if splits else "bytes"
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
            return "llama" if regex in EXPRESSIONS else "Split"
        case {"type": "Metaspace", "replacement": "▁"} | {
            "type": "Replace",
            "pattern": {"String": " "},
            "content": "▁",
        }:
            return "spaces"
        case {"type": "Split", "pattern": {"String": " "}}:
            return "at spaces"
    return step["type"]


def _plain_bpe(model: dict[str, Any]) -> bool:
    """Whether tokens spell the text that they stand for, and a word's ends count for nothing."""
    options = "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"
    if model["type"] != "BPE" or any(map(model.get, options)) or "▁" not in model["vocab"]:
        return False
    return not any(re.search("<(0x..|unk)>▁", token) for token in model["vocab"])


def safe_cuts(tokenizer: Tokenizer) -> np.ndarray:
    """[256, 256] of bool: whether text can be cut between these two bytes."""
    spec = json.loads(tokenizer.raw.to_str())
    normalizers = [_step(step) for step in _steps(spec["normalizer"], "normalizers")]
    splitters = [_step(step) for step in _steps(spec["pre_tokenizer"], "pretokenizers")]
    safe = np.zeros((256, 256), bool)
    if any(token["rstrip"] or token["single_word"] for token in spec["added_tokens"]):
        return safe  # such a token looks at the other side of a cut
    # NFC joins nothing across ASCII whitespace.
    steps = (normalizers if normalizers != ["NFC"] else []), splitters
    whole = [token["content"] for token in spec["added_tokens"]]
    if steps in (([], ["gpt2"]), ([], ["Digits", "gpt2"])):
        # No piece holds whitespace after anything else, and only contractions mix letters with punctuation.
        safe[np.ix_(INK_ENDS, list(b" \t\r\n"))] = True
        safe[np.ix_(ALPHANUMERIC, PUNCTUATION)] = safe[np.ix_(PUNCTUATION, ALPHANUMERIC)] = True
        safe[ord("'"), ALPHANUMERIC] = False
    elif steps == ([], ["llama", "bytes"]):
        # Here punctuation joins the word or line breaks after it, and only whitespace follows a break in a piece.
        safe[INK_ENDS, ord(" ")] = True
        safe[np.ix_(ALPHANUMERIC, [*PUNCTUATION, ord("\n")])] = True
        if not any(token["lstrip"] for token in spec["added_tokens"]):
            safe[ord("\n"), INK_STARTS] = True
    elif steps in (([], ["spaces"]), (["spaces"], []), (["spaces"], ["at spaces"])) and _plain_bpe(spec["model"]):
        # Mistral and Gemma merge over the whole text, but no merge can join what no token holds.
        safe[INK_ENDS, ord(" ")] = True
        whole += [token for token in spec["model"]["vocab"] if "▁" in token[1:]]
    for text in whole:
        for left, right in (*pairwise(text.encode()), *pairwise(text.replace("▁", " ").encode())):
            safe[left, right] = False
    return safe


def cuts_in(text: bytes | bytearray, safe: np.ndarray) -> np.ndarray:
    """The offsets inside `text` at which the table `safe` allows a cut."""
    pairs = np.ndarray(max(len(text) - 1, 0), ">u2", text, strides=(1,))
    return np.flatnonzero(safe.ravel()[pairs]) + 1
