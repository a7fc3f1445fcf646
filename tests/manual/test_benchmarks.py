import sys

from launching import ROOT, run


def test_the_benchmarks_still_run():
    shown = run(
        [sys.executable, "-m", "benchmarks", "attention", "train", "commands", "balance", "--quick"],
        cwd=ROOT,
        env={"COLUMNS": "200"},
    ).stdout
    assert all(
        peer in shown for peer in ("torch SDPA", "transformers, hybrid", "DeepSpeed's, synced", "dealt by turns")
    )
