"""Our parameters in a Hugging Face folder: their names there, and how to read them one at a time."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from farspan.config.huggingface import INERT_SINKS, read_config
from farspan.config.model import ModelConfig
from farspan.errors import UserError, require
from farspan.model.weights import Files, shapes

INDEX = "model.safetensors.index.json"
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTER = {"embed.weight": [EMBED], "norm.weight": ["model.norm.weight"], "head.weight": [HEAD]}
_BLOCK = {
    "attention_norm.weight": ["input_layernorm.weight"],
    "attention.qkv.weight": [f"self_attn.{x}_proj.weight" for x in "qkv"],
    "attention.qkv.bias": [f"self_attn.{x}_proj.bias" for x in "qkv"],
    "attention.q_norm.weight": ["self_attn.q_norm.weight"],
    "attention.k_norm.weight": ["self_attn.k_norm.weight"],
    "attention.sinks": ["self_attn.sinks"],
    "attention.out.weight": ["self_attn.o_proj.weight"],
    "mlp_norm.weight": ["post_attention_layernorm.weight"],
    "mlp.gate_up.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.down.weight": ["mlp.down_proj.weight"],
}


def parts(config: ModelConfig) -> dict[str, dict[str, list[int]]]:
    """Each of our parameters is their tensors stacked by rows: these, with these shapes."""
    found = {}
    for name, (rows, *rest) in shapes(config).items():
        if name in _OUTER:
            theirs = _OUTER[name]
        else:
            _, index, own = name.split(".", 2)
            theirs = [f"model.layers.{index}.{part}" for part in _BLOCK[own]]
        shares = [config.heads, config.kv_heads, config.kv_heads] if ".qkv" in name else [1] * len(theirs)
        found[name] = {part: [rows * n // sum(shares), *rest] for part, n in zip(theirs, shares, strict=True)}
    return found


def readers_of(folder: Path, config: ModelConfig) -> dict[str, list[Callable[[], Tensor]]]:
    """Each parameter's pieces. The files' headers are checked against the config before any value is read."""
    raw, stored, files = read_config(folder), _headers(folder), Files()
    has_sinks = raw["model_type"] == "granite_swa" and not raw.get(INERT_SINKS)
    wanted = {name: theirs for name, theirs in parts(config).items() if has_sinks or not name.endswith(".sinks")}
    expected = {part: shape for theirs in wanted.values() for part, shape in theirs.items()}
    spare = (HEAD, "rotary_emb.inv_freq", *([".sinks"] if raw.get(INERT_SINKS) else []))
    faults = {
        "lacks": [name for name in expected if name not in stored],
        "has no use for": [name for name in stored if name not in expected and not name.endswith(spare)],
    }
    for fault, names in faults.items():
        listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        require(not names, f"the model in {folder} {fault} {listed}; use a causal model with its own config.json")
    for name, shape in expected.items():
        _, found, dtype = stored[name]
        require(dtype in ("F64", "F32", "F16", "BF16"), f"{name} in {folder} is {dtype}; use an unquantized model")
        require(found == shape, f"{name} in {folder} is {found}, but config.json makes it {shape}; mend config.json")

    def tensor(name: str) -> Tensor:
        return files.tensor(stored[name][0], name)

    def read(name: str) -> Tensor:
        value = tensor(name)
        if name == EMBED and config.tie_embeddings and HEAD in stored:
            fix = "set tie_word_embeddings to false in its config.json"
            require(tensor(HEAD).equal(value), f"{HEAD} in {folder} differs from the embedding it is tied to; {fix}")
        return value

    return {name: [partial(read, part) for part in theirs] for name, theirs in wanted.items()}


def _headers(folder: Path) -> dict[str, tuple[Path, list[int], str]]:
    """Each tensor's file, shape and type."""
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
            files = [folder / name for name in sorted(set(json.loads(file.read_bytes())["weight_map"].values()))]
        for file in files:
            opened = safe_open(file, "pt")
            for name in opened.keys():  # noqa: SIM118
                header = opened.get_slice(name)
                found[name] = file, header.get_shape(), header.get_dtype()
    except (SafetensorError, FileNotFoundError, ValueError, KeyError) as error:
        raise UserError(f"{file} is missing or damaged ({error}); fetch it again") from None
    return found
