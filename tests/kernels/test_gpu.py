"""What only a GPU can show. `launch/gpu_check.sh --cpu` sets GPU_CHECK_ON_CPU to rehearse it under the interpreter."""

import os
from functools import partial

import pytest
import torch
from gpu_cases import BLOCKS, SHAPES, random_mask, run, tensors, worst_error
from tiny import random_row, tiny_config, tiny_model

from farspan.kernels import cudnn, flash, ranking
from farspan.kernels.choose import TOLERANCE, choose, self_check
from farspan.kernels.gpu import Workload
from farspan.kernels.loss import summed_loss
from farspan.kernels.mask import Mask
from farspan.model.attend import WholeRow
from farspan.model.decoder import Decoder

REAL = not os.environ.get("GPU_CHECK_ON_CPU")
pytestmark = [pytest.mark.gpu] if REAL else []
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
HALF = torch.bfloat16 if REAL else torch.float16
LONGEST = 1000 if REAL else 30
BACK_ENDS = ["triton", *flash.LIBRARIES] if REAL else ["triton"]
MODEL = ["model.layers=2", "model.pattern=LF", "model.dim=64", "model.heads=2", "model.kv_heads=1", "model.head_dim=32"]


def back_end(name, shape, alibi=False):
    if obstacle := ranking.obstacle(name, Workload(DEVICE, HALF, *shape, None, alibi)):
        pytest.skip(obstacle)
    return ranking.build(name)


@pytest.mark.parametrize("window", [None, 128, 1024] if REAL else [9])
def test_the_first_choice_passes_the_start_up_check(window):
    work = Workload(DEVICE, HALF, *((16, 4, 128) if REAL else (2, 1, 16)), window)
    best = ranking.candidates("auto" if REAL else "triton", work)[0]
    assert self_check(ranking.build(best), *work) <= TOLERANCE[HALF]


@pytest.mark.parametrize("shape", SHAPES if REAL else [], ids=str)
def test_cudnn_matches_fp64_on_long_documents(shape, monkeypatch):
    monkeypatch.setattr(cudnn, "LARGEST", 4096)  # so that documents which the reference can hold are cut too
    masks = [Mask((0, 4096), 4096, None), Mask((0, 70, 4870, 4900), 4900, None), Mask((0, 6400, 6500), 1000, None)]
    for number, mask in enumerate([*masks, Mask.block(700, 1600)]):
        options = {"add": number >= 2, "sink": 2.0 if number % 2 else None}
        assert worst_error(back_end("cudnn", shape), mask, shape, DEVICE, HALF, **options) <= TOLERANCE[HALF], mask


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_block_matches_fp64(name):
    for mask in [*BLOCKS, Mask.block(9000, 4)] if REAL else BLOCKS[1:2]:
        error = worst_error(back_end(name, SHAPES[0]), mask, SHAPES[0], DEVICE, HALF, add=True, sink=2.0)
        assert error <= TOLERANCE[HALF], mask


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
        loss = model(batch, WholeRow(batch.bounds), partial(summed_loss, targets=batch.targets, compile=True))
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
