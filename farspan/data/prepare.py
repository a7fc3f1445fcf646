"""From the sources of a run to a corpus for each stage, doing only what has not been done before."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farspan import store
from farspan.config.schema import Config
from farspan.data import validation
from farspan.data.chat import checks
from farspan.data.corpus import Corpus
from farspan.data.tokenize import Sources
from farspan.data.tokenizer import Tokenizer
from farspan.data.validation import HeldOut
from farspan.errors import require


def prepare(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """For a run of one stage."""
    return prepare_stages([config], tokenizer)[0]


def prepare_stages(stages: Sequence[Config], tokenizer: Tokenizer | None = None) -> list[Corpus]:
    """For a run that has not begun."""
    return hold_out(tokenize(stages, tokenizer), inherited(stages[0].data.validation_from))


def tokenize(
    stages: Sequence[Config], tokenizer: Tokenizer | None, commits: dict[str, str] | None = None
) -> list[Corpus]:
    """With no tokenizer given, all stages take that of the first. They all read a hub data set at one commit."""
    corpora, pinned = [], dict[str, str]()
    for stage in stages:
        sources = Sources(stage, commits)
        sources.commits |= pinned
        tokenizer = tokenizer or sources.tokenizer()
        corpora.append(Corpus(stage.data, tokenizer, sources.shards(tokenizer), sources.validation_shards(tokenizer)))
        pinned = sources.commits
        for shard in (*corpora[-1].shards.values(), *corpora[-1].validation_shards.values()):
            checks.check(shard, stage.data, tokenizer)
    return corpora


def hold_out(corpora: Sequence[Corpus], earlier: HeldOut) -> list[Corpus]:
    """Choose the validation documents for all the stages at once, and pack what is left into rows."""
    data, shards = corpora[0].data, [shard for corpus in corpora for shard in corpus.shards.values()]
    share = 0 if data.validation_sources else data.validation
    held_out = validation.choose(shards, list(corpora[0].validation_shards.values()), share, earlier)
    corpora = [replace(corpus, held_out=held_out) for corpus in corpora]
    for corpus in corpora:
        for group, split in corpus.splits.items():
            require(len(split.train), f"every document of {', '.join(group)} is held out for validation; name others")
    return corpora


def inherited(run: str | None) -> HeldOut:
    """What the run that `data.validation_from` names has held out."""
    if run is None:
        return HeldOut()
    folder, *_ = store.checkpoints(Path(run).expanduser()) or [Path(run).expanduser()]
    require(
        (folder / store.MANIFEST).exists() and store.listed(folder, validation.FILE),
        f"data.validation_from={run} has no checkpoint that records its held-out documents; name a run, or null",
    )
    store.check_files(folder, store.read_manifest(folder), [validation.FILE])
    return HeldOut.load(folder)
