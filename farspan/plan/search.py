"""The layouts of a config, and the fastest that fits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from farspan.config.schema import Config
from farspan.plan import budget, memory, timing
from farspan.plan.hardware import Machine

USABLE = 0.9  # of a device or the host, so that a proposal survives the plan's own error
MOST_DEVICES = 4096
KEYS_FOLDER = "keys"  # stands for a folder on a local disk
ALIKE = 1.02  # of layouts whose times are this close, the plainer is proposed


def layouts(config: Config, machine: Machine) -> Iterator[Config]:
    """Plainer ones first."""
    length = config.data.length
    sps = [sp for sp in range(1, min(machine.devices, length) + 1) if machine.devices % sp == 0]
    folder = config.parallel.offload_keys if config.parallel.offload_keys not in (None, "host") else KEYS_FOLDER
    places = [None, "host", folder] if machine.gpu else [None, folder]
    offloads = [False, True] if machine.gpu else [False]
    for place, offload, sp, recompute, zero in product(places, offloads, sps, [False, True], [1, 2, 3]):
        chunks: list[int | None] = [] if place else [None]
        chunks += [sp * 2**power for power in range(17, 8, -1) if sp * 2**power < length]
        parallel = replace(config.parallel, sp=sp, zero=zero, offload=offload, offload_keys=place)
        for chunk in chunks:
            yield replace(config, train=replace(config.train, recompute=recompute, chunk=chunk), parallel=parallel)


def settings(layout: Config) -> dict[str, Any]:
    """What `layouts` varies."""
    return {
        "parallel.sp": layout.parallel.sp,
        "parallel.zero": layout.parallel.zero,
        "parallel.offload": layout.parallel.offload,
        "parallel.offload_keys": layout.parallel.offload_keys,
        "train.recompute": layout.train.recompute,
        "train.chunk": layout.train.chunk,
    }


def fullness(config: Config, machine: Machine) -> float:
    """The least share of the device or of the host, whichever is larger, that this layout can run in."""
    least = budget.least(config)
    on_device = sum(memory.peak(config, machine, least).values())
    return max(on_device / machine.memory, memory.host(config, machine, least) / machine.host_memory)


def fits(config: Config, machine: Machine) -> bool:
    return fullness(config, machine) <= USABLE


def fastest(config: Config, machine: Machine, rates: timing.Rates) -> Config | None:
    fitting = [layout for layout in layouts(config, machine) if fits(layout, machine)]
    seconds = [timing.step_seconds(layout, machine, budget.spend(layout, machine), rates) for layout in fitting]
    return next((layout for layout, own in zip(fitting, seconds, strict=True) if own <= ALIKE * min(seconds)), None)


def nearest_miss(config: Config, machine: Machine) -> Config:
    return min(layouts(config, machine), key=lambda layout: fullness(layout, machine))


def fewest_devices(config: Config, machine: Machine) -> int | None:
    """The next count that has a layout that fits. Counts go by ones within a node, and then double."""
    counts = [*range(1, 9), *(2**power for power in range(4, MOST_DEVICES.bit_length()))]
    for devices in counts:
        larger = replace(machine, devices=devices)
        if devices > machine.devices and any(fits(layout, larger) for layout in layouts(config, larger)):
            return devices
    return None
