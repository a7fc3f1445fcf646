"""The ranks of this job, and which of them share a row."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from farspan import process
from farspan.device import default_device
from farspan.errors import UserError
from farspan.parallel.shares import check_sp

T = TypeVar("T")
PATIENCE = timedelta(hours=1)  # a rank may wait this long while another compiles, saves or loads


def world_size() -> int:
    """Known before the ranks have met."""
    return int(os.environ.get("WORLD_SIZE", 1))


def connect() -> torch.device:
    """Join the launcher's ranks, or be the only one, which opens no rendezvous port."""
    device = default_device()
    if dist.is_initialized():
        return device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        _tune_cpu()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if world_size() > 1:
        dist.init_process_group(backend, timeout=PATIENCE)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_disconnect)
    return device


def _disconnect() -> None:
    # A group's threads end with its last reference. One that frees a tensor while Python shuts down aborts the rank.
    _host_group.cache_clear()
    layout.cache_clear()
    dist.destroy_process_group()


def _tune_cpu() -> None:
    if "OMP_NUM_THREADS" not in os.environ:  # ranks that each took all cores would spin against one another
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", 1))))
    process.keep_freed_memory()


@cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. It goes from host to host, so it does not wait for the GPU."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _host_group())
    return values


def reduce(values: Sequence[float], largest: bool = False) -> list[float]:
    """The sum, or the largest, of each number over the ranks."""
    numbers = torch.tensor(values, dtype=torch.float64)
    if dist.get_world_size() > 1:
        dist.all_reduce(numbers, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, _host_group())
    return numbers.tolist()


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on any rank, it fails on all, and none is left waiting for the others."""
    failure = None
    try:
        yield
    except (UserError, OSError) as error:
        failure = error
    for first in filter(None, gather(failure)):
        raise first


@dataclass(frozen=True)
class Layout:
    """dp groups of sp neighbouring ranks. A group shares each of its rows."""

    dp: int = 1
    sp: int = 1
    rank: int = 0
    group: Any = None  # this rank's sp group

    @property
    def world(self) -> int:
        return self.dp * self.sp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.sp

    @property
    def sp_rank(self) -> int:
        return self.rank % self.sp


@cache
def layout(sp: int) -> Layout:
    """Every rank must call it."""
    world = dist.get_world_size()
    check_sp(sp, world)
    group = dist.new_subgroups(sp, timeout=PATIENCE)[0] if sp > 1 else None
    return Layout(world // sp, sp, dist.get_rank(), group)
