"""What `farspan eval` leaves on the disk."""

import json
from pathlib import Path

import pytest
from commands import command

from farspan import store
from farspan.errors import UserError
from farspan.eval import results


@pytest.fixture
def evaluate(model, tmp_path):
    (tmp_path / "text.txt").write_text("Some words to score. " * 4)
    return lambda *more, **options: command(
        "eval", "perplexity", model, *more, "--data", "text.txt", "--length", 64, "--json", **options
    )


def test_every_result_is_kept_whole(evaluate, monkeypatch):
    shown = [json.loads(evaluate(f"model.window={window}").stdout) for window in (2, 3)]
    folder = Path("runs/eval")
    assert [json.loads((folder / f"perplexity{mark}.json").read_text()) for mark in ("-1", "")] == shown
    assert len(list(folder.glob("*.png"))) == 2

    def full_disk(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "sync", full_disk)
    failed = evaluate(code=1)
    assert json.loads(failed.stdout)["loss"] and "No space left" in failed.stderr
    assert [json.loads((folder / f"perplexity{mark}.json").read_text()) for mark in ("-1", "")] == shown
    assert len(list(folder.glob("perplexity*"))) == 4


def test_results_follow_no_link(evaluate, tmp_path):
    private, out = tmp_path / "private", tmp_path / "run/eval"
    private.write_text("mine")
    out.mkdir(parents=True)
    for name in ("perplexity.json", "perplexity.png"):
        (out / name).symlink_to(private)
    evaluate("--out", out)
    assert private.read_text() == "mine"

    (tmp_path / "run/checkpoints").mkdir()
    out.symlink_to(out.rename(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match="eval is a link"):
        results.folder_for(str(tmp_path / "run"))


def test_offloaded_keys_give_the_same_loss(evaluate):
    losses = [json.loads(evaluate(*more).stdout)["loss"] for more in ([], ["parallel.offload_keys=keys"])]
    assert losses[0] == losses[1] and Path("keys").is_dir()
