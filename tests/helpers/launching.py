"""Real processes: the `farspan` command and the `deepspeed` launcher."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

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
    return os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (more or {})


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
