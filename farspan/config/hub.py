"""Downloading a model from the Hugging Face hub into its cache."""

import re
from functools import cache, partialmethod
from pathlib import Path

from farspan.errors import UserError, require
from farspan.retry import patiently

# All that is read of a Hugging Face folder, besides the weights.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "token_ids.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]


@cache  # settings, tokenizer and weights each ask, and each answer is a round trip to the hub
def download(model: str, weights: bool) -> Path:
    require(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII), f"there is no folder {model}")
    parent = Path(model).parent
    require(parent == Path() or not parent.is_dir(), f"there is no folder {model} in {parent.resolve()}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import httpx
    from huggingface_hub.utils.tqdm import tqdm

    class Late(tqdm):  # no bar for files that are already here
        __init__ = partialmethod(tqdm.__init__, delay=2)

    patterns = SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES
    try:
        return Path(patiently(lambda: snapshot_download(model, allow_patterns=patterns, tqdm_class=Late), model))
    except (HfHubHTTPError, LocalEntryNotFoundError, httpx.TransportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{model} is no folder, and the hub did not give it ({reason}); check the name, or run `hf auth login`"
        ) from None
