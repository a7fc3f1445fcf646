"""The training step of other libraries, on a model of farspan's shape. Neither has DeepSpeed around it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from farspan.config.schema import Config
from farspan.device import default_device, dtype_of
from farspan.hf.choose import named
from farspan.hf.settings import to_config
from farspan.plan.compute import parameters

Step = Callable[[], tuple[float, int]]  # gives the loss, and the bytes sent to other sp ranks


def _step(config: Config, model: nn.Module, forward: Callable[[], Tensor]) -> Step:
    """With clipping and torch's fused AdamW, as ours has. In bf16, the weights stay fp32 under autocast."""
    device = default_device()
    optimizer = torch.optim.AdamW(model.parameters(), config.train.lr, fused=True)
    half = dtype_of(config.train.precision, device) == torch.bfloat16

    def step() -> tuple[float, int]:
        for _ in range(config.train.rows):
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                loss = forward()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), 0

    return step


def transformers_step(config: Config, documents: list[np.ndarray], attention: str) -> Step:
    """In the class of model.family. By default that is one which has SDPA, and builds no mask that it does not need."""
    import transformers

    ours, device = config.model, default_device()
    hybrid = any(layer.window for layer in ours.schedule)
    family = named(ours.family or ("ministral" if hybrid else "llama"), ours)
    settings = transformers.AutoConfig.for_model(**to_config(family, ours) | {"use_cache": False})
    with device:
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=attention).train()
    if config.train.lora.rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=config.train.lora.rank, target_modules="all-linear"))
    if config.train.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward = torch.compile(model) if config.train.compile else model
    tokens = torch.from_numpy(np.concatenate(documents)).long()[None].to(device)
    packed = {}
    if len(documents) > 1:  # positions that restart are how it is told of packed documents
        packed["position_ids"] = torch.cat([torch.arange(len(x)) for x in documents])[None].to(device)
    return _step(config, model, lambda: forward(tokens, labels=tokens, **packed).loss)


def olmo_step(config: Config, documents: list[np.ndarray]) -> Step:
    """OLMo-core's model without its trainer. Its attention for CPUs takes one document a row."""
    from olmo_core.nn.attention import SlidingWindowAttentionConfig
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.transformer import TransformerActivationCheckpointingMode, TransformerConfig

    ours, device = config.model, default_device()
    windows = SlidingWindowAttentionConfig(
        pattern=[layer.window or -1 for layer in ours.schedule],
        force_full_attention_on_first_layer=False,
        force_full_attention_on_last_layer=False,
    )
    model = TransformerConfig.llama_like(
        d_model=ours.dim,
        vocab_size=ours.vocab_size,
        n_layers=ours.layers,
        n_heads=ours.heads,
        n_kv_heads=ours.kv_heads,
        head_dim=ours.head_dim,
        feed_forward=FeedForwardConfig(hidden_size=ours.mlp_dim, bias=False),
        sliding_window=windows,
        tie_word_embeddings=ours.tie_embeddings,
    ).build()
    model.init_weights(max_seq_len=config.data.length, device=device)
    assert sum(weight.numel() for weight in model.parameters()) == parameters(ours), "it must be the same model"
    if config.train.recompute:
        model.apply_activation_checkpointing(TransformerActivationCheckpointingMode.full)
    if config.train.compile:
        model.apply_compile()
    (document,) = documents
    tokens = torch.from_numpy(document).long()[None].to(device)
    labels = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
    return _step(config, model, lambda: model(tokens, labels=labels, return_logits=False).loss)
