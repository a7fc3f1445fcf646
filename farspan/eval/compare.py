"""Several models measured alike. Mistakes are found before torch is imported or a model is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from farspan import console
from farspan.config.limits import MAX_LENGTH
from farspan.config.schema import Config
from farspan.data.sources import files
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require
from farspan.eval import tasks
from farspan.eval.results import Reports

if TYPE_CHECKING:
    from farspan.eval.scoring import Scorer


@dataclass(frozen=True)
class Candidate:
    """A model to measure. Its weights are loaded only for its turn."""

    name: str
    config: Config
    tokenizer: Tokenizer

    def scorer(self) -> "Scorer":
        from farspan.eval.scoring import Scorer
        from farspan.model.load import from_config
        from farspan.parallel import ranks

        device = ranks.connect()
        layout = ranks.layout(self.config.parallel.sp)
        return Scorer(from_config(self.config, device), device, layout)

    def documents(self, path: str) -> Iterator[str]:
        from farspan.data.read import documents

        return documents(path, self.config.data.column, self.config.data.encoding)


def perplexity(
    models: Sequence[Candidate], data: str, length: int, context: int | None = None, max_tokens: int | None = None
) -> Reports:
    """Each model's loss on `data`, and again with at most `context` tokens of context. Every rank must call it."""
    require(length <= MAX_LENGTH, f"--length {length} is beyond the limit; use at most {MAX_LENGTH}")
    require((context or 0) < length, f"--context {context} cuts nothing from --length {length}; use a shorter one")
    files(data)
    if len({model.tokenizer.digest for model in models}) > 1:
        console.warn("these models have different tokenizers, so their losses per token do not compare")
    return {model.name: _perplexity(model, data, length, context, max_tokens) for model in models}


def _perplexity(
    model: Candidate, data: str, length: int, context: int | None, max_tokens: int | None
) -> dict[str, Any]:
    from farspan.eval.perplexity import evaluate, passages

    score = model.scorer()

    def measure(context: int | None) -> dict[str, Any]:
        pieces = passages(model.documents(data), model.tokenizer, length, max_tokens)
        return evaluate(score, _with_progress(pieces, max_tokens), context, len(model.tokenizer.prefix))

    # The short pass comes first, as it refuses a context that is too short.
    truncated = {"truncated": {"context": context, **measure(context)}} if context else {}
    return {"data": data, "length": length, **measure(None), **truncated}


def _with_progress(passages: Iterator[Any], total: int | None) -> Iterator[Any]:
    with console.progress() as bar:
        task, done = bar.add_task("perplexity", total=total), 0
        for passage in passages:
            yield passage
            done += len(passage) - 1
            bar.update(task, description=f"{done:,} tokens", completed=done)


def retrieval(
    models: Sequence[Candidate], suite: tasks.Suite, haystack: str | None = None, generating: bool = False
) -> Reports:
    """Each model's accuracy on the suite's prompts, with filler from `haystack`. Every rank must call it."""
    require(
        haystack is None or tasks.IN_TEXT.intersection(suite.tasks),
        "--haystack has no effect, as passkey and copy make their own filler; add a task such as needle",
    )
    fillers = {}
    for model in models:
        suite.check(model.tokenizer)
        if haystack is not None:
            fillers[model.name] = tasks.haystack(model.tokenizer, max(suite.lengths), model.documents(haystack))

    from farspan.eval.retrieval import Reach, evaluate

    reaches = [Reach.of(model.config.model) for model in models]
    borrowed = next(filter(None, reaches), None)  # a full model is split by the zones of the one beside it
    reports = {}
    for model, reach in zip(models, reaches, strict=True):
        filler = fillers.get(model.name)
        report = evaluate(model.scorer(), suite, model.tokenizer, reach or borrowed, filler, generating)
        reports[model.name] = {"scoring": "generation" if generating else "teacher-forced", "seed": suite.seed} | report
    return reports
