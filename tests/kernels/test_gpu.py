"""What only a GPU can show. `launch/gpu_check.sh --cpu` sets GPU_CHECK_ON_CPU to rehearse it under the interpreter."""

import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from gpu_cases import SHAPES, random_mask, run, tensors, worst_error
from tiny import random_row, tiny_config, tiny_model

from farspan.kernels import flash
from farspan.kernels.choose import TOLERANCE, choose, describe
from farspan.kernels.loss import summed_loss
from farspan.kernels.mask import Mask
from farspan.model.attend import Packed
from farspan.model.decoder import Decoder

REAL = not os.environ.get("GPU_CHECK_ON_CPU")
pytestmark = [pytest.mark.gpu] if REAL else []
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
HALF = torch.bfloat16 if REAL else torch.float16
LONGEST = 1000 if REAL else 30
LIBRARIES = ["torch", "flash-attn 2", "flash-attn 3", "flash-attn 4"] if REAL else []
BACK_ENDS = ["triton", *(f"flash ({name})" for name in LIBRARIES)]
MODEL = ["model.layers=2", "model.pattern=LF", "model.dim=64", "model.heads=2", "model.kv_heads=1", "model.head_dim=32"]


def back_end(name, shape, alibi=False):
    if name == "triton":
        return choose(name, DEVICE, HALF, *shape, None)
    found = {describe(kernel): kernel for kernel in flash.candidates(DEVICE, shape[2], alibi)}
    return found.get(name) or pytest.skip(f"{name} is not installed, or does not take this case")


# First, since it takes longest.
def test_a_deepspeed_run_learns_and_resumes(tmp_path, monkeypatch):
    # Given --num_gpus, the launcher would ignore this variable and take a card that may be someone else's.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    text = tmp_path / "squares.txt"
    text.write_text("".join(f"The square of {n} is {n * n}.\n" for n in range(5000)))

    def train(folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--master_port", str(port)]
        settings = [*MODEL, "model.kernel=triton", f"run.dir={folder}", f"data.path={text}"]
        settings += ["data.vocab_size=300", f"data.length={2048 if REAL else 64}", "data.validation=0"]
        settings += ["train.steps=8", "train.save_every=4", "train.lr=0.01", "eval.every=0", "wandb.mode=disabled"]
        # Other tests cover the launcher on a CPU.
        command = [*launcher, "--module", "farspan.train"] if REAL else [sys.executable, "-m", "farspan.train"]
        done = subprocess.run([*command, "tiny", *settings], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    unbroken = train(tmp_path / "unbroken")
    assert unbroken[-1]["loss"] < unbroken[0]["loss"] - 0.3
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed" / "checkpoints").glob("step-*")))
    resumed = train(tmp_path / "resumed")
    assert resumed[:4] == unbroken[:4]  # timings included, so these were not run again
    assert resumed[4]["tokens_per_second"] != unbroken[4]["tokens_per_second"]
    assert [row["loss"] for row in resumed] == pytest.approx([row["loss"] for row in unbroken], rel=1e-3)


@pytest.mark.parametrize("shape", SHAPES if REAL else SHAPES[:1], ids=str)
@pytest.mark.parametrize("name", BACK_ENDS)
def test_matches_fp64(name, shape):
    masks = [random_mask(seed, LONGEST) for seed in range(14 if REAL else 1)]
    masks += [Mask((0, LONGEST), 1, None), Mask((0, LONGEST), 1, 9)]  # as in generation
    for number, mask in enumerate(masks):
        error = worst_error(back_end(name, shape), mask, shape, DEVICE, HALF, sink=2.0 if number % 2 else None)
        assert error <= TOLERANCE[HALF], mask


@pytest.mark.parametrize("alibi", [False, True])
@pytest.mark.parametrize("name", BACK_ENDS)
def test_fp16_alibi_and_adding_into_stored_gradients(name, alibi):
    kernel = back_end(name, (4, 2, 64), alibi)
    for mask in random_mask(0, LONGEST), random_mask(4, LONGEST):
        error = worst_error(kernel, mask, (4, 2, 64), DEVICE, torch.float16, alibi, add=True)
        assert error <= TOLERANCE[torch.float16]


def test_fp32_is_not_rounded_to_tf32():
    kernel = choose("auto" if REAL else "triton", DEVICE, torch.float32, 4, 2, 64, None)
    assert worst_error(kernel, random_mask(3, LONGEST), (4, 2, 64), DEVICE, torch.float32) <= TOLERANCE[torch.float32]


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("name", BACK_ENDS)
def test_repeats_bit_for_bit(name, window):
    mask = Mask((0, 3 * LONGEST, 4 * LONGEST), 4 * LONGEST, window)
    inputs = tensors(mask, SHAPES[0], DEVICE, HALF)
    torch.use_deterministic_algorithms(name != "triton")  # ours must not need it
    try:
        first, *others = (run(back_end(name, SHAPES[0]), mask, *inputs) for _ in range(10 if REAL else 2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("name", ["auto", "triton"] if REAL else ["triton"])
def test_a_step_neither_recompiles_nor_waits_as_documents_change(name, monkeypatch):
    import triton

    config = tiny_config(*MODEL, f"model.kernel={name}").model
    model = Decoder(config, compile=True).to(DEVICE, HALF)
    model.load_state_dict(tiny_model(*MODEL).state_dict())

    def step(lengths):
        batch = random_row(lengths, 256).to(DEVICE)
        loss = model(batch, Packed(batch.bounds), partial(summed_loss, targets=batch.targets, compile=True))
        loss.backward()
        return loss

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=None if REAL else "eager"):
        step([100, 156])
        compiled, set_sync_mode = [], torch.cuda.set_sync_debug_mode if REAL else lambda mode: None
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        set_sync_mode("error")
        try:
            with torch._dynamo.config.patch(error_on_recompile=True):
                losses = [step(lengths) for lengths in ([256], [1, 16, 33, 200], [7] * 30)]
        finally:
            set_sync_mode("default")
    assert not compiled
    assert torch.stack(losses).isfinite().all()
