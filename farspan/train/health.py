"""Whether a run is sound, going by its losses and gradients.

There is one limit: twice an earlier level of the loss, plus 1, plus twice the loss's own spread. One step above it
is a spike, which only keeps one more checkpoint. It takes the average, or the same rows scored again, to fail a run.
"""

import math
from dataclasses import dataclass

SPAN = 20  # steps that the average loss looks back over
SPREAD_SPAN = 100  # longer, so that it remembers a rare hard row


@dataclass
class Health:
    objective: str = ""  # what the loss measures; losses are compared only while that stays the same
    ceiling: float | None = None  # a loss above it is wild: twice that of a uniform guess, or of the first step
    first: float | None = None  # the loss on the rows of the first step, before it
    first_row: int = 0  # where those rows begin
    losses: int = 0  # how many have been averaged
    last: float = 0.0
    average: float = 0.0  # of the recent ones
    spread: float = 0.0  # the usual difference between one loss and the next
    lowest: float | None = None  # the average at its best, once it is of enough steps to be steady
    back_to: float | None = None  # a spike that `lowest` does not show lasts until a loss is this low
    lost: bool = False  # that spike is known to be no noise
    bad_in_a_row: int = 0  # steps with a wild loss or a non-finite gradient

    def under(self, objective: str) -> "Health":
        """Another objective has another level, so the comparison begins anew. That does not end a spike."""
        if objective == self.objective:
            return self
        if not self.spiking:
            return Health(objective)
        return Health(objective, back_to=self.back_to or self.limit(self.lowest), lost=self.risen)

    def begin(self, loss: float, row: int, vocab_size: int) -> None:
        """Take the loss that the model had on a step's rows, from `row` on, before it was trained."""
        if math.isfinite(loss):
            self.ceiling = max(self.ceiling or 0, 2 * math.log(vocab_size), 2 * loss)
            if self.first is None:
                self.first, self.first_row = loss, row

    def note(self, loss: float, norm: float) -> None:
        bad = self.wild(loss) or not math.isfinite(norm)
        self.bad_in_a_row = self.bad_in_a_row + 1 if bad else 0
        if self.ceiling is None or not math.isfinite(loss):
            return
        loss = min(loss, self.ceiling)  # or one wild step would weigh on the average for hundreds more
        if self.losses:
            self.spread += (abs(loss - self.last) - self.spread) / SPREAD_SPAN
        self.losses, self.last = self.losses + 1, loss
        self.average += (loss - self.average) / min(self.losses, SPAN)
        if self.losses >= SPAN and (self.lowest is None or self.average < self.lowest):
            self.lowest = self.average
        if self.back_to is not None and loss <= self.back_to:
            self.back_to, self.lost = None, False

    def limit(self, level: float | None) -> float:
        """Above it, a model whose loss was at `level` has lost most of what it had learnt."""
        return math.inf if level is None else 2 * level + 1 + 2 * self.spread

    def wild(self, loss: float) -> bool:
        return not math.isfinite(loss) or (self.ceiling is not None and loss > self.ceiling)

    @property
    def risen(self) -> bool:
        """Whether the loss is surely above the limit. The run may yet recover."""
        return self.lost or self.average > self.limit(self.lowest)

    @property
    def spiking(self) -> bool:
        """Whether it may be."""
        return self.risen or self.back_to is not None or self.last > self.limit(self.lowest)

    @property
    def sound(self) -> bool:
        return not self.spiking and not self.bad_in_a_row

    def verdict(self, steps: int) -> str:
        """Why a stage that ends here, after `steps`, has diverged. Empty if it has not."""
        if self.risen:
            return f"its loss has risen to {self.last if self.lost else self.average:.3g}"
        if self.bad_in_a_row == steps:
            return "no step of the stage had a sound loss and gradient"
        return ""
