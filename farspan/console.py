"""What a person sees. Logs and progress go to stderr, which leaves stdout to results. Only rank 0 speaks.

Names come from files and models that may be someone else's, so no control character is passed to the terminal.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

FIRST_RANK = os.environ.get("RANK", "0") == "0"
# Control characters but for tab and newline, overrides of the writing direction, and bytes that were not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    r"""Text in which all that a terminal would obey is spelt out.

    >>> print(plain("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Console(Console):
    def __init__(self, **options: Any) -> None:
        # No markup: paths and prompts hold brackets.
        super().__init__(markup=False, highlight=False, emoji=False, quiet=not FIRST_RANK, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(plain(text), **options)

    def on_broken_pipe(self) -> None:
        """The reader has gone, as `head` does. The work goes on, and what any library writes there is dropped."""
        broken = os.fstat(self.file.fileno())
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            for descriptor in (1, 2):
                if os.path.samestat(os.fstat(descriptor), broken):
                    os.dup2(nowhere.fileno(), descriptor)


stderr = _Console(stderr=True, soft_wrap=True)
stdout = _Console()


def say(message: str, style: str | None = None) -> None:
    try:
        stderr.print(message, style=style)
    except OSError:  # a closed terminal or a full log must not end a run
        stderr.on_broken_pipe()


def warn(message: str) -> None:
    say(f"warning: {message}", style="yellow")


def show(line: str) -> None:
    """A line of a result, which is never wrapped."""
    stdout.print(line, soft_wrap=True)


def write(text: str) -> None:
    """Text that is itself the result, as it comes. A file or a pipe gets it exactly, in UTF-8."""
    if FIRST_RANK:
        sys.stdout.flush()
        sys.stdout.buffer.write((plain(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.buffer.flush()


class _Description(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(plain(task.description), no_wrap=True)


def progress() -> Progress:
    """A bar with the time left. It draws only on a terminal."""
    columns = _Description(), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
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
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
