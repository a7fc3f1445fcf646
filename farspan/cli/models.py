"""A MODEL with its overrides, for the commands that do not train. Imports no torch."""

from collections.abc import Sequence

from farspan.config.load import load_model
from farspan.config.schema import Config
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require


def settings(model: str, overrides: Sequence[str], *also: str) -> Config:
    """`also` names the keys that this command reads, besides the model's."""
    return load_model(model, overrides, "data.tokenizer", *also)


def tokenizer_of(config: Config) -> Tokenizer:
    tokenizer = Tokenizer.load(config.data.tokenizer or str(config.model.pretrained))
    require(
        tokenizer.size <= (config.model.vocab_size or 0),
        f"the tokenizer has {tokenizer.size:,} ids and the model {config.model.vocab_size:,}; "
        "set data.tokenizer to the one that it was trained with",
    )
    return tokenizer
