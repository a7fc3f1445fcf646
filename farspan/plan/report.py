"""All that `farspan plan` says of one stage."""

from dataclasses import replace
from typing import Any

from farspan import console
from farspan.config.schema import Config
from farspan.parallel.shares import check_sp
from farspan.plan import compute, memory


def vocabulary(config: Config) -> int:
    """The size that training will give the embedding, without reading the data."""
    if config.model.vocab_size:
        return config.model.vocab_size
    if config.data.tokenizer:
        from farspan.data.tokenizer import Tokenizer

        return Tokenizer.load(config.data.tokenizer).size
    sources = config.data.sources
    return 257 if sources and all(source.synthetic for source in sources) else config.data.vocab_size


def plan(config: Config, vocab_size: int, world: int, gpu: bool, device_memory: int | None) -> dict[str, Any]:
    model, length = replace(config.model, vocab_size=vocab_size), config.data.length
    config, all_full, size = replace(config, model=model), replace(model, pattern="F"), memory.value_bytes(config, gpu)
    check_sp(config.parallel.sp, world)
    dp, count, parts = world // config.parallel.sp, compute.parameters(model), memory.peak(config, world, gpu)
    rows = -(-config.train.rows // dp)
    report = {
        "layers": compute.letters(model),
        "windows": [layer.window for layer in model.schedule],
        "parameters": count,
        "length": length,
        "receptive_field": min(model.receptive_field or length, length),
        "flops_per_token": compute.training_flops(model, (0, length)) / length,
        "flops_per_token_all_full": compute.training_flops(all_full, (0, length)) / length,
        "device": "gpu" if gpu else "cpu",
        "devices": world,
        "peak_memory_bytes": sum(parts.values()),
        "memory": parts,
        "kv_cache_bytes": compute.cache_values(model, length) * size,
        "kv_cache_bytes_all_full": compute.cache_values(all_full, length) * size,
        "sp_bytes_sent": rows * compute.sp_values_sent(config) * size,
        "zero_bytes_sent": compute.zero_bytes_sent(config, world, rows, size),
        "warnings": compute.warnings(config, dp),
    }
    if device_memory:
        best = next(memory.proposals(config, world, device_memory, gpu), None)
        report["fits"] = report["peak_memory_bytes"] <= memory.USABLE * device_memory  # type: ignore[operator]
        report["proposal"] = best and {
            "parallel.sp": best.parallel.sp,
            "parallel.zero": best.parallel.zero,
            "parallel.offload": best.parallel.offload,
            "train.recompute": best.train.recompute,
            "train.chunk": best.train.chunk,
        }
        report["proposal_peak_memory_bytes"] = best and sum(memory.peak(best, world, gpu).values())
    return report


def show(report: dict[str, Any], title: str | None) -> None:
    size, windows = console.size, ", ".join(f"{w:,}" for w in dict.fromkeys(filter(None, report["windows"])))
    rows = [
        ("layers", report["layers"], ""),
        ("window", windows or "none", ""),
        ("parameters", f"{report['parameters']:,}", ""),
        ("receptive field", f"{report['receptive_field']:,}", f"{report['length']:,}"),
        ("training MFLOPs per token", *(f"{report[f'flops_per_token{x}'] / 1e6:,.1f}" for x in ("", "_all_full"))),
        ("KV cache at serving", size(report["kv_cache_bytes"]), size(report["kv_cache_bytes_all_full"])),
        ("sent per step by attention", size(report["sp_bytes_sent"]), ""),
        ("sent per step by ZeRO", size(report["zero_bytes_sent"]), ""),
        (f"peak memory, {report['device'].upper()} 1 of {report['devices']}", size(report["peak_memory_bytes"]), ""),
        *((f"  {name}", size(part), "") for name, part in report["memory"].items() if part),
    ]
    console.table([f"rows of {report['length']:,} tokens", "this model", "all layers full"], rows, title)
    for warning in report["warnings"]:
        console.warn(warning)
    if report.get("proposal"):
        settings = " ".join(f"{key}={'null' if x is None else str(x).lower()}" for key, x in report["proposal"].items())
        verdict = "fits" if report["fits"] else "does not fit"
        proposed = f"The cheapest layout that fits, in {size(report['proposal_peak_memory_bytes'])}:"
        console.stdout.print(f"As it is, it {verdict}. {proposed}\n  {settings}", soft_wrap=True)
    elif "proposal" in report:
        console.stdout.print("Nothing fits. Use more devices, fewer full layers or a shorter data.length.")
