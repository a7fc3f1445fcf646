"""`farspan export`."""

from pathlib import Path

import click

from farspan import console
from farspan.cli import shared


@click.command()
@click.argument("model")
@shared.folder_argument
@shared.overrides_argument
@click.option("--adapter", is_flag=True, help="Write a LoRA run's adapters for PEFT, in place of the merged model.")
@shared.json_option
def export(model: str, folder: Path, overrides: tuple[str, ...], adapter: bool, as_json: bool) -> None:
    """Write MODEL into the new folder DIR, as a stock transformers class."""
    from farspan.cli.models import settings
    from farspan.data.tokenizer import Tokenizer
    from farspan.data.vocabulary import tokenizer_of
    from farspan.hf.choose import choose, named

    config = settings(model, overrides)
    choose(config.model)  # refuses a model that no class holds, without waiting for torch
    # An import sets model.family too, but only one that is typed here outweighs what the servers make of the class.
    typed = f"model.family={config.model.family}" in overrides
    family = named(str(config.model.family), config.model) if typed else None
    tokenizer = None
    if config.data.tokenizer or Tokenizer.exists(model):
        tokenizer = tokenizer_of(config)
    else:
        console.warn(f"{model} has no tokenizer.json, so the export has none; set data.tokenizer to add one")

    from farspan.hf.adapter import export_adapter
    from farspan.hf.export import export

    report = export_adapter(config, folder, tokenizer) if adapter else export(config, folder, tokenizer, family=family)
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
