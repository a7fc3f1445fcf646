"""The watchdog of rank 0, on a fast clock, with a real process as rank 1."""

import json
import queue
import socket
import time

import psutil
import pytest
from torch import distributed as dist  # noqa: TID251

from farspan import launcher
from farspan.parallel import watchdog


@pytest.fixture
def watch(monkeypatch):
    """Gives rank 1's process, the store, the queue of the watchdog's last words, and the watchdog."""
    process, store, said, dogs = psutil.Popen(["sleep", "600"]), dist.HashStore(), queue.Queue(), []

    def abort(message):
        said.put(message)
        dogs[0].closing.set()

    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.005)
    monkeypatch.setattr(launcher, "abort", abort)

    def start(host=None):
        store.set("pulse/1", "")
        store.set("process/1", json.dumps([host or socket.gethostname(), process.pid, process.create_time()]))
        dogs.append(watchdog.Watchdog(store, 0, 2))
        return process, store, said, dogs[0]

    yield start
    store.set("left/1", "")
    dogs[0].close()
    if process.is_running():
        process.kill()


def test_a_dead_rank_is_named(watch):
    process, _, said, _ = watch()
    process.kill()
    assert f"rank 1 (process {process.pid} on {socket.gethostname()}) has died" in said.get(timeout=60)


def test_a_frozen_rank_is_named_and_ended(watch):
    process, _, said, _ = watch()
    process.suspend()
    assert "is frozen" in said.get(timeout=60)
    assert process.wait(60) == -9


def test_a_rank_that_is_too_busy_for_a_pulse_is_left_alone(watch, monkeypatch):
    monkeypatch.setitem(watchdog.LIMITS, "silent", 2)
    _, store, said, _ = watch()
    while int(store.get("pulse/0") or 0) < 50:
        time.sleep(0.01)
    assert said.empty()


def test_a_rank_that_has_finished_is_not_missed(watch):
    process, store, said, dog = watch()
    store.set("pulse/1", watchdog.LEFT)
    while dog.pulse != watchdog.LEFT:
        time.sleep(0.01)
    process.kill()
    dog.threads[1].join(60)
    assert said.empty()


def test_another_node_is_missed_once_its_pulses_end(watch):
    _, store, said, _ = watch(host="elsewhere")
    while (ticks := int(store.get("pulse/0") or 0)) < watchdog.LIMITS["silent"] + 30:
        store.set("pulse/1", str(ticks))
        time.sleep(0.002)
    assert said.empty()
    assert "on elsewhere) has sent nothing" in said.get(timeout=60)
