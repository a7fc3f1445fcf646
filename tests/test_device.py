"""What a machine with GPUs would meet, with stand-ins for torch's answers."""

import os
import subprocess
import sys
import sysconfig
from unittest import mock

import pytest
import torch
from tiny_run import write_job

from farspan import device, launcher
from farspan.config.load import load_stages
from farspan.errors import UserError
from farspan.parallel import ranks
from farspan.train import loop, machine

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def unusable_card(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv(launcher.CARDS, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))


def test_a_card_that_torch_cannot_use_is_refused_with_the_cause(unusable_card):
    with pytest.raises(UserError, match=r"built for CUDA 13\.0.*driver is too old"):
        device.default_device()


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_the_cpu_can_be_asked_for(unusable_card, monkeypatch, capsys, hidden):
    monkeypatch.setenv(launcher.CARDS, hidden)
    assert device.default_device() == CPU
    assert capsys.readouterr().err == ""


def test_a_cpu_build_says_that_it_leaves_the_card_idle(unusable_card, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert device.default_device() == CPU
    assert "built for the CPU alone" in capsys.readouterr().err


def test_each_rank_needs_its_own_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert device.default_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_SIZE", "4")
    with pytest.raises(UserError, match="4 ranks on this node need 4 GPUs, and it has 2"):
        device.default_device()


@pytest.mark.parametrize(("given", "taken"), [("4", "0,1"), ("4,5", "6"), ("0,5", "0,1,2")])
def test_cards_that_were_not_given_are_refused(given, taken):
    with pytest.raises(UserError, match=f"takes GPUs {taken}, but CUDA_VISIBLE_DEVICES gives only {given};"):
        launcher.within(launcher.cards(given), launcher.cards(taken))


def test_hidden_cards_stay_hidden():
    assert launcher.within([], ["0", "1"]) == []


def test_auto_is_bf16_only_where_the_card_has_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert device.dtype_of("auto", GPU) == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert device.dtype_of("auto", GPU) == device.dtype_of("auto", CPU) == torch.float32
    with pytest.raises(UserError, match="Tesla T4 has no bf16"):
        device.dtype_of("bf16", GPU)


def test_a_missing_compiler_is_refused_before_any_data_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    stages = load_stages(write_job(tmp_path), [f"run.dir={tmp_path / 'run'}", "train.compile=true"])
    with pytest.raises(UserError, match=r"there is no no-such-compiler.*train\.compile=false"):
        loop.train(stages)
    assert not (tmp_path / "prepared").exists()


def test_a_gpu_needs_pythons_headers_unless_nothing_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "connect", lambda: GPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    for settings in ([], ["train.compile=false", "model.kernel=triton"]):
        with pytest.raises(UserError, match="needs Python's headers"):
            machine.start(load_stages("tiny", settings))
    assert machine.start(load_stages("tiny", ["train.compile=false"])) == GPU
    (tmp_path / "Python.h").touch()
    assert machine.start(load_stages("tiny")) == GPU


def test_importing_farspan_sets_no_variable():
    # Libraries set some of their own as they load, so only an assignment made by our code counts.
    script = """
import importlib, os, pkgutil, sys
import farspan

def note(event, arguments):
    if event == "os.putenv":
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("farspan"):
            print(frame.f_globals["__name__"], arguments[0])

sys.addaudithook(note)
for module in pkgutil.walk_packages(farspan.__path__, "farspan."):
    if "triton" not in module.name:
        importlib.import_module(module.name)
"""
    bare = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name and name[:3] != "DS_"}
    done = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
