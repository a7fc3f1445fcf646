"""What a run does with the memory that it has to spare. None of it changes a gradient beyond rounding."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from farspan.config.schema import Config
from farspan.plan import memory
from farspan.plan.hardware import Machine
from farspan.plan.memory import Budget

SPENDABLE = 0.8  # of a device or the host; these savings are optional, so they leave more room for error than a layout
CPU_PASS = 4096  # tokens on one rank
GPU_PASS = 32768  # under this many, launching the kernels and ZeRO's traffic are a large share of a pass


def least(config: Config) -> Budget:
    """The one that takes the least memory."""
    return Budget(pass_rows=config.train.micro_rows or _rows_in(CPU_PASS, config))


def spend(config: Config, machine: Machine) -> Budget:
    """First on not running attention twice, and then on larger passes."""

    def fits(budget: Budget) -> bool:
        on_device = sum(memory.peak(config, machine, budget).values())
        on_host = memory.host(config, machine, budget)
        return on_device <= SPENDABLE * machine.memory and on_host <= SPENDABLE * machine.host_memory

    budget, layers = least(config), config.model.schedule
    if config.train.chunk and memory.repeated_full_layers(config):
        budget = _best([replace(budget, keep_outputs=True)], fits) or budget
    if config.train.recompute:
        dearest_first = sorted(range(len(layers)), key=lambda index: -(layers[index].window or config.data.length))
        counts = range(len(layers), 0, -1)
        budget = _best((replace(budget, keep_attention=frozenset(dearest_first[:n])) for n in counts), fits) or budget
    if machine.gpu and not config.train.micro_rows and not config.train.chunk:
        sizes = (GPU_PASS, GPU_PASS // 2, GPU_PASS // 4)
        budget = _best((replace(budget, pass_rows=_rows_in(tokens, config)) for tokens in sizes), fits) or budget
    return budget


def _rows_in(tokens: int, config: Config) -> int:
    return max(1, tokens * config.parallel.sp // config.data.length)


def _best(best_first: Iterable[Budget], fits: Callable[[Budget], bool]) -> Budget | None:
    return next(filter(fits, best_first), None)
