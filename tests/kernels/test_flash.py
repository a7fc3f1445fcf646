"""Our calls to each flash library, against stand-ins that take its arguments and keep its conventions."""

import inspect
import random
import sys
from itertools import accumulate

import pytest
import torch
from gpu_cases import BLOCKS, SHAPES, random_mask, run, tensors, worst_error
from gpu_libraries import DISTRIBUTIONS, asked_for_determinism, launches
from tiny import CPU

from farspan.kernels import flash, gpu
from farspan.kernels.choose import TOLERANCE
from farspan.kernels.mask import Mask

EDGES = [Mask((0, 9), 1, None), Mask((0, 9), 1, 8), Mask((0, 9, 12), 12, 8), Mask((0, 9, 12), 12, 9)]
HALF = torch.float16


@pytest.fixture(params=flash.LIBRARIES)
def kernel(request, machine):
    machine(request.param)
    return flash.kernel(request.param)


def test_each_library_is_called_so_that_it_matches_fp64(kernel):
    for seed, mask in enumerate([*map(random_mask, range(14)), *EDGES, *BLOCKS]):
        options = {"add": seed % 5 == 2, "sink": 2.0 if seed % 3 == 0 else None}
        assert worst_error(kernel, mask, SHAPES[seed % 6], CPU, HALF, **options) <= TOLERANCE[HALF], mask


def test_the_window_counts_the_query(kernel):
    zeros, v = torch.zeros(6, 1, 8).half(), torch.arange(6.0).half()[:, None, None].expand(6, 1, 8)

    def means(window):
        return kernel.forward(zeros, zeros, v, Mask((0, 6), 6, window), None)[0][:, 0, 0].tolist()

    assert means(3) == [0, 0.5, 1, 2, 3, 4]
    assert means(1) == [0, 1, 2, 3, 4, 5]
    assert means(6) == means(99) == means(None) == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("seed", range(7))
def test_alibi_keeps_the_true_lse(machine, seed):
    machine("flash2")
    error = worst_error(flash.kernel("flash2"), random_mask(seed), (6, 2, 16), CPU, HALF, alibi=True, sink=1.0)
    assert error <= TOLERANCE[HALF]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_torchs_deterministic_mode_reaches_the_library(machine, monkeypatch, name):
    machine(name)
    for wanted in False, True:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda wanted=wanted: wanted)
        run(flash.kernel(name), EDGES[2], *tensors(EDGES[2], (2, 1, 8), CPU, HALF))
        assert asked_for_determinism[-1] is wanted


def test_a_mask_is_uploaded_once(machine, monkeypatch):
    machine()
    uploads, upload = [], gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda *x: uploads.append(x) or upload(*x))
    for _ in range(3):
        mask = Mask((0, 4, 23), 21, 5)
        run(flash.kernel("flash-torch"), mask, *tensors(mask, (2, 1, 8), CPU, HALF))
    assert len(uploads) == 2  # the bounds of the queries and of the keys


def test_the_backward_pass_of_a_few_keys_is_dealt_over_the_card(kernel):
    mask = Mask.block(150, 4)
    run(kernel, mask, *tensors(mask, (2, 1, 8), CPU, HALF))
    assert launches == [([4], 4), ([4] * 5, 4)]


def test_a_row_that_is_split_by_length_matches_fp64(machine, monkeypatch):
    machine("flash2")
    monkeypatch.setattr(flash, "BLOCK", 2)
    monkeypatch.setattr(flash, "SPARE_BLOCKS", 4)
    for seed in range(12):
        rng = random.Random(seed)
        lengths = [rng.choice([1, 2, 3, 5, 60]) for _ in range(6)] + [70, 2, 1, 3]
        mask = Mask((0, *accumulate(lengths)), sum(lengths) - rng.randrange(lengths[0]), [None, 7][seed % 2])
        launches.clear()
        options = {"alibi": seed % 4 == 0, "add": seed % 3 == 0, "sink": 1.0}
        assert worst_error(flash.kernel("flash2"), mask, (4, 2, 8), CPU, HALF, **options) <= TOLERANCE[HALF], mask
        assert len(launches) > 2


@pytest.mark.parametrize("name", ["flash3", "flash2", "flash-torch"])
@pytest.mark.parametrize(
    ("lengths", "most_calls"),
    [
        ([16384] + [256] * 32, 2),
        ([256] * 16 + [16384] + [256] * 16, 3),
        ([512] * 64, 1),
        ([int(random.Random(n).lognormvariate(6, 1.6)) + 1 for n in range(400)], 50),
    ],
    ids=["long first", "long in the middle", "even", "log-normal"],
)
def test_few_calls_launch_few_empty_blocks(machine, name, lengths, most_calls):
    machine(name)
    bands = flash.kernel(name).plan(Mask((0, *accumulate(lengths)), sum(lengths), 1024))
    blocks = [-(-torch.tensor(call.mask.bounds).diff() // 128) for band in bands for call in band.calls]
    launched, used = sum(len(x) * x.max() for x in blocks), sum(x.sum() for x in blocks)
    assert len(bands) <= most_calls
    assert launched <= 3.1 * used


def test_the_hubs_build_is_used_from_the_cache_and_fetched_only_by_name(machine):
    work = gpu.Workload(CPU, HALF, 4, 2, 8, None)
    machine()
    assert "not installed" in flash.obstacle("flash3", work)
    assert not sys.modules["kernels"].downloads
    assert worst_error(flash.kernel("flash3"), EDGES[2], (4, 2, 8), CPU, HALF) <= TOLERANCE[HALF]
    assert sys.modules["kernels"].downloads == [flash.HUB_BUILD]
    machine("hub")
    assert not flash.obstacle("flash3", work)
    assert not sys.modules["kernels"].downloads


def test_the_real_hub_client_takes_our_arguments():
    kernels = pytest.importorskip("kernels")
    inspect.signature(kernels.install_kernel).bind(flash.HUB_BUILD, version=flash.HUB_VERSION, local_files_only=True)
    inspect.signature(kernels.get_local_kernel).bind("folder")


def test_a_broken_install_is_passed_over_with_a_warning(machine, monkeypatch, capsys):
    machine("flash2")
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", None)
    assert flash.obstacle("flash2", gpu.Workload(CPU, HALF, 4, 2, 8, None))
    assert "flash-attn is installed but cannot be imported" in capsys.readouterr().err
