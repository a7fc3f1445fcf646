"""What a person sees. Logs and progress go to stderr, which leaves stdout to results. Only rank 0 speaks."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

FIRST_RANK = os.environ.get("RANK", "0") == "0"
# No markup: paths and prompts hold brackets.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not FIRST_RANK)
stdout = Console(markup=False, highlight=False, emoji=False, quiet=not FIRST_RANK)


def say(message: str) -> None:
    stderr.print(message)


def warn(message: str) -> None:
    stderr.print(f"warning: {message}", style="yellow")


def progress() -> Progress:
    """A bar with the time left. It draws only on a terminal."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    return Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    drawn = Table(title=title, title_justify="left", box=None, show_header=any(header))
    for index, name in enumerate(header):
        drawn.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*map(str, row))
    stdout.print(drawn)


def finite(result: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, which a diverged model gives.

    >>> finite({"losses": [1.5, float("nan")]})
    {'losses': [1.5, None]}
    """
    return json.loads(json.dumps(result), parse_constant=lambda _: None)


def size(count: float) -> str:
    """
    >>> size(1536), size(3 * 2**30)
    ('1.5 KiB', '3.0 GiB')
    """
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
