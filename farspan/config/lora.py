"""The settings of LoRA."""

from dataclasses import dataclass

from farspan.config.limits import within
from farspan.errors import require

MAX_RANK = 1024


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 0  # of the change that each linear layer of the blocks learns; 0 trains every weight
    alpha: float | None = None  # the change is scaled by alpha / rank; null is twice the rank

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0

    def check(self) -> None:
        within("train.lora", self, ["rank"], 0, MAX_RANK)
        within("train.lora", self, ["alpha"], 1e-6)
        require(self.rank or self.alpha is None, "train.lora.alpha has no effect without LoRA; set train.lora.rank")
