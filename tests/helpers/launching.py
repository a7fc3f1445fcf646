"""Real processes: the `farspan` command and the `deepspeed` launcher."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def deepspeed(ranks, *arguments):
    return [BIN / "deepspeed", "--num_gpus", str(ranks), "--master_port", str(free_port()), *map(str, arguments)]


def farspan(*arguments):
    return [BIN / "farspan", *map(str, arguments)]


def environment(more=None):
    """A value of None unsets a variable."""
    merged = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (more or {})
    return {name: value for name, value in merged.items() if value is not None}


def listening(process):
    """The addresses on which a process that we started, and those under it, accept connections."""
    addresses = set()
    with suppress(psutil.Error):  # one of them has just ended
        top = psutil.Process(process.pid)
        for member in [top, *top.children(recursive=True)]:
            addresses |= {each.laddr.ip for each in member.net_connections() if each.status == psutil.CONN_LISTEN}
    return addresses


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        assert process is None or process.poll() is None, "the run ended first"
        time.sleep(0.002)


def run(command, ok=True, env=None, timeout=600, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(env), timeout=timeout, **options)
    assert (done.returncode == 0) == ok, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
