"""Pictures of reports. Each function takes reports by model name, so that models stand side by side."""

import io
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from farspan import console, store
from farspan.eval.results import Reports

# Names are shown as they are: a path may hold dollar signs.
_plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(console.plain(name), width, break_on_hyphens=False)


def _save(figure: Figure, file: Path) -> Path:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    store.replace_file(file, picture.getvalue())
    return file


@_plain_text
def loss_by_position(reports: Reports, file: Path) -> Path:
    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for number, (name, report) in enumerate(reports.items()):
        width = 0.4 + len(reports) - number  # an earlier curve shows from behind a later one that equals it
        curves = [(name, report, "-")]
        if short := report.get("truncated"):
            curves.append((f"the same, with at most {short['context']:,} tokens of context", short, "--"))
        for label, curve, style in curves:
            ends = [bucket["end"] for bucket in curve["by_position"]]
            losses = [bucket["loss"] for bucket in curve["by_position"]]
            lines += axes.plot(ends, losses, style, color=f"C{number}", marker="o", linewidth=width, ms=2 + width)
            labels.append(_wrapped(label, 100))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="position (tokens), up to", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    figure.legend(lines, labels, loc="outside upper left", frameon=False)
    return _save(figure, file)


@_plain_text
def heat_map(reports: Reports, file: Path) -> Path:
    """Accuracy by length and depth: a row of maps for each task, and a column for each model."""
    cells = next(iter(reports.values()))["cells"]
    tasks, lengths, depths = _distinct(cells, "task"), _distinct(cells, "length"), _distinct(cells, "depth")
    width = max(3.4, 0.9 + 0.65 * len(lengths))  # of one map, in inches
    height = 1 + 0.3 * len(depths)
    figure = Figure((0.9 + width * len(reports), 0.6 + height * len(tasks)), layout="constrained")
    grid = figure.subplots(len(tasks), len(reports), squeeze=False)
    for column, (name, report) in zip(grid.T, reports.items(), strict=True):
        accuracies = np.array([cell["accuracy"] for cell in report["cells"]])
        accuracies = accuracies.reshape(len(tasks), len(lengths), len(depths))
        for axes, task, values in zip(column, tasks, accuracies, strict=True):
            image = _one_map(axes, values, lengths, depths)
            axes.set(xlabel="length (tokens)", ylabel=f"{task}: depth")
        column[0].set_title(_wrapped(name, int(width * 11)), fontsize=9)
    figure.colorbar(image, ax=grid, label=f"accuracy, {cells[0]['samples']} per cell", aspect=20 * len(tasks))
    return _save(figure, file)


def _distinct(cells: list[dict[str, Any]], key: str) -> list[Any]:
    return list(dict.fromkeys(cell[key] for cell in cells))


def _one_map(axes: Axes, accuracies: np.ndarray, lengths: list[int], depths: list[float]) -> AxesImage:
    image = axes.imshow(accuracies.T, vmin=0, vmax=1, aspect="auto")
    for (x, y), accuracy in np.ndenumerate(accuracies):
        axes.text(x, y, f"{accuracy:.0%}", ha="center", va="center", color="white" if accuracy < 0.6 else "black")
    axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
    return image
