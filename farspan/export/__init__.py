"""Writing a model as a Hugging Face folder, which is published only once transformers has read it back alike."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from farspan import store
from farspan.config.export import DRAFT, check_target, to_config
from farspan.config.huggingface import INERT_SINKS, read_config
from farspan.config.model import ModelConfig
from farspan.config.pretrained import is_checkpoint, locate
from farspan.config.schema import Config
from farspan.data.tokenizer import Tokenizer
from farspan.export import shards
from farspan.model import weights


def export(config: Config, folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The weights keep their type unless train.precision names one."""
    model, source = config.model, weights.stored_pieces(config.model)
    dtype = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16}[config.train.precision]

    def pieces(name: str) -> list[Tensor]:
        return [piece.to(dtype=dtype) for piece in source(name)]

    origin = locate(str(model.pretrained), weights=False)
    settings = to_config(model, _known_length(model, origin))
    settings["dtype"] = settings["torch_dtype"] = str(pieces("norm.weight")[0].dtype).removeprefix("torch.")
    ids = {"eos_token_id": tokenizer and tokenizer.eos, "pad_token_id": None}
    ids["bos_token_id"] = tokenizer.prefix[0] if tokenizer and tokenizer.prefix else None
    syncs: dict[Path, Future[None]] = {}

    def sync(file: Path) -> None:
        """The disk catches up while the cores go on. After Ctrl-C the pool refuses, which ends the writing too."""
        syncs[file] = syncs.get(file) or pool.submit(store.sync, file)

    with _drafted(folder) as draft, ThreadPoolExecutor() as pool:
        writing = pool.submit(shards.write, draft, model, pieces, settings.get(INERT_SINKS, False), sync)
        (draft / "config.json").write_text(json.dumps(settings | ids, indent=2))
        if (origin / "generation_config.json").exists() and not config.data.tokenizer:
            shutil.copyfile(origin / "generation_config.json", draft / "generation_config.json")
        if tokenizer:
            tokenizer.save(draft)
        import_module("transformers.modeling_utils")  # takes seconds, which the weights spend being written
        from farspan.export.check import check

        widest = writing.result()
        for file in draft.iterdir():
            sync(file)
        checked = check(draft, model, pieces, widest)
        for future in syncs.values():
            future.result()
        size = sum(file.stat().st_size for file in draft.iterdir())
    kind = {"class": settings["architectures"][0], "dtype": settings["dtype"]}
    return {"folder": str(folder), **kind, "bytes": size, "check": checked}


def _known_length(model: ModelConfig, origin: Path) -> int:
    rope = model.rope
    if is_checkpoint(origin):
        length = max(store.read_manifest(origin)["config"]["data"]["length"], rope.original_length or 0)
    else:
        raw = read_config(origin)
        length, scaling = raw["max_position_embeddings"], raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if scaling.get("factor") == rope.factor:
            return length
    return max(length, int((rope.original_length or 0) * rope.factor))


@contextmanager
def _drafted(folder: Path) -> Iterator[Path]:
    """A place to write whose files move into `folder` on success. A failure leaves no trace."""
    # Inside the folder, since that may be a mount point or the working directory.
    draft, new = folder / DRAFT, [path for path in (folder, *folder.parents) if not path.exists()]
    check_target(folder)
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed export
    try:
        draft.mkdir(parents=True)
        yield draft
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):  # no model until the last
            file.rename(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for path in new:
                path.rmdir()
