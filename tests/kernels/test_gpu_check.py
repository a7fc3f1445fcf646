"""launch/gpu_check.sh, rehearsed on the CPU so that it still works on the day that a GPU is at hand."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tiny import CPU
from torch.nn.attention.flex_attention import create_block_mask

from farspan.config.model import ModelConfig
from farspan.kernels import cpu, record
from farspan.kernels.mask import Mask

pytest.importorskip("triton")
from benchmarks import gpu, gpu_attention


def test_the_rehearsal_runs_every_part_and_records_nothing(tmp_path):
    def kept():
        return [path.exists() and path.read_bytes() for path in (gpu.RESULTS, record.PATH)]

    before, command = kept(), [gpu.ROOT / "launch" / "gpu_check.sh", "--cpu", "--minutes", "30"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable})
    out = tmp_path / "runs" / "gpu_check"
    assert done.returncode == 0, "".join(log.read_text()[-3000:] for log in out.glob("*.log"))
    assert kept() == before
    results = json.loads((out / "gpu.json").read_text())
    parts = results["parts"]
    assert results["versions"]["torch"] in torch.__version__
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(gpu.SHARES, "ok")
    assert "test_a_deepspeed_run_learns_and_resumes PASSED" in (out / "tests.log").read_text()
    timed = parts["attention"]["rows"] + parts["peers"]["rows"]
    assert {row["kernel"] for row in timed} == {"triton", "cpu", "cuDNN"}
    assert all(row["error"] < 3e-3 for row in timed + parts["sweep"]["rows"])
    assert [row["program"] for row in parts["step"]["rows"] if row["mfu"] > 0] == ["farspan", "transformers"]
    assert record.setup(CPU) in json.loads((out / "record.json").read_text())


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
    ("times", "spoilt_token", "beats"),
    [
        ([1, 2, 1, 2], None, ["cpu"]),
        ([1, 2, 1, 1.01], None, []),  # no real lead on packed documents
        ([1, 2, 1, 2], -1, []),
        ([1, 2, 1, 2], 0, []),  # outside the tail that the reference checks
    ],
)
def test_a_win_is_recorded_only_when_right_and_faster_in_every_case(tmp_path, monkeypatch, times, spoilt_token, beats):
    class Ours:
        __name__, backward = "triton", staticmethod(cpu.backward)

        def forward(self, *arguments):
            out, lse = cpu.forward(*arguments)
            if spoilt_token is not None:
                out[spoilt_token] += 1
            return out, lse

    clock = iter(times)
    monkeypatch.setattr(record, "PATH", tmp_path / "record.json")
    monkeypatch.setattr(gpu_attention, "choose", lambda *_: Ours())
    monkeypatch.setattr(gpu_attention.Bench, "milliseconds", lambda *_: next(clock))
    bench = replace(gpu_attention.Bench.of(ModelConfig(), on_cpu=True), lengths=(256,))
    assert len(list(gpu_attention.attention(bench))) == 4
    assert json.loads(record.PATH.read_text())[record.setup(CPU)][bench.key(None)]["beats"] == beats


@pytest.mark.parametrize("window", [None, 128, 300])
def test_flex_attention_is_given_the_blocks_that_its_own_builder_finds(window):
    mask = Mask((0, 5, 700, 768, 1024), 1024, window)
    ours = gpu_attention.flex_mask(mask, CPU)
    theirs = create_block_mask(ours.mask_mod, None, None, 1024, 1024, CPU)
    assert ours.mask_mod(0, 0, torch.arange(1024)[:, None], torch.arange(1024)).sum() == mask.pairs
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks, theirs.full_kv_num_blocks)
