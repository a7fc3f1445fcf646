"""Ends the job, with the cause, when a rank has died or frozen.

A collective cannot tell a dead rank from one that is compiling or saving, so its timeout must be long. Each rank
therefore watches the one before it, in a ring. On its own node it asks the system about that process. From another
node it expects a pulse, which a thread sends however busy the rank is.
"""

import json
import os
import socket
import threading
from contextlib import suppress
from datetime import timedelta

import psutil
from torch import distributed as dist

from farspan import launcher

TICK_SECONDS = 1.0
# Limits count ticks and not the clock, so a job that is suspended as a whole goes on when it is resumed.
LIMITS = {"gone": 3, "stopped": 15, "silent": 300}
LEFT = "left"  # the last pulse of a rank that ends in order


class Watchdog:
    def __init__(self, store: dist.Store, rank: int, world: int) -> None:
        """Every rank must make one, after they have met."""
        self.store, self.rank, self.world = store, rank, world
        self.watched = (rank - 1) % world
        self.pulse = ""  # the newest of the watched rank
        self.closing = threading.Event()

        store.set(f"pulse/{rank}", "")
        store.set(f"process/{rank}", json.dumps([socket.gethostname(), os.getpid(), psutil.Process().create_time()]))
        host, pid, started = json.loads(store.get(f"process/{self.watched}"))
        self.name = f"rank {self.watched} (process {pid} on {host})"
        self.process = _find(pid, started) if host == socket.gethostname() else None

        # A call to the store never returns if rank 0 is frozen, so the thread that judges makes none.
        self.threads = [threading.Thread(target=work, daemon=True) for work in (self._exchange, self._judge)]
        for thread in self.threads:
            thread.start()

    def close(self) -> None:
        """Say that this rank ends in order. Rank 0 holds the store, so it gives the others time to say so too."""
        self.closing.set()
        for thread in self.threads:
            thread.join(10)
        with suppress(dist.DistError):
            self.store.set(f"pulse/{self.rank}", LEFT)
            self.store.set(f"{LEFT}/{self.rank}", "")
            if self.rank == 0:
                self.store.wait([f"{LEFT}/{rank}" for rank in range(self.world)], timedelta(seconds=30))

    def _exchange(self) -> None:
        count = 0
        with suppress(dist.DistError):  # rank 0 is gone, and with it the pulses
            # The main thread holds its own connection for as long as it waits for a key.
            store = self.store.clone()  # type: ignore[attr-defined]
            while not self.closing.wait(TICK_SECONDS):
                count += 1
                store.set(f"pulse/{self.rank}", str(count))
                self.pulse = store.get(f"pulse/{self.watched}").decode()

    def _judge(self) -> None:
        ticks, previous = 0, self.pulse
        while not self.closing.wait(TICK_SECONDS) and self.pulse != LEFT:
            trouble = self._trouble(pulsed=self.pulse != previous)
            previous = self.pulse
            ticks = ticks + 1 if trouble else 0
            if trouble and ticks >= LIMITS[trouble]:
                self._give_up(trouble)

    def _trouble(self, pulsed: bool) -> str | None:
        if self.process is None:
            return None if pulsed else "silent"
        with suppress(psutil.NoSuchProcess):
            if launcher.alive(self.process):
                return "stopped" if self.process.status() == psutil.STATUS_STOPPED else None
        return "gone"

    def _give_up(self, trouble: str) -> None:
        seconds = f"{LIMITS[trouble] * TICK_SECONDS:.0f} s"
        cause = {
            "gone": "has died. If it gave no error of its own it was killed, most often for lack of host memory",
            "stopped": f"is frozen: a signal or a debugger has kept it stopped for {seconds}",
            "silent": f"has sent nothing for {seconds}: it is frozen, or its node, rank 0's or the network is down",
        }[trouble]
        if self.process:
            with suppress(psutil.Error):
                self.process.kill()  # a stopped process would keep its GPU
        launcher.abort(f"Error: {self.name} {cause}. A run resumes from its last checkpoint with the same command")


def _find(pid: int, started: float) -> psutil.Process | None:
    """None if the number means another process here, as it does between two containers."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() == started:
            return process
    return None
