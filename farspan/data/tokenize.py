"""From the sources of a config to their tokenizer and their shards, doing only what has not been done before."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path, PurePath

from farspan import console, store
from farspan.config.data import HUB, SYNTHETIC, DataConfig, Group, Source
from farspan.config.schema import Config
from farspan.data import hub, shard
from farspan.data.cache import Facts, cached, existing, fingerprint, folder_of
from farspan.data.chat import template
from farspan.data.chat.named import adopt
from farspan.data.encode import dtype_for
from farspan.data.formats import format_of
from farspan.data.job import Job
from farspan.data.learn import learn
from farspan.data.parts import parts_of
from farspan.data.read import listing
from farspan.data.shard import Shard
from farspan.data.sources import File, Listing, files
from farspan.data.tokenizer import Tokenizer
from farspan.data.vocabulary import tokenizer_for
from farspan.errors import require

DATE = "date of the chat template"


class Sources:
    """`commits` is for a run that resumes: the commit at which it read each hub data set, from `Shard.commits`."""

    def __init__(self, config: Config, commits: dict[str, str] | None = None) -> None:
        self.config, self.data = config, config.data
        self.run = Path(config.run.dir).expanduser()
        self.root = Path(self.data.cache).expanduser() if self.data.cache else self.run.resolve().parent / "prepared"
        self.resuming, self.commits = commits is not None, dict(commits or {})
        self._listings: dict[tuple[Source, ...], list[Listing]] = {}

    @cached_property
    def groups(self) -> dict[Group, tuple[Source, ...]]:
        """The groups of `data.mixture` that are not synthetic."""
        named = {source.name: source for source in self.data.sources}
        for source in named.values():
            _check_synthetic(source)
        groups = {group: tuple(named[name] for name in group) for group in self.data.mixture}
        return {group: sources for group, sources in groups.items() if not sources[0].synthetic}

    def tokenizer(self) -> Tokenizer:
        data = self.data
        if tokenizer := tokenizer_for(self.config):
            if data.vocab_size != DataConfig.vocab_size:
                name = data.tokenizer or self.config.model.pretrained
                console.warn(f"data.vocab_size={data.vocab_size} is for a tokenizer trained here; using that of {name}")
            return tokenizer
        return adopt(self._learned_tokenizer(), data.chat_template)

    def _learned_tokenizer(self) -> Tokenizer:
        data = self.data
        if not self.groups:
            return Tokenizer.train([], 257)
        groups = [self._listed(sources) for sources in self.groups.values()]

        def build(draft: Path) -> Facts:
            learn(groups, data.vocab_size).save(draft)
            return {}

        return Tokenizer.load(cached(self.root, "tokenizer", [*map(self._key, groups), data.vocab_size], build)[0])

    def shards(self, tokenizer: Tokenizer) -> dict[Group, Shard]:
        """One for each group of `data.mixture` that is not synthetic."""
        return {group: self._shard(sources, tokenizer) for group, sources in self.groups.items()}

    def validation_shards(self, tokenizer: Tokenizer) -> dict[str, Shard]:
        """One for each source of `data.validation_path`, by its name."""
        return {source.name: self._shard((source,), tokenizer) for source in self.data.validation_sources}

    def _shard(self, sources: tuple[Source, ...], tokenizer: Tokenizer) -> Shard:
        names = tuple(source.name for source in sources)
        tokenizer, commits = self._dated(tokenizer)
        if found := self._unpinned(sources, tokenizer):
            return Shard(*found, names, commits)
        listings = self._listed(sources)
        commits |= {hub.Address.of(each.source.path).branch: each.commit for each in listings if each.commit}
        return Shard(*self._tokens(listings, tokenizer), names, commits)

    def _tokens(self, listings: list[Listing], tokenizer: Tokenizer) -> tuple[Path, Facts]:
        content, upgrade = self._key(listings), partial(shard.upgrade, listings, len(listings))
        digest = tokenizer.digest + template.digest(tokenizer)
        # What was prepared with no template, as all of format 1 was, holds nothing that a template would change.
        has_template = digest != tokenizer.digest
        found = existing(self.root, "tokens", [content, tokenizer.digest], upgrade) if has_template else None
        if found:
            return found

        key, sources = [content, digest], [listed.source for listed in listings]
        # The parts are filed by the sources' names, so those of sound files outlast the mending of another.
        work = self.root / f".parts-{fingerprint([[x.name for x in sources], [x.max_tokens for x in sources], digest])}"
        with ExitStack() as stack:

            def join_job() -> Job:
                parts = [parts_of(listed, work, digest) for listed in listings]
                job = Job(parts, tokenizer, work, folder_of(self.root, "tokens", key))
                stack.enter_context(job.using_parts())
                return job

            return cached(
                self.root, "tokens", key, lambda draft: _build(join_job(), draft), lambda: join_job().run(), upgrade
            )

    def _dated(self, tokenizer: Tokenizer) -> tuple[Tokenizer, dict[str, str]]:
        """A template that writes today's date is held to the day of its first use, which a run keeps as a commit."""
        templates = template.templates_of(tokenizer.companions)
        if not any(map(template.TODAY.search, templates.values())):
            return tokenizer, {}
        if DATE not in self.commits:
            self.commits[DATE] = cached(self.root, "date", templates, lambda _: {DATE: str(date.today())})[1][DATE]
        day = date.fromisoformat(self.commits[DATE])
        dated = {name: template.dated(text, day) for name, text in templates.items()}
        return template.with_templates(tokenizer, dated), {DATE: str(day)}

    def _unpinned(self, sources: tuple[Source, ...], tokenizer: Tokenizer) -> tuple[Path, Facts] | None:
        """Format 1 knew a hub data set by its name alone. Only a run that began with such a shard goes on with it."""
        remote = [source for source in sources if source.on_hub]
        if not self.resuming or not remote or hub.Address.of(remote[0].path).branch in self.commits:
            return None
        if not all(map(self._is_bare, remote)):
            return None
        contents = [fingerprint([x.path, []]) if x in remote else self._content(self._listing(x)) for x in sources]
        key = [[*contents, self.data.column, self.data.encoding], tokenizer.digest]
        return existing(self.root, "tokens", key, partial(shard.upgrade, None, len(sources)))

    def _is_bare(self, source: Source) -> bool:
        """Whether it is read as its path alone would be. Format 1 had no other sources."""
        return _reading(source) == _reading(Source("", column=self.data.column, encoding=self.data.encoding))

    def _listing(self, source: Source) -> Listing:
        commit = None
        if source.on_hub:
            address = hub.Address.of(source.path)
            if address.branch not in self.commits:
                self.commits[address.branch] = hub.current_commit(address, self.root)
            commit = self.commits[address.branch]
        return listing(source, self.root, commit, outputs=[self.run, self.root])

    def _listed(self, sources: tuple[Source, ...]) -> list[Listing]:
        if sources not in self._listings:
            self._listings[sources] = _without_overlap([self._listing(source) for source in sources])
        return self._listings[sources]

    def _key(self, listings: list[Listing]) -> list[str]:
        return [*map(self._content, listings), self.data.column, self.data.encoding]

    def _content(self, listed: Listing) -> str:
        """A hash of what a source holds, and of the options by which it differs from a bare path."""
        source, stamps = listed.source, [file.stamp for file in listed.files]
        if listed.commit or source.max_tokens:  # hashing would read all that a budget is meant to leave unread
            content = fingerprint(stamps)
        elif source.path.startswith(HUB):
            content = fingerprint([source.path, [File.at(path, "").stamp for path in files(source.path)]])
        else:
            # The files are read again only when their names, sizes or times change.
            content = cached(self.root, "files", stamps, lambda _: {"content": _hash(listed.files)})[1]["content"]

        if self._is_bare(source):
            return content
        headings = [file.name for file in listed.files] if source.join == "folder" else []
        return fingerprint([content, _reading(source), headings])


def _build(job: Job, draft: Path) -> Facts:
    job.run()
    while damaged := [part for parts in job.parts for part in parts if not part.sound()]:
        for part in damaged:
            console.warn(f"{part.folder} is damaged; preparing it again")
            part.discard()
        job.run()
    for parts in job.parts:
        for file in parts[0].listing.files:
            require(not file.changed, f"{file.location} changed while it was read; run again")
    return shard.assemble(job.parts, dtype_for(job.tokenizer), draft)


def _check_synthetic(source: Source) -> None:
    if source.synthetic:
        from farspan.data.synthetic import TASKS  # imports torch

        known = [SYNTHETIC + task for task in TASKS]
        require(source.path in known, f"data.path names {source.path}, which does not exist; use one of {known}")


def _reading(source: Source) -> list[object]:
    """The options that decide which documents a source's files give."""
    return [source.column, source.encoding, source.files, source.max_tokens, source.min_length, source.join]


def _without_overlap(listings: list[Listing]) -> list[Listing]:
    """A file that two entries of a list would read in the same way is read for the first."""
    if len(listings) == 1:
        return listings
    seen, kept = set(), []
    for listed in listings:
        way = fingerprint(_reading(replace(listed.source, files=())))
        keys = [(way, file.location if file.remote else os.path.realpath(file.location)) for file in listed.files]
        kept.append(replace(listed, files=[x for x, key in zip(listed.files, keys, strict=True) if key not in seen]))
        seen.update(keys)
    return kept


def _hash(listed: list[File]) -> str:
    def identity(file: File) -> list[object]:
        path = Path(file.location)
        require(path.is_file(), f"{path} is a pipe or a device, and data is read twice; save it to a file")
        # The end of the name decides how the file is read. That is its last two suffixes, unless numbers follow them.
        suffixes = PurePath(file.name).suffixes
        decided = format_of("".join(suffixes[-2:])) == format_of(file.name)
        return [suffixes[-2:] if decided else suffixes, store.checksum(path)]

    size = sum(file.size for file in listed)
    if size > 2**33:
        console.say(f"hashing {console.size(size)} of files, to know them again")
    with ThreadPoolExecutor(4) as pool:
        return fingerprint(list(pool.map(identity, listed)))
