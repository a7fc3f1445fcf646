"""Writing weights in the format of a checkpoint."""

from dataclasses import asdict, replace
from pathlib import Path

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from farspan import store
from farspan.config.reach import context_length
from farspan.config.schema import Config
from farspan.data.tokenizer import Tokenizer
from farspan.model.decoder import Decoder

FILE_BYTES = 2**30  # one file's tensors are on the host at a time


def write_model(folder: Path, decoder: Decoder, tokenizer: Tokenizer) -> None:
    """A checkpoint with no optimizer or progress. It opens as a MODEL, and cannot be resumed."""
    tokenizer.save(folder)
    values = decoder.state_dict()
    shards = split_torch_state_dict_into_shards(values, max_shard_size=FILE_BYTES)
    for number, names in enumerate(shards.filename_to_tensors.values()):
        write_tensors(folder / f"model-{number:03d}.safetensors", {name: values[name].cpu() for name in names})
    config = Config(model=decoder.config)
    # A checkpoint's context length is at least that of its rows, so the default rows must not count.
    config = replace(config, data=replace(config.data, length=context_length(decoder.config)))
    files = {path.name: store.checksum(path) for path in folder.iterdir()}
    store.write_manifest(folder, files, {"config": asdict(config)})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # safetensors makes its files private. An empty file shows the mode that the user's umask gives.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    if path.stat().st_mode != mode:
        path.chmod(mode)
