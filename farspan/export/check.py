"""An export's logits in transformers beside our own, over four windows, in fp32.

The cost is bounded by changing both sides alike: a long window is shortened, as is the length at which dynamic RoPE
starts, and a large model keeps only its first layers, with at least one of each type.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from farspan.config.huggingface import window_of
from farspan.config.limits import MAX_LENGTH
from farspan.config.model import ModelConfig
from farspan.errors import UserError, require
from farspan.kernels.choose import relative_error
from farspan.model import weights
from farspan.model.decoder import Decoder
from farspan.model.weights import Pieces, shapes

PARAMETERS = 10**9
# Windows, each with the relative error that passes. Rounding stays near 1e-6, and a lost window gives over 1e-2.
# A fault shows up to four times less over the short one, so only agreement 30 times closer spares the long one.
TRIALS = {8: 3e-5, 32: 1e-3}


@torch.no_grad()
def check(folder: Path, model: ModelConfig, pieces: Pieces, dtype: torch.dtype) -> dict[str, Any]:
    """`dtype` must hold every value in `folder`."""
    schedule, shape = model.schedule, shapes(model)
    per_layer = sum(size.numel() for name, size in shape.items() if name.startswith("blocks.0."))
    layers = min(model.layers, max(PARAMETERS // per_layer, *(schedule.index(one) + 1 for one in schedule)))
    for window, tolerance in TRIALS.items():
        tokens = torch.randint(shape["embed.weight"][0], (4 * window,), generator=torch.Generator().manual_seed(0))
        ours = _ours(model, pieces, layers, window).logits(tokens)
        require(ours.isfinite().all(), f"{model.pretrained} gives NaN or infinite logits; export an earlier checkpoint")
        theirs = _theirs(model, folder, dtype, layers, window)(tokens[None], use_cache=False).logits[0]
        if (error := relative_error(theirs, ours)) <= tolerance:
            return {"error": error, "tokens": len(tokens), "layers": layers}
    raise UserError(
        f"transformers {transformers.__version__} computes other logits from this export (relative error {error:.1e}), "
        "so nothing was written; upgrade transformers, and report it if that does not help"
    )


def _dynamic_from(model: ModelConfig) -> int | None:
    return next((rope.original_length for rope in model.ropes.values() if rope.scaling == "dynamic"), None)


def _ours(model: ModelConfig, pieces: Pieces, layers: int, window: int) -> Decoder:
    windows = [min(window_of(layer) or 0, window) or MAX_LENGTH for layer in model.schedule[:layers]]
    sooner = {"original_length": min(start, window)} if (start := _dynamic_from(model)) else {}
    rope = replace(model.rope, local=model.rope.local | sooner, full=model.rope.full | sooner)
    shortened = replace(model, layers=layers, window=windows, rope=rope, kernel="auto")
    return weights.build(shortened, lambda name: torch.cat(pieces(name)), torch.device("cpu"), torch.float32)


def _theirs(model: ModelConfig, folder: Path, dtype: torch.dtype, layers: int, window: int) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers, own = layers, next(filter(None, map(window_of, model.schedule)), None)
    if own and getattr(config, "sliding_window", None) == own:  # if it read another, the logits will differ
        config.sliding_window = min(own, window)
    if (start := _dynamic_from(model)) and config.max_position_embeddings == start:
        config.max_position_embeddings = min(start, window)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
