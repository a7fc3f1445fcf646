"""What each released format stored still opens, and its runs go on."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from commands import command
from launching import ROOT
from random_run import recording
from tiny_run import losses

from farspan import store
from farspan.config.load import load_stages
from farspan.config.saved import HEADER
from farspan.errors import UserError
from farspan.train import format1, loop


@pytest.mark.parametrize("config", ["job.yaml", "run/config.yaml"])
@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/formats/v?")), ids=lambda path: path.name)
def test_a_run_stored_in_each_released_format_resumes(stored, config, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    loop.train(load_stages(config, ["run.time_limit=0"]))
    loop.train(load_stages(config, ["run.time_limit=null"]))
    said = capsys.readouterr().err
    assert "resuming from" in said and "new rows" not in said
    assert len(list(Path("prepared").glob("tokens-*"))) == 1  # the stored data was opened, not made again
    assert len({path.read_bytes() for path in Path("prepared").glob("rows-*/train-pieces.npy")}) == 1
    assert dict(losses("run")) == pytest.approx(dict(json.loads(Path("losses.json").read_text())), abs=1e-4)


def test_a_run_of_format_1_goes_on_with_the_right_rows_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1-new-rows", tmp_path / "copy"))
    before = losses("run")
    with recording() as trained:
        loop.train(load_stages("job.yaml"))
    said = capsys.readouterr().err
    assert "long.jsonl has new rows, as every piece" in said and "copies.jsonl has new rows, as documents" in said
    assert "plain.jsonl has new rows" not in said
    assert losses("run")[:3] == before and len(losses("run")) == 10

    lines = [line for path in Path("run/held-out").iterdir() for line in path.read_text().splitlines()]
    held = {json.loads(line)["text"] for line in lines}
    assert {text[0] for text in held} == {"L", "C", "P"}
    assert not any(text[:20] in row for text in held for _, row in trained)
    long = [text for source, text in trained if source == "long.jsonl"]
    assert len(set(long)) == len(long) == 7


@pytest.mark.parametrize("edited", [False, True])
def test_format_1_tells_files_that_it_misread_from_files_that_were_edited(tmp_path, monkeypatch, capsys, edited):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "copy"))
    Path("text/2.txt").write_text("other tokens than the run began with")
    moment = 2e9 if edited else 0
    for path in (Path("text"), *Path("text").iterdir()):
        os.utime(path, (moment, moment))
    if edited:
        with pytest.raises(UserError, match=r"corpus\.digest"):
            loop.train(load_stages("job.yaml"))
    else:
        assert loop.train(load_stages("job.yaml"))["finished"]
        assert "text has new rows, as the release that began the run misread" in capsys.readouterr().err


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The checkpoint of a copy of the run of format 1, which is in the current folder."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "copy"))
    return store.checkpoints(Path("run"))[0]


def reseal(checkpoint, manifest):
    (checkpoint / store.MANIFEST).write_text(json.dumps(manifest | {"checksum": store._seal(manifest)}))


@pytest.mark.parametrize(
    ("config", "pattern", "kept"),
    [("job.yaml", "FL", True), ("job.yaml", "LF", False), ("run/config.yaml", "FL", False)],
)
def test_format_1_keeps_its_positions_where_a_pretrained_model_has_two_sorts(stored, config, pattern, kept):
    manifest = store.read_manifest(stored)
    model = manifest["config"]["model"]
    model["positions"]["full"] = "none"
    reseal(stored, manifest)
    shutil.copytree("run", "base")
    if kept:
        Path("run/pretrained.json").write_text(json.dumps({"base": model}))
    model |= {"pretrained": "base", "pattern": pattern}
    reseal(stored, manifest)
    Path("run/config.yaml").write_text(HEADER + yaml.dump(manifest["config"]))

    loop.train(load_stages(config, ["model.pretrained=base", f"model.pattern={pattern}", "run.time_limit=0"]))
    (resumed,) = load_stages("run/config.yaml")
    assert len(losses("run")) == 4
    assert [layer.positions for layer in resumed.model.schedule] == [{"L": "rope", "F": "none"}[x] for x in pattern]


def test_a_run_of_format_1_with_no_sound_checkpoint_starts_again(stored):
    manifest = store.read_manifest(stored)
    manifest["progress"]["metrics"]["loss"] = None
    reseal(stored, manifest)
    with pytest.raises(UserError, match="starts again") as error:
        loop.train(load_stages("job.yaml", ["train.lr=1e3", "train.steps=5"]))
    command(*shlex.split(str(error.value).splitlines()[-1])[1:])
    assert len(losses("run")) == 5 and max(loss for _, loss in losses("run")) < 6


def test_a_passing_fault_in_reading_does_not_cost_a_run_of_format_1_its_place(stored, monkeypatch):
    def unreachable(*_):
        raise UserError("the files are out of reach")

    monkeypatch.setattr(format1, "tokenize", unreachable)
    with pytest.raises(UserError, match="out of reach"):
        loop.train(load_stages("job.yaml"))


def test_only_the_first_to_open_a_run_of_format_1_sorts_its_documents(stored, monkeypatch):
    arguments = stored, store.read_manifest(stored), load_stages("job.yaml")
    for rows in Path("prepared").glob("rows-*"):
        shutil.rmtree(rows)
    progress, facts = format1.migrate(*arguments)
    for name in ("lexsort", "setdiff1d"):
        monkeypatch.setattr(np, name, None)
    again, same = format1.migrate(*arguments)
    assert len(facts.held_out.documents) and (again, same.held_out.digest) == (progress, facts.held_out.digest)
