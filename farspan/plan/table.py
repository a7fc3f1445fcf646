"""A plan on the terminal."""

from typing import Any

from farspan import console
from farspan.console import size


def duration(seconds: float) -> str:
    """
    >>> duration(0.25), duration(200), duration(3 * 86400)
    ('0.25 s', '3.3 min', '3 days')
    """
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length, 1):,g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.001 else "under 1 ms"


def show(report: dict[str, Any], title: str | None) -> None:
    rows = [*_model_rows(report), *_memory_rows(report), *_time_rows(report)]
    console.table([f"rows of {report['length']:,} tokens", "this model", "all layers full"], rows, title)
    for warning in report["warnings"]:
        console.warn(warning)
    if "proposal" in report:
        console.show(_verdict(report))


def _model_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    windows = dict.fromkeys(f"{window:,}" for window in report["windows"] if window)
    flops = report["flops_per_token"], report["flops_per_token_all_full"]
    rows: list[tuple[str, ...]] = [
        ("layers", report["layers"]),
        ("window", ", ".join(windows) or "none"),
        ("parameters", f"{report['parameters']:,}"),
    ]
    if report["trained_parameters"] != report["parameters"]:
        rows.append(("  trained, in adapters", f"{report['trained_parameters']:,}"))
    return [
        *rows,
        ("receptive field", f"{report['receptive_field']:,}", f"{report['length']:,}"),
        ("training MFLOPs per token", *(f"{count / 1e6:,.1f}" for count in flops)),
        ("KV cache at serving", size(report["kv_cache_bytes"]), size(report["kv_cache_bytes_all_full"])),
    ]


def _memory_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("sent per step by attention", size(report["sp_bytes_sent"])),
        ("sent per step by ZeRO", size(report["zero_bytes_sent"])),
        (f"peak memory, {report['device'].upper()} 1 of {report['devices']}", size(report["peak_memory_bytes"])),
        *((f"  {name}", size(part)) for name, part in report["memory"].items() if part),
        ("host memory of a node", size(report["host_memory_bytes"])),
    ]
    if report["disk_bytes"]:
        rows.append(("keys on a node's disk", size(report["disk_bytes"])))
    return [*rows, ("a checkpoint", size(report["checkpoint_bytes"]))]


def _time_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    rate = f"{report['flops_per_second'] / 1e12:,.0f} TFLOP/s"
    source = f"assumed for one {(report['card'] or '').upper()}"
    if not report["card"]:
        rate, source = f"{report['flops_per_second'] / 1e9:,.0f} GFLOP/s", "from a timing of this CPU"
    rows: list[tuple[str, ...]] = [("a step", duration(report["step_seconds"])), (f"  rate, {source}", rate)]
    if report["tokens"]:
        rows.append((f"all {report['tokens']:,} tokens", duration(report["run_seconds"])))
        rows.append((f"  {report['device'].upper()} hours", f"{report['device_hours']:,.1f}"))
    return rows


def _verdict(report: dict[str, Any]) -> str:
    if report["proposal"]:
        verdict = "fits" if report["fits"] else "does not fit"
        return f"As it is, it {verdict}. The fastest layout that fits {_layout(report, 'proposal')}"
    fix = "Use a smaller model, fewer full layers or a shorter data.length."
    if report["fewest_devices"]:
        fix = f"It fits on {report['fewest_devices']} devices."
    return f"Nothing fits. {fix} The nearest miss {_layout(report, 'nearest_miss')}"


def _layout(report: dict[str, Any], name: str) -> str:
    needs = [f"{size(report[f'{name}_peak_memory_bytes'])} on a device"]
    if report["card"]:
        needs.append(f"{size(report[f'{name}_host_memory_bytes'])} of a node's host memory")
    if report[f"{name}_disk_bytes"]:
        needs.append(f"{size(report[f'{name}_disk_bytes'])} of its disk")
    spelt = {None: "null", True: "true", False: "false"}
    settings = [
        f"{key}={spelt[value] if value is None or isinstance(value, bool) else value}"
        for key, value in report[name].items()
    ]
    return f"takes {', '.join(needs)}, and {duration(report[f'{name}_step_seconds'])} a step:\n  {' '.join(settings)}"
