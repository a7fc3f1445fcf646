"""From the sources of a config to a corpus, doing only what has not been done before."""

from farspan.config.schema import Config
from farspan.data.corpus import Corpus, packed
from farspan.data.tokenize import Sources
from farspan.data.tokenizer import Tokenizer


def prepare(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    sources = Sources(config)
    tokenizer = tokenizer or sources.tokenizer()
    shards = sources.shards(tokenizer)
    for shard in shards.values():
        packed(shard, config.data)
    return Corpus(tokenizer, shards)
