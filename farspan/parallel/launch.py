"""Starting ranks on this machine, for a command that was not started by a launcher."""

import logging
import os
import socket
import sys

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

from farspan.device import require_cards
from farspan.parallel.network import LOOPBACK


def launch(ranks: int, arguments: list[str]) -> int:
    """Run `farspan ARGUMENTS` on so many ranks, and give its exit code.

    This is the part of torchrun that starts and ends processes. The whole of it would listen on every interface.
    """
    require_cards(ranks)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True  # a rank says why it failed
    processes = start_processes(
        name="farspan",
        entrypoint=sys.executable,
        args=dict.fromkeys(range(ranks), ("-m", "farspan", *arguments)),
        envs={rank: job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    try:
        result = processes.wait(period=0.1)
        return 1 if result is None or result.is_failed() else 0
    except SignalException as stop:
        return 128 + stop.sigval
    finally:
        processes.close()
