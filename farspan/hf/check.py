"""An export in stock transformers, held against the model that it came from.

The logits are compared in fp32 over four windows. Both sides get the same smaller config, to bound the cost: a long
window is shortened, as is the length at which dynamic RoPE starts, and a large model keeps only its first layers.
One side is freed before the other is loaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from farspan.config.limits import MAX_LENGTH
from farspan.config.model import SECTIONS, ModelConfig
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require
from farspan.hf.layers import windows_of
from farspan.hf.tensors import readers_of
from farspan.model import weights

WINDOW = 32
TOLERANCE = 1e-3  # relative. Rounding stays near 1e-6, and a lost window gives over 1e-2.
PARAMETERS = 10**9  # in the layers that are compared
MOST_PARAMETERS = 3 * 10**9  # if more are needed to reach a layer of each type
PROBE = "It's 2025:  1234567 naïve cafés,\n\n\tx_y = f(z)  # 長い文脈 😀\r\n"


@torch.no_grad()
def check_logits(folder: Path, model: ModelConfig, values: weights.Weights) -> dict[str, Any]:
    layers = _layers_to_compare(model)
    tokens = torch.randint(model.vocab_size or 0, (4 * WINDOW,), generator=torch.Generator().manual_seed(0))
    ours = _our_logits(model, values, layers, tokens)
    require(ours.isfinite().all(), f"{model.pretrained} gives NaN or infinite logits; export an earlier checkpoint")
    with _quietly():
        theirs = _their_logits(model, folder, layers, tokens)
    error = float((theirs - ours).norm() / ours.norm())
    require(
        error <= TOLERANCE,
        f"transformers {transformers.__version__} computes other logits from this export (relative error {error:.1e}), "
        "so nothing was written; upgrade transformers, and report it if that does not help",
    )
    readers_of(folder)  # checks the names and shapes of the later layers too
    return {"error": error, "tokens": len(tokens), "layers": layers}


def same_ids(folder: Path, tokenizer: Tokenizer) -> bool:
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return theirs(PROBE, verbose=False).input_ids == tokenizer.raw.encode(PROBE).ids


def _layers_to_compare(model: ModelConfig) -> int:
    per_layer = sum(shape.numel() for name, shape in weights.shapes(model).items() if name.startswith("blocks.0."))
    schedule = model.schedule
    with_each_type = max(schedule.index(layer) for layer in schedule) + 1
    wanted = max(PARAMETERS // per_layer, with_each_type)
    return max(min(wanted, MOST_PARAMETERS // per_layer, model.layers), 1)


def _dynamic_from(model: ModelConfig) -> int | None:
    return next((rope.original_length for rope in model.ropes.values() if rope.scaling == "dynamic"), None)


def _our_logits(model: ModelConfig, values: weights.Weights, layers: int, tokens: Tensor) -> Tensor:
    windows = [min(window, WINDOW) if window else MAX_LENGTH for window in windows_of(model)]
    rope = model.rope
    if start := _dynamic_from(model):
        sooner = {"original_length": min(start, WINDOW)}
        for kind, section in SECTIONS.items():
            if rope.of(kind).scaling == "dynamic":
                rope = replace(rope, **{section: getattr(rope, section) | sooner})
    smaller = replace(model, layers=layers, window=windows[:layers], rope=rope, kernel="reference")
    return weights.build(smaller, values, torch.device("cpu"), torch.float32).logits(tokens)


def _their_logits(model: ModelConfig, folder: Path, layers: int, tokens: Tensor) -> Tensor:
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    # A length is shortened only if transformers read the right one. Otherwise the logits differ, as they should.
    window, start = max(filter(None, windows_of(model)), default=None), _dynamic_from(model)
    if window and getattr(config, "sliding_window", None) == window:
        config.sliding_window = min(window, WINDOW)
    if start and config.max_position_embeddings == start:
        config.max_position_embeddings = min(start, WINDOW)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    return theirs(tokens[None], use_cache=False).logits[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list every tensor of the layers that are left out."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
