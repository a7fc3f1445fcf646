"""An export's logits in transformers beside our own, over four windows, in fp32.

The cost is bounded by changing both sides alike: a long window is shortened, as is the length at which dynamic RoPE
starts, and a large model keeps only its first layers, with at least one of each type. Neither side copies the model,
since `product` widens a matrix as it goes.
"""

from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from farspan.config.huggingface import window_of
from farspan.config.limits import MAX_LENGTH
from farspan.config.model import ModelConfig
from farspan.errors import UserError, require
from farspan.kernels.choose import relative_error
from farspan.kernels.linear import product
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
        tokens = torch.randint(shape["embed"][0], (4 * window,), generator=torch.Generator().manual_seed(0))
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
    """A decoder whose layers hold their values only while they run."""

    @cache  # the layers take turns in it, since fresh pages are slow
    def room(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def fill(prefix: str, module: nn.Module, _: Any = None) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            value, *more = found = pieces(prefix + name)
            if more:
                dtype = reduce(torch.promote_types, [piece.dtype for piece in found])
                value = torch.cat(found, out=room(name, parameter.shape, dtype))
            setattr(module, name, nn.Parameter(value if value.ndim == 2 else value.float()))

    def empty(block: nn.Module, *_: Any) -> None:
        block.to("meta")

    windows = [min(window_of(layer) or 0, window) or MAX_LENGTH for layer in model.schedule[:layers]]
    sooner = {"original_length": min(start, window)} if (start := _dynamic_from(model)) else {}
    rope = replace(model.rope, local=model.rope.local | sooner, full=model.rope.full | sooner)
    with torch.device("meta"):
        decoder = Decoder(replace(model, layers=layers, window=windows, rope=rope, kernel="auto"))
    fill("", decoder)
    for index, block in enumerate(decoder.blocks):
        block.register_forward_pre_hook(partial(fill, f"blocks.{index}."))
        block.register_forward_hook(empty)
    return decoder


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
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)
    for parameter in theirs.parameters():
        parameter.data = parameter.data if parameter.ndim == 2 else parameter.data.float()
    for module in theirs.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = partial(_linear, module.weight, module.bias)
    theirs.get_input_embeddings().register_forward_hook(lambda _, tokens, rows: rows.float())
    return theirs


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return product(x[0], weight, bias)[None]
