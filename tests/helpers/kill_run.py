"""SIGKILL a two-rank run at seeded random moments; it must end bit for bit as an unbroken one.

python tests/helpers/kill_run.py --kills 50
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from launching import ROOT, deepspeed, metrics, run, wait_until
from tiny_run import assert_same_tensors, write_job

from farspan import store


def kill_and_compare(folder, kills, seed=0):
    """How many of the kills left a save unfinished."""
    rng, job, broken = random.Random(seed), write_job(folder), folder / "broken"
    settings = [f"train.steps={12 * kills}", "train.save_every=2", "train.keep=2", "parallel.zero=2", "wandb.mode=auto"]

    def command(name):
        return deepspeed(2, ROOT / "train.py", job, f"run.dir={folder / name}", *settings)

    def drafts():
        return set(broken.glob("checkpoints/*.partial"))

    run(command("whole"))
    inside = 0
    for number in range(kills):
        old, saved = drafts(), store.checkpoints(broken)[:1]
        process = subprocess.Popen(
            command("broken"), start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        if number % 10 == 9:  # while it starts, or restores
            time.sleep(rng.uniform(2, 9))
        else:
            wait_until(lambda: store.checkpoints(broken)[:1] != saved, process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            if number % 2 == 0:
                wait_until(lambda: drafts() - old, process)  # noqa: B023
                time.sleep(rng.uniform(0, 0.02))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        assert process.wait() == -signal.SIGKILL
        inside += bool(drafts() - old)
    run(command("broken"))

    assert_same_tensors(broken, folder / "whole")
    ours, expected = ([(x["step"], x["loss"]) for x in metrics(folder / name)] for name in ("broken", "whole"))
    assert ours == expected
    assert not drafts() and not list(broken.glob("checkpoints/*.damaged"))
    return inside


if __name__ == "__main__":
    import offline  # noqa: F401 (it keeps wandb offline)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        count = kill_and_compare(Path(scratch), options.kills, options.seed)
    print(f"{options.kills} kills, {count} of them inside a save: weights, moments and losses are identical")
