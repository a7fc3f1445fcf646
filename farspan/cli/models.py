"""A MODEL with its overrides, for the commands that do not train."""

from collections.abc import Sequence

from farspan.config.load import load_model
from farspan.config.schema import Config
from farspan.data.tokenizer import Tokenizer
from farspan.data.vocabulary import embedding_rows, tokenizer_for
from farspan.errors import require


def settings(model: str, overrides: Sequence[str], *also: str) -> Config:
    """`also` names the keys that this command reads, besides the model's."""
    return load_model(model, overrides, "data.tokenizer", "data.chat_template", *also)


def tokenizer_of(config: Config) -> Tokenizer:
    tokenizer = tokenizer_for(config)
    assert tokenizer, "a MODEL is always pretrained"
    require(
        embedding_rows(config, tokenizer) == config.model.vocab_size,
        f"the tokenizer has {tokenizer.size:,} ids and the model {config.model.vocab_size:,}; train it with this "
        f"tokenizer first, or set model.vocab_size={tokenizer.size} to add untrained rows",
    )
    return tokenizer
