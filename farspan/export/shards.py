"""A model's weights as safetensors shards under transformers' names. Stored values go from file to file uncopied."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from farspan.config.model import ModelConfig
from farspan.errors import UserError
from farspan.kernels.sizes import runs
from farspan.model.huggingface import INDEX, parts
from farspan.model.weights import Pieces, shapes

SHARD_BYTES = 2**30
WRITERS = 2  # each holds a shard in memory, if its type changes
INERT = -1e4  # a sink logit that takes no attention, in any floating type


def write(
    folder: Path, model: ModelConfig, pieces: Pieces, inert_sinks: bool, done: Callable[[Path], None]
) -> torch.dtype:
    """Gives each finished shard to `done`, and returns a type that holds every value."""
    model, like = replace(model, learned_sinks=model.learned_sinks or inert_sinks), pieces("norm.weight")[0]
    theirs, shards = parts(model), _shards(model, like.itemsize)

    def split(name: str) -> list[Tensor]:
        found = [like.new_full([model.heads], INERT)] if inert_sinks and name.endswith(".sinks") else pieces(name)
        return found if len(found) > 1 else list(found[0].split([rows for rows, *_ in theirs[name].values()]))

    def save(file: str) -> dict[str, Tensor]:
        held = {part: value for name in shards[file] for part, value in zip(theirs[name], split(name), strict=True)}
        try:
            save_file(held, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"{folder.parent} cannot take the weights ({error}); make room, or name another") from None
        # safetensors writes a private file; a served model is often read by another user.
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        done(folder / file)
        return {part: value.to("meta") for part, value in held.items()}

    with ThreadPoolExecutor(WRITERS) as pool:
        written = [value for saved in pool.map(save, shards) for value in saved.values()]
    if len(shards) > 1:
        where = {part: file for file, names in shards.items() for name in names for part in theirs[name]}
        index = {"metadata": {"total_size": sum(value.nbytes for value in written)}, "weight_map": where}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return reduce(torch.promote_types, {value.dtype for value in written})


def _shards(model: ModelConfig, itemsize: int) -> dict[str, list[str]]:
    """The parameters in each file."""
    shards = runs({name: shape.numel() * itemsize for name, shape in shapes(model).items()}, SHARD_BYTES)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": names for number, names in enumerate(shards, 1)}
