"""torch's own layers, through the operations that suit the device. They leave their values to weights.py."""

from collections.abc import Sequence

from torch import Tensor, nn

from farspan.kernels.ops import ops


class Linear(nn.Linear):
    """Several projections of one input are fused, with their `widths` stacked as rows."""

    def __init__(self, inputs: int, widths: Sequence[int], bias: bool = False) -> None:
        super().__init__(inputs, sum(widths), bias)
        self.widths = list(widths)

    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return ops(x).linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass

    def forward(self, tokens: Tensor) -> Tensor:
        return ops(tokens).embedding(tokens, self.weight)


class RMSNorm(nn.RMSNorm):
    """Each run of its own width is normed apart, so one that is as wide as a head norms every head."""

    def forward(self, x: Tensor) -> Tensor:
        runs = x.unflatten(-1, (-1, self.normalized_shape[0]))
        return ops(x).rms_norm(runs, self.weight, self.eps).flatten(-2)
