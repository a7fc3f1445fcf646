"""The machines that a job can be planned for."""

from dataclasses import dataclass
from typing import NamedTuple

import psutil

GIB = 2**30
NODE_DEVICES = 8
HOST_GIB_PER_CARD = 256  # as in NVIDIA's nodes of eight


class Card(NamedTuple):
    """From the maker's data sheet."""

    gib: int
    flops: float  # dense bf16, per second
    link: float  # bytes per second in one direction, to the other cards of a node


CARDS = {
    "a100": Card(80, 312e12, 300e9),
    "h100": Card(80, 989e12, 450e9),
    "h200": Card(140, 989e12, 450e9),
    "b200": Card(178, 2250e12, 900e9),
}


@dataclass(frozen=True)
class Machine:
    devices: int  # the ranks of the job
    gpu: bool
    memory: int  # bytes that each rank may use on its device
    host_memory: int  # bytes that each rank may use on its host
    card: str = "h100"

    @property
    def node_devices(self) -> int:
        return min(self.devices, NODE_DEVICES) if self.gpu else self.devices


def gpus(devices: int, card: str = "h100", gib: float | None = None, node_gib: float | None = None) -> Machine:
    host_gib = node_gib / min(devices, NODE_DEVICES) if node_gib else HOST_GIB_PER_CARD
    return Machine(devices, True, int((gib or CARDS[card].gib) * GIB), int(host_gib * GIB), card)


def cpus(devices: int, gib: float | None = None) -> Machine:
    """Ranks on this machine, which share its memory."""
    each = int(gib * GIB) if gib else psutil.virtual_memory().total // devices
    return Machine(devices, False, each, each)
