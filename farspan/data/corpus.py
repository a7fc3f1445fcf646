"""The data of one stage: its tokenized sources, and their rows."""

from dataclasses import dataclass, field
from functools import cached_property

from farspan.config.data import DataConfig, Group
from farspan.data.cache import fingerprint
from farspan.data.shard import Shard
from farspan.data.split import Packed, Split, split
from farspan.data.tokenizer import Tokenizer
from farspan.data.validation import HeldOut


@dataclass(frozen=True)
class Corpus:
    data: DataConfig
    tokenizer: Tokenizer
    shards: dict[Group, Shard]  # by the sources in each; a synthetic source has none
    validation_shards: dict[str, Shard]  # of data.validation_path
    held_out: HeldOut = field(default_factory=HeldOut)  # the same for all stages of a run

    @property
    def documents(self) -> int:
        return sum(len(shard.ends) for shard in self.shards.values())

    @property
    def tokens(self) -> int:
        return sum(len(shard.ids) for shard in self.shards.values())

    @property
    def digest(self) -> str:
        """Of the token ids and document ends, in order."""
        return fingerprint([shard.digest for shard in self.shards.values()])

    @cached_property
    def splits(self) -> dict[Group, Split]:
        return {group: self._split(shard) for group, shard in self.shards.items()}

    @cached_property
    def validation(self) -> dict[str, Packed]:
        """The validation rows of each source that has some."""
        splits = [self._split(shard) for shard in self.validation_shards.values()] or self.splits.values()
        return {name: rows for each in splits for name, rows in each.validation.items() if len(rows)}

    def _split(self, shard: Shard) -> Split:
        return split(shard, self.held_out, self.data.room, self.tokenizer.prefix)
