"""`farspan export`."""

import re
from pathlib import Path

import click

from farspan import console
from farspan.cli import shared
from farspan.errors import require


@click.command()
@click.argument("model")
@click.argument("target", metavar="DIR", type=click.Path())
@shared.overrides_argument
@click.option("--adapter", is_flag=True, help="Write a LoRA run's adapters for PEFT, in place of the merged model.")
@shared.json_option
def export(model: str, target: str, overrides: tuple[str, ...], adapter: bool, as_json: bool) -> None:
    """Write MODEL into the new folder DIR, as a stock transformers class."""
    from farspan.cli.models import settings, tokenizer_of
    from farspan.data.tokenizer import Tokenizer
    from farspan.hf.choose import choose

    require(
        not re.match(r"\w+(\.\w+)+=", target),
        f"name DIR before the override {target}; for a folder of that name, write ./{target}",
    )
    config = settings(model, overrides)
    named, chosen = config.model.family, choose(config.model).model_type
    require(
        chosen == named or f"model.family={named}" not in overrides,
        f"a {named} model cannot compute this one; leave model.family out, and it exports as {chosen}",
    )
    tokenizer = None
    if config.data.tokenizer or Tokenizer.exists(model):
        tokenizer = tokenizer_of(config)
    else:
        console.warn(f"{model} has no tokenizer.json, so the export has none; set data.tokenizer to add one")

    from farspan.hf.adapter import export_adapter
    from farspan.hf.export import export

    write = export_adapter if adapter else export
    report = write(config, Path(target).expanduser(), tokenizer)
    for warning in report["warnings"]:
        console.warn(warning)
    if as_json:
        shared.print_json(report)
        return
    if adapter:
        facts = {"folder": report["folder"], "base": report["base"], "size": console.size(report["bytes"])}
        console.table(["", ""], facts.items())
        return
    check = report["check"]
    facts = {
        "folder": report["folder"],
        "class": report["class"],
        "weights": f"{console.size(report['bytes'])}, {report['dtype']}",
        "context": f"{report['context_length']:,} tokens",
        "against transformers": f"relative error {check['error']:.1e} through {check['layers']} layers",
    }
    console.table(["", ""], facts.items())
