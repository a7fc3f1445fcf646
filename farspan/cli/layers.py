"""`farspan layers`."""

import click

from farspan import console
from farspan.cli import shared
from farspan.errors import require


@click.command()
@click.argument("model")
@shared.overrides_argument
@click.option("--budget", required=True, type=click.IntRange(0), help="How many layers may stay full.")
@click.option("--data", metavar="PATH", help="Text to measure on.  [default: Python's language reference]")
@click.option("--length", type=click.IntRange(2), help="Tokens in a prompt.  [default: three windows and 256]")
@click.option("--samples", default=2, show_default=True, type=click.IntRange(1), help="Prompts.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the prompts.")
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
    from farspan.cli.models import settings, tokenizer_of
    from farspan.config.limits import MAX_LENGTH
    from farspan.data.read import documents
    from farspan.eval.tasks import haystack

    require(
        not any(override.startswith("model.pattern=") for override in overrides),
        "model.pattern is what this command chooses; leave it out",
    )
    also = () if data is None else ("data.column", "data.encoding")
    config = settings(model, ["model.pattern=L", *overrides], *also)  # with no local layer, a window is refused
    shape, tokenizer = config.model, tokenizer_of(config)
    require(budget < shape.layers, f"--budget {budget} leaves all {shape.layers} layers full; use a smaller one")
    require(
        shape.positions.pattern or shape.positions.local == shape.positions.full,
        f"{model} has positions `{shape.positions.local}` on local layers and `{shape.positions.full}` on full ones, "
        "so a layer cannot change sides; keep its pattern and set model.window alone",
    )
    window = shape.window if isinstance(shape.window, int) else max(shape.window)
    length = length or 3 * window + 256
    require(length <= MAX_LENGTH, f"prompts of {length} tokens are beyond the limit; lower --length or model.window")
    texts = None if data is None else documents(data, config.data.column, config.data.encoding)
    text = haystack(tokenizer, length * samples, texts)

    from farspan.eval.layers import choose, probe
    from farspan.model.load import from_config

    prompts = probe(tokenizer, text, length, window, samples, seed)
    report = choose(from_config(config), prompts, budget)
    if as_json:
        shared.print_json(report | {"window": shape.window, "sink_tokens": shape.sink_tokens, "length": length})
        return
    rows = [
        [x["pattern"], x["full"], f"{x['text_divergence']:.3f}", f"{x['answer_loss']:.3f}"] for x in report["rounds"]
    ]
    console.table(["pattern", "full", "text divergence", "answer loss"], rows)
    chosen = f"model.pattern={report['pattern']} model.window={shape.window} model.sink_tokens={shape.sink_tokens}"
    console.stdout.print(f"\n{chosen.replace(', ', ',')}", soft_wrap=True)
