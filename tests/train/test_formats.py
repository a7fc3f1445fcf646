"""What each released format stored still opens, and its runs go on."""

import json
import shutil
from pathlib import Path

import pytest
from launching import ROOT
from tiny_run import losses

from farspan.config.load import load_stages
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
