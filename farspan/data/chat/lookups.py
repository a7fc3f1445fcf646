"""The source `synthetic:lookup`: many notes that look alike, and questions that each ask for one of them.

In some conversations the notes are about random words, so that a model learns to match any. In the others they are
about words that are close in meaning. No wording is shared with the evaluation.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import cycle, islice

import numpy as np
from numpy.random import Generator

from farspan.data.chat import alike
from farspan.data.chat.generated import Fact, chat_of, fitted, reference_words
from farspan.data.chat.render import Rendered, renderer_of
from farspan.data.tokenizer import Tokenizer

MOST_NOTES = 48
ALIKE_SHARE = 0.75  # of the conversations
NOTES_SHARE = 0.9  # of a row, that the notes, the questions and the answers may fill
# The answer repeats the note.
WORDINGS = [
    ("The {kind} number for {owner} is {number}.", "Find the {kind} number for {owner}."),
    ("We gave {owner} {kind} no. {number}.", "Which {kind} did we give {owner}?"),
    ("For {owner}, the {kind} reference was {number}.", "Look up the {kind} reference for {owner}."),
    ("The {kind} held by {owner} has the ID {number}.", "What ID does the {kind} held by {owner} have?"),
    ("In our books, {owner} has {kind} {number}.", "Which {kind} does {owner} have in our books?"),
    ("The {owner}'s {kind} was set to {number}.", "What was the {owner}'s {kind} set to?"),
]

Words = tuple[np.ndarray, np.ndarray, np.ndarray]  # of each note: its kind, and the two words of its owner


@cache
def _names() -> list[str]:
    return sorted({word for word in reference_words() if re.fullmatch("[a-z]{4,9}", word)})


def _random_words(rng: Generator) -> Words:
    kinds, firsts, seconds = rng.choice(_names(), (3, MOST_NOTES), replace=False)
    kinds, firsts = (rng.choice(words[: rng.integers(4, MOST_NOTES)], MOST_NOTES) for words in (kinds, firsts))
    return kinds, firsts, seconds


def _alike_words(rng: Generator) -> Words:
    choices = alike.KINDS, alike.ADJECTIVES, alike.NOUNS
    kinds, firsts, seconds = (groups[rng.integers(len(groups))] for groups in choices)
    return rng.choice(kinds, len(seconds)), rng.choice(firsts, len(seconds)), rng.permutation(seconds)


def _facts(rng: Generator, draw_words: Callable[[Generator], Words]) -> list[Fact]:
    """Many share their kind or the first word of their owner. The second word is each note's own."""
    note, question = WORDINGS[rng.integers(len(WORDINGS))]
    facts = []
    for kind, first, second in zip(*draw_words(rng), strict=True):
        names = {"kind": kind, "owner": f"{first} {second}", "number": int(10 ** rng.uniform(3, 8))}
        facts.append(Fact({rng.random(): note.format(**names)}, question.format(**names), note.format(**names)))
    return facts


def _asking(facts: list[Fact], asked: range) -> list[Fact]:
    return [fact if index in asked else Fact(fact.notes) for index, fact in enumerate(facts)]


def conversation(tokenizer: Tokenizer, length: int, rng: Generator) -> Rendered:
    """Of at most `length` tokens. Only every other note is asked for, so the last answers cannot be guessed."""
    draw_words = _alike_words if rng.random() < ALIKE_SHARE else _random_words
    facts = _asking(_facts(rng, draw_words), range(0, MOST_NOTES, 2))
    return renderer_of(tokenizer).render(chat_of(*fitted(tokenizer, length, facts, NOTES_SHARE, rng)))


def first_turns(tokenizer: Tokenizer, length: int, count: int, rng: Generator, words: list[str]) -> list[Rendered]:
    """Conversations of about `length` tokens with the same passage, the start of `words`, and one question each."""
    facts = _facts(rng, _random_words)
    kept, passage = fitted(tokenizer, length, _asking(facts, range(1)), NOTES_SHARE / 4, rng, words)
    notes = _asking(kept, range(0))
    chats = (chat_of([facts[index]._replace(notes={}), *notes], passage) for index in range(len(kept)))
    return [renderer_of(tokenizer).render(chat) for chat in islice(cycle(chats), count)]
