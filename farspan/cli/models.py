"""A MODEL with its overrides, for the commands that do not train."""

from collections.abc import Sequence

from farspan.config.load import load_model
from farspan.config.schema import Config


def settings(model: str, overrides: Sequence[str], *also: str) -> Config:
    """`also` names the keys that this command reads, besides the model's."""
    return load_model(model, overrides, "data.tokenizer", "data.chat_template", *also)
