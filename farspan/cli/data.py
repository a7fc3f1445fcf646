"""`farspan prepare`."""

from typing import Any

import click

from farspan import console
from farspan.cli import rows, shared

COUNTS = {"documents": "\ndocuments", "tokens": "\ntokens", "median_length": "median\nlength", "longest": "\nlongest"}
LEFT_OUT = {
    "empty": "empty documents",
    "short": "documents under min_length",
    "binary": "binary files",
    "ignored": "ignored files",
    "unfit": "unfit conversations",
    "too_long": "conversations longer than a row",
}


@click.command()
@shared.config_argument
@shared.overrides_argument
@click.option("--show", type=click.IntRange(1), metavar="N", help="Print the first N rows, with their targets marked.")
@shared.json_option
def prepare(config: str, overrides: tuple[str, ...], show: int | None, as_json: bool) -> None:
    """Tokenize and pack the data of CONFIG."""
    from farspan.config.load import load_stages
    from farspan.data.prepare import prepare_stages
    from farspan.data.report import report

    stages = load_stages(config, overrides)
    reports = []
    for corpus, stage in zip(prepare_stages(stages), stages, strict=True):
        shown = {"shown": rows.first_rows(corpus, stage, show)} if show else {}
        reports.append(report(corpus, stage) | shown)
    if as_json:
        shared.print_json(reports[0] | ({"stages": reports} if len(reports) > 1 else {}))
        return
    for number, each in enumerate(reports, 1):
        _show(each, f"Stage {number}" if len(reports) > 1 else None)
        rows.show(each.get("shown", []))


def _show(report: dict[str, Any], title: str | None) -> None:
    def share(tokens: int) -> str:
        return f"{tokens:,} ({tokens / report['tokens']:.1%})"

    if not report["tokens"]:
        console.table(["", ""], [["synthetic data only", "nothing to prepare"]], title)
        return
    facts = {
        "documents": f"{report['documents']:,}",
        "empty documents skipped": f"{report['skipped']:,}",
        "tokens": f"{report['tokens']:,}",
        "targets, in the training rows": share(report["targets"]),
        "vocabulary": f"{report['vocabulary']:,}",
        f"training rows of {report['length']:,}": f"{report['rows']:,}",
        "validation rows": f"{report['validation_rows']:,}",
        "padding": f"{report['padding']:.2%}",
        f"tokens beyond the window of {report['window']:,}": share(report["beyond_window"]),
        "  once long documents are split": share(report["beyond_window_in_rows"]),
        "digest": report["digest"],
    }
    console.table(["", ""], facts.items(), title)
    _show_sources(report["sources"])
    bars = ([f"{bar['up_to']:,}", f"{bar['documents']:,}", share(bar["tokens"])] for bar in report["histogram"])
    console.table(["\nlength up to", "\ndocuments", "\ntokens"], bars)


def _show_sources(sources: list[dict[str, Any]]) -> None:
    lines = []
    for source in sources:
        counts = [f"{source[key]:,}" if key in source else "" for key in COUNTS]
        passes = f"{source['passes']:,.2f}" if "passes" in source else ""
        lines.append([source["name"], *counts, f"{source['share']:.1%}", passes])
    console.table(["\nsource", *COUNTS.values(), "share\nof rows", "\npasses"], lines)
    for source in sources:
        notes = [f"{count:,} {LEFT_OUT[kind]}" for kind, count in source.get("left_out", {}).items() if count]
        if notes:
            console.show(f"{source['name']}: left out {', '.join(notes)}")
        if source.get("commit"):
            console.show(f"{source['name']}: commit {source['commit']}")
