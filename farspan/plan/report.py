"""All that `farspan plan` says of one stage."""

from dataclasses import replace
from typing import Any

from farspan.config.schema import Config
from farspan.hf.choose import describe
from farspan.parallel.shares import check_sp
from farspan.plan import budget, compute, memory, search, timing
from farspan.plan.hardware import Machine
from farspan.plan.warnings import warnings


def vocabulary(config: Config) -> int:
    """The size that training will give the embedding, without reading the data."""
    if config.model.vocab_size:
        return config.model.vocab_size
    if config.data.tokenizer:
        from farspan.data.tokenizer import Tokenizer

        return Tokenizer.load(config.data.tokenizer).size
    sources = config.data.sources
    return 257 if sources and all(source.synthetic for source in sources) else config.data.vocab_size


def plan(config: Config, vocab_size: int, machine: Machine, propose: bool = False) -> dict[str, Any]:
    config = replace(config, model=replace(config.model, vocab_size=vocab_size))
    check_sp(config.parallel.sp, machine.devices)
    rates = timing.card_rates(machine) if machine.gpu else timing.cpu_rates(config, machine)
    report = _model(config, machine) | _costs(config, machine, rates)
    report["warnings"] = warnings(config, machine.devices // config.parallel.sp)
    if not propose:
        return report

    report["fits"] = search.fits(config, machine)
    report["proposal"] = None
    best = search.fastest(config, machine, rates)
    layout = best or search.nearest_miss(config, machine)
    name = "proposal" if best else "nearest_miss"
    costs = _costs(layout, machine, rates)
    report[name] = search.settings(layout)
    for key in ("peak_memory_bytes", "host_memory_bytes", "disk_bytes", "step_seconds"):
        report[f"{name}_{key}"] = costs[key]
    if not best:
        report["proposal_peak_memory_bytes"] = None
        report["fewest_devices"] = search.fewest_devices(config, machine)
    return report


def _model(config: Config, machine: Machine) -> dict[str, Any]:
    """What does not depend on the layout."""
    model, length = config.model, config.data.length
    all_full = replace(model, pattern="F")
    frozen = config.train.lora.rank > 0
    size = memory.value_bytes(config, machine.gpu)
    return {
        "layers": compute.letters(model),
        "windows": [layer.window for layer in model.schedule],
        "parameters": compute.parameters(model),
        "trained_parameters": compute.trained_parameters(config),
        "length": length,
        "receptive_field": min(model.receptive_field or length, length),
        "flops_per_token": compute.training_flops(model, (0, length), frozen) / length,
        "flops_per_token_all_full": compute.training_flops(all_full, (0, length), frozen) / length,
        "kv_cache_bytes": compute.cache_values(model, length) * size,
        "kv_cache_bytes_all_full": compute.cache_values(all_full, length) * size,
        "checkpoint_bytes": compute.checkpoint_bytes(config),
        "export": describe(model)[0],
    }


def _costs(config: Config, machine: Machine, rates: timing.Rates) -> dict[str, Any]:
    spent = budget.spend(config, machine)
    parts = memory.peak(config, machine, spent)
    rows, size = memory.step_rows(config, machine.devices), memory.value_bytes(config, machine.gpu)
    seconds = timing.step_seconds(config, machine, spent, rates)
    row_flops = compute.training_flops(config.model, (0, config.data.length), config.train.lora.rank > 0)
    steps = None if config.train.epochs else config.train.steps  # epochs become steps once the data is prepared
    return {
        "device": "gpu" if machine.gpu else "cpu",
        "card": machine.card if machine.gpu else None,
        "devices": machine.devices,
        "peak_memory_bytes": sum(parts.values()),
        "memory": parts,
        "host_memory_bytes": memory.host(config, machine, spent) * machine.node_devices,
        "disk_bytes": memory.disk(config, machine, spent) * machine.node_devices,
        "sp_bytes_sent": rows * compute.sp_values_sent(config, spent.keep_attention) * size,
        "zero_bytes_sent": compute.zero_bytes_sent(config, machine.devices, -(-rows // spent.pass_rows), size),
        "step_seconds": seconds,
        "flops_per_second": config.train.rows * row_flops / seconds / machine.devices,
        "tokens": steps and steps * config.train.rows * config.data.length,
        "run_seconds": steps and steps * seconds,
        "device_hours": steps and steps * seconds * machine.devices / 3600,
    }
