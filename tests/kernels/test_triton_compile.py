"""The Triton kernels compiled for real cards with no GPU, from the arguments of a real launch."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
from gpu_cases import tensors

from farspan.kernels.mask import Mask

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so nothing compiles", allow_module_level=True)

from triton.backends.compiler import GPUTarget  # noqa: E402

from farspan.kernels.triton import launch, programs, spans  # noqa: E402

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # that one block may use
MASK = Mask((0, 64), 64, None)


@pytest.fixture
def build(monkeypatch):
    def build(card, shape, dtype=torch.bfloat16, mask=MASK, extras=False):
        """The three programs. `extras` turns on ALiBi and the adding into fp32."""
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{card}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", card, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        dout, q, k, v = tensors(mask, shape, "cpu", dtype)
        out, lse, dk = q.clone(), torch.empty(q.shape[:2]), torch.empty(k.shape, dtype=torch.float if extras else dtype)
        slopes, (first, ends) = torch.empty(shape[0]) if extras else None, spans(mask, q.device)
        tiles = launch.default_tiles(card // 10, dtype, shape[2])
        steps = [launch.forward(tiles, q, k, v, first, slopes, out, lse)]
        steps += launch.backward(tiles, (dout, q, k, v, out, lse), first, ends, slopes, (out, dk, dk), extras)
        return [getattr(programs, x.name).warmup(*x.arguments, grid=x.grid, **x.options) for x in steps]

    return build


def disassemble(program, folder):
    (folder / "program.cubin").write_bytes(program.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", folder / "program.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("card", "shape", "dtype"),
    [
        *((card, (16, 4, head_dim), torch.bfloat16) for card in (80, 90, 100) for head_dim in (64, 128, 256)),
        (86, (16, 4, 256), torch.float16),
        (86, (4, 2, 64), torch.float32),
        (90, (7, 1, 24), torch.float16),
    ],
    ids=str,
)
def test_fits_in_the_cards_memories(build, card, shape, dtype):
    for program in build(card, shape, dtype):
        assert 0 < program.metadata.shared <= SHARED_MEMORY[card]
        assert (program.metadata.tmem_size or 0) <= 512  # columns of Blackwell's tensor memory


@pytest.mark.parametrize(
    ("shape", "extras"),
    [((16, 4, 64), False), ((16, 4, 128), False), ((9, 3, 64), True), ((28, 4, 128), False)],
    ids=str,
)
def test_on_hopper_it_uses_the_fast_instructions_and_does_not_spill(build, tmp_path, shape, extras):
    for program in build(90, shape, extras=extras):
        listing = disassemble(program, tmp_path)
        assert re.search(r"STACK:(\d+)", listing)[1] == "0"
        assert "LDGSTS.E.BYPASS.128" in listing  # asynchronous 16-byte loads
        # When the assembler cannot overlap matrix instructions, it waits after every one.
        assert listing.count("HGMMA") > listing.count("WARPGROUP.DEPBAR") > 0
        assert not re.search(r"\b(HMMA|ATOM|ATOMG|RED|REDG)\.", listing)


def test_other_lengths_do_not_compile_again(build):
    expected = build(90, (16, 4, 64))
    for mask in Mask((0, 5, 77), 77, 9), Mask((0, 33), 1, None), Mask((0, 40, 41, 49), 48, 3), Mask((0, 1), 1, 1):
        assert build(90, (16, 4, 64), mask=mask) == expected
