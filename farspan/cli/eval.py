"""`farspan eval perplexity` and `farspan eval retrieval`."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from farspan import console
from farspan.cli import shared
from farspan.errors import require

if TYPE_CHECKING:
    from farspan.config.schema import Config
    from farspan.eval.scoring import Scorer

Reports = dict[str, dict[str, Any]]
BELOW_THRESHOLD = 3  # the exit code; 1 and 2 are mistakes

models_argument = click.argument("words", nargs=-1, required=True, metavar="MODEL [KEY=VALUE]... [MODEL ...]")
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the JSON and the picture.  [default: RUN/eval for a run, else runs/eval]",
)


def _commas(kind: Callable[[str], Any]) -> Callable[..., tuple[Any, ...]]:
    def parse(ctx: click.Context, option: click.Parameter, text: str) -> tuple[Any, ...]:
        try:
            return tuple(kind(word.strip()) for word in text.split(","))
        except ValueError:
            raise click.BadParameter(f"{text!r} must be {kind.__name__} values with commas between them") from None

    return parse


@click.group("eval", cls=shared.Group)
def evaluate() -> None:
    """Measure perplexity or retrieval. Several models, each followed by its own overrides, are set side by side."""


@evaluate.command()
@models_argument
@click.option("--data", required=True, metavar="PATH", help="A file, folder, glob or hub data set.")
@click.option("--length", required=True, type=click.IntRange(2), help="Longer documents are cut into such passages.")
@click.option("--context", type=click.IntRange(2), help="Score again with at most this many tokens of context.")
@click.option("--max-tokens", type=click.IntRange(1), help="Stop after scoring this many.")
@out_option
@shared.json_option
def perplexity(
    words: tuple[str, ...],
    data: str,
    length: int,
    context: int | None,
    max_tokens: int | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """The loss of MODEL on text, overall and by position."""
    from farspan.cli.models import tokenizer_of
    from farspan.config.limits import MAX_LENGTH
    from farspan.data.sources import files

    require(length <= MAX_LENGTH, f"--length {length} is beyond the limit; use at most {MAX_LENGTH}")
    require((context or 0) < length, f"--context {context} cuts nothing from --length {length}; use a shorter one")
    files(data)
    configs = _configs(words, "data.column", "data.encoding")
    tokenizers = {name: tokenizer_of(config) for name, config in configs.items()}
    if len(tokenizers) > 1 and len({tokenizer.digest for tokenizer in tokenizers.values()}) > 1:
        console.warn("these models have different tokenizers, so their losses per token do not compare")
    folder = _folder(out, words[0])

    from farspan.data.read import documents
    from farspan.eval import perplexity

    def measure(name: str, score: "Scorer", context: int | None) -> dict[str, Any]:
        texts, tokenizer = documents(data, configs[name].data.column, configs[name].data.encoding), tokenizers[name]
        with console.progress() as bar:
            task = bar.add_task("perplexity", total=max_tokens)

            def passages() -> Iterator[Any]:
                for passage in perplexity.passages(texts, tokenizer, length, max_tokens):
                    bar.update(task, description=f"{bar.tasks[0].completed:,} tokens", advance=len(passage) - 1)
                    yield passage

            return perplexity.evaluate(score, passages(), context, len(tokenizer.prefix))

    def report(name: str, score: "Scorer") -> dict[str, Any]:
        short = {"truncated": {"context": context, **measure(name, score, context)}} if context else {}
        return {"data": data, "length": length, **measure(name, score, None), **short}

    reports = {name: report(name, _scorer(config)) for name, config in configs.items()}
    _deliver(reports, folder, "perplexity", as_json)


@evaluate.command()
@models_argument
@click.option(
    "--tasks",
    required=True,
    metavar="A,B",
    callback=_commas(str),
    help="Of passkey, needle, multi_key, multi_value, multi_query, variable_tracking and copy; or all.",
)
@click.option("--lengths", required=True, metavar="N,M", callback=_commas(int), help="Tokens, with the answer.")
@click.option("--depths", default="0,0.25,0.5,0.75,1", show_default=True, callback=_commas(float), help="0 is first.")
@click.option("--samples", default=4, show_default=True, type=click.IntRange(1), help="Prompts in each cell.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the prompts.")
@click.option("--haystack", metavar="PATH", help="Text to hide needles in.  [default: Python's language reference]")
@click.option("--generate", "generating", is_flag=True, help="Score greedy answers, not teacher-forced ones.")
@click.option("--threshold", type=float, help=f"Exit with {BELOW_THRESHOLD} if any cell's accuracy is below this.")
@out_option
@shared.json_option
def retrieval(
    words: tuple[str, ...],
    tasks: tuple[str, ...],
    haystack: str | None,
    generating: bool,
    threshold: float | None,
    out: Path | None,
    as_json: bool,
    **grid: Any,
) -> None:
    """Whether MODEL finds what a long prompt told it, by length, depth and distance."""
    from farspan.cli.models import tokenizer_of
    from farspan.eval import tasks as prompts

    suite = prompts.Suite(tuple(prompts.TASKS if tasks == ("all",) else (t.replace("-", "_") for t in tasks)), **grid)
    require(0 <= (threshold or 0) <= 1, f"--threshold {threshold} must be from 0 to 1")
    require(
        haystack is None or prompts.IN_TEXT.intersection(suite.tasks),
        "--haystack has no effect, as passkey and copy make their own filler; add a task such as needle",
    )
    configs = _configs(words, *(() if haystack is None else ("data.column", "data.encoding")))
    tokenizers, texts = {name: tokenizer_of(config) for name, config in configs.items()}, {}
    for name, config in configs.items():
        suite.check(tokenizers[name])
        if haystack is not None:
            from farspan.data.read import documents

            own = documents(haystack, config.data.column, config.data.encoding)
            texts[name] = prompts.haystack(tokenizers[name], max(suite.lengths), own)
    folder = _folder(out, words[0])

    from farspan.eval.retrieval import Reach, evaluate

    reaches = {name: Reach.of(config.model) for name, config in configs.items()}
    borrowed = next(filter(None, reaches.values()), None)  # a full model is split by the zones of the one beside it
    reports: Reports = {
        name: {"scoring": "generation" if generating else "teacher-forced", "seed": suite.seed}
        | evaluate(_scorer(config), suite, tokenizers[name], reaches[name] or borrowed, texts.get(name), generating)
        for name, config in configs.items()
    }
    _deliver(reports, folder, "retrieval", as_json)
    low = sum(cell["accuracy"] < (threshold or 0) for report in reports.values() for cell in report["cells"])
    if low and console.FIRST_RANK:  # were another rank to fail first, the launcher would cut the report short
        console.say(f"cells below the threshold of {threshold:g}: {low}")
        raise SystemExit(BELOW_THRESHOLD)


def _configs(words: Sequence[str], *also: str) -> dict[str, "Config"]:
    """By name: a model and the overrides after it."""
    from farspan.cli.models import settings

    groups: list[list[str]] = []
    for word in words:
        if "=" not in word or Path(word).is_dir():
            groups.append([])
        require(groups, f"`{word}` comes before any MODEL; put each model first and its overrides after it")
        groups[-1].append(word)
    configs = {" ".join(group): settings(group[0], group[1:], "parallel.sp", *also) for group in groups}
    require(len(configs) == len(groups), "a model is listed twice; give the second its own overrides, or leave it out")
    return configs


def _folder(out: Path | None, model: str) -> Path:
    """Made now, so that an unwritable one does not waste the evaluation."""
    run = Path(model).expanduser()
    folder = out or (run if (run / "checkpoints").is_dir() else Path("runs")) / "eval"
    folder.mkdir(parents=True, exist_ok=True)
    require(os.access(folder, os.W_OK), f"{folder} is not writable; name another folder with --out")
    return folder


def _scorer(config: "Config") -> "Scorer":
    from farspan.eval.scoring import Scorer
    from farspan.model.load import from_config
    from farspan.parallel import ranks

    device = ranks.connect()
    layout = ranks.layout(config.parallel.sp)
    return Scorer(from_config(config, device), device, layout)


def _deliver(reports: Reports, folder: Path, kind: str, as_json: bool) -> None:
    if not console.FIRST_RANK:
        return
    from farspan.eval import plots, tables

    named = [{"model": name, **report} for name, report in reports.items()]
    result = console.finite(named[0] | ({"models": named} if named[1:] else {}))
    if as_json:
        shared.print_json(result)
    else:
        (tables.perplexity if kind == "perplexity" else tables.retrieval)(reports)
    (folder / f"{kind}.json").write_text(json.dumps(result, indent=1))
    picture = (plots.loss_by_position if kind == "perplexity" else plots.heat_map)(reports, folder / f"{kind}.png")
    console.say(f"wrote {picture.with_suffix('.json')} and {picture}")
