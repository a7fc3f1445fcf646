"""YaRN's attention factor, where local and full layers have their own. No class takes two, so the weights take them.

The factor scales both queries and keys, and so a layer's scores by its square. Scaling the queries' projection does
the same. Imports no torch.
"""

from dataclasses import replace

from farspan.config.model import ModelConfig


def folded(model: ModelConfig) -> tuple[ModelConfig, dict[str, float]]:
    """The model with YaRN's usual factor on all layers, and by parameter, what its queries' rows must be multiplied by.

    Any model whose two RoPEs differ in more than that factor, or in nothing, comes back as it is.

    >>> from farspan.config.model import RopeConfig
    >>> rope = RopeConfig(scaling="yarn", factor=4, original_length=64, local={"attention_factor": 1})
    >>> model, scales = folded(ModelConfig(layers=2, pattern="LF", rope=rope))
    >>> model.rope.local, {name: round(scale, 2) for name, scale in scales.items()}
    ({}, {'blocks.0.attention.qkv.weight': 0.77, 'blocks.0.attention.qkv.bias': 0.77})
    """
    ropes = set(model.ropes.values())
    with_usual_factor = {replace(rope, attention_factor=None) for rope in ropes}
    if len(ropes) != 2 or len(with_usual_factor) != 1 or model.qk_norm:  # a norm would undo the scale
        return model, {}
    (usual,) = with_usual_factor
    scales: dict[str, float] = {}
    for index, layer in enumerate(model.schedule):
        if layer.rope and layer.rope != usual:
            scale = (layer.rope.amplitude / usual.amplitude) ** 2
            scales |= {f"blocks.{index}.attention.qkv.{part}": scale for part in ("weight", "bias")}
    return replace(model, rope=usual), scales
