"""What a checkpoint holds besides tensors: where the run is, and the facts that it owns."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from farspan.config.data import DataConfig
from farspan.config.load import from_manifest
from farspan.config.schema import Config
from farspan.data.corpus import Corpus
from farspan.data.rows import Place
from farspan.data.tokenizer import Tokenizer
from farspan.data.validation import HeldOut
from farspan.model.identity import lasting_name
from farspan.train.health import Health


@dataclass
class Progress:
    """Where a run is. The next rows and the learning rate are functions of it."""

    step: int = 0
    stage: int = 0  # of the last step
    stage_step: int = 0
    tokens: int | None = 0  # trained on, without padding; unknown for a run that began in format 1
    skipped: int = 0
    place: Place = field(default_factory=Place)
    health: Health = field(default_factory=Health)
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step

    def advance(self, rows: int, tokens: int, skipped: bool) -> None:
        """Count one step."""
        self.step += 1
        self.stage_step += 1
        self.place.rows += rows
        self.skipped += skipped
        if self.tokens is not None:
            self.tokens += tokens

    @classmethod
    def read(cls, manifest: dict[str, Any]) -> Self:
        saved = manifest["progress"]
        return cls(**saved | {"place": Place(**saved["place"]), "health": Health(**saved["health"])})


@dataclass(frozen=True)
class Facts:
    """What is never worked out again from today's config, or from a path."""

    stages: list[Config]  # a checkpoint records those that have begun
    tokenizer: Tokenizer
    held_out: HeldOut
    corpora: list[dict[str, Any]]  # the `fingerprint` of each stage's data
    commits: dict[str, str]  # at which each hub data set was read
    pretrained: str | None  # a digest of model.pretrained's weights and settings
    replanned: bool = False  # stages have had other data since the run began, so a new run would hold out others

    def write(self, draft: Path, stage: int) -> dict[str, Any]:
        """Put its files into a checkpoint of `stage`, and give its part of the manifest."""
        self.tokenizer.save(draft)
        self.held_out.save(draft)
        config = self.stages[stage]
        return {
            "config": asdict(config),
            "stages": [asdict(each) for each in self.stages[: stage + 1]],
            "tokenizer": self.tokenizer.digest,
            "corpora": self.corpora,
            "commits": self.commits,
            "pretrained": self.pretrained,
            "base": lasting_name(str(config.model.pretrained)) if config.train.lora.rank else None,
            "replanned": self.replanned,
        }

    @classmethod
    def read(cls, checkpoint: Path, manifest: dict[str, Any]) -> Self:
        return cls(
            stages=[from_manifest(stage) for stage in manifest["stages"]],
            tokenizer=Tokenizer.load(checkpoint),
            held_out=HeldOut.load(checkpoint),
            corpora=manifest["corpora"],
            commits=manifest["commits"],
            pretrained=manifest["pretrained"],
            replanned=manifest["replanned"],
        )


def fingerprint(corpus: Corpus) -> dict[str, Any]:
    """What the data is, wherever it lies and however it is weighted."""
    return {
        "digest": corpus.digest,
        "documents": corpus.documents,
        "tokens": corpus.tokens,
        "groups": groups_of(corpus.data),
        "validation": [shard.digest for shard in corpus.validation_shards.values()],
    }


def groups_of(data: DataConfig) -> list[str]:
    """
    >>> groups_of(DataConfig(path={"books/": 3, "synthetic:copy": 1}))
    ['text', 'synthetic:copy']
    """
    generated = {source.name: source.path for source in data.sources if source.synthetic}
    return [generated.get(group[0], "text") for group in data.mixture]


def objective(config: Config, weights: list[float]) -> str:
    """A name for what the loss measures within a stage.

    A step's loss is a mean over its targets. So rows with few targets count in full alone, and hardly beside others.
    """
    return f"weights {[float(weight) for weight in weights]}, rows {config.train.rows}, distill {config.train.distill}"
