"""Runs as real processes: the launcher, the launch scripts, signals and kills."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
from kill_run import kill_and_compare
from launching import ROOT, deepspeed, environment, farspan, free_port, metrics, run, wait_until
from tiny_run import write_job

from farspan import store
from farspan.config.load import load_config
from farspan.plan.compute import sp_values_sent

ENDLESS = "train.steps=1000000", "train.save_every=1000000"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def unbroken(job):
    result = run(farspan("train", job, f"run.dir={job.parent / 'unbroken'}", "eval.every=12", "--json"))
    assert json.loads(result.stdout)["finished"]
    return metrics(job.parent / "unbroken")


def assert_same_losses(folder, unbroken):
    assert [x["loss"] for x in metrics(folder)] == pytest.approx([x["loss"] for x in unbroken], abs=1e-4)


def lines(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


@contextmanager
def training(command, folder, env=None):
    """A job that has taken a step. Afterwards, every process that it started must end by itself."""
    process = subprocess.Popen(command, start_new_session=True, env=environment(env))
    try:
        wait_until(lambda: lines(folder), process)
        family = psutil.Process(process.pid).children(recursive=True)
        yield process
        process.wait(120)
        wait_until(lambda: not any(map(running, family)))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_saved_at_its_last_step(folder):
    assert store.checkpoints(folder) == [store.folder_of(folder, metrics(folder)[-1]["step"])]


def test_a_run_moves_from_two_ranks_to_one_to_four(job, unbroken, tmp_path):
    settings = job, f"run.dir={tmp_path}"
    run(deepspeed(2, ROOT / "train.py", *settings, "parallel.sp=2", "parallel.zero=3", "run.time_limit=0"))
    run(farspan("train", *settings, "parallel.zero=1", "run.time_limit=0"))
    assert lines(tmp_path) == 2
    retrieval = "eval.every=12", "eval.tasks=[copy]"
    run(deepspeed(4, "--module", "farspan.train", *settings, "parallel.sp=2", "parallel.zero=2", *retrieval))
    assert_same_losses(tmp_path, unbroken)
    last = metrics(tmp_path)[-1]
    assert last["validation_loss"] == pytest.approx(unbroken[-1]["validation_loss"], abs=1e-4)
    assert any(key.startswith("retrieval/") for key in last)


def test_two_nodes(job, unbroken, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    command = [
        ROOT / "launch/nodes.sh",
        tmp_path / "hosts",
        job,
        f"run.dir={tmp_path / 'run'}",
        "parallel.zero=3",
        "eval.every=12",
    ]
    port = str(free_port())
    nodes = [subprocess.Popen(command, env=environment({"NODE_RANK": n, "MASTER_PORT": port})) for n in "01"]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert_same_losses(tmp_path / "run", unbroken)
    assert metrics(tmp_path / "run")[-1]["validation_loss"] == pytest.approx(unbroken[-1]["validation_loss"], abs=1e-4)


def test_the_bytes_sent_are_those_planned(job, tmp_path):
    (tmp_path / "long.txt").write_text("abc def " * 40_000)
    settings = [
        f"run.dir={tmp_path}",
        f"data.path={tmp_path / 'long.txt'}",
        "parallel.sp=2",
        "train.steps=1",
        "train.rows=1",
        "model.sink_tokens=2",
    ]
    run([ROOT / "launch/node.sh", job, *settings], env={"RANKS": "2", "MASTER_PORT": str(free_port())})
    assert metrics(tmp_path)[0]["sp_bytes_sent"] == 4 * sp_values_sent(load_config(job, settings)) > 0


STOPS = {
    "SIGTERM to the launcher alone": lambda process: process.terminate(),
    "Ctrl-C": lambda process: os.killpg(process.pid, signal.SIGINT),
    "SIGKILL to the node's launcher": lambda process: psutil.Process(process.pid).children()[0].kill(),
}


@pytest.mark.parametrize("stop", STOPS)
def test_every_rank_saves_and_stops(job, tmp_path, stop):
    # More ranks than rows, so one of them has only padding.
    command = deepspeed(2, ROOT / "train.py", job, f"run.dir={tmp_path}", "train.rows=1", *ENDLESS)
    with training(command, tmp_path) as process:
        STOPS[stop](process)
    assert_saved_at_its_last_step(tmp_path)


def test_a_second_writer_is_refused_and_a_stop_file_ends_the_first(job, tmp_path):
    command = farspan("train", job, f"run.dir={tmp_path}", *ENDLESS)
    with training(command, tmp_path) as process:
        second = run(command, ok=False)
        (tmp_path / "STOP").touch()
    assert "another job is writing" in second.stderr and "Traceback" not in second.stderr
    assert process.returncode == 0 and not (tmp_path / "STOP").exists()
    assert_saved_at_its_last_step(tmp_path)


def test_the_slurm_script_saves_requeues_and_resumes(job, tmp_path):
    # Stand-ins that do what Slurm documents: srun starts the tasks and passes USR1 on.
    tools, folder = tmp_path / "bin", tmp_path / "run"
    tools.mkdir()
    (tools / "srun").write_text('#!/bin/bash\nshift\nSLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"\n')
    (tools / "scontrol").write_text(f'#!/bin/bash\n[ $1 = show ] && echo 127.0.0.1 || echo "$@" >> {tmp_path}/calls\n')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    env = {"PATH": f"{tools}:{environment()['PATH']}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "here"}
    command = [ROOT / "launch/slurm.sh", job, f"run.dir={folder}", *ENDLESS]
    with training(command, folder, env) as process:
        process.send_signal(signal.SIGUSR1)
    assert_saved_at_its_last_step(folder)
    steps = lines(folder) + 1
    run([*command, f"train.steps={steps}"], env=env)
    assert lines(folder) == steps
    assert (tmp_path / "calls").read_text() == "requeue 7\n"


def test_kills_lose_nothing(tmp_path):
    kill_and_compare(tmp_path, kills=3)  # it holds the assertions


def test_the_wheel_trains_from_an_empty_folder(tmp_path):
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT])
    (wheel,) = tmp_path.glob("dist/*.whl")
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel])
    (tmp_path / "empty").mkdir()
    options = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path / "empty"}
    recipes = run([sys.executable, "-c", "from farspan.config.load import RECIPES; print(RECIPES)"], **options).stdout
    assert recipes.startswith(str(tmp_path / "site"))
    run([sys.executable, "-m", "farspan", "train", "tiny", "train.steps=2", "eval.every=0"], **options)
    assert lines(tmp_path / "empty/runs/tiny") == 2
