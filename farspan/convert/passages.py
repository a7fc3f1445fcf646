"""The passages that a conversion measures on: text with numbers hidden in it, and questions about them at the end."""

from itertools import cycle
from typing import NamedTuple

import numpy as np

from farspan.data.chat import generated, lookups
from farspan.data.synthetic import quiz
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

FACTS = 8  # in a passage of plain text
KINDS = 2  # of facts, so that each has others that look like it
QUESTIONS = 12  # that distillation asks a chat model about one passage


class Passage(NamedTuple):
    tokens: np.ndarray  # [T]
    answers: np.ndarray  # [T] of bool: whether the token is part of an answer


def passages(
    tokenizer: Tokenizer, text: np.ndarray, length: int, window: int, count: int, seed: int, chat: bool
) -> list[Passage]:
    """Each has about `length` tokens, from its own part of `text`. With `chat`, every other one is a conversation."""
    rng = np.random.default_rng(seed)
    made = []
    for filler, as_chat in zip(_fillers(text, length, count, rng), cycle([chat, False])):
        if as_chat:
            tokens, answers = generated.conversation(tokenizer, length, rng, _words(tokenizer, filler))
        else:
            tokens, answers = quiz(tokenizer, filler, window, FACTS, rng, KINDS)
        require(
            answers[window + 1 :].any(),
            f"a passage of {length} tokens has no room for facts beyond a window of {window}; "
            f"use a --length of at least {2 * window + 256}",
        )
        made.append(Passage(tokens, answers))
    return made


def groups(
    tokenizer: Tokenizer, text: np.ndarray, length: int, window: int, count: int, seed: int, chat: bool
) -> list[list[Passage]]:
    """`count` passages in all. Conversations come in groups that differ only in their one question and its answer."""
    if not chat:
        return [[passage] for passage in passages(tokenizer, text, length, window, count, seed, chat)]
    rng = np.random.default_rng(seed)
    sizes = [min(QUESTIONS, left) for left in range(count, 0, -QUESTIONS)]
    made = []
    for filler, size in zip(_fillers(text, length, len(sizes), rng), sizes, strict=True):
        conversations = lookups.first_turns(tokenizer, length, size, rng, _words(tokenizer, filler))
        made.append([Passage(*conversation) for conversation in conversations])
    return made


def _fillers(text: np.ndarray, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.resize(np.roll(text, -rng.integers(len(text))), (count, length))


def _words(tokenizer: Tokenizer, filler: np.ndarray) -> list[str]:
    return tokenizer.decode(filler.tolist()).split(" ")
