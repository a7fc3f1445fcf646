"""`farspan export`."""

from pathlib import Path

import click

from farspan import console
from farspan.cli import shared


@click.command()
@click.argument("model")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@shared.overrides_argument
@shared.json_option
def export(model: str, folder: Path, overrides: tuple[str, ...], as_json: bool) -> None:
    """Write MODEL into the new folder DIR, as a stock transformers class."""
    from farspan.cli.models import settings, tokenizer_of
    from farspan.config.export import check_exportable, check_target
    from farspan.config.pretrained import locate
    from farspan.errors import require

    require("=" not in folder.name or not folder.name.startswith("model."), f"name DIR before the override {folder}")
    folder = folder.expanduser()
    check_target(folder)
    config, tokenizer = settings(model, overrides), None
    check_exportable(config.model)
    if config.data.tokenizer or (locate(model, weights=False) / "tokenizer.json").exists():
        tokenizer = tokenizer_of(config)
    else:
        console.warn(f"{model} has no tokenizer.json, so the export has none; set data.tokenizer to add one")

    from farspan.export import export

    report = export(config, folder, tokenizer)
    if as_json:
        shared.print_json(report)
        return
    check = report["check"]
    facts = {
        "folder": folder,
        "class": report["class"],
        "weights": f"{console.size(report['bytes'])}, {report['dtype']}",
    }
    facts["against transformers"] = f"relative error {check['error']:.1e} through {check['layers']} layers"
    console.table(["", ""], facts.items())
