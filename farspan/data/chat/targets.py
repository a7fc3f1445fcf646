"""A rendered conversation's token ids, and which of them lie in the spans of text that are trained on.

Words come from the encoder's cache, which does not know where each token lies. That matters only in a word that holds
the edge of a span, so only those words go through the tokenizer again.
"""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise

import numpy as np

from farspan.data import windows
from farspan.data.cuts import cuts_in
from farspan.data.encode import Encoder
from farspan.data.tokenizer import Tokenizer

CHECK_EVERY = 256  # conversations; a sample of one in so many is also tokenized in one piece


class TargetEncoder:
    """
    >>> ids, targets = TargetEncoder(Tokenizer.train([], 257))("to bé or", [(4, 7)])
    >>> targets.astype(int).tolist()
    [0, 0, 0, 0, 1, 1, 1, 1, 0]
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.raw, self.encoder, self.calls = tokenizer.raw, Encoder(tokenizer), count()

    def __call__(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """The ids [T], and for each whether any of it lies in a span. Spans are of characters, and in order."""
        content = text.encode()
        if next(self.calls) % CHECK_EVERY == 0:
            self.encoder.check(content)
        cuts = np.concatenate([[0], cuts_in(content, self.encoder.safe), [len(content)]])
        words = [content[start:end] for start, end in pairwise(cuts.tolist())]
        edges = _in_bytes(text, [edge for span in spans for edge in span])
        holders = np.searchsorted(cuts, edges, "right") - 1  # the word of each edge

        placed = {
            word: windows.encode_with_offsets(self.raw, words[word].decode())
            for word in set(holders[cuts[holders] != edges].tolist())
        }
        tokens = self.encoder.look_up([b"" if word in placed else spelt for word, spelt in enumerate(words)])
        for word, (ids, _) in placed.items():
            tokens[word] = ids.astype(self.encoder.dtype).tobytes()
        ids = np.frombuffer(b"".join(tokens), self.encoder.dtype)
        bytes_before = [0, *accumulate(map(len, tokens))]

        def token_at(edge: int, word: int, opens: bool) -> int:
            """A token that the edge runs through counts as inside the span."""
            first = bytes_before[word] // ids.itemsize
            if word not in placed:
                return first
            character = len(content[cuts[word] : edge].decode())
            starts, ends = placed[word][1].T
            return first + int(np.searchsorted(ends, character, "right") if opens else starts.searchsorted(character))

        targets = np.zeros(len(ids), bool)
        for (start, end), (start_word, end_word) in zip(edges.reshape(-1, 2), holders.reshape(-1, 2), strict=True):
            targets[token_at(start, start_word, opens=True) : token_at(end, end_word, opens=False)] = True
        return ids, targets


def _in_bytes(text: str, places: list[int]) -> np.ndarray:
    """
    >>> _in_bytes("né à", [1, 2, 4]).tolist()
    [1, 3, 6]
    """
    return np.cumsum([len(text[start:end].encode()) for start, end in pairwise([0, *places])], dtype=np.int64)
