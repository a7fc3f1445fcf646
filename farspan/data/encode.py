"""Tokenizing documents, exactly and in bounded memory.

Text is cut into words wherever that leaves its tokens the same. Most words have been seen before, so only the new
ones reach the tokenizer. The rest is array work that releases the GIL, so several threads can share an encoder.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
import pyarrow as pa

from farspan.data import windows
from farspan.data.cuts import cuts_in, safe_cuts
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

OPEN, CLOSE = b"\xfe", b"\xff"  # around each document; UTF-8 has neither byte
BLOCK = 2**21  # bytes of text that are cut into words at once
CALL = 2**17  # bytes in one call of the tokenizer, which needs about 100 bytes of memory for each
KNOWN_WORDS, KNOWN_BYTES = 2**20, 96  # how many words are remembered, and how long they may be
FIRST_SAMPLE, SAMPLE = 2**14, 2**11  # bytes of a block that are checked against the tokenizer itself


def _strings(data: bytes, offsets: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def distinct(text: bytes, cuts: np.ndarray) -> tuple[list[bytes], np.ndarray]:
    """The distinct words between the cuts, and their numbers in the order of the text.

    >>> words, order = distinct(b" a b a", np.array([0, 2, 4, 6]))
    >>> words, order.tolist()
    ([b' a', b' b'], [0, 1, 0])
    """
    words = _strings(text, cuts).dictionary_encode()
    return words.dictionary.to_pylist(), np.frombuffer(words.indices.buffers()[1], np.int32, len(words))


def dtype_for(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype(np.uint16 if tokenizer.size <= 2**16 else np.uint32)


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.dtype = tokenizer, dtype_for(tokenizer)
        self.safe = safe_cuts(tokenizer)
        self.safe[OPEN[0] :] = self.safe[:, OPEN[0] :] = True
        self.marks = {OPEN: self._bytes(tokenizer.prefix), CLOSE: self._bytes([tokenizer.eos])}
        self.known = dict(self.marks)
        self.checks = count()

    def __call__(self, documents: Iterable[bytes]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """From UTF-8 documents, runs of token ids in order, each with the offsets at which documents end in it."""
        for block in self._blocks(documents):
            run = self._encode(block)
            self.check(block)
            yield run

    def whole(self, documents: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the documents in one array, and how many each has."""
        runs, ends, tokens = [np.zeros(0, self.dtype)], [np.zeros(0, np.int64)], 0
        for ids, ends_in_run in self(documents):
            runs.append(ids)
            ends.append(tokens + ends_in_run)
            tokens += len(ids)
        return np.concatenate(runs), np.diff(np.concatenate(ends), prepend=0)

    def _bytes(self, ids: Iterable[int]) -> bytes:
        return array(self.dtype.char, ids).tobytes()

    def _blocks(self, documents: Iterable[bytes]) -> Iterator[bytes]:
        pending = bytearray()
        for document in documents:
            pending += OPEN
            pending += document
            pending += CLOSE
            while len(pending) > BLOCK + 1:
                # The block runs on to the next cut. There is one before the closing mark at the latest.
                end = BLOCK
                while not len(cuts := cuts_in(pending[end : end + 4097], self.safe)):
                    end += 4096
                end += cuts[0]
                yield bytes(memoryview(pending)[:end])
                del pending[:end]
        if pending:
            yield bytes(pending)

    def _encode(self, block: bytes) -> tuple[np.ndarray, np.ndarray]:
        # Past BLOCK bytes a block has no cut, except in the byte after.
        offsets = np.concatenate([[0], cuts_in(block[: BLOCK + 2], self.safe), [len(block)]])
        words, order = distinct(block, offsets)
        ids, first_tokens = self.in_order(self.look_up(words), order)
        closes = np.frombuffer(block, np.uint8)[offsets[:-1]] == CLOSE[0]
        return ids, first_tokens[1:][closes]

    def in_order(self, tokens: list[bytes], order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the ids of each distinct word, those of the text, and the bounds of its words among them."""
        indices = pa.Array.from_buffers(pa.int32(), len(order), [None, pa.py_buffer(order)])
        _, bounds, ids = _strings(b"".join(tokens), np.cumsum([0, *map(len, tokens)])).take(indices).buffers()
        bounds = np.frombuffer(bounds, np.int64, len(order) + 1) // self.dtype.itemsize
        return np.frombuffer(ids, self.dtype, bounds[-1]), bounds

    def look_up(self, words: list[bytes]) -> list[bytes]:
        """The ids of each word, as bytes."""
        if len(self.known) > KNOWN_WORDS:
            self.known = dict(self.marks)  # a new dictionary, as other threads are reading the old
        known = self.known
        found: list = list(map(known.get, words))
        new = [index for index, ids in enumerate(found) if ids is None]
        for index, ids in zip(new, self._tokenize([words[index] for index in new]), strict=True):
            found[index] = ids
            if len(words[index]) <= KNOWN_BYTES:
                known[words[index]] = ids
        return found

    def _tokenize(self, words: list[bytes]) -> Iterator[bytes]:
        short: list[str] = []
        size = 0
        for word in words:
            long = len(word) > CALL
            if not long:
                short.append(word.decode())
                size += len(word)
            if long or size > CALL:
                yield from self._call(short)
                short, size = [], 0
            if long:
                yield b"".join(map(self._bytes, windows.encode(self.tokenizer.raw, word.decode())))
        yield from self._call(short)

    def _call(self, texts: list[str]) -> list[bytes]:
        encodings = self.tokenizer.raw.encode_batch_fast(texts, add_special_tokens=False)
        return [self._bytes(encoding.ids) for encoding in encodings]

    def check(self, block: bytes) -> None:
        """A wrong rule for cutting would corrupt the ids unseen, so a sample is also tokenized in one piece."""
        size = SAMPLE if next(self.checks) else FIRST_SAMPLE
        start = max(len(block) - size, 0) // 2
        text = block[start : start + min(size, BLOCK - 2)].decode(errors="ignore")  # this drops the marks too
        require(
            not text or self._encode(text.encode())[0].tolist() == self.tokenizer.encode(text),
            f"tokenizing word by word gives other ids than the tokenizer does, near {text[:60]!r}; "
            "this is a fault in farspan, so please report it with the tokenizer's name",
        )
