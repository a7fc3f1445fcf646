"""What the launcher says of this process, and how a rank leaves its job. Imports no torch."""

import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from farspan import console
from farspan.errors import require

CARDS = "CUDA_VISIBLE_DEVICES"
_last_word = threading.Lock()


def world_size() -> int:
    """The ranks of the job. It is known before they have met."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def local_size() -> int:
    """The ranks on this node, as DeepSpeed or torchrun gives them."""
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE", "1"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def deepspeed_processes() -> list[psutil.Process]:
    """DeepSpeed's launcher on this node, and the command that started it. Empty if DeepSpeed did not start us."""
    with suppress(psutil.Error):
        parents = psutil.Process().parents()[:2]
        if parents and "deepspeed.launcher.launch" in parents[0].cmdline()[:4]:
            return parents
    return []


def cards(value: str) -> list[str]:
    """The GPUs that a value of CUDA_VISIBLE_DEVICES names.

    >>> cards("4, 5"), cards(""), cards("-1")
    (['4', '5'], [], [])
    """
    names = [name.strip() for name in value.split(",")]
    return [name for name in names if name not in ("", "-1")]


def within(given: list[str], taken: list[str]) -> list[str]:
    """The GPUs to use when the user gave `given` and DeepSpeed took `taken`.

    `--num_gpus N` takes cards 0 to N-1 whatever was given, so it stands for the first N of those given.

    >>> within(given=["4", "5", "6"], taken=["0", "1"])
    ['4', '5']
    >>> within(given=["4", "5", "6"], taken=["6"])
    ['6']
    """
    if not given:
        return []  # the user hid the GPUs, so these are CPU ranks
    if set(taken) <= set(given):
        return taken
    counted = taken == [str(index) for index in range(len(taken))]
    require(
        counted and len(taken) <= len(given),
        f"the launcher takes GPUs {','.join(taken)}, but {CARDS} gives only {','.join(given)}; "
        f"use --num_gpus {len(given)}, or change {CARDS}",
    )
    return given[: len(taken)]


def keep_to_given_cards() -> None:
    """Undo DeepSpeed's overwriting of CUDA_VISIBLE_DEVICES. CUDA reads it once, so this must come before any use."""
    for process in deepspeed_processes():
        with suppress(psutil.Error):
            given = process.environ().get(CARDS)  # as that process was started
            if given is not None:
                os.environ[CARDS] = ",".join(within(cards(given), cards(os.environ.get(CARDS, ""))))
                return


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def follow() -> None:
    """Turn the end of DeepSpeed's command or launcher into a SIGTERM. Its ranks would run for ever without them."""
    processes = deepspeed_processes()

    def watch() -> None:
        while all(map(alive, processes)):
            time.sleep(0.5)
        # After Ctrl-C the node's launcher kills its ranks in 30 s, which a long step and a large save outlast.
        # The command that waited for it is gone, and the ranks watch one another, so nothing needs it any more.
        with suppress(psutil.NoSuchProcess):
            processes[0].kill()
        os.kill(os.getpid(), signal.SIGTERM)

    if processes:
        threading.Thread(target=watch, daemon=True).start()


def lost_contact(error: BaseException | None) -> bool:
    """Whether this is how gloo, NCCL or their store reports that another rank went away. They have no class for it."""
    signs = "Connection (closed|reset)|Broken pipe|Failed to recv|Timed out|wait timeout|remote process exited"
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def abort(message: str, after: float = 0) -> NoReturn:
    """End this rank with a message, `after` some seconds. An orderly exit would wait for ranks that wait for it."""
    with _last_word:  # of two threads that have seen one failure, only the first speaks
        try:
            time.sleep(after)
            print(console.plain(message), file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(1)
