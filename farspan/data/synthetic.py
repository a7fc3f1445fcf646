"""Rows that are generated, not read: the source `synthetic:NAME`. None shares a template with the evaluation."""

import math
from itertools import cycle

import numpy as np
from numpy.random import Generator

from farspan.batch import Batch
from farspan.data.chat import generated, lookups
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

PIECE = 24  # mean tokens in a piece of `shuffle`
SMALLEST_ALPHABET = 6
PEOPLE = ["Alice", "Boris", "Clara", "David", "Elena", "Felix", "Grace", "Henry", "Irene", "Jonas", "Karen", "Louis"]
PAPERS = ["ticket", "account", "passport", "invoice", "parcel", "licence", "permit", "order", "policy", "receipt"]
DEEDS = ["walked to", "wrote about", "waited near", "came back from", "asked the way to", "painted", "stayed at"]
PLACES = ["station", "market", "river", "old mill", "library", "harbour", "school", "bridge", "farm", "museum"]
# How a fact is stated, and how it is asked for. The number follows.
WORDINGS = [
    ("{who}'s {what} number is", "{who}'s {what} number is"),
    ("The {what} of {who} has the number", "As noted above, the {what} of {who} has the number"),
    ("{who} was given {what} no.", "Which {what} did {who} get? {who} was given {what} no."),
    ("For {who}, we wrote down the {what} number", "The {what} number that we wrote down for {who} was"),
]


def _asking(tokens: np.ndarray, known: np.ndarray) -> Batch:
    """Only the `known` tokens are targets. The others are random, and their gradient would be noise."""
    return Batch.pack([tokens]).predicting(known)


def copy(tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    """A random span, repeated to fill the row. On short rows this is how a new model first learns to look back."""
    span = rng.choice(tokenizer.ordinary, rng.integers(max(1, length // 8), length // 2, endpoint=True))
    return _asking(np.resize(span, length), np.arange(length) > min(len(span), length - 2))


def shuffle(tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    """Random tokens, then the same again, cut into pieces that come in another order.

    Each row has its own alphabet. A small one is as full of near misses as a far longer row would be, so the
    model must match several tokens at once.
    """
    ordinary = tokenizer.ordinary
    size = round(np.exp(rng.uniform(*np.log([SMALLEST_ALPHABET, min(max(length, 16), len(ordinary))]))))
    first = rng.choice(rng.choice(ordinary, size, replace=False), (length + 1) // 2)
    cue = math.ceil(math.log(4 * length, size))  # tokens that tell a piece from the rest of the row
    pieces = np.split(first, np.sort(rng.integers(len(first), size=max(1, len(first) // PIECE))))
    pieces = [pieces[index] for index in rng.permutation(len(pieces))]
    known = np.concatenate([np.zeros(len(first), bool), *(np.arange(len(piece)) >= cue for piece in pieces)])
    return _asking(np.concatenate([first, *pieces])[:length], known[:length])


def quiz(
    tokenizer: Tokenizer, filler: np.ndarray, gap: int, count: int, rng: Generator, kinds: int = len(PAPERS)
) -> tuple[np.ndarray, np.ndarray]:
    """`filler` with up to `count` facts written over it, and asked for at its end, at least `gap` tokens later.

    Each is about another person, and one of `kinds` papers. Gives the tokens and a mask of the answers.
    Facts that do not fit are left out.
    """
    tokens, answers = filler.copy(), np.zeros(len(filler), bool)
    tokens[: len(tokenizer.prefix)] = tokenizer.prefix
    end, statements = len(tokens), []
    room = end - gap - len(tokenizer.prefix)
    for who, what in zip(rng.permutation(PEOPLE)[:count], cycle(rng.permutation(PAPERS)[:kinds])):
        stated, asked = (tokenizer.encode(f"\n{x} ".format(who=who, what=what)) for x in rng.choice(WORDINGS))
        number = tokenizer.encode(str(rng.integers(10**4, 10**8)))
        statement, question = (lead + number + tokenizer.encode(".\n") for lead in (stated, asked))
        if len(statement) + len(question) <= room:
            room, end = room - len(statement) - len(question), end - len(question)
            tokens[end : end + len(question)] = question
            answers[end + len(asked) : end + len(asked) + len(number)] = True
            statements.append(statement)
    start = len(tokenizer.prefix)
    spaces = np.diff(np.sort(rng.integers(max(room, 0) + 1, size=len(statements))), prepend=0)
    for space, index in zip(spaces, rng.permutation(len(statements)), strict=True):
        statement = statements[index]
        place = slice(start + space, start + space + len(statement))
        tokens[place] = statement
        start = place.stop
    return tokens, answers


def facts(tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    """Numbers stated among plain sentences and asked for at the end, for a model that already reads English."""
    words = zip(*(rng.choice(kind, length // 4 + 1) for kind in (PEOPLE, DEEDS, PLACES)), strict=True)
    filler = tokenizer.encode(" ".join(f"{who} {did} the {place}." for who, did, place in words))
    tokens, answers = quiz(tokenizer, np.array(filler[:length]), length // 4, len(PAPERS), rng)
    require(answers.any(), f"synthetic:facts cannot fit a fact into data.length={length}; use at least 256")
    return _asking(tokens, answers)


def chat(tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    """Questions about a passage, through the model's chat template."""
    ids, targets = generated.conversation(tokenizer, length, rng)
    return Batch.pack([ids], length).predicting(targets)


def lookup(tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    """The same, where each question asks for one of many notes that look alike."""
    ids, targets = lookups.conversation(tokenizer, length, rng)
    return Batch.pack([ids], length).predicting(targets)


TASKS = {"copy": copy, "shuffle": shuffle, "facts": facts, "chat": chat, "lookup": lookup}


def row(name: str, tokenizer: Tokenizer, length: int, rng: Generator) -> Batch:
    return TASKS[name](tokenizer, length, rng)
