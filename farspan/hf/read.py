"""A Hugging Face folder's config.json, as transformers understands it."""

import json
from pathlib import Path
from typing import Any

from farspan.errors import UserError, require
from farspan.hf.families import FAMILIES
from farspan.hf.settings import from_config

Tree = dict[str, Any]


def read_config(folder: Path) -> Tree:
    """With its class's defaults filled in, and old spellings made new. Of a multimodal model, the text half."""
    file = folder / "config.json"
    try:
        raw = dict(json.loads(file.read_bytes()))
        model_type = str(dict(raw.get("text_config") or {}).get("model_type", raw.get("model_type")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object ({error}); mend it or fetch it again") from None
    family = FAMILIES.get(model_type)
    require(
        family and (family.text_prefixes or "text_config" not in raw),
        f"{file} has model_type {raw.get('model_type')}; use a model of type {', '.join(FAMILIES)}",
    )

    from transformers import AutoConfig  # imports torch

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each class validates in its own way
        raise UserError(f"{file} has an impossible value ({' '.join(str(error).split())}); mend it") from None
    outer = {"tie_word_embeddings": config.tie_word_embeddings, "quantization_config": raw.get("quantization_config")}
    return config.get_text_config().to_dict() | outer


def read_settings(folder: Path) -> Tree:
    """The keys of ModelConfig."""
    config, file = read_config(folder), folder / "config.json"
    try:
        return from_config(config)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"{file} has a missing or impossible value ({error}); mend it") from None
