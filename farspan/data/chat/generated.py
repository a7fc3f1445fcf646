"""The source `synthetic:chat`: a passage with notes scattered in it, and questions that collect them.

The passages come from the language reference that every Python has. No wording is shared with the evaluation.
"""

from functools import cache
from typing import NamedTuple

from numpy.random import Generator

from farspan.data.chat.messages import Chat, Message
from farspan.data.chat.render import Rendered, renderer_of
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

MOST_QUESTIONS, MOST_NOTES = 8, 5  # in a conversation, and for one question
NOTES_SHARE = 0.7  # of a row, that the notes, the questions and the answers may fill
OWNERS = ["Amara", "Bruno", "Chloe", "Dmitri", "Esther", "Farid", "Greta", "Hugo", "Ines", "Jamal", "Keiko", "Lars"]
OWNERS += ["the bakery", "the north office", "the old clinic", "the night shift", "the new depot", "the choir"]
KINDS = ["ticket", "account", "locker", "invoice", "parcel", "licence", "permit", "order", "booking", "receipt"]


class Wording(NamedTuple):
    note: str
    question: str
    answer: str


class Fact(NamedTuple):
    notes: dict[float, str]  # by their depth in the passage, from 0 to 1
    question: str = ""  # a fact with none is only there to be passed over
    answer: str = ""


WORDINGS = [
    Wording(
        "The {kind} number for {owner} is {numbers}.",
        "Find every {kind} number for {owner}.",
        "The {kind} numbers for {owner} are {numbers}.",
    ),
    Wording(
        "We gave {owner} {kind} no. {numbers}.",
        "Which {kind}s did we give {owner}?",
        "We gave {owner} these {kind}s: {numbers}.",
    ),
    Wording(
        "For {owner}, the {kind} reference was {numbers}.",
        "Look up each {kind} reference for {owner}.",
        "For {owner}, I found {numbers}.",
    ),
    Wording(
        "A {kind} held by {owner} has the ID {numbers}.",
        "What IDs do the {kind}s held by {owner} have?",
        "They have the IDs {numbers}.",
    ),
]


@cache
def reference_words() -> list[str]:
    from pydoc_data.topics import topics

    return " ".join(dict.fromkeys(topics.values())).split()


def conversation(tokenizer: Tokenizer, length: int, rng: Generator, words: list[str] | None = None) -> Rendered:
    """Of at most `length` tokens, and seldom many fewer. The passage is the start of `words`, if they are given."""
    return renderer_of(tokenizer).render(chat_of(*fitted(tokenizer, length, _facts(rng), NOTES_SHARE, rng, words)))


def fitted(
    tokenizer: Tokenizer, length: int, facts: list[Fact], share: float, rng: Generator, words: list[str] | None = None
) -> tuple[list[Fact], list[str]]:
    """The first facts, as many as take `share` of `length` tokens, and the words of a passage that fill the rest."""

    def size(facts: list[Fact], words: list[str]) -> int:
        return len(renderer_of(tokenizer).render(chat_of(facts, words)).ids)

    while len(facts) > 1 and size(facts, []) > share * length:
        facts = facts[:-1]
    bare = size(facts, [])
    require(bare <= length, f"a generated conversation cannot fit a question into {length} tokens; use 512 or more")

    # Each word is at least a token. Take as many as could fit, and cut them in proportion until they do.
    room = length - bare
    if words:
        first, count = 0, min(room, len(words))
    else:
        words = reference_words()
        first, count = int(rng.integers(len(words))), room
    while True:
        passage = [words[(first + index) % len(words)] for index in range(count)]
        if (total := size(facts, passage)) <= length:
            return facts, passage
        count = count * room // (total - bare)


def _facts(rng: Generator) -> list[Fact]:
    """All are worded alike, so only the owner and the kind tell their notes apart."""
    wording = WORDINGS[rng.integers(len(WORDINGS))]
    kinds = rng.choice(KINDS, 2, replace=False)
    facts = []
    for owner in rng.choice(OWNERS, rng.integers(2, MOST_QUESTIONS, endpoint=True), replace=False):
        names = {"owner": owner, "kind": rng.choice(kinds)}
        depths = sorted(rng.random(rng.integers(1, MOST_NOTES, endpoint=True)))
        numbers = [str(int(10 ** rng.uniform(3, 8))) for _ in depths]
        notes = [wording.note.format(numbers=number, **names) for number in numbers]
        answer = wording.answer.format(numbers=", ".join(numbers), **names)
        facts.append(Fact(dict(zip(depths, notes, strict=True)), wording.question.format(**names), answer))
    return facts


def chat_of(facts: list[Fact], words: list[str]) -> Chat:
    """The passage with every note in it, and then a turn for each question. The first fact must have one."""
    lines, used = [], 0
    for depth, note in sorted(note for fact in facts for note in fact.notes.items()):
        place = round(depth * len(words))
        lines += [" ".join(words[used:place]), note]
        used = place
    passage = "\n".join(filter(None, [*lines, " ".join(words[used:])]))

    messages: list[Message] = []
    for fact in facts:
        if fact.question:
            messages += [{"role": "user", "content": fact.question}, {"role": "assistant", "content": fact.answer}]
    messages[0]["content"] = f"{passage}\n\n{facts[0].question}"
    return Chat(messages)
