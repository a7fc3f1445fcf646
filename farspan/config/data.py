"""The settings of the data, and the sources that `data.path` lists."""

import difflib
import math
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from farspan.config.limits import MAX_LENGTH, MAX_VOCABULARY, within
from farspan.errors import UserError, require

STDLIB, HUB, SYNTHETIC = "stdlib:", "hf:", "synthetic:"
Group = tuple[str, ...]  # the names of sources that are packed together


@dataclass(frozen=True)
class Source:
    """One entry of `data.path`."""

    path: str  # a file, folder, glob or hub data set
    name: str = ""  # in reports and metrics; the default is the path, with the options that choose its documents
    weight: float | None = None  # its share of the rows; null counts it by its size
    column: str = "text"  # the field that holds the text, in records
    encoding: str = "utf-8"  # of the files
    files: tuple[str, ...] = ()  # patterns of the files to read, relative to the path; empty is all
    max_tokens: int | None = None  # reading stops with the document that reaches this
    min_length: int | None = None  # tokens; shorter documents are left out
    join: str | None = None  # `folder`, or the field whose runs of equal values are one document each

    @property
    def synthetic(self) -> bool:
        return self.path.startswith(SYNTHETIC)

    @property
    def on_hub(self) -> bool:
        """A local folder may stand in for a hub data set's name."""
        return self.path.startswith(HUB) and not Path(self.path.removeprefix(HUB).split(":")[0]).is_dir()


@dataclass(frozen=True)
class DataConfig:
    path: Any = None  # a source, a list of sources, or a mapping from each path to its weight
    column: str = "text"  # the field that holds the text, in records
    encoding: str = "utf-8"  # of the files
    tokenizer: str | None = None  # hub id or path; null takes the pretrained model's, else trains a byte-level BPE
    chat_template: str | None = None  # a .jinja file, or a model to take it from; null is the tokenizer's own
    unfit: Literal["refuse", "skip"] = "refuse"  # a conversation that is too long, malformed or has no target
    vocab_size: int = 8192  # of a tokenizer trained here
    length: int = 16384  # tokens in a row
    skip_positions: bool = False  # full layers see each document's positions jump ahead, to the model's context length
    stand_ins: float = 0.0  # with skip_positions: the share of a row that is other text, standing for what is skipped
    validation: float = 0.01  # share of documents held out; 0 for none
    validation_path: Any = None  # sources to validate on, in place of a share of the training documents
    validation_from: str | None = None  # a run whose held-out documents this one holds out too
    cache: str | None = None  # folder of prepared data; null is `prepared` beside the run folder

    @property
    def room(self) -> int:
        """The tokens of a row that its own documents fill."""
        return self.length - math.ceil(self.stand_ins * self.length)

    @property
    def sources(self) -> list[Source]:
        """Their names differ, and do not depend on their weights or their order."""
        return self._sources("path")

    @property
    def validation_sources(self) -> list[Source]:
        return self._sources("validation_path")

    @property
    def mixture(self) -> dict[Group, float]:
        """Sources with weights stand alone. Those without are one group, and so count by their size.

        >>> DataConfig(path=["a/", "b/"]).mixture
        {('a/', 'b/'): 1}
        >>> DataConfig(path=[{"path": "a/", "weight": 1}, {"path": "a/", "min_length": 8192, "weight": 3}]).mixture
        {('a/',): 1, ('a/ min_length=8192',): 3}
        """
        sources = self.sources
        require(sources, "data.path is empty; set it to a file, folder, glob or hub data set, as in data.path=books/")
        if sources[0].weight or all(source.synthetic for source in sources):
            return {(source.name,): source.weight or 1 for source in sources}
        example = {source.path: 1 for source in sources}
        sized = not any(source.synthetic for source in sources)
        require(sized, f"synthetic data has no size; give data.path weights, as in {example}")
        return {tuple(source.name for source in sources): 1}

    def check(self) -> None:
        within("data", self, ["length"], 2, MAX_LENGTH)
        within("data", self, ["vocab_size"], 257, MAX_VOCABULARY)
        within("data", self, ["validation"], 0, 0.5)
        self._check_stand_ins()
        unweighted = [source.name for source in self.sources if source.weight is None]
        require(
            len(unweighted) in (0, len(self.sources)),
            f"data.path gives no weight to {', '.join(unweighted)}; give one to every source, or to none",
        )
        for source in self.validation_sources:
            require(not source.synthetic, f"data.validation_path names {source.path}; name files or a hub data set")
            require(source.weight is None, "data.validation_path takes no weights, as each source has its own loss")

    def _check_stand_ins(self) -> None:
        within("data", self, ["stand_ins"], 0, 0.5)
        if not self.stand_ins:
            return
        require(self.skip_positions, "data.stand_ins fills the gaps of data.skip_positions; set both or neither")
        require(
            not self.sources or not all(source.synthetic for source in self.sources),
            "data.stand_ins are taken from text, and data.path has none; add some, or set data.stand_ins=0",
        )

    def _sources(self, key: str) -> list[Source]:
        named: dict[str, Source] = {}
        for entry in _entries(getattr(self, key)):
            source = _source({"column": self.column, "encoding": self.encoding} | entry, f"data.{key}")
            source = replace(source, name=source.name or _name(source, entry))
            first = named.setdefault(source.name, source)
            repeated = first is not source and (first != source or source.weight)
            require(not repeated, f"data.{key} lists {source.name} twice; remove one, or give each a `name`")
        return list(named.values())


def _entries(path: Any) -> list[dict[str, Any]]:
    """Every form of `data.path`, as a list of mappings."""
    if isinstance(path, dict) and not isinstance(path.get("path"), str):
        return [{"path": each, "weight": 0 if weight is None else weight} for each, weight in path.items()]
    listed = path if isinstance(path, list) else [path]
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in listed if entry is not None]


def _source(entry: dict[str, Any], key: str) -> Source:
    known = [field.name for field in fields(Source)]
    given = {option: value for option, value in entry.items() if value is not None}
    require("path" in given, f"an entry of {key} has no path; write it as {{path: books/, weight: 3}}")
    path, options = given["path"], dict[str, Any]()
    for option, value in given.items():
        if option not in known:
            near = difflib.get_close_matches(str(option), known, 1)
            advice = f"did you mean {near[0]}?" if near else f"the options are {', '.join(known)}"
            raise UserError(f"{key} gives {path} the unknown option {option}; {advice}")
        options[option] = _option(option, value, f"{key} gives {path} the {option} {value}")
    source = Source(**options)
    chooses = source.files or source.max_tokens or source.min_length or source.join
    require(not (source.synthetic and chooses), f"{path} is generated, so it takes only a weight and a name")
    return source


def _option(option: str, value: Any, given: str) -> Any:
    if option in ("weight", "max_tokens", "min_length") and isinstance(value, str):
        with suppress(ValueError):
            value = float(value)  # a number in quotes
    positive = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    if option == "weight":
        require(positive, f"{given}; use a number above 0")
        return value
    if option in ("max_tokens", "min_length"):
        require(positive and value == int(value), f"{given}; use a whole number of tokens, such as 8192 or 2e9")
        return int(value)
    if option == "join" and str(value).lower() == "folder":
        return "folder"
    texts = value if option == "files" and isinstance(value, list) else [value]
    require(not any(isinstance(text, bool | list | dict) for text in texts), f"{given}; use a name")
    return tuple(map(str, texts)) if option == "files" else str(value)


def _name(source: Source, entry: dict[str, Any]) -> str:
    """The path, and whatever tells the entry from another with the same path."""
    options = {"files": ",".join(source.files), "column": entry.get("column"), "min_length": source.min_length}
    return " ".join([source.path, *(f"{option}={value}" for option, value in options.items() if value)])
