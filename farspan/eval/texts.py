"""The passages and conversations that perplexity scores, and how many bytes their tokens spell. Imports no torch."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from farspan import console
from farspan.data.chat.messages import Unfit
from farspan.data.chat.render import Rendered
from farspan.data.chat.tokens import Conversation, tokenize_all
from farspan.data.encode import Encoder
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require

Example = np.ndarray | Rendered  # a passage, or a conversation with its targets
POOL = 2**22  # tokens that a sample is drawn from, besides four times its own; a data set may have no end
GOLDEN = (math.sqrt(5) - 1) / 2


def passages(texts: Iterable[str], tokenizer: Tokenizer, length: int) -> Iterator[np.ndarray]:
    """Each document in pieces of at most `length` tokens, each opening with the tokenizer's prefix."""
    prefix = np.array(tokenizer.prefix, np.int64)
    room, pending, opened = length - len(prefix), prefix[:0], len(prefix)
    require(room > 0, f"a length of {length} leaves no room after the tokenizer's prefix; use a longer one")
    for run, ends in Encoder(tokenizer)(text.encode() for text in texts):
        for index, part in enumerate(np.split(run, ends)):
            closed, pending = index < len(ends), np.concatenate([pending, part])
            while len(pending) >= opened + room or (closed and len(pending)):
                passage = np.concatenate([prefix, pending[opened : opened + room]])
                pending, opened = pending[opened + room :], 0
                if len(passage) > 1:
                    yield passage
            if closed:
                opened = len(prefix)


def examples(read: Callable[[], Iterable[str | Conversation]], tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    """The passages of the plain text and then, if there are any, the conversations, which `read` must give again."""
    has_conversations = False

    def texts() -> Iterator[str]:
        nonlocal has_conversations
        for document in read():
            if isinstance(document, str):
                yield document
            else:
                has_conversations = True

    yield from passages(texts(), tokenizer, length)
    if has_conversations:
        yield from (_whole(document, tokenizer, length) for document in read() if isinstance(document, Conversation))


def _whole(conversation: Conversation, tokenizer: Tokenizer, length: int) -> Rendered:
    (result,) = tokenize_all([conversation], tokenizer)
    if isinstance(result, Unfit):
        raise UserError(f"{conversation.place} {result}")
    rendered, _ = result
    size = len(rendered.ids)
    require(size <= length, f"{conversation.place} has {size:,} tokens and is never cut; use a --length that holds it")
    return rendered


def with_targets(example: Example) -> Rendered:
    """Every token of a passage but the first is a target."""
    return example if isinstance(example, Rendered) else Rendered(example, np.arange(len(example)) > 0)


def sample(everything: Iterable[Example], targets: int) -> list[Rendered]:
    """Examples from all over, which hold so many targets. They are whole, but for the one that ends the count.

    >>> [each.ids.tolist() for each in sample((np.full(3, number) for number in range(10)), targets=5)]
    [[1, 1, 1], [6, 6], [9, 9, 9]]
    """
    pool, pooled = [], 0
    for example in map(with_targets, everything):
        if pooled >= POOL + 4 * targets:
            console.say(f"sampling from the first {pooled:,} tokens, with the files in a shuffled order")
            break
        pool.append(example)
        pooled += len(example.ids)

    # Multiples of the golden ratio order them so that the first few, however many, are evenly spread.
    order = np.argsort((0.5 + GOLDEN * np.arange(len(pool))) % 1)
    chosen, left = {}, targets
    for index in order:
        ids, is_target = pool[index]
        kept = np.flatnonzero(is_target)[:left]
        if len(kept):
            chosen[index] = Rendered(ids[: kept[-1] + 1], is_target[: kept[-1] + 1])
        left -= len(kept)
        if not left:
            break
    return [chosen[index] for index in sorted(chosen)]


def byte_counter(tokenizer: Tokenizer) -> Callable[[np.ndarray], int]:
    """Counts the UTF-8 bytes that tokens spell. A token may hold part of a character. A special token counts as one.

    >>> tokenizer = Tokenizer.train(["naïve naïve"], 260)
    >>> byte_counter(tokenizer)(np.array([*tokenizer.encode("naïve 字"), tokenizer.eos]))
    11
    """
    added, before = tokenizer.raw.get_added_tokens_decoder(), tokenizer.encode("a")
    is_byte_level = "ByteLevel" in str(tokenizer.raw.decoder)

    @cache
    def size(token: int) -> int:
        spelling = str(tokenizer.raw.id_to_token(token))
        if token in tokenizer.special or re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return 1
        if is_byte_level and token not in added:  # such a vocabulary writes each byte as one character
            return len(spelling)
        # It is decoded after a word, because a decoder drops the space that opens a text.
        return len(tokenizer.decode([*before, token]).encode()) - len(tokenizer.decode(before).encode())

    return lambda tokens: sum(map(size, tokens.tolist()))
