"""Today's config, held against what the run has done. A change takes effect, or is refused."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from farspan.config.model import SECTIONS
from farspan.config.saved import CONFIG
from farspan.config.schema import Config
from farspan.config.tree import differences
from farspan.data.chat import named
from farspan.data.chat.template import templates_of
from farspan.data.corpus import Corpus
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require
from farspan.train import schedule
from farspan.train.state import Facts, Progress, fingerprint

# A change to these makes it another run, with another model or other rows.
_FROZEN = ("model.", "run.seed", "data.length", "data.skip_positions", "data.stand_ins", "train.lora.")
# These do not change what the model computes. The pretrained model is compared by its content.
_FREE = ("model.kernel", "model.pretrained", "model.family")
_DATA = ("path", "column", "encoding", "validation_path")


@dataclass(frozen=True)
class Resume:
    folder: Path
    progress: Progress
    facts: Facts
    command: Sequence[str]  # the CONFIG and overrides that were given

    def is_finished(self, number: int, today: Config) -> bool:
        """Whether a stage that has begun has no step left, as far as can be told without its data."""
        recorded = self.facts.stages[number].train
        if number < self.progress.stage:
            return True
        if today.train.epochs is None:
            return today.train.steps <= self.progress.stage_step
        return today.train.epochs == recorded.epochs and recorded.steps == self.progress.stage_step

    def names_other_data(self, number: int, today: Config) -> bool:
        return any(getattr(self.facts.stages[number].data, key) != getattr(today.data, key) for key in _DATA)

    def with_own_validation(self, today: Config) -> Config:
        """A run has its held-out documents already, so data.validation_from may be left out, or name the run itself."""
        named = today.data.validation_from
        if named and Path(named).resolve() != self.folder.resolve():
            return today
        return replace(today, data=replace(today.data, validation_from=self.facts.stages[-1].data.validation_from))

    def check_settings(self, stages: Sequence[Config]) -> None:
        """Refuse all that can be refused before any data is read."""
        refused = self._other_tokenizer(stages[0]) + self._other_template(stages[0])
        for recorded, today in zip(self.facts.stages, stages, strict=False):
            refused += [change for key, change in _differences(recorded, today).items() if _is_frozen(key, today)]
        self.refuse(refused)
        for number, today in enumerate(stages[: self.progress.stage + 1]):
            if self.is_finished(number, today):
                self._check_finished(number, today, len(stages))

    def check_data(self, number: int, today: Config, corpus: Corpus) -> None:
        if self.facts.corpora[number]:  # empty if a run of format 1 had lost the files
            other = differences({"corpus": self.facts.corpora[number]}, {"corpus": fingerprint(corpus)})
            if other:
                changed = _differences(self.facts.stages[number], today)
                self.refuse([*other.values(), *(change for key, change in changed.items() if key.startswith("data."))])

    def check_pretrained(self, name: str | None, digest: str | None) -> None:
        """Format 1 recorded no digest, and so can vouch only for the same name."""
        recorded = self.facts.stages[-1].model.pretrained
        if name != recorded and (digest is None or digest != self.facts.pretrained):
            self.refuse([f"model.pretrained: {recorded} -> {name}, which holds another model"])
        if self.facts.pretrained not in (None, digest):
            self.refuse([f"model.pretrained: {name} no longer holds the model that the run began with"])

    def as_it_ran(self, number: int, today: Config) -> Config:
        """A finished stage. Only its paths are today's."""
        recorded, train = self.facts.stages[number], self.facts.stages[number].train
        if number == self.progress.stage and train.steps != self.progress.stage_step:  # today's config ends it early
            ended = replace(recorded, train=replace(train, steps=self.progress.stage_step, epochs=None))
            train = schedule.shortened(schedule.continued(recorded, self.progress.stage_step, ended)).train
        return replace(today, train=train, parallel=recorded.parallel, eval=recorded.eval)

    def continued(self, today: Config, epoch: int | None) -> Config:
        """The stage that the run is in, with train.earlier saying what its steps have run with."""
        recorded, step = self.facts.stages[-1], self.progress.stage_step
        stage = schedule.shortened(schedule.with_steps(schedule.continued(recorded, step, today), epoch))
        for leg in schedule.legs(stage):
            stalled = leg.start == step and leg.schedule.scale == 0 and leg.config.train.final_lr == 0
            require(
                not stalled,
                f"the learning rate of {self.folder} has decayed to 0, so more steps would train nothing; "
                "set a new train.lr too, or add a stage",
            )
        return stage

    def changes(self, today: Config) -> list[str]:
        """To the stage that the run is in, for the log."""
        changed = _differences(self.facts.stages[-1], today)
        hidden = ("train.earlier", "run.dir", "wandb.project")
        return [change for key, change in changed.items() if key not in hidden]

    def refuse(self, differing: Iterable[str], hint: str = "") -> None:
        listed = "".join(f"\n  {change}" for change in dict.fromkeys(differing))
        if listed:
            words = [word for word in self.command if not word.startswith(("run.dir=", "model.pretrained="))]
            branch = ["farspan", "train", *words, f"run.dir={self._free_folder()}", f"model.pretrained={self.folder}"]
            raise UserError(
                f"{self.folder} cannot resume, because these differ from what it ran:{listed}\n{hint}"
                f"To go on as it was:\n  {shlex.join(['farspan', 'train', str(self.folder / CONFIG)])}\n"
                f"To branch from its weights (or, without model.pretrained, to start afresh):\n  {shlex.join(branch)}"
            )

    def _free_folder(self) -> Path:
        folder, number = self.folder.resolve(), 2
        while folder.with_name(f"{folder.name}-{number}").exists():
            number += 1
        return folder.with_name(f"{folder.name}-{number}")

    def _other_tokenizer(self, today: Config) -> list[str]:
        """The run uses its own copy, so a name is looked up only if it is new."""
        recorded, data = self.facts.stages[-1], today.data
        if data.tokenizer != recorded.data.tokenizer:
            if not data.tokenizer or Tokenizer.load(data.tokenizer).digest != self.facts.tokenizer.digest:
                return [f"data.tokenizer: {recorded.data.tokenizer} -> {data.tokenizer}"]
        elif not data.tokenizer and not recorded.model.pretrained and data.vocab_size != recorded.data.vocab_size:
            return [f"data.vocab_size: {recorded.data.vocab_size} -> {data.vocab_size}"]
        return []

    def _other_template(self, today: Config) -> list[str]:
        """The run uses its own copy of this too. A file that is still there must hold the same."""
        recorded, name = self.facts.stages[-1].data.chat_template, today.data.chat_template
        if name == recorded and not (name and Path(name).expanduser().is_file()):
            return []
        if name and named.read(name) == templates_of(self.facts.tokenizer.companions):
            return []
        return [f"data.chat_template: {recorded} -> {name}, which holds another template"]

    def _check_finished(self, number: int, today: Config, stages: int) -> None:
        recorded = self.facts.stages[number]
        before, after = _shaping(recorded), _shaping(today)
        if today.train.epochs is not None:
            before["train"]["steps"], after["train"]["steps"] = None, None
            before["train"]["epochs"], after["train"]["epochs"] = recorded.train.epochs, today.train.epochs
        elif number == self.progress.stage:
            before["train"]["steps"] = self.progress.stage_step  # the stage may be ended where it stands
        hint = "They could take no effect, as the run has taken all its steps; to train on, raise train.steps.\n"
        if stages > 1:
            hint = f"Stage {number + 1} has taken all its steps. A setting for one stage is stages.N.KEY, from N=0.\n"
        self.refuse(differences(before, after).values(), hint)


def _is_frozen(key: str, config: Config) -> bool:
    if key == "model.context_length":
        return config.data.skip_positions  # the rows then skip to it
    return key in ("data.validation", "data.validation_from") or (key.startswith(_FROZEN) and key not in _FREE)


def _shaping(stage: Config) -> dict[str, Any]:
    settings = schedule.settings_of(stage)
    return {"weights of data.path": settings.pop("weights"), "train": settings}


def _differences(recorded: Config, today: Config) -> dict[str, str]:
    found = differences(_comparable(recorded), _comparable(today))
    if recorded.model.position_kinds == today.model.position_kinds:  # null stands for model.pattern
        found.pop("model.positions.pattern", None)
    return found


def _comparable(stage: Config) -> dict[str, Any]:
    """What each kind of layer gets counts, and not how it was spelt."""
    tree, ropes = asdict(stage), {name: stage.model.rope.of(kind) for kind, name in SECTIONS.items()}
    tree["model"]["rope"] = {name: {"theta": rope.theta, **rope.scaled} for name, rope in ropes.items()}
    return tree
