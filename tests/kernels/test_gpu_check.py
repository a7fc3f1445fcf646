"""launch/gpu_check.sh, rehearsed on the CPU so that it still works on the day that a GPU is at hand.

The whole rehearsal takes minutes, so most parts run here in this process, or have only their commands checked.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from commands import command
from tiny import CPU
from torch.nn.attention.flex_attention import create_block_mask

from farspan.config.load import load_config
from farspan.config.model import ModelConfig
from farspan.kernels import cpu, record
from farspan.kernels.mask import Mask

pytest.importorskip("triton")
from benchmarks import gpu, gpu_attention, gpu_report, gpu_usage


def test_the_rehearsal_tunes_and_times_and_writes_only_to_its_folder(tmp_path):
    def kept():
        return [path.exists() and path.read_bytes() for path in (gpu.RESULTS, record.PATH)]

    before, out = kept(), tmp_path / "results"
    script = [gpu.ROOT / "launch" / "gpu_check.sh", "--cpu", "--out", out, "sweep", "attention"]
    done = subprocess.run(script, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable})
    assert done.returncode == 0, "".join(log.read_text()[-3000:] for log in out.glob("*.log"))
    assert kept() == before
    assert list(tmp_path.iterdir()) == [out]
    results = json.loads((out / "gpu.json").read_text())
    assert results["versions"]["torch"] == torch.__version__
    timed = [row for part in results["parts"].values() for row in part["rows"] if "auto" not in row]
    assert {row.get("kernel") for row in timed} == {None, "triton", "cpu", "SDPA cuDNN"}
    assert all(row["error"] < 3e-3 for row in timed)
    [entry] = json.loads((out / "record.json").read_text())["entries"].values()
    assert set(entry) == {"tiles", "order", "measured_on"}


@pytest.mark.parametrize(
    ("part", "cases"),
    [("train", ["train", "resume", "export"]), ("inference", ["train", "perplexity", "retrieval", "generate"])],
)
def test_the_commands_of_real_use_run(tmp_path, monkeypatch, part, cases):
    text = tmp_path / "squares.txt"
    text.write_text("".join(f"The square of {n} is {n * n}.\n" for n in range(1000)))
    monkeypatch.setattr(gpu_usage.Session, "farspan", lambda self, *arguments, ranks=1: command(*arguments).stdout)
    rows = list(getattr(gpu_usage, part)(gpu_usage.Session("1b", str(text), tmp_path, on_cpu=True)))
    assert [row.get("failed", row["case"]) for row in rows] == cases


@pytest.mark.parametrize("part", ["zero", "chunks", "ranks"])
def test_every_layout_is_a_valid_config_and_one_with_a_wrong_gradient_fails(tmp_path, monkeypatch, part):
    def train(self, name, arguments, ranks=1):
        config = load_config(arguments[0], arguments[1:])
        wrong = config.parallel.zero == 3 or config.train.chunk
        return [{"loss": 5.0, "grad_norm": 2.0 if wrong else 1.0}]

    monkeypatch.setattr(gpu_usage.Session, "train", train)
    monkeypatch.setattr(gpu_usage.Session, "figures", lambda *_: {})
    monkeypatch.setattr(gpu_usage.Session, "farspan", lambda *_: "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    rows = list(getattr(gpu_usage, part)(gpu_usage.Session("1b", "stdlib:", tmp_path, on_cpu=False)))
    assert len(rows) >= 5
    assert ["failed" in row for row in rows] == ["zero=3" in row["case"] or "chunk" in row["case"] for row in rows]


def test_the_targets_are_worked_out_from_the_parts():
    def timed(window, **times):
        rows = [{"window": window, "length": 32768, "documents": "one", "kernel": k, "ms": x} for k, x in times.items()]
        return [*rows, {"window": window, "auto": rows[0]["kernel"]}]

    run = {"case": "train", "mfu": 0.45, "peak_memory_bytes": 50, "planned_memory_bytes": 54}
    rows = {
        "train": [run, {"case": "resume"}, {"case": "export", "failed": ""}],
        "step": [{"case": "farspan", "mfu": 0.55, "tokens_per_second": 50}],
        "transformers": [{"tokens_per_second": 10}, {"out_of_memory": ""}, {"tokens_per_second": 20}],
        "attention": timed(None, cudnn=11, **{"SDPA cuDNN": 10}) + timed(128, triton=1, **{"flash-torch": 3}),
    }
    parts = {name: {"status": "ok", "rows": part} for name, part in rows.items()}
    found = gpu_report.targets(parts)
    assert [row["figure"] for row in found] == pytest.approx([2, 0.45, 0.08, 0.55, 2.5, 1.1, 3, None])
    assert [row["met"] for row in found] == [False, False, True, True, True, False, True, False]
    parts["transformers"]["status"] = "partial"
    assert gpu_report.targets(parts)[4]["figure"] is None
    assert not any(row["met"] for row in gpu_report.targets({}))


def test_a_part_that_fails_or_hangs_does_not_stop_the_others(tmp_path, monkeypatch):
    scripts, supervise = iter(["exit 3", "sleep 600", "true"]), gpu.supervise

    def instead(command, environment, seconds, log):
        script = next(scripts)
        return supervise(["sh", "-c", script], environment, 0.1 if "sleep" in script else seconds, log)

    monkeypatch.setattr(gpu, "supervise", instead)
    monkeypatch.setattr(gpu.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as stopped:
        gpu.main(["--cpu", "--out", str(tmp_path), "tests", "sweep", "step"])
    assert stopped.value.code
    parts = json.loads((tmp_path / "gpu.json").read_text())["parts"]
    assert [part["status"] for part in parts.values()] == ["failed", "out of time", "ok"]


@pytest.mark.parametrize(
    ("speed", "spoilt_token", "order"),
    [
        (2, None, ["triton", "cpu"]),
        (0.5, None, ["cpu", "triton"]),
        (2, -1, ["cpu", "triton"]),
        (2, 0, ["cpu", "triton"]),  # outside the tail that the reference checks
    ],
)
def test_a_kernel_leads_the_record_only_when_right_and_faster(tmp_path, monkeypatch, speed, spoilt_token, order):
    ran = []

    def forward(*arguments):
        ran.append(True)
        out, lse = cpu.forward(*arguments)
        if spoilt_token is not None:
            out[spoilt_token] += 1
        return out, lse

    kernels = {"cpu": cpu, "triton": SimpleNamespace(forward=forward, backward=cpu.backward)}
    monkeypatch.setattr(record, "PATH", tmp_path / "record.json")
    monkeypatch.setattr(gpu_attention.ranking, "build", kernels.get)
    monkeypatch.setattr(gpu_attention.Bench, "milliseconds", lambda *_: 1 / speed if ran and ran.pop() else 1)
    bench = replace(gpu_attention.Bench.of(ModelConfig(), on_cpu=True), lengths=(256,))
    assert list(gpu_attention.attention(bench))[-1]["auto"] == order[0]
    assert record.read(bench.work(None))["order"] == order


@pytest.mark.parametrize("window", [None, 128, 300])
def test_flex_attention_is_given_the_blocks_that_its_own_builder_finds(window):
    mask = Mask((0, 5, 700, 768, 1024), 1024, window)
    ours = gpu_attention.flex_mask(mask, CPU)
    theirs = create_block_mask(ours.mask_mod, None, None, 1024, 1024, CPU)
    assert ours.mask_mod(0, 0, torch.arange(1024)[:, None], torch.arange(1024)).sum() == mask.pairs
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
