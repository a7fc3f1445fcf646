"""Writing a LoRA run as a folder that PEFT loads on the original model."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from farspan import store
from farspan.config.lora import LoraConfig
from farspan.config.model import ModelConfig
from farspan.config.pretrained import is_checkpoint, locate, settings_of
from farspan.config.schema import Config
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require
from farspan.hf.export import drafted, write_companions
from farspan.hf.families import FAMILIES
from farspan.hf.tensors import parts
from farspan.model import identity, lora, weights
from farspan.model.decoder import Decoder

MERGED = "export it without --adapter, which merges them"


def export_adapter(config: Config, folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any]:
    model = config.model
    checkpoint = locate(str(model.pretrained))
    settings = weights.lora_of(checkpoint) if is_checkpoint(checkpoint) else LoraConfig()
    require(settings.rank, f"{model.pretrained} was not trained with train.lora, so it has no adapter; drop --adapter")
    base, base_folder = identity.base_of(checkpoint)
    original = _original(model, base, base_folder)

    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    tensors = {name: value.to(dtype, copy=True) for name, value in _peft_tensors(original, checkpoint).items()}
    peft_settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": settings.rank,
        "lora_alpha": settings.scale * settings.rank,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        "inference_mode": True,
    }
    with drafted(folder) as draft:
        store.replace_file(draft / "adapter_model.safetensors", save(tensors, {"format": "pt"}))
        write_companions(draft, model, tokenizer)
        (draft / "adapter_config.json").write_text(json.dumps(peft_settings, indent=2))
        size = sum(file.stat().st_size for file in draft.iterdir())
    return {"folder": str(folder), "base": base, "rank": settings.rank, "bytes": size, "warnings": []}


def _original(model: ModelConfig, base: str, folder: Path) -> ModelConfig:
    """The base's own settings, if an adapter on it computes what was trained."""
    require(not is_checkpoint(folder), f"the adapters are for the run {base}, which PEFT cannot load; {MERGED}")
    original = ModelConfig.of(settings_of(str(folder)))
    kind = json.loads((folder / "config.json").read_bytes())["model_type"]
    require(kind == original.family, f"the adapters are for only the text half of {base}; {MERGED}")
    require(
        _arithmetic(model) == _arithmetic(original),
        f"this model has other windows, positions or scales than {base}, and an adapter cannot carry those; {MERGED}",
    )
    return original


def _arithmetic(model: ModelConfig) -> tuple[Any, ...]:
    scales = model.embedding_scale, model.attention_scale, model.residual_scale, model.logit_scale
    return model.schedule, model.positions.scale_length, model.norm_eps, scales


def _peft_tensors(original: ModelConfig, checkpoint: Path) -> dict[str, Tensor]:
    """Each of our fused layers holds the adapters of several of their projections."""
    readers = weights.stored(checkpoint, "model-*.safetensors")
    their_names = parts(FAMILIES[str(original.family)], original)
    with torch.device("meta"):
        layers = lora.adapted_layers(Decoder(original))
    tensors = {}
    for name, layer in layers:
        adapters = lora.adapters_of(name, layer.widths, lambda name: readers[name]())
        for projection, (a, b) in zip(their_names[f"{name}.weight"], adapters, strict=True):
            prefix = "base_model.model." + projection.removesuffix(".weight")
            tensors[f"{prefix}.lora_A.weight"] = a
            tensors[f"{prefix}.lora_B.weight"] = b
    return tensors
