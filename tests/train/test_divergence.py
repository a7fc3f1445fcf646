"""There is always a sound checkpoint, and one for the end of each stage."""

import json
import math
import random
import shlex

import pytest
from commands import command
from launching import metrics

from farspan import store
from farspan.errors import UserError
from farspan.train import health, loop
from farspan.train.health import Health


def saved_steps(run):
    return [store.read_manifest(folder)["progress"]["step"] for folder in store.checkpoints(run)]


def recover(error, run, steps):
    command(*shlex.split(str(error.value).splitlines()[-1])[1:])
    records = metrics(run)
    assert [record["step"] for record in records] == list(range(1, steps + 1))
    assert all(record["loss"] < math.log(300) + 0.1 and record["lr"] <= 1e-2 for record in records)


@pytest.mark.parametrize(("lr", "steps", "save_every"), [(1e12, 7, 4), (1e12, 10, 99), (1e3, 12, 1), (1e3, 20, 99)])
def test_a_diverged_run_fails_and_the_advised_command_recovers_it(train, lr, steps, save_every):
    run = train("train.steps=6", "train.keep=1")
    with pytest.raises(UserError, match=r"diverged.*step-00000006") as error:
        train(f"train.lr={lr}", f"train.steps={steps}", "train.keep=1", f"train.save_every={save_every}")
    assert saved_steps(run) == [6]
    recover(error, run, steps)


def test_a_run_that_diverges_before_it_saves_starts_again(train, tmp_path):
    with pytest.raises(UserError, match="starts again") as error:
        train("train.lr=1e3", "train.steps=4")
    recover(error, tmp_path / "run", 4)


def test_each_stage_keeps_its_last_checkpoint_and_recovers_by_itself(train, job, tmp_path):
    stages = [{"train": {"steps": 3}}, {"train": {"steps": 3, "lr": 1e3}}, {"train": {"steps": 3}}]
    (tmp_path / "staged.yaml").write_text(json.dumps({"base": str(job), "stages": stages}))
    with pytest.raises(UserError, match=r"stages\.1\.train\.lr") as error:
        train("train.keep=1", "train.save_every=1", config=tmp_path / "staged.yaml")
    recover(error, tmp_path / "run", 9)
    assert saved_steps(tmp_path / "run") == [9, 6, 3]


@pytest.mark.parametrize("recovers", [False, True])
def test_a_loss_that_climbs_back_never_displaces_the_last_sound_checkpoint(train, tmp_path, monkeypatch, recovers):
    script = iter([1, 1, 1, 9, 9, 9, 9, *([1, 1, 1] if recovers else [9, 9, 9])])
    real = loop.accumulate
    monkeypatch.setattr(health, "SPAN", 2)
    monkeypatch.setattr(loop, "accumulate", lambda *arguments: real(*arguments) * 0 + next(script))
    settings = "train.steps=10", "train.keep=1", "train.save_every=1"
    run = train(*settings, stop_after=7)
    assert saved_steps(run) == [7, 3]
    if recovers:
        assert saved_steps(train(*settings)) == [10]
        return
    with pytest.raises(UserError, match=r"has risen.*step-00000003"):
        train(*settings)
    assert saved_steps(run) == [3]
    assert len(list(run.glob("checkpoints/step-00000010.*.diverged"))) == 1


def test_a_mixture_of_easy_and_hard_rows_is_not_taken_for_divergence():
    rng, state = random.Random(0), Health()
    for step in range(20_000):
        state.note(0.01 if step % 4 < 3 else rng.uniform(0.5, 9), 1.0, 50_000)
        assert not state.risen and not state.bad_in_a_row
