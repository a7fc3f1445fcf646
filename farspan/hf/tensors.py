"""Our parameters in a Hugging Face folder: their names there, and how to read them one at a time."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from farspan.config.model import ModelConfig
from farspan.errors import UserError, require
from farspan.hf.families import FAMILIES, Family
from farspan.hf.read import read_settings
from farspan.model.weights import Files, shapes

INDEX = "model.safetensors.index.json"
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OUTER = {"embed.weight": EMBED, "norm.weight": "model.norm.weight", "head.weight": HEAD}
LAYER = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention": ["self_attn"],  # holds the sinks
    "attention.out": ["self_attn.o_proj"],
    "attention_post_norm": ["post_attention_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
    "mlp_post_norm": ["post_feedforward_layernorm"],
}


class Stored(NamedTuple):
    file: Path
    name: str  # in that file
    shape: list[int]
    dtype: str


def parts(family: Family, model: ModelConfig) -> dict[str, dict[str, list[int]]]:
    """Each of our parameters is some of their tensors, stacked by rows. This gives their names and shapes."""
    found = {}
    for name, shape in shapes(model).items():
        if name in OUTER:
            found[name] = {OUTER[name]: list(shape)}
            continue
        _, index, *path, leaf = name.split(".")
        module = ".".join(path)
        theirs = [f"model.layers.{index}.{part}.{leaf}" for part in (LAYER | family.modules)[module]]
        shares = [model.heads, model.kv_heads, model.kv_heads] if module == "attention.qkv" else [1] * len(theirs)
        rows = [shape[0] * share // sum(shares) for share in shares]
        found[name] = {part: [count, *shape[1:]] for part, count in zip(theirs, rows, strict=True)}
    return found


def offset_of(family: Family, name: str) -> float:
    """What our value of a parameter is above the stored one. Gemma's norms multiply by 1 + w, and ours by w."""
    return family.norm_offset if name.endswith("norm.weight") else 0.0


def readers_of(folder: Path) -> dict[str, list[Callable[[], Tensor]]]:
    """Each parameter's pieces. The files' headers are checked against config.json before any value is read."""
    settings = read_settings(folder)
    model, family = ModelConfig.of(settings), FAMILIES[settings["family"]]
    stored, wanted, files = _text_half(family, _headers(folder)), parts(family, model), Files()
    spare = [HEAD, "rotary_emb.inv_freq"]
    if family.switches.get("learned_sinks"):
        spare.append(".sinks")  # inert ones, which an export added
    _check(folder, stored, {part: shape for each in wanted.values() for part, shape in each.items()}, tuple(spare))

    def tensor(part: str) -> Tensor:
        return files.tensor(stored[part].file, stored[part].name)

    def read(part: str, offset: float) -> Tensor:
        value = tensor(part)
        if part == EMBED and model.tie_embeddings and HEAD in stored:
            fix = "set tie_word_embeddings to false in its config.json"
            require(tensor(HEAD).equal(value), f"{HEAD} in {folder} differs from the embedding it is tied to; {fix}")
        return value.float() + offset if offset else value

    return {name: [partial(read, part, offset_of(family, name)) for part in each] for name, each in wanted.items()}


def _check(folder: Path, stored: dict[str, Stored], expected: dict[str, list[int]], spare: tuple[str, ...]) -> None:
    faults = {
        "lacks": [name for name in expected if name not in stored],
        "has no use for": [name for name in stored if name not in expected and not name.endswith(spare)],
    }
    for fault, names in faults.items():
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        require(not names, f"the model in {folder} {fault} {listed}; use a causal model with its own config.json")
    for name, shape in expected.items():
        _, _, found, dtype = stored[name]
        require(dtype in ("F64", "F32", "F16", "BF16"), f"{name} in {folder} is {dtype}; use an unquantized model")
        require(found == shape, f"{name} in {folder} is {found}, but config.json makes it {shape}; mend config.json")


def _text_half(family: Family, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Of a multimodal checkpoint, the decoder's tensors, under the names that they have in a text model."""
    text = {}
    for name, tensor in stored.items():
        for prefix in family.text_prefixes:
            if name.startswith(prefix):
                text["model." + name.removeprefix(prefix)] = tensor
    if not text:
        return stored
    for name, tensor in stored.items():
        if name.endswith(HEAD):
            text[HEAD] = tensor
    return text


def _headers(folder: Path) -> dict[str, Stored]:
    file, found = folder / "model.safetensors", {}
    try:
        files = [file]
        if not file.exists():
            file = folder / INDEX
            require(
                file.exists(),
                f"{folder} has no model.safetensors. Pickled .bin weights are never read, since they can run code; "
                "load them in transformers and call save_pretrained",
            )
            names = set(json.loads(file.read_bytes())["weight_map"].values())
            require(all(Path(name).name == name for name in names), f"{file} names a file outside its folder")
            files = [folder / name for name in sorted(names)]
        for file in files:
            opened = safe_open(file, "pt")
            for name in opened.keys():  # noqa: SIM118
                header = opened.get_slice(name)
                found[name] = Stored(file, name, header.get_shape(), header.get_dtype())
    except (SafetensorError, FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(f"{file} is missing or damaged ({error}); fetch it again") from None
    return found
