"""LoRA: the model is frozen, and each linear layer of its blocks learns a low-rank change to its matrix."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from farspan.config.lora import LoraConfig
from farspan.config.model import ModelConfig
from farspan.kernels.ops import linear
from farspan.model.decoder import Decoder
from farspan.model.modules import Linear

A, B = ".lora_a", ".lora_b"  # how the names of the adapters end


class LoraLinear(Linear):
    """Each fused projection has an adapter of its own, as it would in PEFT. Their A's are stacked, as are their B's."""

    def __init__(self, base: Linear, lora: LoraConfig) -> None:
        super().__init__(base.in_features, base.widths, bias=base.bias is not None)
        self.rank, self.scale = lora.rank, lora.scale
        self.lora_a = nn.Parameter(torch.empty(len(self.widths) * lora.rank, self.in_features))
        self.lora_b = nn.Parameter(torch.empty(self.out_features, lora.rank))

    def forward(self, x: Tensor) -> Tensor:
        low = linear(x, self.lora_a) * self.scale
        # With the B's on a diagonal, one product makes the changes to all the projections.
        b = torch.block_diag(*self.lora_b.split(self.widths))
        change = linear(low, b)
        return super().forward(x) + change  # the large product comes last, where recomputation can stop short of it


def adapted_layers(model: Decoder) -> list[tuple[str, Linear]]:
    """The linear layers of the blocks, by name."""
    modules = model.blocks.named_modules(prefix="blocks")
    return [(name, module) for name, module in modules if isinstance(module, Linear)]


def add_adapters(model: Decoder, lora: LoraConfig) -> None:
    """To a model that has no values yet. Only the adapters are left to train."""
    for name, layer in adapted_layers(model):
        model.set_submodule(name, LoraLinear(layer, lora))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_adapter(name))
    # ZeRO-3 reduces a block's gradients when the block's input gets one, so the first block's input must get one too.
    model.embed.register_forward_hook(lambda _, tokens, x: x.requires_grad_(torch.is_grad_enabled()))


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def adapter_shapes(config: ModelConfig, lora: LoraConfig) -> dict[str, torch.Size]:
    """Empty without LoRA."""
    if not lora.rank:
        return {}
    with torch.device("meta"):
        model = Decoder(config)
        add_adapters(model, lora)
    return {name: parameter.shape for name, parameter in model.named_parameters() if is_adapter(name)}


def fresh_adapters(config: ModelConfig, lora: LoraConfig, seed: int) -> Callable[[str], Tensor]:
    """As in PEFT, A is uniform within 1 / sqrt(inputs) and B is zero, so the model starts unchanged."""
    shapes = adapter_shapes(config, lora)

    def draw(name: str) -> Tensor:
        if name.endswith(B):
            return torch.zeros(shapes[name])
        bound = shapes[name][1] ** -0.5
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return torch.empty(shapes[name]).uniform_(-bound, bound, generator=generator)

    return draw


def adapters_of(layer: str, widths: list[int], read: Callable[[str], Tensor]) -> list[tuple[Tensor, Tensor]]:
    """A [rank, inputs] and B [width, rank] of each projection that is fused in the linear layer of this name."""
    return list(zip(read(layer + A).chunk(len(widths)), read(layer + B).split(widths), strict=True))


def merged(weight: Tensor, adapters: list[tuple[Tensor, Tensor]], scale: float) -> Tensor:
    """The matrix with its change added, in at least fp32."""
    return weight + scale * torch.cat([b @ a for a, b in adapters])
