"""`farspan convert`, and `farspan layers`, which is its first step alone."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from farspan import console
from farspan.cli import shared
from farspan.errors import require

if TYPE_CHECKING:
    import numpy as np

    from farspan.config.schema import Config
    from farspan.data.tokenizer import Tokenizer

data_option = click.option(
    "--data", metavar="PATH", help="Text or conversations to measure on.  [default: Python's language reference]"
)
seed_option = click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the passages.")


@click.command()
@click.argument("model")
@shared.folder_argument
@shared.overrides_argument
@click.option("--budget", type=click.IntRange(0), help="How many layers stay full.  [default: a third]")
@data_option
@click.option("--length", type=click.IntRange(2), help="Tokens in a passage.  [default: the model's, up to 24,576]")
@click.option(
    "--distill",
    metavar="STEPS",
    type=click.IntRange(0),
    help="Then tune the layers together.  [default: 48 for a chat model, else 0]",
)
@seed_option
@shared.json_option
def convert(
    model: str,
    folder: Path,
    overrides: tuple[str, ...],
    budget: int | None,
    data: str | None,
    length: int | None,
    distill: int | None,
    seed: int,
    as_json: bool,
) -> None:
    """Turn MODEL, which has full attention, into a hybrid that servers run, in the new folder DIR."""
    from farspan.cli.models import settings
    from farspan.convert import defaults
    from farspan.data.chat.template import is_chat_model
    from farspan.data.vocabulary import tokenizer_of
    from farspan.hf.layers import kinds_of

    given = {override.partition("=")[0] for override in overrides}
    original = settings(model, []).model
    require("L" not in kinds_of(original), f"{model} has local layers already; `farspan export` writes it as it is")
    require("model.sink_tokens" not in given, "convert fits sinks in place of model.sink_tokens; leave it out")
    if "model.pattern" in given:
        require(budget is None, "model.pattern already says which layers stay full; leave it or --budget out")
    elif budget is None:
        budget = defaults.budget(original)
    config = _local(model, [f"model.window={defaults.window(original)}", *overrides], budget, data)
    require("L" in kinds_of(config.model), "no layer would be local, so there is nothing to convert; add an L")
    require(isinstance(config.model.window, int), "servers take one window for all local layers; give one model.window")
    length = length or defaults.length(config.model)
    tokenizer = tokenizer_of(config)
    chat = is_chat_model(tokenizer)
    if distill is None:
        distill = defaults.CHAT_STEPS if chat else 0
    text = _text(config, tokenizer, data, length, passages=3 + distill)

    from farspan.convert.run import Options, convert

    report = convert(config, tokenizer, text, folder, Options(budget, length, distill, chat, seed))
    for warning in report["export"]["warnings"]:
        console.warn(warning)
    if as_json:
        shared.print_json(report)
        return
    columns = [_column(report[name]) for name in ("original", "converted")]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    console.table([f"at {length:,} tokens", "original", "converted"], rows)
    console.show(f"\n{folder} is a {report['export']['class']}: {report['pattern']}, window {report['window']:,}")


def _column(figures: dict[str, Any]) -> dict[str, str]:
    column = {
        "full layers": str(figures["full_layers"]),
        "cache": console.size(figures["cache_bytes"]),
        "loss": f"{figures['loss']:.3f}",
    }
    for task, answers in figures["retrieval"].items():
        column[f"{task} answers"] = f"{round(answers['accuracy'] * answers['samples'])} of {answers['samples']}"
    return column


@click.command()
@click.argument("model")
@shared.overrides_argument
@click.option("--budget", required=True, type=click.IntRange(0), help="How many layers may stay full.")
@data_option
@click.option("--length", type=click.IntRange(2), help="Tokens in a passage.  [default: three windows and 256]")
@click.option("--samples", default=2, show_default=True, type=click.IntRange(1), help="Passages.")
@seed_option
@shared.json_option
def layers(
    model: str,
    overrides: tuple[str, ...],
    budget: int,
    data: str | None,
    length: int | None,
    samples: int,
    seed: int,
    as_json: bool,
) -> None:
    """Choose which layers of MODEL stay full, at the model.window and model.sink_tokens given."""
    from farspan.data.vocabulary import tokenizer_of

    require(
        not any(override.startswith("model.pattern=") for override in overrides),
        "model.pattern is what this command chooses; leave it out",
    )
    config = _local(model, list(overrides), budget, data)
    shape, tokenizer = config.model, tokenizer_of(config)
    window = shape.window if isinstance(shape.window, int) else max(shape.window)
    length = length or 3 * window + 256
    text = _text(config, tokenizer, data, length, samples)

    from farspan.convert.layers import choose
    from farspan.convert.passages import passages
    from farspan.data.chat.template import is_chat_model
    from farspan.model.load import from_config

    drawn = passages(tokenizer, text, length, window, samples, seed, is_chat_model(tokenizer))
    report = choose(from_config(config), drawn, budget)
    if as_json:
        shared.print_json(report | {"window": shape.window, "sink_tokens": shape.sink_tokens, "length": length})
        return
    costs = "text_divergence", "answer_divergence", "answer_loss"
    rows = [[row["pattern"], row["full"], *(f"{row[cost]:.3f}" for cost in costs)] for row in report["rounds"]]
    console.table(["pattern", "full", *(cost.replace("_", " ") for cost in costs)], rows)
    chosen = f"model.pattern={report['pattern']} model.window={shape.window} model.sink_tokens={shape.sink_tokens}"
    console.show(f"\n{chosen.replace(', ', ',')}")


def _local(model: str, overrides: list[str], budget: int | None, data: str | None) -> "Config":
    """The model's settings, with every layer local unless the overrides give a pattern."""
    from farspan.cli.models import settings

    also = () if data is None else ("data.column", "data.encoding")
    config = settings(model, ["model.pattern=L", *overrides], *also)  # with no local layer, a window is refused
    shape = config.model
    require((budget or 0) < shape.layers, f"--budget {budget} leaves all {shape.layers} layers full; use a smaller one")
    alike = shape.positions.local == shape.positions.full and shape.rope.of("L") == shape.rope.of("F")
    require(
        alike or shape.positions.pattern,
        f"{model} has other positions on local layers than on full ones, so a layer cannot change sides; "
        "keep its pattern and set model.window alone",
    )
    return config


def _text(config: "Config", tokenizer: "Tokenizer", data: str | None, length: int, passages: int) -> "np.ndarray":
    """Tokens to make the passages of. Of a conversation, it takes what was said."""
    from farspan.config.limits import MAX_LENGTH
    from farspan.data.read import documents_and_conversations
    from farspan.eval.tasks import haystack

    require(length <= MAX_LENGTH, f"passages of {length} tokens are beyond the limit; lower --length or model.window")
    if data is None:
        return haystack(tokenizer, length * passages)
    found = documents_and_conversations(data, config.data.column, config.data.encoding)
    return haystack(tokenizer, length * passages, (each if isinstance(each, str) else each.text for each in found))
