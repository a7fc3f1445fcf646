"""Tiny Hugging Face folders with random weights."""

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M"
SHAPE = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "pad_token_id": None}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
HYBRID = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": ("llama", {"head_dim": 16}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral full": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {"head_dim": 8, **HYBRID}),
    "qwen2": ("qwen2", {"sliding_window": 8, "max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen2 hybrid": ("qwen2", {"sliding_window": 8, "max_window_layers": 1, "use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "smollm3": ("smollm3", {}),
    "smollm3 hybrid": ("smollm3", {"use_sliding_window": True, "no_rope_layers": [1, 0, 1, 0], **HYBRID}),
    "granite": ("granite_swa", {"attention_multiplier": 8**-0.5, "layer_rope_theta": [50.0, 900.0] * 2, **HYBRID}),
}


def save_random(folder, name="llama", dtype=torch.float32, **options):
    family, settings = FAMILIES[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | settings))
    for parameter in model.requires_grad_(False).parameters():  # norms and biases too
        parameter.normal_(float(parameter.ndim == 1), 0.2)
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def their_logits(folder, tokens, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return model.requires_grad_(False)(torch.as_tensor(tokens)[None]).logits[0]
