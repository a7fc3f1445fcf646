"""The token ids of rendered conversations, and which of them lie in the spans of text that are trained on.

Words come from the encoder's cache, which does not know where each token lies. That matters only in a word that holds
the edge of a span, so only those words go through the tokenizer again.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from farspan.data import windows
from farspan.data.cuts import cuts_in
from farspan.data.encode import Encoder, distinct


class Written(NamedTuple):
    text: str
    spans: Sequence[tuple[int, int]]  # of the characters that are trained on, in order


def encode(encoder: Encoder, conversations: Sequence[Written]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each, its ids [T], and whether any part of each token lies in a span. Many at once are much faster.

    >>> from farspan.data.tokenizer import Tokenizer
    >>> ((ids, targets),) = encode(Encoder(Tokenizer.train([], 257)), [Written("to bé or", [(4, 7)])])
    >>> targets.astype(int).tolist()
    [0, 0, 0, 0, 1, 1, 1, 1, 0]
    """
    block, bounds, edges = _joined(conversations)
    encoder.check(block)
    is_cut = np.zeros(len(block) + 1, bool)
    is_cut[cuts_in(block, encoder.safe)] = is_cut[bounds] = True
    cuts = np.flatnonzero(is_cut)
    words, order = distinct(block, cuts)

    holders = np.searchsorted(cuts, edges, "right") - 1  # the place in `order` of each edge's word
    inside = np.flatnonzero(cuts[holders] != edges)  # the edges that are not between two words
    parted = set(order[holders[inside]].tolist())
    tokens = encoder.look_up([b"" if number in parted else word for number, word in enumerate(words)])
    offsets = {}
    for number in parted:
        word_ids, offsets[number] = windows.encode_with_offsets(encoder.tokenizer.raw, words[number].decode())
        tokens[number] = word_ids.astype(encoder.dtype).tobytes()
    ids, first_tokens = encoder.in_order(tokens, order)

    edge_tokens = first_tokens[holders]
    for edge in inside.tolist():
        character = len(block[cuts[holders[edge]] : edges[edge]].decode())
        starts, ends = offsets[order[holders[edge]]].T
        # A token that an edge runs through counts as inside the span.
        opens = edge % 2 == 0
        edge_tokens[edge] += ends.searchsorted(character, "right") if opens else starts.searchsorted(character)

    targets = np.zeros(len(ids), bool)
    for start, end in edge_tokens.reshape(-1, 2).tolist():
        targets[start:end] = True
    token_bounds = first_tokens[np.searchsorted(cuts, bounds)].tolist()
    return [(ids[start:end], targets[start:end]) for start, end in pairwise(token_bounds)]


def _joined(conversations: Sequence[Written]) -> tuple[bytes, list[int], np.ndarray]:
    """The texts end to end, with the bytes at which they begin and end, and those at which their spans do.

    >>> block, bounds, edges = _joined([Written("né", [(1, 2)]), Written("là", [(0, 1)])])
    >>> bounds, edges.tolist()
    ([0, 3, 6], [1, 3, 3, 4])
    """
    block, bounds, edges = bytearray(), [0], []
    for text, spans in conversations:
        done = 0
        for span in spans:
            for edge in span:
                block += text[done:edge].encode()
                edges.append(len(block))
                done = edge
        block += text[done:].encode()
        bounds.append(len(block))
    return bytes(block), bounds, np.array(edges, np.int64)
