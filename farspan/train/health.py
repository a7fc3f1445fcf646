"""Whether a run is sound, going by its losses and gradients."""

import math
from dataclasses import dataclass

SPAN = 20  # steps that the average loss looks back over


@dataclass
class Health:
    objective: str = ""  # what the loss measures; losses are compared only while that stays the same
    ceiling: float | None = None  # a loss above it is wild: twice that of a uniform guess, or of the first step
    losses: int = 0  # how many have been averaged
    average: float = 0.0  # of the recent ones
    lowest: float | None = None  # that average at its best, once it is of enough steps to be steady
    bad_in_a_row: int = 0  # steps with a wild loss or a non-finite gradient

    def under(self, objective: str) -> "Health":
        return self if objective == self.objective else Health(objective)

    def allow(self, loss: float, vocab_size: int) -> None:
        """Set the ceiling by a loss that the model had before it was trained."""
        if math.isfinite(loss):
            self.ceiling = max(self.ceiling or 0, 2 * math.log(vocab_size), 2 * loss)

    def note(self, loss: float, norm: float, vocab_size: int) -> None:
        if not self.losses:
            self.allow(loss, vocab_size)
        bad = self.wild(loss) or not math.isfinite(norm)
        self.bad_in_a_row = self.bad_in_a_row + 1 if bad else 0
        if self.ceiling is not None and math.isfinite(loss):
            loss = min(loss, self.ceiling)  # or one wild step would weigh on the average for hundreds more
            self.losses += 1
            self.average += (loss - self.average) / min(self.losses, SPAN)
            if self.losses >= SPAN and (self.lowest is None or self.average < self.lowest):
                self.lowest = self.average

    def wild(self, loss: float) -> bool:
        return not math.isfinite(loss) or (self.ceiling is not None and loss > self.ceiling)

    @property
    def risen(self) -> bool:
        """Whether the run has lost most of what it had learnt. That may be a spike, from which it will recover."""
        return self.lowest is not None and self.average > 2 * self.lowest + 1
