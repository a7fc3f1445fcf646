"""Stand-ins: a few tokens of other text that take the place of all those that a row's positions skip.

Skipped positions show a full layer long distances, but not the thousands of keys among which it must then find the
right one. So each gap gets a short span of other text. To every query past the gap, each of the span's keys counts as
its share of the whole gap, much as one answer in a poll counts for many people.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator

from farspan.batch import NO_TARGET, Batch

GAPS = 4  # in a row
STRETCH_EVERY = 3  # of a text's rows. The others stay as they are, or the model would lose its skill at short contexts.
OPENING = 16  # tokens of a document that stay at their place, since models park their attention there


def span_sizes(tokens: int) -> list[int]:
    """
    >>> span_sizes(10), span_sizes(2)
    ([3, 3, 2, 2], [1, 1])
    """
    return [len(span) for span in np.array_split(range(tokens), min(GAPS, tokens))]


def with_stand_ins(
    row: Batch, spans: Sequence[np.ndarray], context_length: int, line_ends: np.ndarray, rng: Generator
) -> Batch:
    """The row with a gap in its longest document for each of the `spans`. That document ends where the context does.

    >>> row = with_stand_ins(Batch.pack([[5, 6, 7, 8]]), [np.array([1, 2])], 100, [6], np.random.default_rng(0))
    >>> row.tokens.tolist(), (row.positions + row.skips).tolist(), row.stands_for.tolist()
    ([5, 6, 1, 2, 7, 8], [0, 1, 31, 32, 98, 99], [0, 0, 47, 47, 0, 0])
    """
    documents = row.documents
    # Padding, which has no targets, can be longer than a row's documents.
    index = max(range(len(documents)), key=lambda each: (_has_targets(documents[each]), len(documents[each])))
    documents[index] = _stretched(documents[index], spans, context_length, line_ends, rng)
    return Batch.join(documents)


def _has_targets(document: Batch) -> bool:
    return bool((document.targets != NO_TARGET).any())


def _stretched(
    document: Batch, spans: Sequence[np.ndarray], context_length: int, line_ends: np.ndarray, rng: Generator
) -> Batch:
    places = _places(document, len(spans), line_ends, rng)
    spare = context_length - len(document) - sum(map(len, spans))
    skipped = rng.multinomial(spare, rng.dirichlet(np.full(len(spans), 2.0)))  # in each gap

    # The document's own parts and the spans take turns. Each part has one value of these three.
    own = np.split(document.tokens.numpy(), places)
    parts, skips, gaps, stands_for = [own[0]], [0], [0], [0]
    for gap, (span, count) in enumerate(zip(spans, skipped, strict=True)):
        before = skips[-1]
        parts += [span, own[gap + 1]]
        skips += [before + rng.integers(count, endpoint=True), before + count]
        gaps += [gap, gap + 1]
        stands_for += [round(count / len(span)), 0]
    sizes = [len(part) for part in parts]
    columns = [torch.from_numpy(np.repeat(values, sizes)) for values in (skips, gaps, stands_for)]

    # Neither a span nor the token after it can be foreseen, so they are not targets.
    scored = (document.targets != NO_TARGET).numpy()
    scored[places - 1] = False
    scored = np.insert(scored, np.repeat(places, [len(span) for span in spans]), False)
    whole = Batch.pack([np.concatenate(parts)]).scored(torch.from_numpy(scored))
    return replace(whole, skips=columns[0], gaps=columns[1], stands_for=columns[2])


def _places(document: Batch, count: int, line_ends: np.ndarray, rng: Generator) -> np.ndarray:
    """The tokens before which the gaps come: in a conversation's prompt, or else in the first half of the text.

    They start a line if any does, so that no gap parts a fact from its value.
    """
    prompt = int((document.targets != NO_TARGET).int().argmax())
    last = max(prompt or len(document) // 2, 1)
    allowed = np.arange(min(OPENING, last // 2) + 1, last + 1)
    starts_line = np.isin(document.tokens.numpy()[allowed - 1], line_ends)
    return np.sort(rng.choice(allowed[starts_line] if starts_line.any() else allowed, count))
