"""There is always a sound checkpoint, and one for the end of each stage."""

import json
import math
import random
import shlex

import pytest
from commands import command
from launching import metrics

from farspan import store
from farspan.config.load import load_config
from farspan.errors import UserError
from farspan.train import divergence, loop, retention
from farspan.train.health import Health
from farspan.train.schedule import continued, legs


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


@pytest.fixture
def script(monkeypatch):
    """The losses that the next steps report. The weights stay as a new model's, whose loss is about 5."""
    losses, real = [], loop.accumulate
    monkeypatch.setattr(loop, "accumulate", lambda *arguments: real(*arguments) * 0 + losses.pop(0))
    return losses


def after(losses, state=None):
    state = state or Health("one")
    for loss in losses:
        if not state.losses:
            state.begin(loss, 0, 50_000)
        state.note(loss, 1.0)
    return state


@pytest.mark.parametrize(("recovers", "change"), [(False, ["train.rows=2"]), (True, [])])
def test_a_blow_up_in_the_first_steps_never_displaces_the_last_sound_checkpoint(train, script, recovers, change):
    script += [1, 1, 9, 9, 1 if recovers else 9]
    settings = "train.steps=5", "train.keep=1", "train.save_every=1"
    run = train(*settings, stop_after=3)
    assert saved_steps(run) == [3, 2]
    if recovers:
        assert saved_steps(train(*settings, *change)) == [5]
        return
    with pytest.raises(UserError, match=r"has risen.*step-00000002"):
        train(*settings, *change)
    assert saved_steps(run) == [2]
    assert len(list(run.glob("checkpoints/step-00000005.*.diverged"))) == 1


def test_an_easy_first_row_is_not_taken_for_a_blow_up(train, script, monkeypatch):
    script += [0.1, 3, 3]
    monkeypatch.setattr(divergence, "probe", lambda _, __, numbers: 0.1 if numbers == range(1) else 3)
    assert saved_steps(train("train.steps=3", "train.rows=1", "train.keep=1", "train.save_every=1")) == [3]


def test_other_rows_per_step_may_give_the_loss_another_level(train, script):
    script += [0.7, 3]
    train("train.steps=1", "train.rows=1", "train.keep=1")
    assert saved_steps(train("train.steps=2", "train.rows=8", "train.keep=1")) == [2]


@pytest.mark.parametrize("killed", [False, True])
def test_a_resume_gives_the_verdict_on_a_stage_that_has_ended(train, script, monkeypatch, tmp_path, killed):
    def kill(_):
        raise InterruptedError

    script += [1, 9]
    if killed:
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(retention, "roll_back", kill)
            train("train.steps=2", "train.save_every=1")
    else:
        train("train.save_every=1", stop_after=2)
    with pytest.raises(UserError, match=r"has risen.*step-00000001") as error:
        train("train.steps=2")
    script.append(1)
    recover(error, tmp_path / "run", 2)


def test_the_advice_lowers_the_rate_of_a_run_that_was_made_longer(train, script):
    script += [1, 1, 99]
    run = train("train.steps=2", "train.lr=1e-3")
    recorded = load_config(run / "config.yaml")
    with pytest.raises(UserError, match="diverged") as error:
        train("train.steps=1000", "train.lr=1e-3", "train.max_skipped=1")
    assert metrics(run)[-1]["lr"] == pytest.approx(1e-4)
    *_, config, setting = shlex.split(str(error.value).splitlines()[-1])
    schedule = legs(continued(recorded, 2, load_config(config, [setting])))[-1].schedule
    assert max(map(schedule.rate, range(3, 1001))) == pytest.approx(1e-4 / 3, rel=0.01)


def test_one_high_loss_is_unsound_and_only_many_fail_the_stage():
    state = after([9] * 5 + [1] * 100)
    assert state.sound
    assert not after([9], state).sound and not state.verdict(106)
    assert "has risen" in after([9] * 10, state).verdict(116)
    assert after([1] * 30, state).sound


@pytest.mark.parametrize("spike", [1, 30])
def test_another_objective_does_not_end_a_spike(spike):
    state = after([9] * 30, after([1] * 30 + [9] * spike).under("two").under("three"))
    assert not state.sound and state.risen == (spike > 1)
    assert after([2], state).sound
    assert after([9] * 30, after([1] * 30).under("two")).sound


@pytest.mark.parametrize(("share", "hard"), [(0.3, 3.5), (0.3, 9), (0.05, 9), (0.01, 9), (0.7, 3.5)])
def test_a_mixture_of_easy_and_hard_rows_is_not_taken_for_divergence(share, hard):
    rng, state = random.Random(0), Health()
    for _ in range(50_000):
        assert not after([hard if rng.random() < share else 0.01], state).risen
    assert after([rng.uniform(10, 11) for _ in range(300)], state).risen
