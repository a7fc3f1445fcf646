"""Writing a model as a Hugging Face folder, which is published only once transformers has read it back alike."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from farspan import store
from farspan.config.model import ModelConfig
from farspan.config.pretrained import locate, small_files
from farspan.config.reach import context_length
from farspan.config.schema import Config
from farspan.data.companions import GENERATION, ID_KEYS, Companions
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require
from farspan.hf import servers
from farspan.hf.check import check_logits, same_ids
from farspan.hf.choose import choose
from farspan.hf.families import QWEN2, Family
from farspan.hf.fold import folded
from farspan.hf.settings import held_by, to_config
from farspan.hf.tensors import INDEX, offset_of, parts
from farspan.model import weights
from farspan.model.save import write_tensors
from farspan.model.weights import Pieces

Tree = dict[str, Any]

DRAFT = ".farspan-draft"  # where an export is written until it has passed its check
LAST = "config.json", "adapter_config.json"  # whose presence says that a folder is whole
SHARD_BYTES = 2**30  # one shard is in memory at a time
QWEN_SPLIT = r"?\p{L}+|\p{N}| ?"  # in Qwen's pre-tokenizer: words, then single digits


def export(
    config: Config,
    folder: Path,
    tokenizer: Tokenizer | None,
    source: Pieces | None = None,
    family: Family | None = None,
) -> Tree:
    """The weights are `source`, or else model.pretrained's. They keep their type unless train.precision names one.

    The class is `family`, which must hold the model, or else the one that is served best.
    """
    model = config.model
    if not model.family and model.qkv_bias and tokenizer and QWEN_SPLIT in repr(tokenizer.raw.pre_tokenizer):
        model = replace(model, family=QWEN2.model_type)  # a run in format 1 has only its tokenizer to say so
    family = family or choose(model)
    source = source or weights.stored_pieces(model)
    model, query_scales = folded(model)
    asked = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16}[config.train.precision]
    dtype = asked or source("embed.weight")[0].dtype

    with drafted(folder) as draft:
        ids = write_companions(draft, model, tokenizer)
        _write_config(draft, family, model, ids, dtype)
        warnings = []
        if tokenizer and family is QWEN2 and not same_ids(draft, tokenizer):
            family = choose(replace(model, family=None))
            _write_config(draft, family, model, ids, dtype)
            warnings.append(f"as a Qwen2, transformers would give it other token ids, so it is a {family.architecture}")
        if tokenizer and not same_ids(draft, tokenizer):
            warnings.append("transformers gives other ids than tokenizer.json; see what tokenizer_config.json changes")
        if faults := servers.faults(family, model):
            warnings.append(servers.sentence(faults))

        def stored(name: str) -> list[Tensor]:
            """A parameter's pieces, as the folder holds them."""
            if offset := offset_of(family, name):
                return [(piece - offset).to(dtype) for piece in source(name)]
            if name in query_scales:
                qkv = torch.cat([piece.float() for piece in source(name)])
                qkv[: model.heads * model.head_dim] *= query_scales[name]
                return [qkv.to(dtype)]
            return [piece.to(dtype=asked) for piece in source(name)]

        def rounded(name: str) -> Tensor:
            return torch.cat([piece.float() for piece in stored(name)]).add_(offset_of(family, name))

        _write_weights(draft, family, model, stored, dtype)
        checked = check_logits(draft, model, rounded)
        size = sum(file.stat().st_size for file in draft.iterdir())
    return {
        "folder": str(folder),
        "class": family.architecture,
        "dtype": str(dtype).removeprefix("torch."),
        "bytes": size,
        "context_length": context_length(model),
        "check": checked,
        "warnings": warnings,
    }


def _write_config(draft: Path, family: Family, model: ModelConfig, ids: Tree, dtype: torch.dtype) -> None:
    settings = to_config(family, model) | ids
    settings["dtype"] = settings["torch_dtype"] = str(dtype).removeprefix("torch.")
    # Without this key, transformers takes a large tokenizer for a faulty one of Mistral's, and offers to change it.
    settings["transformers_version"] = transformers.__version__
    (draft / "config.json").write_text(json.dumps(settings, indent=2))


def _write_weights(draft: Path, family: Family, model: ModelConfig, stored: Pieces, dtype: torch.dtype) -> None:
    # The class may have biases or sinks that the model lacks. They get values that do nothing.
    theirs = parts(family, replace(held_by(family, model), **family.switches))
    ours = weights.shapes(model)

    @lru_cache(1)
    def tensors_of(name: str) -> dict[str, Tensor]:
        if name not in ours:
            inert = weights.inert(name)
            return {part: torch.full(shape, inert, dtype=dtype) for part, shape in theirs[name].items()}
        pieces = stored(name)
        if len(pieces) == 1:
            pieces = list(pieces[0].split([shape[0] for shape in theirs[name].values()]))
        return dict(zip(theirs[name], pieces, strict=True))

    owner, empty = {}, {}
    for name, shapes in theirs.items():
        for part, shape in shapes.items():
            owner[part], empty[part] = name, torch.empty(shape, dtype=dtype, device="meta")
    split = split_torch_state_dict_into_shards(empty, max_shard_size=SHARD_BYTES)
    for file, held in split.filename_to_tensors.items():
        try:
            write_tensors(draft / file, {part: tensors_of(owner[part])[part] for part in held}, {"format": "pt"})
        except OSError as error:
            raise UserError(f"{draft.parent} cannot take the weights ({error}); make room, or name another") from None
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (draft / INDEX).write_text(json.dumps(index, indent=2))


def write_companions(draft: Path, model: ModelConfig, tokenizer: Tokenizer | None) -> Tree:
    """Writes the tokenizer and generation_config.json, and gives the special ids for config.json."""
    ids: Tree = dict.fromkeys(ID_KEYS)  # a key that is left out would take the class's default
    if tokenizer:
        companions = tokenizer.companions.stopping_at([tokenizer.eos])
        settings = companions.settings | {"model_max_length": context_length(model)}
        Tokenizer(tokenizer.raw, tokenizer.eos, Companions(settings, verbatim=companions.verbatim)).save(draft)
        ids["bos_token_id"] = tokenizer.prefix[0] if tokenizer.prefix else None
        ids["eos_token_id"] = tokenizer.eos
    else:
        companions = Companions.read(small_files(locate(str(model.pretrained), weights=False)))

    given = {key: value for key, value in companions.generation.items() if value is not None}
    ids |= {key: given[key] for key in ID_KEYS if key in given} | companions.token_ids
    generation = {key: value for key, value in ids.items() if value is not None} | given
    (draft / GENERATION).write_text(json.dumps(generation, indent=2))
    return ids


def check_target(folder: Path) -> None:
    taken = folder.exists() and (not folder.is_dir() or any(path.name != DRAFT for path in folder.iterdir()))
    require(not taken, f"{folder} exists and is not an empty folder; name a new one, or remove it")


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """A place to write whose files move into `folder` on success. A failure leaves no trace."""
    check_target(folder)
    draft = folder / DRAFT  # inside the folder, since that may be a mount point or the working directory
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed export
    try:
        draft.mkdir(parents=True)
        yield draft
        files = sorted(draft.iterdir(), key=lambda file: file.name in LAST)  # no model until the last
        for file in files:
            store.sync(file)
        for file in files:
            file.rename(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for path in created:
                path.rmdir()
