"""The copy of a run in wandb. It is real wandb offline, or a stand-in wherever the real one might go online."""

import json
import math
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
from unittest import mock

import pytest
from launching import ROOT, metrics

from farspan.config.schema import WandbConfig
from farspan.errors import UserError
from farspan.train.dashboard import Dashboard
from farspan.train.engine import Engine
from farspan.train.history import History


def records(path):
    """A 7-byte header, then blocks of 32 KiB that hold whole or split records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        held, at = held + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(held)
            held = b""


def logged(folder, kind):
    """What `wandb sync` would send: the records of one kind, leg after leg."""
    legs = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [getattr(record, kind) for leg in legs for record in records(leg) if record.HasField(kind)]


def rows(folder):
    histories = logged(folder, "history")
    return [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in row.item} for row in histories]


def leg(folder, start, end, differs=False, loss=1.0, **config):
    """A job that resumes from the checkpoint at `start` and reaches `end`. Gives the id of its wandb run."""
    folder.mkdir(exist_ok=True)
    history, dashboard = History(folder), Dashboard(WandbConfig(**config), folder)
    history.rewind(start)
    dashboard.open({}, history, start, differs)
    for step in range(start + 1, end + 1):
        history.append({"step": step, "loss": loss})
        dashboard.log({"step": step, "loss": loss})
    dashboard.close(failed=False)
    return dashboard.state.id


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in that is logged in, so that no test can reach a server."""

    def init(dir, mode, id, **_):
        name = f"{'offline-' * (mode == 'offline')}run-{stand_in.init.call_count}-{id}"
        (dir / "wandb" / name).mkdir()
        stand_in.run = mock.Mock(summary={}, offline=mode == "offline", dir=dir / "wandb" / name / "files")
        return stand_in.run

    stand_in = mock.Mock(init=mock.Mock(side_effect=init), Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    monkeypatch.delenv("WANDB_MODE")
    return stand_in


def modes(wandb):
    return [call.kwargs["mode"] for call in wandb.init.call_args_list]


def test_a_crash_is_marked_failed_and_the_resume_makes_one_true_curve(train, tmp_path):
    folder, real = tmp_path / "run", Engine.step
    settings = "wandb.mode=auto", "train.steps=6", "eval.every=6"
    train(*settings, stop_after=1)

    def crash_in_step_six(engine, lr):
        if engine.updates == 5:
            raise ZeroDivisionError
        return real(engine, lr)

    with mock.patch.object(Engine, "step", crash_in_step_six), pytest.raises(ZeroDivisionError):
        train(*settings)
    assert [end.exit_code for end in logged(folder, "exit")] == [0, 1]

    train(*settings, "train.lr=0.003")  # from the checkpoint of step 4, so step 5 happens again
    runs = logged(folder, "run")
    assert len(runs) == 2 and len({run.run_id for run in runs}) == 1
    assert "model" in {item.key for item in runs[0].config.update}
    assert [end.exit_code for end in logged(folder, "exit")] == [0, 0]
    assert [(row["_step"], row["loss"]) for row in rows(folder)] == [(x["step"], x["loss"]) for x in metrics(folder)]
    last = rows(folder)[-1]
    assert {"grad_norm", "tokens_per_second", "mfu", "peak_memory_bytes"} <= last.keys()
    assert last["validation_loss"] < math.log(300)
    assert runs[1].resume


def test_steps_that_were_uploaded_and_then_abandoned_give_way_to_a_new_run(tmp_path):
    first = leg(tmp_path, 0, 5)
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    file.with_suffix(".wandb.synced").touch()  # as `wandb sync` does
    assert leg(tmp_path, 3, 6, differs=True, loss=2.0) != first
    assert [row["loss"] for row in rows(tmp_path)] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("start", "differs", "same"), [(5, True, True), (3, False, True), (3, True, False), (0, False, False)]
)
def test_a_server_never_keeps_a_curve_that_the_run_has_left(wandb, tmp_path, start, differs, same):
    first = leg(tmp_path, 0, 5)
    assert (leg(tmp_path, start, 6, differs) == first) == same
    assert [call.kwargs["step"] for call in wandb.run.log.call_args_list] == [1, 2, 3, 4, 5, 6]  # it reports none


def test_a_copy_has_its_own_curve(wandb, tmp_path):
    first = leg(tmp_path / "run", 0, 2)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert leg(tmp_path / "copy", 2, 3) != first == leg(tmp_path / "run", 2, 3)


def test_the_project_is_the_settings_then_the_environments_then_the_runs_own(wandb, tmp_path, monkeypatch):
    leg(tmp_path / "default", 0, 1)
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    leg(tmp_path / "set", 0, 1, project="farspan")
    leg(tmp_path / "run", 0, 1)
    monkeypatch.delenv("WANDB_PROJECT")
    leg(tmp_path / "run", 1, 2)
    assert [call.kwargs["project"] for call in wandb.init.call_args_list] == ["farspan", "farspan", "theirs", "theirs"]


@pytest.mark.parametrize("cause", ["no login", "wandb.mode", "WANDB_MODE", "`wandb offline`", "the run's settings"])
def test_offline_sends_nothing(wandb, tmp_path, monkeypatch, capsys, cause):
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    wandb.login.return_value = cause != "no login"
    if cause == "WANDB_MODE":
        monkeypatch.setenv("WANDB_MODE", "offline")
    if cause == "`wandb offline`":
        wandb.setup().settings.mode = "offline"
    if cause == "the run's settings":
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb/settings").write_text("[default]\nbase_url = http://127.0.0.1:9\n")
        monkeypatch.chdir(tmp_path)
    leg(tmp_path, 0, 1, mode="offline" if cause == "wandb.mode" else "auto")
    assert modes(wandb) == ["offline"]
    settings = wandb.init.call_args.kwargs["settings"]
    assert settings["x_disable_meta"] and settings["x_disable_stats"]
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    assert "wandb sync" in capsys.readouterr().err


def test_real_wandb_with_no_login_calls_nobody_and_outlives_its_own_process(tmp_path):
    # Its server, its metadata service and the proxy for anything else are all this listener.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        here = f"http://127.0.0.1:{listener.getsockname()[1]}"
        addresses = "WANDB_BASE_URL", "WANDB__STATS_COREWEAVE_METADATA_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"
        env = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT), **dict.fromkeys(addresses, here)}
        script = """
from pathlib import Path
import psutil
from farspan.config.schema import WandbConfig
from farspan.train.dashboard import Dashboard
from farspan.train.history import History
dashboard, history = Dashboard(WandbConfig(), Path("run")), History(Path("run"))
dashboard.open({}, history, 0, False)
for step in (1, 2):
    history.append({"step": step})
    dashboard.log({"step": step})
    for child in psutil.Process().children(recursive=True):
        child.terminate()  # as DeepSpeed's launcher does at Ctrl-C
        child.wait()
dashboard.close(failed=False)
"""
        done = subprocess.run([sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True, timeout=120)
        assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
        assert select.select([listener], [], [], 0)[0] == []
    assert [row["step"] for row in rows(tmp_path / "run")] == [1, 2]
    assert [end.exit_code for end in logged(tmp_path / "run", "exit")] == [0]


def test_with_no_network_it_goes_offline_and_never_prompts(wandb, tmp_path):
    wandb.init.side_effect = [TimeoutError("no network"), mock.Mock(dir="")]
    leg(tmp_path, 0, 1)
    assert modes(wandb) == ["online", "offline"]
    assert wandb.login.call_args.kwargs["prompt"] is False


def test_a_broken_wandb_does_not_stop_training(train, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert len(metrics(train("wandb.mode=auto", "train.steps=2"))) == 2
    assert "wandb failed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["wandb", ".wandb", "wandb.json", "metrics.jsonl"])
def test_a_link_in_the_run_leads_nowhere(tmp_path, name):
    private, run = tmp_path / "private", tmp_path / "run"
    private.mkdir(), run.mkdir()
    (private / "notes").write_text('{"step": 9}\n')
    (run / name).symlink_to(private if name.endswith("wandb") else private / "notes")
    if name == "metrics.jsonl":
        with pytest.raises(UserError, match=r"metrics\.jsonl is a link"):
            leg(run, 0, 1)
    else:
        leg(run, 0, 1)
    assert [(path.name, path.read_text()) for path in private.iterdir()] == [("notes", '{"step": 9}\n')]


def test_a_stored_id_is_no_path(wandb, tmp_path, capsys):
    kept = tmp_path / "private"
    kept.mkdir()
    (tmp_path / "run/wandb/offline-run-1-a").mkdir(parents=True)
    (tmp_path / "run/wandb.json").write_text(json.dumps({"id": "a/../../../private", "closed": {}}))
    leg(tmp_path / "run", 0, 1)
    assert kept.exists() and "holds no id" in capsys.readouterr().err


def test_spoilt_lines_of_the_history_are_passed_over(tmp_path):
    history = History(tmp_path)
    assert history.last_step() == 0
    history.path.write_bytes(b'{"step": 1}\n\0\0\n[]\n{"step": "x"}\n{"step": 2}\n{"step": 3}\n{"step": 4}')
    assert history.last_step() == 3
    history.rewind(2)
    assert list(history.after(0)) == [{"step": 1}, {"step": 2}]
