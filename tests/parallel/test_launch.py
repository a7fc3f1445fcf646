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
from launching import ROOT, deepspeed, environment, farspan, free_port, listening, metrics, run, wait_until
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
def training(command, folder, env=None, **options):
    """A job that has taken a step. Afterwards, every process that it started must end by itself."""
    env = environment({"GLOO_SOCKET_IFNAME": "the-clusters"} | (env or {}))  # one node must not use it
    process = subprocess.Popen(command, start_new_session=True, env=env, **options)
    try:
        wait_until(lambda: lines(folder), process)
        assert listening(process) == {"127.0.0.1"}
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


def stand_ins(folder, **scripts):
    """A PATH on which each name runs its lines of bash."""
    (folder / "bin").mkdir()
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    return f"{folder / 'bin'}{os.pathsep}{environment()['PATH']}"


# Like the real one, it hands its command to a shell that has neither our variables nor our folder.
SSH = 'echo "$@" >> ssh-calls; shift 4; cd /; exec env -i /bin/bash -c "$*"'


def test_two_nodes(job, unbroken, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.2 slots=1\n127.0.0.3 slots=1\n")
    env = {"PATH": stand_ins(tmp_path, ssh=SSH), "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": None}
    command = [ROOT / "launch/nodes.sh", "hosts", job, "run.dir=a$b; c", "parallel.zero=3", "eval.every=12"]
    run(command, env=env, cwd=tmp_path)
    assert_same_losses(tmp_path / "a$b; c", unbroken)
    last = metrics(tmp_path / "a$b; c")[-1]
    assert last["validation_loss"] == pytest.approx(unbroken[-1]["validation_loss"], abs=1e-4)


@pytest.mark.parametrize("node_rank", [None, "1"])
def test_nodes_get_their_arguments_as_typed_and_tokens_in_private(tmp_path, node_rank):
    (tmp_path / "hosts").write_text("# two nodes\nfirst slots=8\nsecond slots=8\n")
    typed = ["a$b", "; touch ran", "$(touch ran)", "`touch ran`", "%n *", 'it\'s "so"', "two\nlines", "é", ""]
    record = 'printf "%s\\0" "$(<"$2")" "$HF_TOKEN" "$@" > "node-$4"'
    env = {
        "PATH": stand_ins(tmp_path, ssh=SSH, deepspeed=record),
        "HF_TOKEN": "not a $real one",
        "NODE_RANK": node_rank,
    }
    run([ROOT / "launch/nodes.sh", "hosts", *typed], env=env, cwd=tmp_path)
    nodes = sorted(tmp_path.glob("node-*"))
    assert [node.name for node in nodes] == (["node-1"] if node_rank else ["node-0", "node-1"])
    for node in nodes:
        hosts, token, *arguments, _ = node.read_text().split("\0")
        assert "second slots=8" in hosts and token == "not a $real one"
        assert arguments[-len(typed) :] == typed
    assert not (tmp_path / "ran").exists()
    if not node_rank:
        assert (tmp_path / "ssh-calls").read_text() == "-o BatchMode=yes -- second bash -s\n"


def test_a_node_that_cannot_be_reached_ends_the_first(tmp_path):
    (tmp_path / "hosts").write_text("first slots=8\nsecond slots=8\n")
    env = {"PATH": stand_ins(tmp_path, ssh="exit 255", deepspeed="exec sleep 600")}
    run([ROOT / "launch/nodes.sh", "hosts", "tiny"], ok=False, env=env, cwd=tmp_path, timeout=60)


def test_the_bytes_sent_are_those_planned_and_a_killed_rank_is_named(job, tmp_path):
    (tmp_path / "long.txt").write_text("abc def " * 40_000)
    settings = [
        f"run.dir={tmp_path}",
        f"data.path={tmp_path / 'long.txt'}",
        "parallel.sp=2",
        "train.rows=1",
        "model.sink_tokens=2",
        *ENDLESS,
    ]
    command, env = [ROOT / "launch/node.sh", job, *settings], {"RANKS": "2", "MASTER_PORT": str(free_port())}
    with training(command, tmp_path, env, stderr=subprocess.PIPE, text=True) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        (victim,) = (member for member in family if "--local_rank=1" in member.cmdline())
        victim.kill()
        log = process.communicate(timeout=120)[1]
    assert metrics(tmp_path)[0]["sp_bytes_sent"] == 4 * sp_values_sent(load_config(job, settings)) > 0
    assert process.returncode and f"Error: rank 1 (process {victim.pid} on" in log and "Traceback" not in log


STOPS = {
    "SIGTERM to the launcher alone": lambda process: process.terminate(),
    "SIGKILL to the node's launcher": lambda process: psutil.Process(process.pid).children()[0].kill(),
}


@pytest.mark.parametrize("stop", STOPS)
def test_every_rank_saves_and_stops(job, tmp_path, stop):
    # More ranks than rows, so one of them has only padding.
    command = deepspeed(2, ROOT / "train.py", job, f"run.dir={tmp_path}", "train.rows=1", *ENDLESS)
    with training(command, tmp_path) as process:
        STOPS[stop](process)
    assert_saved_at_its_last_step(tmp_path)


def test_ctrl_c_waits_for_a_long_save_and_ranks_keep_to_what_they_were_given(job, tmp_path):
    command = deepspeed(2, ROOT / "tests/helpers/watched_train.py", job, f"run.dir={tmp_path}", *ENDLESS)
    env = {"CUDA_VISIBLE_DEVICES": "40,50,60", "FACTS": str(tmp_path / "facts")}
    # As in a terminal. A shell that runs the tests in the background makes them ignore Ctrl-C.
    with training(command, tmp_path, env, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert_saved_at_its_last_step(tmp_path)
    assert json.loads((tmp_path / "facts").read_text()) == {"cards": "40,50", "least timeout": 3600}


def test_a_run_outlives_its_logs_reader_refuses_a_second_writer_and_obeys_a_stop_file(job, tmp_path):
    command = farspan("train", job, f"run.dir={tmp_path}", *ENDLESS)
    with training(command, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()  # as `| head` does
        second = run(command, ok=False)
        (tmp_path / "STOP").touch()
    assert "another job is writing" in second.stderr and "Traceback" not in second.stderr
    assert process.returncode == 0 and not (tmp_path / "STOP").exists()
    assert_saved_at_its_last_step(tmp_path)


def test_the_slurm_script_saves_requeues_and_resumes(job, tmp_path):
    # Stand-ins that do what Slurm documents: srun starts the tasks and passes USR1 on.
    srun = (
        f'echo "$MASTER_ADDR $SRUN_CPUS_PER_TASK $OMP_NUM_THREADS" > {tmp_path}/given\n'
        'shift; SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 exec "$@"'
    )
    scontrol = f'[ $1 = show ] && echo here || echo "$@" >> {tmp_path}/calls'
    folder = tmp_path / "run"
    env = {
        "PATH": stand_ins(tmp_path, srun=srun, scontrol=scontrol),
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_CPUS_PER_TASK": "1",
        "OMP_NUM_THREADS": None,
    }
    command = [ROOT / "launch/slurm.sh", job, f"run.dir={folder}", *ENDLESS]
    with training(command, folder, env) as process:
        process.send_signal(signal.SIGUSR1)
    assert_saved_at_its_last_step(folder)
    steps = lines(folder) + 1
    run([*command, f"train.steps={steps}"], env=env)
    assert lines(folder) == steps
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert (tmp_path / "given").read_text() == "127.0.0.1 1 1\n"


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
