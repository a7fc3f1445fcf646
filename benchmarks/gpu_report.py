"""What launch/gpu_check.sh shows: each part's figures, and how they stand against the project's targets."""

from collections.abc import Iterator
from typing import Any

from farspan import console

Row = dict[str, Any]
LENGTH = 32768  # at which the kernels' targets are set


def _rows(parts: dict[str, Row], *names: str) -> list[Row]:
    return [row for name in names for row in parts.get(name, {}).get("rows", [])]


def targets(parts: dict[str, Row]) -> list[Row]:
    """A target that was not measured has no figure, and is not met."""
    found = []
    for name, figure, bound, at_least in _figures(parts):
        met = figure is not None and (figure >= bound if at_least else figure <= bound)
        goal = f"{'at least' if at_least else 'at most'} {bound}"
        found.append({"target": name, "goal": goal, "figure": figure, "met": met})
    return found


def _figures(parts: dict[str, Row]) -> Iterator[tuple[str, float | None, float, bool]]:
    """Each target's name, figure and bound, and whether the bound is a least value."""
    passed = {row["case"]: row for row in _rows(parts, "train") if "failed" not in row}
    yield "of train, resume and export, those that work", len(passed) if "train" in parts else None, 3, True

    run = passed.get("train")
    yield "MFU on real text", run and run["mfu"], 0.5, True
    plan_error = run and abs(run["planned_memory_bytes"] / run["peak_memory_bytes"] - 1)
    yield "plan's error in peak memory", plan_error, 0.1, False

    ours = next((row for row in _rows(parts, "step") if row["case"] == "farspan" and "mfu" in row), None)
    yield "MFU on one document", ours and ours["mfu"], 0.5, True
    theirs = [row["tokens_per_second"] for row in _rows(parts, "transformers") if "tokens_per_second" in row]
    lead = None
    if ours and theirs and parts["transformers"]["status"] != "partial":  # else its best setting may not have run
        lead = ours["tokens_per_second"] / max(theirs)
    yield "speed over transformers' best setting", lead, 2, True

    over_sdpa = _speed_up(parts, None, "SDPA cuDNN")
    yield "a full layer's time over cuDNN's SDPA", over_sdpa and 1 / over_sdpa, 1.05, False
    yield "window 128, speed over FlashAttention-2", _speed_up(parts, 128, "flash-torch"), 2, True
    yield "window 1,024, speed over FlashAttention-2", _speed_up(parts, 1024, "flash-torch"), 1.5, True


def _speed_up(parts: dict[str, Row], window: int | None, rival: str) -> float | None:
    """Of the kernel that `auto` takes, on one document."""
    rows = [row for row in _rows(parts, "attention") if row["window"] == window and "failed" not in row]
    chosen = next((row["auto"] for row in rows if "auto" in row), None)
    times = {row["kernel"]: row["ms"] for row in rows if (row.get("length"), row.get("documents")) == (LENGTH, "one")}
    return times[rival] / times[chosen] if rival in times and chosen in times else None


def show(parts: dict[str, Row]) -> None:
    _show_attention([row for row in _rows(parts, "attention", "peers") if "kernel" in row])
    for name, part in parts.items():
        if cases := [_case(row) for row in part["rows"] if "case" in row]:
            console.table(["", "tokens/s", "MFU", "memory", "planned", "outcome"], cases, name)
    console.table(["part", "status", "seconds"], ([name, x["status"], x["seconds"]] for name, x in parts.items()))


def show_targets(found: list[Row]) -> None:
    lines = []
    for row in found:
        if row["figure"] is None:
            lines.append([row["target"], row["goal"], "", "not measured"])
        else:
            lines.append([row["target"], row["goal"], f"{row['figure']:.3g}", "met" if row["met"] else "missed"])
    console.table(["target", "goal", "figure", ""], lines, "targets for the 1b recipe on an H100 or H200")


def _show_attention(rows: list[Row]) -> None:
    cases: dict[tuple, dict[str, str]] = {}
    for row in rows:
        case = cases.setdefault((row["window"] or "full", row["length"], row["documents"]), {})
        case[row["kernel"]] = "failed" if "failed" in row else f"{row['ms']:.2f}"
    kernels = list(dict.fromkeys(row["kernel"] for row in rows))
    if cases:
        lines = ([*case, *(times.get(kernel, "") for kernel in kernels)] for case, times in cases.items())
        console.table(["window", "tokens", "documents", *kernels], lines, "attention, forward and backward, ms")


def _case(row: Row) -> list[str]:
    columns = {
        "tokens_per_second": "{:,.0f}".format,
        "mfu": "{:.0%}".format,
        "peak_memory_bytes": console.size,
        "planned_memory_bytes": console.size,
    }
    outcome = next((word for word in ("failed", "out_of_memory", "skipped") if word in row), "ok")
    if "ms_per_token" in row:
        outcome = f"{row['ms_per_token']:.1f} ms a token"
    figures = [shown(row[key]) if key in row else "" for key, shown in columns.items()]
    return [row["case"], *figures, outcome.replace("_", " ")]
