"""What each released format stored still opens, and its runs go on."""

import json
import os
import shutil
from pathlib import Path

import pytest
from launching import ROOT
from random_run import recording
from tiny_run import losses

from farspan.config.load import load_stages
from farspan.errors import UserError
from farspan.train import loop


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
