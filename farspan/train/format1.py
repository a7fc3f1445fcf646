"""What a checkpoint of format 1 left unsaid, worked out once when its run resumes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from farspan import console, store
from farspan.config.data import DataConfig
from farspan.config.load import from_manifest
from farspan.config.schema import Config
from farspan.data.cache import cached, fingerprint
from farspan.data.corpus import Corpus
from farspan.data.prepare import tokenize
from farspan.data.rows import Place, source_keys
from farspan.data.shard import Shard
from farspan.data.sources import files
from farspan.data.tokenizer import Tokenizer
from farspan.data.validation import HeldOut
from farspan.errors import UserError
from farspan.train import state
from farspan.train.health import Health
from farspan.train.state import Facts, Progress


def migrate(checkpoint: Path, manifest: dict[str, Any], today: Sequence[Config]) -> tuple[Progress, Facts]:
    """Format 1 recorded only the stage that it was in. For those before it, today's config is all there is."""
    saved, recorded = manifest["progress"], from_manifest(manifest["config"])
    tokenizer, stage = Tokenizer.load(checkpoint), saved["stage"]
    has_steps_left = today[stage].train.epochs is not None or saved["stage_step"] < today[stage].train.steps
    begun = _corpora(today[: stage + 1], tokenizer, finished=stage if has_steps_left else stage + 1)
    corpora = [state.fingerprint(begun[number]) if number in begun else {} for number in range(stage)]
    corpora.append(manifest["corpus"] | {"groups": state.groups_of(recorded.data), "validation": []})

    # Other tokens from the same untouched files mean that reading them has been mended. Other data is refused later.
    corpus, misread = begun.get(stage), None
    if corpus and corpus.digest != corpora[-1]["digest"]:
        same = all(getattr(corpus.data, key) == getattr(recorded.data, key) for key in ("path", "column", "encoding"))
        if same and _untouched(corpus.data, checkpoint):
            corpora[-1], misread = state.fingerprint(corpus), corpus
    held_out, place = _held_out(list(begun.values()), misread), Place()
    if corpus and state.fingerprint(corpus) == corpora[-1]:
        place = _place(replace(corpus, held_out=held_out), recorded, saved["rows"], misread is not None)

    # The run may have diverged already, so its next loss must not set the ceiling.
    ceiling = 2 * math.log(recorded.model.vocab_size or tokenizer.size)
    objective = state.objective(recorded, list(recorded.data.mixture.values()))
    loss = min(saved["metrics"]["loss"] or ceiling, ceiling)
    health = Health(objective, ceiling, losses=1, last=loss, average=loss)
    kept = {key: saved[key] for key in ("step", "stage", "stage_step", "skipped", "metrics")}
    earlier = [replace(each, data=replace(each.data, validation_from=None)) for each in today[:stage]]
    facts = Facts([*earlier, recorded], tokenizer, held_out, corpora, {}, pretrained=None, replanned=True)
    return Progress(tokens=None, place=place, health=health, **kept), facts


def _corpora(stages: Sequence[Config], tokenizer: Tokenizer, finished: int) -> dict[int, Corpus]:
    """Only the first `finished` stages can do without their files."""
    found = {}
    for number, stage in enumerate(stages):
        try:
            (found[number],) = tokenize([stage], tokenizer, {})
        except UserError as error:
            if number >= finished:
                raise
            console.warn(f"validation may hold text that stage {number + 1} trained on, as that is gone: {error}")
    return found


def _untouched(data: DataConfig, checkpoint: Path) -> bool:
    """Whether no file of the data was written, added or removed after the checkpoint was."""
    paths: set[Path] = set()
    for source in data.sources:
        found = [] if source.synthetic else files(source.path)
        paths.update(found)
        if not Path(source.path).expanduser().is_file():
            paths.update(path.parent for path in found)
    saved = (checkpoint / store.MANIFEST).stat().st_mtime_ns
    return all(path.stat().st_mtime_ns <= saved for path in paths)


def _place(corpus: Corpus, recorded: Config, rows: int, misread: bool) -> Place:
    """A source whose rows are no longer those of format 1 begins its next pass."""
    keys = source_keys(corpus)
    place = Place().under(dict(zip(keys, recorded.data.mixture.values(), strict=True)))
    place.rows = rows
    for key, group in zip(keys, corpus.data.mixture, strict=True):
        if group not in corpus.shards:
            continue
        reason = (
            "the release that began the run misread its files" if misread else _new_rows(corpus, corpus.shards[group])
        )
        if reason:
            console.warn(f"{', '.join(group)} has new rows, as {reason}; it goes on with a new pass over them")
            place.earlier[key] = -place.turns[key] % len(corpus.splits[group].train)
    return place


def _new_rows(corpus: Corpus, shard: Shard) -> str:
    if corpus.tokenizer.prefix and shard.sizes.max() > corpus.data.length:
        return "every piece of a long document now opens with the start token"
    if not np.array_equal(corpus.held_out.tokens_of(shard.hashes, shard.sizes) > 0, _chosen(shard, corpus.data)):
        return "documents with a copy that was trained on are no longer held out"
    return ""


def _held_out(begun: Sequence[Corpus], misread: Corpus | None) -> HeldOut:
    """The documents that some source held out, and of which no stage that has begun had a copy for training."""
    shards = [(shard, corpus) for corpus in begun for shard in corpus.shards.values()]
    if not shards:
        return HeldOut()

    def build(draft: Path) -> dict[str, Any]:
        held, trained = [], []
        for shard, corpus in shards:
            # Of misread files, any text may have been trained on.
            chosen = np.zeros(len(shard.ends), bool) if corpus is misread else _chosen(shard, corpus.data)
            held.append(shard.hashes[chosen])
            trained.append(shard.hashes[~chosen])
        documents = np.setdiff1d(np.concatenate(held), np.concatenate(trained))
        seen = np.unique(np.concatenate(held + trained).astype(np.uint32))
        HeldOut(documents, {}, tuple(shard.digest for shard, _ in shards), seen).save(draft)
        return {}

    # It is cached so that one rank does the sorting.
    key = [[*_choice_key(shard, corpus.data), corpus is misread] for shard, corpus in shards]
    folder, _ = cached(shards[0][0].folder.parent, "format-1-validation", key, build)
    return HeldOut.load(folder)


def _chosen(shard: Shard, data: DataConfig) -> np.ndarray:
    """Whether each document was held out. Its prepared rows say so, or else the rule that would make them again."""
    total = len(shard.ends)
    count = min(max(round(data.validation * total), 1), total - 1) if data.validation else 0
    rows = shard.folder.with_name(f"rows-{fingerprint([1, [shard.folder.name, data.length, count]])}")

    def build(draft: Path) -> dict[str, Any]:
        if rows.exists():
            starts, _ = np.load(rows / "validation-pieces.npy")
            numbers = np.searchsorted(shard.ends, starts, "right")
        else:
            dominant = shard.sizes > max(len(shard.ids) / 4, np.median(shard.sizes))
            numbers = np.lexsort((shard.exact_hashes, dominant))[:count]
        np.save(draft / "numbers.npy", numbers)
        return {}

    folder, _ = cached(shard.folder.parent, "format-1-choice", _choice_key(shard, data), build)
    chosen = np.zeros(total, bool)
    chosen[np.load(folder / "numbers.npy")] = True
    return chosen


def _choice_key(shard: Shard, data: DataConfig) -> list[Any]:
    return [shard.folder.name, shard.digest, data.length, data.validation]
