"""Waiting out the hub's bad minutes."""

import time
from collections.abc import Callable
from typing import TypeVar

from farspan import console
from farspan.errors import UserError

PATIENCE = 3600  # seconds of failures in a row, after which the call is given up
FIRST_WAIT, LONGEST_WAIT = 0.5, 15  # seconds between tries

T = TypeVar("T")


def patiently(call: Callable[[], T], what: str, reached: bool = False) -> T:
    """Call again after server errors, rate limits and dropped connections. Other errors pass through.

    A hub that cannot be reached at all is waited for only if it was `reached` before, so a machine with no network
    is told so at once.
    """
    start, wait = time.monotonic(), FIRST_WAIT
    while True:
        try:
            return call()
        except Exception as error:
            reason = _passing(error, reached)
            if reason is None:
                raise
        waited = time.monotonic() - start
        if waited > PATIENCE:
            raise UserError(f"{what} has failed for {waited / 60:.0f} minutes ({reason}); run again to go on from here")
        if wait == FIRST_WAIT:
            console.say(f"waiting for the hub to give {what} ({reason})")
        time.sleep(wait)
        reached, wait = True, min(2 * wait, LONGEST_WAIT)


def _passing(error: BaseException | None, reached: bool) -> str | None:
    """What went wrong, if it is likely to pass. Libraries wrap the network's errors in their own."""
    from huggingface_hub.utils import httpx

    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return f"HTTP {status}" if status >= 500 or status in (408, 429) else None
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            return "no connection" if reached else None
        if isinstance(error, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError):
            return "the connection dropped"
        error = error.__cause__
    return None
