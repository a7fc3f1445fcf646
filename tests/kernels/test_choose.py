"""Which kernel each kind of layer gets on each card, and what happens when that one fails its check."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import gpu_libraries
import pytest
import torch
from commands import command
from gpu_cases import tensors
from tiny import CPU, tiny_model

from farspan.config.model import ModelConfig
from farspan.errors import UserError
from farspan.generate import Continuation
from farspan.kernels import choose as choosing
from farspan.kernels import cpu, flash, ranking, record
from farspan.kernels.choose import TOLERANCE, choose, describe, self_check, settle
from farspan.kernels.gpu import Workload
from farspan.kernels.mask import Mask

launch = pytest.importorskip("farspan.kernels.triton.launch")

BF16 = torch.bfloat16
EVERYTHING = "flash4", "flash3", "flash2"
WORK = Workload(CPU, BF16, 16, 4, 128, 512)
MODEL = ModelConfig(layers=2, pattern="LF", window=40, heads=4, kv_heads=2, head_dim=16)


def best(name="auto", **changes):
    return ranking.candidates(name, WORK._replace(**changes))[0]


def chosen(window):
    return describe(choose("auto", CPU, BF16, 4, 2, 16, window))


@pytest.fixture
def no_compiler(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("farspan.kernels.triton.forward", fail)


@pytest.mark.parametrize(
    ("installed", "major", "head_dim", "local", "full"),
    [
        ([], 9, 128, "triton", "cudnn"),
        ([], 9, 256, "flash-torch", "cudnn"),
        ([], 10, 128, "flash-torch", "cudnn"),
        ([], 10, 256, "flash-torch", "flash-torch"),
        ([], 8, 128, "flash-torch", "flash-torch"),
        (["hub"], 9, 128, "flash3", "flash3"),
        (["flash2"], 9, 64, "triton", "cudnn"),
        (["flash3"], 10, 128, "flash-torch", "cudnn"),
        (EVERYTHING, 9, 256, "flash4", "flash4"),
        (EVERYTHING, 10, 256, "flash2", "flash4"),
        (EVERYTHING, 10, 192, "flash2", "flash2"),
        (EVERYTHING, 12, 128, "flash2", "flash2"),
    ],
)
def test_auto_takes_the_fastest_that_can_do_the_work(machine, installed, major, head_dim, local, full):
    machine(*installed, major=major)
    assert best(head_dim=head_dim) == local
    assert best(head_dim=head_dim, window=None) == full


def test_a_library_can_be_named(machine):
    machine(*EVERYTHING)
    for name in [*flash.LIBRARIES, "cudnn", "triton"]:
        assert ranking.candidates(name, WORK._replace(window=None)) == [name]
    assert best("flash") == best("cudnn") == "flash4"  # cuDNN leaves windows to auto
    assert best(alibi=True, window=None) == best("flash", alibi=True) == "flash2"
    with pytest.raises(UserError, match="this model has none"):
        settle(replace(MODEL, kernel="cudnn", pattern="L"), CPU, BF16)


@pytest.mark.parametrize(
    ("name", "major", "changes", "cause"),
    [
        ("flash", 0, {}, "needs a CUDA device"),
        ("flash", 9, {"dtype": torch.float32}, "train.precision=bf16"),
        ("flash", 9, {"head_dim": 36}, "head_dim=36"),
        ("flash", 9, {"head_dim": 264}, "head_dim=264"),
        ("flash", 9, {"alibi": True}, "only flash-attn 2 has ALiBi"),
        ("flash", 7, {}, "Ampere"),
        ("flash4", 9, {}, "pip install --pre flash-attn-4"),
        ("flash3", 8, {}, "Hopper"),
        ("cudnn", 10, {"window": None, "head_dim": 256}, "only on Hopper"),
    ],
)
def test_what_a_named_kernel_cannot_do_is_refused(machine, name, major, changes, cause):
    machine(major=major)
    with pytest.raises(UserError, match=cause):
        best(name, **changes)


@pytest.mark.parametrize("changes", [{"dtype": torch.float32}, {"head_dim": 36}, {"alibi": True}])
def test_auto_falls_back_to_triton_and_never_to_the_reference(machine, monkeypatch, changes):
    machine(major=8)
    assert best(**changes) == "triton"
    monkeypatch.setattr(ranking, "find_spec", lambda name: None)
    for name in "auto", "triton":
        with pytest.raises(UserError, match="pip install triton"):
            best(name, **changes)


def test_deterministic_mode_turns_cudnn_off_even_after_it_was_chosen(machine, monkeypatch):
    machine()
    assert chosen(None) == "cudnn"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert chosen(None) == "flash-torch"


def test_the_record_overrules_the_design_for_its_generation_of_cards_under_any_triton(machine):
    machine()
    tiles = dict.fromkeys(launch.PROGRAMS, (16, 32, 4, 2))
    record.update(WORK, tiles=tiles, measured_on="triton 0.1")
    record.update(WORK, order=["flash-torch", "triton"])
    assert best() == best(heads=8, kv_heads=2) == "flash-torch"
    for other in {"window": 513}, {"head_dim": 64}, {"dtype": torch.float16}, {"kv_heads": 8}:
        assert best(**other) == "triton"
    _, q, k, _ = tensors(Mask((0, 1), 1, None), (16, 4, 128), CPU, BF16)
    assert launch.best_tiles(q, k, 512, False) == tiles != launch.best_tiles(q, k, 513, False)
    assert launch.best_tiles(q, k, 512, True) != tiles
    machine("flash3")
    assert ranking.candidates("auto", WORK) == ["flash3", "flash-torch", "triton"]
    machine(major=8)
    assert launch.best_tiles(q, k, 512, False) != tiles


def test_auto_says_what_failed_and_later_calls_keep_to_the_next_best(machine, no_compiler, monkeypatch, capsys):
    machine()
    lines = settle(MODEL, CPU, BF16)
    warning = capsys.readouterr().err
    assert "kernel triton failed its check for window 40: RuntimeError: Failed to find C compiler" in warning
    assert lines[0].startswith("kernel: flash-torch for window 40, within")
    assert lines[1].startswith("kernel: cudnn for full layers, within")
    assert gpu_libraries.cudnn_plans
    monkeypatch.delattr(choosing, "self_check")
    assert (chosen(40), chosen(None)) == ("flash-torch", "cudnn")


def test_a_gpu_checks_its_choice_outside_training_too(machine, no_compiler, capsys):
    machine()
    assert chosen(40) == chosen(40) == "flash-torch"
    assert capsys.readouterr().err.count("failed its check") == 1
    with pytest.raises(UserError, match=r"C compiler. Set another model.kernel"):
        choose("triton", CPU, BF16, 4, 2, 16, 40)


def test_full_layers_are_also_checked_at_the_heads_that_sequence_parallelism_leaves(machine, monkeypatch):
    machine("flash3")
    checked = []
    monkeypatch.setattr(choosing, "self_check", lambda kernel, *work: checked.append(work[2:6]) or 0.0)
    settle(MODEL, CPU, BF16, head_split=4)
    assert checked == [(4, 2, 16, 40), (4, 2, 16, None), (1, 1, 16, None)]


@pytest.mark.parametrize(
    ("installed", "major", "advice"),
    [([], 9, "model.kernel=flash3"), ([], 10, "flash-attn-4"), (["flash3"], 9, None), ([], 8, None)],
)
def test_start_up_says_when_an_install_would_be_faster(machine, installed, major, advice):
    machine(*installed, major=major)
    model = replace(MODEL, pattern="F")
    _, *said = settle(model, CPU, BF16)
    assert [advice in line for line in said] == ([True] if advice else [])
    assert len(settle(replace(model, kernel="flash-torch"), CPU, BF16)) == 1
    record.update(Workload(CPU, BF16, 4, 2, 16, None), order=["cudnn", "flash4", "flash3"])
    assert len(settle(model, CPU, BF16)) == 1


@pytest.mark.parametrize(
    ("broken", "missing", "expected"),
    [
        (["flash3"], [], "kernel: cudnn"),
        ([], ["flash3", "cudnn"], "kernel: flash-torch"),
        (["flash3", "cudnn", "flash-torch", "triton"], [], "kernel triton failed"),
    ],
)
def test_all_ranks_take_what_passes_on_the_worst_of_them(machine, monkeypatch, broken, missing, expected):
    machine("flash3")
    this, values, barrier, obstacle = threading.local(), [None, None], threading.Barrier(2), ranking.obstacle

    def gather(value):
        values[this.rank] = value
        barrier.wait(60)
        gathered = list(values)
        barrier.wait(60)
        return gathered

    def run_rank(rank):
        this.rank = rank
        try:
            return settle(replace(MODEL, pattern="F"), CPU, BF16, gather)[0]
        except UserError as error:
            return str(error)

    monkeypatch.setattr(ranking, "obstacle", lambda name, work: (this.rank and name in missing) or obstacle(name, work))
    monkeypatch.setattr(
        choosing, "self_check", lambda kernel, *_: 1 / (not this.rank or describe(kernel) not in broken)
    )
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_rank, range(2))
    assert first == second
    assert first.startswith(expected)


def test_a_whole_step_through_the_libraries_matches_one_plain_process(machine, monkeypatch):
    machine(major=10)
    monkeypatch.setattr(choosing, "self_check", lambda *_: 0.0)  # so that every call below is the model's
    settings = "model.layers=2 model.pattern=LF model.sink_tokens=3 model.learned_sinks=true train.precision=bf16"
    command("verify", "tiny", *settings.split(), "train.chunk=256")
    assert gpu_libraries.cudnn_plans and gpu_libraries.launches


def test_decoding_keeps_sdpa_from_cudnn(monkeypatch):
    sdpa, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*arguments)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    continuation = Continuation(tiny_model(), [[1, 2, 3]], max_tokens=2)
    for _ in range(2):
        continuation.step(continuation.last)
    assert allowed and not any(allowed)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("window", [1, 2, 128, 4096])
@pytest.mark.parametrize("head_dim", [16, 128])
def test_the_check_passes_rounding_and_catches_a_window_off_by_one(window, head_dim):
    work = CPU, BF16, 2, 1, head_dim, window
    assert self_check(cpu, *work) < TOLERANCE[BF16] / 2

    def wider(call):
        return lambda *x: call(*(replace(y, window=window + 1) if isinstance(y, Mask) and y.window else y for y in x))

    wrong = SimpleNamespace(__name__="wrong", forward=wider(cpu.forward), backward=wider(cpu.backward))
    with pytest.raises(UserError, match="off the reference"):
        self_check(wrong, *work)


def test_the_check_catches_a_backward_pass_that_ignores_the_merged_output():
    def backward(dout, q, k, v, out, lse, mask, slopes, into=None):
        return cpu.backward(dout, q, k, v, *cpu.forward(q, k, v, mask, slopes), mask, slopes, into)

    with pytest.raises(UserError, match="off the reference"):
        self_check(SimpleNamespace(__name__="wrong", forward=cpu.forward, backward=backward), CPU, BF16, 2, 1, 16, None)
