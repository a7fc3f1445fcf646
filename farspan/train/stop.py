"""The ways to ask a run to save and stop."""

import signal
import time
from pathlib import Path
from typing import Any, Self

import psutil

from farspan import launcher

STOP_FILE = "STOP"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Stop:
    """While it is entered, signals are only noted, and the loop asks after each step."""

    def __init__(self, run: Path, minutes: float | None) -> None:
        self.file = run / STOP_FILE
        self.signalled = ""
        self.deadline = None if minutes is None else psutil.Process().create_time() + 60 * minutes

    def __enter__(self) -> Self:
        self._previous = {}
        for number in SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # The launcher signals each rank in turn after a request, or after one has died. That must not cut short the
        # clean exit, or the message that names the dead rank.
        ending = self.signalled or launcher.lost_contact(error)
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if ending else handler)

    def _note(self, number: int, _: Any) -> None:
        self.signalled = signal.Signals(number).name

    def reason(self) -> str:
        """Why this rank wants to stop; empty if it does not."""
        if self.deadline is not None and time.time() >= self.deadline:
            return "run.time_limit"
        if self.signalled:
            return self.signalled
        return str(self.file) if self.file.exists() else ""
