"""The Triton kernels under the interpreter, which runs in a process of its own because it is chosen at import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from attention_cases import assert_match, inputs
from gpu_cases import BLOCKS, SHAPES, random_mask, run, tensors, worst_error
from tiny import CPU, dense_attention

import farspan
from farspan.errors import UserError
from farspan.kernels import gpu
from farspan.kernels.attention import Call, attend
from farspan.kernels.choose import TOLERANCE, choose, relative_error
from farspan.kernels.mask import Mask

pytest.importorskip("triton")
BODIES = {}


@pytest.fixture(scope="module")
def interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            # Deterministic mode fills new tensors with NaN, so a result that is never written shows.
            pool.submit(torch.use_deterministic_algorithms, True).result()
        yield pool


def call_body(name, case):
    BODIES[name](*case)


def interpreted(*cases):
    """Runs a test in the interpreter's process, once for each tuple of arguments."""

    def decorate(body):
        BODIES[body.__name__] = body

        @pytest.mark.parametrize("case", cases or [()], ids=str)
        def test(interpreter, case):
            interpreter.submit(call_body, body.__name__, case).result()

        return test

    return decorate


def kernel():
    return choose("triton", CPU, torch.float32, 1, 1, 32, None)


@interpreted(*((seed, torch.float32 if seed < 7 else torch.float16) for seed in range(14)))
def test_matches_fp64_on_random_shapes(seed, dtype):
    options = {"alibi": seed % 4 == 1, "add": seed % 5 == 2, "sink": 2.0 if seed % 3 == 0 else None}
    assert worst_error(kernel(), random_mask(seed), SHAPES[seed % 6], CPU, dtype, **options) <= TOLERANCE[dtype]


@interpreted(*enumerate(BLOCKS))
def test_a_block_matches_fp64(number, mask):
    with mock.patch.object(gpu, "SHARE", 32):  # so that the keys are copied
        error = worst_error(kernel(), mask, (6, 2, 24), CPU, torch.float32, add=number % 2 == 0, sink=2.0)
    assert error <= TOLERANCE[torch.float32]


@interpreted((None, 3, 4, 4), (8, 3, 4, 4), (9, 3, 8, 2), (7, 1, 2, 4), (8, 1, 2, 4), (10, 2, 4, 4))
def test_tiny_tiles_meet_every_alignment_of_an_edge(window, group, rows, keys):
    from farspan.kernels.triton import launch

    tiles = dict.fromkeys(launch.PROGRAMS, launch.Tile(rows, keys, 4, 1))
    with mock.patch.object(launch, "best_tiles", return_value=tiles):
        assert worst_error(kernel(), Mask((0, 17, 18, 23), 14, window), (group, 1, 16), CPU, torch.float32) <= 1e-5


@interpreted((None, 150, torch.float32), (20, 97, torch.float16), (1, 150, torch.float32), (70, 1, torch.float32))
def test_through_the_public_function(window, queries, dtype):
    lengths = [70, 1, 79]
    assert_match(
        lambda *x: farspan.attention(*x, window=window, doc_lengths=lengths, kernel="triton"),
        lambda *x: dense_attention(*x, lengths, window),
        [x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs(queries, 150, 6, 2, 20, 0)],
        dtype,
    )


@interpreted()
def test_the_window_counts_the_query():
    zeros, v = torch.zeros(6, 1, 1), torch.arange(6.0)[:, None, None]

    def means(window):
        return farspan.attention(zeros, zeros, v, window=window, kernel="triton").flatten().tolist()

    assert means(3) == pytest.approx([0, 0.5, 1, 2, 3, 4])
    assert means(1) == pytest.approx([0, 1, 2, 3, 4, 5])
    assert means(6) == means(99) == means(None) == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5])


@interpreted((Mask((0, 1024), 1024, 64),), (Mask(tuple(range(0, 1025, 64)), 1024, None),))
def test_only_visible_tiles_are_visited(mask):
    from triton.runtime.interpreter import interpreter_builder as builder

    with mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as dot:
        run(kernel(), mask, *tensors(mask, (2, 1, 32), CPU, torch.float32))
    area = sum(a.data.size * b.data.shape[1] for (a, b, *_), _ in dot.call_args_list) / 32
    # Nine products of two heads. The whole causal triangle would be 8 and 16 times the visible pairs.
    assert 1 <= area / (9 * 2 * mask.pairs) <= 2.1


@interpreted()
def test_offsets_past_two_to_the_31():
    mask, stride = Mask((0, 600), 600, 40), 2**22
    near = tensors(mask, (2, 1, 32), CPU, torch.float16)
    # 4.7 GiB of addresses, of which 600 pages are touched. Made from a bare storage, which is not filled with NaN.
    memory = torch.empty(0, dtype=torch.float16).set_(torch.UntypedStorage(2 * 600 * stride))
    far = [memory.as_strided(x.shape, (stride, 32, 1), 64 * n).copy_(x) for n, x in enumerate(near)]
    assert all(map(torch.equal, run(kernel(), mask, *far), run(kernel(), mask, *near)))


@interpreted()
def test_compiles_into_one_graph():
    mask, back_end = Mask((0, 40, 70), 60, 9), kernel()
    dout, *rest = tensors(mask, (4, 2, 32), CPU, torch.float32)
    leaves = [x.clone().requires_grad_() for x in rest]

    def layer(q, k, v):
        return attend(2 * q, k, v, Call(back_end, mask))

    outs = layer(*leaves), torch.compile(layer, fullgraph=True, backend="aot_eager")(*leaves)
    expected, got = ((out, *torch.autograd.grad(out, leaves, dout)) for out in outs)
    assert max(map(relative_error, got, expected)) == 0


@interpreted()
def test_one_graph_of_the_ops_serves_any_documents():
    ops = kernel()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def both(dout, q, k, v, first, ends):
        out, lse = ops.forward_op(q, k, v, first, None, 9)
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        return out, lse, ops.backward_op([dout, q, k, v, out, lse], first, ends, None, 9, dk, dv, False), dk, dv

    for bounds in (0, 50), (0, 1, 17, 50), (0, 32, 50):
        mask = Mask(bounds, 50, 9)
        given = tensors(mask, (4, 2, 32), CPU, torch.float32)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert all(map(torch.equal, both(*given, *ops.spans(mask, CPU)), run(ops, mask, *given)))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "cause"),
    [(torch.bfloat16, 32, "gets bf16 wrong"), (torch.float64, 32, "float64"), (torch.float32, 264, "head_dim=264")],
)
def test_what_the_interpreter_cannot_do_is_refused(interpreter, dtype, head_dim, cause):
    with pytest.raises(UserError, match=cause):
        interpreter.submit(choose, "triton", CPU, dtype, 1, 1, head_dim, None).result()


def test_a_cpu_without_the_interpreter_is_refused(monkeypatch):
    monkeypatch.setattr("farspan.kernels.triton.INTERPRETED", False)
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        kernel()
