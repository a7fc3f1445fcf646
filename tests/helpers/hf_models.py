"""Tiny Hugging Face folders and runs, with random weights."""

import json
from dataclasses import asdict

import torch
import transformers
from commands import BYTES
from safetensors.torch import load_file, save_file
from tiny import tiny_config

from farspan import store
from farspan.config.load import RECIPES
from farspan.model import weights

SMOL = "HuggingFaceTB/SmolLM2-135M"
SHAPE = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "pad_token_id": None}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
HYBRID = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"rope_type": "llama3"}


def shrunk(model, **changes):
    """A published config, in the spelling that it was published in, with a small shape and window."""
    config = json.loads((RECIPES / "models" / model / "config.json").read_text()) | SHAPE | {"sliding_window": 8}
    return config | changes


GEMMA = shrunk("google/gemma-3-1b-pt", num_hidden_layers=7, head_dim=16, query_pre_attn_scalar=12)
OLMO = shrunk("allenai/Olmo-3-1025-7B", max_position_embeddings=128)
OLMO["rope_scaling"]["original_max_position_embeddings"] = 16
VISION = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}

# The keys of each config.json, besides SHAPE.
FAMILIES = {
    "llama": {"model_type": "llama", "head_dim": 16},
    "llama3": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama biases": {"model_type": "llama", "attention_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "mistral full": {"model_type": "mistral", "sliding_window": None},
    "ministral": {"model_type": "ministral", "head_dim": 8, **HYBRID},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen2 hybrid": {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "smollm3": {"model_type": "smollm3"},
    "smollm3 hybrid": {"model_type": "smollm3", "use_sliding_window": True, "no_rope_layers": [1, 0, 1, 0], **HYBRID},
    "granite": {
        "model_type": "granite_swa",
        "sliding_window": 8,
        "layer_rope_theta": [900.0, 50.0, 50.0, 50.0],
        "attention_bias": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.125,
        "logits_scaling": 10.0,
    },
    "gemma3": GEMMA,
    "gemma3 multimodal": {
        "model_type": "gemma3",
        "text_config": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "olmo2": {"model_type": "olmo2", "rope_theta": 500000, "rms_norm_eps": 1e-6, "max_position_embeddings": 4096},
    "olmo3": OLMO,
    "exaone4": {
        "model_type": "exaone4",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "sliding_window_pattern": "LLLG",
        "sliding_window": 8,
        "head_dim": 16,
        "rope_theta": 1e6,
        "rope_scaling": LLAMA3 | {"factor": 16.0},
    },
}


def save_random(folder, name="llama", dtype=torch.float32, changes=None, **options):
    """No weight keeps its default, and config.json holds only the keys above, so the rest are the class's defaults."""
    settings = FAMILIES[name] if "text_config" in FAMILIES[name] else SHAPE | FAMILIES[name]
    text = json.dumps(settings | (changes or {}))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**json.loads(text)))
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    model.to(dtype).save_pretrained(folder, **options)
    (folder / "config.json").write_text(text)
    return folder


def save_run(run, settings="", tokenizer=BYTES):
    """A run folder with one checkpoint of random weights."""
    config, draft = tiny_config("data.length=64", *settings.split()), run / "checkpoints" / "draft"
    tokenizer.save(draft)
    generator, shapes = torch.Generator().manual_seed(0), weights.shapes(config.model)
    values = {name: torch.randn(shape, generator=generator) * 0.2 + (len(shape) == 1) for name, shape in shapes.items()}
    save_file(values, draft / "model-0.safetensors")
    files = {file.name: store.checksum(file) for file in draft.iterdir()}
    store.publish(draft, store.folder_of(run, 1), files, {"config": asdict(config)})
    return run


def tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def their_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def their_logits(folder, tokens, **options):
    return their_model(folder, **options).requires_grad_(False)(torch.as_tensor(tokens)[None]).logits[0]
