"""A run's share of its machine: how it spends spare memory, and where the keys of its chunks wait."""

import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from farspan import console, launcher
from farspan.config.schema import Config
from farspan.errors import require
from farspan.model.shelf import Shelf, open_shelf
from farspan.parallel import ranks
from farspan.plan import budget, memory
from farspan.plan.hardware import Machine
from farspan.plan.memory import Budget


def this_machine(device: torch.device) -> Machine:
    """Every rank must call it. All plan for the smallest device and host, since they must choose alike."""
    host = psutil.virtual_memory().total // launcher.local_size()
    own = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host
    memories, hosts = zip(*ranks.gather([own, host]), strict=True)
    return Machine(len(memories), device.type == "cuda", min(memories), min(hosts))


def check(config: Config, machine: Machine) -> None:
    """Refuse keys that the host or the disk has no room for."""
    place = config.parallel.offload_keys
    least = budget.least(config)
    if place == "host":
        needed = memory.host(config, machine, least)
        require(
            needed <= machine.host_memory,
            f"parallel.offload_keys=host needs {console.size(needed)} of host memory for each rank, which has "
            f"{console.size(machine.host_memory)}; name a folder on a local disk instead, or use more nodes",
        )
    elif place:
        needed, free = memory.disk(config, machine, least) * launcher.local_size(), _free_bytes(place)
        require(
            needed <= free,
            f"parallel.offload_keys={place} needs {console.size(needed)} of disk, and has {console.size(free)} free; "
            "make room, or name another folder",
        )


def claim(config: Config, device: torch.device) -> tuple[Budget, Shelf]:
    """Every rank must call it."""
    machine, place = this_machine(device), config.parallel.offload_keys
    spent = budget.spend(config, machine)
    with ranks.together():
        check(config, machine)
        on_disk = memory.disk(config, machine, spent) * launcher.local_size()
        if place and on_disk and on_disk > budget.SPENDABLE * _free_bytes(place):
            spent = replace(spent, keep_outputs=False)  # no other rank needs to know
    with ranks.together():  # apart from the above, so that no rank takes room while another still measures it
        return spent, open_shelf(place, device, reserve=memory.disk(config, machine, spent))


def _free_bytes(place: str) -> int:
    folder = Path(place).expanduser().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free
