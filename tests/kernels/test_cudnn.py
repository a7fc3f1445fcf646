"""Our cutting and padding for cuDNN, against a stand-in that keeps its rules, and against torch's own shape rules."""

import random
from itertools import accumulate

import pytest
import torch
from gpu_cases import BLOCKS, SHAPES, random_mask, run, tensors, worst_error
from gpu_libraries import cudnn_plans, launches
from tiny import CPU

from farspan.kernels import cudnn, ranking, reference
from farspan.kernels.choose import TOLERANCE, relative_error
from farspan.kernels.mask import Mask

HALF = torch.float16


def cudnn_calls(mask):
    return [call.mask for band in cudnn.kernel(reference).plan(mask) for call in band.calls if call.kernel != reference]


@pytest.mark.parametrize("seed", range(24))
def test_matches_fp64_on_random_rows(machine, seed):
    machine()
    drawn = random_mask(seed, longest=[100, 330][seed % 2])
    mask = Mask(drawn.bounds, drawn.queries, None)
    options = {"add": seed % 3 == 1, "sink": 2.0 if seed % 4 < 2 else None}
    assert worst_error(ranking.build("cudnn"), mask, SHAPES[seed % 6], CPU, HALF, **options) <= TOLERANCE[HALF]


@pytest.mark.parametrize("mask", BLOCKS, ids=str)
def test_a_block_matches_fp64(machine, mask):
    machine()
    for add in False, True:
        assert worst_error(ranking.build("cudnn"), mask, (4, 2, 16), CPU, HALF, add=add, sink=1.0) <= TOLERANCE[HALF]


def test_padding_stays_out_of_the_gradients_when_scores_are_far_below_zero(machine):
    machine()
    mask = Mask((0, 110), 70, None)
    dout, q, k, v = tensors(mask, (2, 1, 16), CPU, HALF)
    q[..., 0], k[..., 0] = 4, -120  # a zero key would score 120 more than any real one
    got = run(ranking.build("cudnn"), mask, dout, q, k, v)
    expected = run(reference, mask, *(x.double() for x in (dout, q, k, v)))
    got[2][..., 0] = expected[2][..., 0] = 0  # this part of dq is rounding, times 120
    assert max(map(relative_error, got, expected)) <= TOLERANCE[HALF]


def test_a_plan_never_meets_another_layout_of_the_output(machine):
    machine()
    kernel, mask = ranking.build("cudnn"), Mask((0, 64), 64, None)
    dout, q, k, v = tensors(mask, (4, 2, 16), CPU, HALF)
    out, lse = kernel.forward(q, k, v, mask, None)
    heads_first = out.transpose(0, 1).contiguous().transpose(0, 1)
    one = kernel.backward(dout, q, k, v, out, lse, mask, None)
    other = kernel.backward(dout.contiguous(), q, k, v, heads_first, lse.contiguous(), mask, None)
    assert all(map(torch.equal, one, other))
    assert len(cudnn_plans) == 1
    assert not launches


def test_one_document_of_a_round_length_is_one_call_with_no_copy(monkeypatch):
    """On the meta device, where torch's own rules for the two ops give the shapes."""
    mask = Mask((0, 32768), 32768, None)
    assert cudnn_calls(mask) == [mask]
    q, k, v = torch.empty(32768, 24, 128, dtype=torch.bfloat16, device="meta").split([16, 4, 4], 1)
    assert all(x.stride(2) == q.stride(0) for x in cudnn._inputs(q, k, v, mask))
    out, lse, *gradients = run(cudnn.kernel(reference), mask, q, q, k, v)
    assert [x.shape for x in (out, lse, *gradients)] == [q.shape, q.shape[:2], q.shape, k.shape, v.shape]
    assert all(x.is_contiguous() for x in (out, *gradients))


def test_any_lengths_need_few_shapes_and_little_padding():
    rng = random.Random(0)
    shapes, pairs, by_cudnn, padded = set(), 0, 0, 0
    for _ in range(1500):
        lengths = [int(2 ** rng.uniform(12, 18)) for _ in range(3)]
        earlier = rng.choice([0, rng.randrange(lengths[0])])
        pairs += sum(n * (n + 1) // 2 for n in lengths) - earlier * (earlier + 1) // 2
        for call in cudnn_calls(Mask((0, *accumulate(lengths)), sum(lengths) - earlier, None)):
            size = cudnn.padded_size(call.queries)
            shapes.add((size, None if call.causal else call.keys))
            by_cudnn += call.queries * (call.queries + 1) // 2 if call.causal else call.queries * call.keys
            padded += size * (size + 1) // 2 if call.causal else size * call.keys
    sizes = {cudnn.padded_size(n) for n in range(1, cudnn.LARGEST + 1)}
    assert len(sizes) == 64 and all(size % 128 == 0 for size in sizes)
    assert shapes <= {(size, keys) for size in sizes for keys in (None, *(512 << n for n in range(8)))}
    assert 0.99 * pairs < by_cudnn <= pairs
    assert padded < 1.02 * by_cudnn
