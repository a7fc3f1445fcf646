"""Training a tokenizer on the start of the data."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from farspan import console
from farspan.data.cuts import cuts_in, safe_cuts
from farspan.data.read import Reader
from farspan.data.sources import Listing
from farspan.data.tokenizer import Tokenizer

SAMPLE, SAMPLE_PER_DOCUMENT = 2**24, 2**20  # characters that a new tokenizer learns from
# English repeats its words, and the trainer holds each once. In Chinese or DNA nearly every word is long and new, so
# such words have a smaller allowance. The trainer's time is quadratic in a word's length, so the longest are cut.
LONG_WORD, LONGEST_WORD, LONG_WORDS = 32, 256, 2**21  # bytes


def learn(groups: Sequence[Sequence[Listing]], vocab_size: int) -> Tokenizer:
    """Each group gives an equal share of the sample."""
    sample = [text for group in groups for text in _sample(group, len(groups))]
    console.say(f"training a tokenizer of {vocab_size:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = Tokenizer.train(sample, vocab_size)
    if sample and tokenizer.size < vocab_size:
        console.warn(f"the text is enough for only {tokenizer.size:,} tokens of data.vocab_size={vocab_size}")
    return tokenizer


def _sample(group: Sequence[Listing], shares: int) -> Iterator[str]:
    safe = safe_cuts(Tokenizer.train([], 257))
    room, room_for_long = SAMPLE // shares, LONG_WORDS // shares
    for text in (text for listing in group for text in _opening(listing)):
        encoded = text.encode()
        bounds = np.concatenate([[0], cuts_in(encoded, safe), [len(encoded)]])
        sizes = np.diff(bounds)
        ends = [0]
        for word in np.flatnonzero(sizes > LONG_WORD):
            taken = min(sizes[word], room_for_long)
            ends += range(bounds[word] + LONGEST_WORD, bounds[word] + taken, LONGEST_WORD)
            room_for_long -= taken
            if room_for_long <= 0:
                encoded = encoded[: bounds[word] + taken]
                break
        for start, end in pairwise([*ends, len(encoded)]):
            yield encoded[start:end].decode(errors="ignore")
        room -= len(text)
        if room <= 0 or room_for_long <= 0:
            return


def _opening(listing: Listing) -> Iterator[str]:
    """The start of each document. A budget allows as many characters as tokens, so nothing beyond it is read."""
    room = listing.source.max_tokens or np.inf
    for document in Reader(listing):
        text = document if isinstance(document, str) else document.text
        yield text[:SAMPLE_PER_DOCUMENT]
        room -= len(text)
        if room <= 0:
            return
