"""`farspan eval`: perplexity, retrieval and harness."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from farspan import console
from farspan.cli import shared
from farspan.config.limits import MAX_LENGTH
from farspan.errors import require

if TYPE_CHECKING:
    from farspan.eval.compare import Candidate
    from farspan.eval.results import Reports

READING_KEYS = "data.column", "data.encoding"  # the overrides that say how text is read
BELOW_THRESHOLD = 3  # the exit code; 1 and 2 are mistakes
SHORTEST_RULER = 1024  # tokens; RULER searches without end for a prompt that fits in fewer

models_argument = click.argument("words", nargs=-1, required=True, metavar="MODEL [KEY=VALUE]... [MODEL ...]")
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the JSON and the picture.  [default: RUN/eval for a run, else runs/eval]",
)


def _commas(kind: Callable[[str], Any]) -> Callable[..., tuple[Any, ...]]:
    def parse(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[Any, ...]:
        if text is None:
            return ()
        try:
            return tuple(kind(word.strip()) for word in text.split(","))
        except ValueError:
            raise click.BadParameter(f"{text!r} must be {kind.__name__} values with commas between them") from None

    return parse


@click.group("eval", cls=shared.Group)
def evaluate() -> None:
    """Score models. Several, each followed by its own overrides, are set side by side."""


@evaluate.command()
@models_argument
@click.option("--data", required=True, metavar="PATH", help="A file, folder, glob or hub data set.")
@click.option("--length", required=True, type=click.IntRange(2), help="Longer documents are cut into such passages.")
@click.option("--context", type=click.IntRange(2), help="Score again with at most this much context; give LongPPL.")
@click.option("--max-tokens", type=click.IntRange(1), help="Score this many, in passages from all over the data.")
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
    from farspan.eval import compare, results

    models = candidates(words, *READING_KEYS)
    folder = results.folder_for(words[0], out)
    reports = compare.perplexity(models, data, length, context, max_tokens)
    _deliver(reports, folder, "perplexity", as_json)


@evaluate.command()
@models_argument
@click.option(
    "--tasks",
    required=True,
    metavar="A,B",
    callback=_commas(str),
    help="Of passkey, needle, multi_key, multi_value, multi_query, variable_tracking, most_common and copy; or all.",
)
@click.option("--lengths", required=True, metavar="N,M", callback=_commas(int), help="Tokens, with the answer.")
@click.option("--depths", default="0,0.25,0.5,0.75,1", show_default=True, callback=_commas(float), help="0 is first.")
@click.option("--samples", default=4, show_default=True, type=click.IntRange(1), help="Prompts in each cell.")
@click.option(
    "--questions",
    default=1,
    show_default=True,
    type=click.IntRange(1),
    help="Ask this many of each passage, which is read once. --samples then counts passages.",
)
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the prompts.")
@click.option("--haystack", metavar="PATH", help="Text to hide needles in.  [default: Python's language reference]")
@click.option("--generate", "generate_copy", is_flag=True, help="Generate for copy too, as for every other task.")
@click.option("--chat/--no-chat", default=None, help="Ask through the chat template.  [default: if each MODEL has one]")
@click.option("--threshold", type=float, help=f"Exit with {BELOW_THRESHOLD} if any cell's accuracy is below this.")
@out_option
@shared.json_option
def retrieval(
    words: tuple[str, ...],
    tasks: tuple[str, ...],
    haystack: str | None,
    generate_copy: bool,
    chat: bool | None,
    threshold: float | None,
    out: Path | None,
    as_json: bool,
    **grid: Any,
) -> None:
    """Whether MODEL finds what a long prompt told it, by length, depth and distance."""
    from farspan.data.chat.template import is_chat_model
    from farspan.eval import compare, results
    from farspan.eval.puzzles import TASKS
    from farspan.eval.tasks import LOOK_ALIKES, Suite

    names = [task.replace("-", "_") for task in tasks]
    if tasks == ("all",):
        names = [task for task in TASKS if task != "copy" or not chat]
        if grid["questions"] > 1:
            names = list(LOOK_ALIKES)
    require(not (chat and "copy" in names), "copy asks no question, so it has no --chat; leave it out")
    suite = Suite(tuple(names), **grid)
    threshold = threshold or 0
    require(0 <= threshold <= 1, f"--threshold {threshold} must be from 0 to 1")
    models = candidates(words) if haystack is None else candidates(words, *READING_KEYS)
    if chat is None:
        # A broken chat model may still finish a sentence that is begun for it, so it has to answer by itself.
        chat = names != ["copy"] and all(is_chat_model(model.tokenizer) for model in models)
    folder = results.folder_for(words[0], out)
    reports = compare.retrieval(models, replace(suite, chat=chat), haystack, generate_copy)
    _deliver(reports, folder, "retrieval", as_json)

    low = sum(cell["accuracy"] < threshold for report in reports.values() for cell in report["cells"])
    if low and console.FIRST_RANK:  # were another rank to fail first, the launcher would cut the report short
        console.say(f"cells below the threshold of {threshold:g}: {low}")
        raise SystemExit(BELOW_THRESHOLD)


@evaluate.command()
@models_argument
@click.option("--tasks", "names", required=True, metavar="A,B", callback=_commas(str), help="Tasks, groups or tags.")
@click.option(
    "--include-path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of your own tasks.",
)
@click.option("--limit", type=click.IntRange(1), help="Documents of each task; in RULER, of each length.")
@click.option("--lengths", metavar="N,M", callback=_commas(int), help="Tokens in RULER's prompts.  [default: 4096]")
@click.option("--fewshot", type=click.IntRange(0), help="Solved examples before each question.  [default: the task's]")
@click.option("--chat", is_flag=True, help="Ask through the model's chat template.")
@out_option
@shared.json_option
def harness(words: tuple[str, ...], out: Path | None, as_json: bool, **selected: Any) -> None:
    """The scores of MODEL on tasks of lm-evaluation-harness, RULER among them."""
    from farspan.eval import results

    require(find_spec("lm_eval"), "this command needs lm-evaluation-harness; run: pip install 'farspan[harness]'")
    lengths = selected["lengths"]
    in_range = all(SHORTEST_RULER <= length <= MAX_LENGTH for length in lengths)
    require(in_range, f"--lengths must be from {SHORTEST_RULER} to {MAX_LENGTH}")
    require(len(set(lengths)) == len(lengths), f"--lengths must list each value once; got {list(lengths)}")
    models = candidates(words)
    folder = results.folder_for(words[0], out)

    from farspan.eval.harness import compare
    from farspan.eval.harness.tasks import Selection

    _deliver(compare.harness(models, Selection(**selected)), folder, "harness", as_json)


def candidates(words: Sequence[str], *also: str) -> list["Candidate"]:
    """Each MODEL with the overrides after it. `also` names the keys that the command reads, besides the model's."""
    groups: list[list[str]] = []
    for word in words:
        if "=" not in word or Path(word).is_dir():
            groups.append([])
        require(groups, f"`{word}` comes before any MODEL; put each model first and its overrides after it")
        groups[-1].append(word)
    repeated = len(set(map(tuple, groups))) < len(groups)
    require(not repeated, "a model is listed twice; give the second its own overrides, or leave it out")
    return [_model(group, *also) for group in groups]


def _model(words: list[str], *also: str) -> "Candidate":
    from farspan.cli.models import settings
    from farspan.data.vocabulary import tokenizer_of
    from farspan.eval.compare import Candidate

    overrides, offload_keys = [], None
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key == "parallel.offload_keys":  # a config takes it only with train.chunk, which means nothing here
            offload_keys = None if value in ("", "null") else value
        else:
            overrides.append(word)
    config = settings(words[0], overrides, "parallel.sp", "parallel.offload_keys", *also)
    return Candidate(" ".join(words), config, tokenizer_of(config), offload_keys)


def _deliver(reports: "Reports", folder: Path, kind: str, as_json: bool) -> None:
    """Save and print. If either fails, the other still has the figures."""
    from farspan.eval import results, tables

    if not console.FIRST_RANK:
        return
    try:
        results.save(reports, folder, kind)
    finally:
        if as_json:
            shared.print_json(results.as_one(reports))
        else:
            {"perplexity": tables.perplexity, "retrieval": tables.retrieval, "harness": tables.harness}[kind](reports)
