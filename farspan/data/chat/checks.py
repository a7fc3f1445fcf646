"""What is said of conversations that cannot be trained on, and of text that should have been conversations."""

import math
import re

import numpy as np

from farspan import console
from farspan.config.data import DataConfig
from farspan.data.chat.control import any_of
from farspan.data.chat.messages import listed_problems
from farspan.data.chat.template import templates_of
from farspan.data.shard import Shard
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

# What opens a turn in the common templates. A base model has these tokens, and no template that names them.
MARKERS = "<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[INST]", "<|user|>"
SAMPLE, OPENING = 32, 256  # documents that are searched for markers, and tokens of each


def check(shard: Shard, data: DataConfig, tokenizer: Tokenizer) -> None:
    sizes, too_long = shard.sizes, shard.too_long(data.room)
    for name, span in shard.sources.items():
        long = span.start + np.flatnonzero(too_long[span.start : span.stop])
        problems = list(shard.problems[name])
        if len(long):
            problems.insert(0, _too_long(shard, long, sizes, data))
        if problems:
            unfit = shard.left_out[name]["unfit"]
            said = listed_problems(name, unfit + len(long), unfit + len(span), problems)
            require(len(long) < len(span), said)
            require(data.unfit == "skip", f"{said}\nTo train on the others, set data.unfit=skip.")
            console.warn(f"{said}\nThey are left out, as data.unfit=skip.")
        _point_to_conversations(shard, name, sizes, tokenizer)


def _too_long(shard: Shard, long: np.ndarray, sizes: np.ndarray, data: DataConfig) -> str:
    first, longest = long[0], sizes[long].max()
    others = f" ({len(long) - 1:,} more are too long)" if len(long) > 1 else ""
    limit = f"the {data.room:,} that data.stand_ins leaves of a row" if data.stand_ins else f"data.length={data.length}"
    needed = math.ceil(longest / (1 - data.stand_ins))
    return (
        f"{shard.place_of(first)} has {sizes[first]:,} tokens, more than {limit}{others}, and a "
        f"conversation is never cut; shorten it, or set data.length={needed} or more"
    )


def _point_to_conversations(shard: Shard, name: str, sizes: np.ndarray, tokenizer: Tokenizer) -> None:
    span = shard.sources[name]
    sample = np.array(span[:: len(span) // SAMPLE + 1], np.int64)
    starts = shard.ends[sample] - sizes[sample]
    is_text = ~shard.spans.in_conversation(starts, sizes[sample])

    template = "".join(templates_of(tokenizer.companions).values())
    added = [token.content for token in tokenizer.raw.get_added_tokens_decoder().values()]
    markers = re.compile(any_of(x for x in added if x in MARKERS or (x.strip() and x in template)))
    found = []
    for start, size in zip(starts[is_text], sizes[sample][is_text], strict=True):
        # The tokens around the document are left out, as they may be markers themselves.
        opening = shard.ids[start + len(tokenizer.prefix) : start + min(size - 1, OPENING)]
        if marker := markers.search(tokenizer.decode(opening.tolist())):
            found.append(marker[0])
    if 4 * len(found) > is_text.sum():
        console.warn(
            f"{name} is full of chat markers such as {found[0]}. In plain text they are spelt out in pieces, and the "
            'prompts are trained on too. Give each conversation as {"messages": [{"role": "user", "content": ...}, '
            "...]} in place of text, or set data.column=messages if it has both; see docs/chat.md"
        )
