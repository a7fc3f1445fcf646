"""What each step of a stage runs with. A resume that changes the settings begins a new leg of the stage."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from farspan.config.schema import SHAPING, Config, TrainConfig
from farspan.errors import require

Settings = dict[str, Any]  # the SHAPING keys, and the `weights` of the mixture


@dataclass(frozen=True)
class Schedule:
    """The learning rate, for step 1 to train.steps of a stage.

    >>> wsd = Schedule.of(TrainConfig(steps=10, lr=1, warmup=2, schedule="wsd", decay=0.4, final_lr=0))
    >>> [wsd.rate(step) for step in (1, 2, 6, 8, 10)]
    [0.5, 1.0, 1.0, 0.5, 0.0]

    Made longer after step 8, it goes on from the rate that it has reached.

    >>> longer = wsd.changed(replace(wsd.train, steps=20), step=8)
    >>> [longer.rate(step) for step in (9, 12, 16, 20)]
    [0.5, 0.5, 0.25, 0.0]
    """

    train: TrainConfig
    warmup: float  # steps
    scale: float = 1.0  # of the height

    @classmethod
    def of(cls, train: TrainConfig) -> Self:
        return cls(train, train.warmup if train.warmup >= 1 else round(train.warmup * train.steps))

    def rate(self, step: int) -> float:
        train = self.train
        if step <= self.warmup or train.schedule == "constant":
            return train.lr * min(step / max(self.warmup, 1), 1)
        return train.lr * (train.final_lr + (1 - train.final_lr) * self.height(step))

    def height(self, step: int) -> float:
        """What is left of the decay: 1 before it, and 0 at its end."""
        train = self.train
        if step <= self.warmup or train.schedule == "constant":
            return 1.0
        if train.schedule == "cosine":
            return self.scale * (1 + math.cos(math.pi * (step - self.warmup) / (train.steps - self.warmup))) / 2
        if not train.decay:
            return self.scale
        return self.scale * min((train.steps - step) / (train.decay * train.steps), 1)

    def changed(self, train: TrainConfig, step: int) -> "Schedule":
        """The schedule after `step`, under new settings. A new number of steps alone makes the rate jump nowhere."""
        old = self.train
        if any(getattr(old, key) != getattr(train, key) for key in ("schedule", "warmup", "decay", "final_lr")):
            return Schedule.of(train)
        if train.steps == old.steps or train.steps <= step:
            return replace(self, train=train)
        if train.lr != old.lr:
            return Schedule.of(train)
        stretched = Schedule(train, self.warmup)
        return replace(stretched, scale=self.height(step) / stretched.height(step))


@dataclass(frozen=True)
class Leg:
    """Steps of a stage that have the same settings."""

    start: int  # the steps before it
    until: int  # its last step
    config: Config
    weights: list[float]  # one for each group of the mixture
    schedule: Schedule

    @property
    def settings(self) -> Settings:
        return settings_of(self.config) | {"weights": self.weights}


def settings_of(stage: Config) -> Settings:
    """Those of its last leg."""
    return {key: getattr(stage.train, key) for key in SHAPING} | {"weights": list(stage.data.mixture.values())}


def legs(stage: Config) -> list[Leg]:
    """Those that train.earlier lists, then the rest of the stage. None is empty."""
    found: list[Leg] = []
    for entry in [*stage.train.earlier, {"until": stage.train.steps}]:
        settings, start = settings_of(stage) | entry, found[-1].until if found else 0
        train = replace(stage.train, earlier=[], **{key: settings[key] for key in SHAPING})
        until = min(entry["until"], stage.train.steps, train.steps)
        if until > start:
            schedule = found[-1].schedule.changed(train, start) if found else Schedule.of(train)
            found.append(Leg(start, until, replace(stage, train=train), settings["weights"], schedule))
    return found


def continued(recorded: Config, step: int, today: Config) -> Config:
    """`today`, with the steps up to `step` of the stage as they ran."""
    entries = [leg.settings | {"until": min(leg.until, step)} for leg in legs(recorded) if leg.start < step]
    entries += [entry for entry in today.train.earlier if entry["until"] > step]
    return replace(today, train=replace(today.train, earlier=entries))


def shortened(stage: Config) -> Config:
    """The same steps, with only real changes left in train.earlier."""
    last, entries = settings_of(stage), list[dict[str, Any]]()
    following: Settings = {}
    for leg in reversed(legs(stage)):
        changes = {key: value for key, value in leg.settings.items() if value != last[key]}
        if changes != following:
            entries.insert(0, {"until": leg.until, **changes})
        following = changes
    return replace(stage, train=replace(stage.train, earlier=entries))


def with_steps(stage: Config, epoch: int | None) -> Config:
    """With train.steps worked out from train.epochs, if that is set. `epoch` is the rows of one pass."""
    train = stage.train
    if train.epochs is None:
        return stage
    require(epoch, "train.epochs counts passes over text, and synthetic data has no end; set train.steps")
    rows, steps = Fraction(str(train.epochs)) * (epoch or 0), 0
    for entry in train.earlier:
        rows -= (entry["until"] - steps) * entry.get("rows", train.rows)
        steps = entry["until"]
    return replace(stage, train=replace(train, steps=steps + max(math.ceil(rows / train.rows), 0)))
