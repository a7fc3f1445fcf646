"""Our calls to each flash library, against stand-ins that take its arguments and keep its conventions."""

import sys
from importlib import metadata
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from gpu_cases import SHAPES, random_mask, run, tensors, worst_error
from tiny import CPU

from farspan.errors import UserError
from farspan.kernels import choose as choosing
from farspan.kernels import flash, record
from farspan.kernels.choose import TOLERANCE, choose, describe
from farspan.kernels.mask import Mask

CUDA = torch.device("cuda")
EVERYTHING = "flash-attn-4", "flash-attn-3", "flash-attn"
asked_for_determinism = []


def documents(q, k, cu_q, cu_k, max_q, max_k, causal, left, right, scale=None, slopes=None):
    """Each document's queries, keys, scale and bias [H, t, s], by the rules of FlashAttention-2's C++."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max() and type(max_q) is type(max_k) is int
    left, right = -1 if left >= max_k else left, 0 if causal else right
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        key = torch.arange(k1 - k0)
        age = key[-(q1 - q0) :, None] - key
        hidden = ((age > left) & (left >= 0)) | ((-age > right) & (right >= 0))
        bias = torch.zeros(q.shape[1], *age.shape).masked_fill(hidden, -torch.inf)
        if slopes is not None:
            assert slopes.dtype == torch.float32 and slopes.is_contiguous()
            bias += slopes[:, None, None] * (key if left < 0 and right == 0 else -age.abs())
        yield slice(q0, q1), slice(k0, k1), scale or q.shape[2] ** -0.5, bias


def widened(heads, *inputs):
    for x in inputs:
        assert x.dtype in (torch.float16, torch.bfloat16) and x.stride(2) == 1 and x.data_ptr() % 16 == 0
        assert x.shape[2] % 8 == x.stride(0) % 8 == x.stride(1) % 8 == 0
    return [x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in inputs]


def forward(q, k, v, *how):
    queries, keys, values = widened(q.shape[1], q, k, v)
    scores = [(queries[:, t] @ keys[:, s].mT * scale + bias, s) for t, s, scale, bias in documents(q, k, *how)]
    out = torch.cat([x.softmax(-1) @ values[:, s] for x, s in scores], 1)
    return out.transpose(0, 1).to(q.dtype).contiguous(), torch.cat([x.logsumexp(-1) for x, _ in scores], 1)


def backward(dout, q, k, v, out, lse, *how, results=None, deterministic=None):
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and lse.dtype == torch.float32
    asked_for_determinism.append(deterministic)
    douts, queries, keys, values, outs = widened(q.shape[1], dout, q, k, v, out)
    dq, dk, dv = map(torch.zeros_like, (queries, keys, values))
    for t, s, scale, bias in documents(q, k, *how):
        weights = (queries[:, t] @ keys[:, s].mT * scale + bias - lse[:, t, None]).exp()
        dscores = scale * weights * (douts[:, t] @ values[:, s].mT - (douts * outs)[:, t].sum(-1, keepdim=True))
        dq[:, t], dk[:, s], dv[:, s] = dscores @ keys[:, s], dscores.mT @ queries[:, t], weights.mT @ douts[:, t]
    sums = [x.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1) for x, like in ((dq, q), (dk, k), (dv, v))]
    return tuple(x.copy_(y) for x, y in zip(results or map(torch.empty_like, (q, k, v)), sums, strict=True))


# fmt: off
def torch_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *,
                  window_size_left=-1, window_size_right=-1):
    assert not dropout and not debug
    out, lse = forward(q, k, v, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def torch_backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, unused, *,
                   window_size_left=-1, window_size_right=-1):
    assert not dropout
    return backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)


def two_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal,
                window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None):
    assert not dropout_p and not softcap
    how = cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right, softmax_scale, alibi_slopes
    return *forward(q, k, v, *how), None, None


def two_backward(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal,
                 window_size_left, window_size_right, softcap, alibi_slopes, deterministic):
    assert not dropout_p and not softcap
    how = cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right, softmax_scale, alibi_slopes
    backward(dout, q, k, v, out, lse, *how, results=(dq, dk, dv), deterministic=deterministic)


def three_forward(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False,
                  window_size_left=-1, window_size_right=-1, num_splits=0):
    how = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, window_size_left, window_size_right
    return *forward(q, k, v, *how), None, None


def three_backward(dout, q, k, v, out, lse, dq, dk, dv, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                   is_causal=False, window_size_left=-1, window_size_right=-1, deterministic=False):
    how = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, window_size_left, window_size_right
    backward(dout, q, k, v, out, lse, *how, results=(dq, dk, dv), deterministic=deterministic)


def four_rules(*, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False,
               window_size_left=None, window_size_right=None):
    sides = window_size_left, window_size_right
    assert all(side is None or side >= 0 for side in sides)  # unlimited is None here
    return cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, *(-1 if x is None else x for x in sides)
# fmt: on


def four_forward(q, k, v, *, return_lse=False, **rules):
    out, lse = forward(q, k, v, *four_rules(**rules))
    return out, lse if return_lse else None, None, None, None


def four_backward(q, k, v, out, dout, lse, *, deterministic=False, **rules):
    return backward(dout, q, k, v, out, lse, *four_rules(**rules), deterministic=deterministic)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes up a card and the distributions installed beside it."""
    modules = {
        "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=four_forward, _flash_attn_bwd=four_backward),
        "flash_attn_3._C": SimpleNamespace(),
        "flash_attn.flash_attn_interface": SimpleNamespace(
            _flash_attn_varlen_forward=two_forward, _flash_attn_varlen_backward=two_backward
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.ops, "flash_attn_3", SimpleNamespace(fwd=three_forward, bwd=three_backward))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(record, "PATH", tmp_path / "record.json")
    real_version = metadata.version

    def set_up(*installed, major=9, card="H100"):
        def version(name):
            if name in EVERYTHING and name not in installed:
                raise metadata.PackageNotFoundError(name)
            return "1" if name in EVERYTHING else real_version(name)

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
        flash._installed.cache_clear()
        record.measured.cache_clear()

    # Registered with the dispatcher, so that our calls are bound by the real ops' schemas.
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_flash_attention_forward", torch_forward, "CPU")
        aten.impl("_flash_attention_backward", torch_backward, "CPU")
        yield set_up
    flash._installed.cache_clear()
    record.measured.cache_clear()


def chosen(name="auto", dtype=torch.bfloat16, head_dim=128, window=512, alibi=False, device=CUDA):
    return choose(name, device, dtype, 16, 4, head_dim, window, alibi)


EDGES = [Mask((0, 9), 1, None), Mask((0, 9), 1, 8), Mask((0, 9, 12), 12, 8), Mask((0, 9, 12), 12, 9)]


@pytest.mark.parametrize("installed", [*EVERYTHING, "nothing"])
def test_each_library_is_called_so_that_it_matches_fp64(machine, installed):
    machine(installed)
    for seed, mask in enumerate([*map(random_mask, range(14)), *EDGES]):
        options = {"add": seed % 5 == 2, "sink": 2.0 if seed % 3 == 0 else None}
        error = worst_error(chosen(), mask, SHAPES[seed % 6], CPU, torch.float16, **options)
        assert error <= TOLERANCE[torch.float16], mask


@pytest.mark.parametrize("installed", [*EVERYTHING, "nothing"])
def test_the_window_counts_the_query(machine, installed):
    machine(installed)
    zeros, v = torch.zeros(6, 1, 8).half(), torch.arange(6.0).half()[:, None, None].expand(6, 1, 8)

    def means(window):
        return chosen().forward(zeros, zeros, v, Mask((0, 6), 6, window), None)[0][:, 0, 0].tolist()

    assert means(3) == [0, 0.5, 1, 2, 3, 4]
    assert means(1) == [0, 1, 2, 3, 4, 5]
    assert means(6) == means(99) == means(None) == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("seed", range(7))
def test_alibi_goes_to_flash_attn_2_and_keeps_the_true_lse(machine, seed):
    machine(*EVERYTHING)
    error = worst_error(chosen(alibi=True), random_mask(seed), (6, 2, 16), CPU, torch.float16, alibi=True, sink=1.0)
    assert error <= TOLERANCE[torch.float16]


@pytest.mark.parametrize("installed", EVERYTHING)
def test_torchs_deterministic_mode_reaches_the_library(machine, monkeypatch, installed):
    machine(installed)
    for wanted in False, True:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda wanted=wanted: wanted)
        run(chosen(), EDGES[2], *tensors(EDGES[2], (2, 1, 8), CPU, torch.float16))
        assert asked_for_determinism[-1] is wanted


def test_a_mask_is_uploaded_once(machine, monkeypatch):
    machine()
    uploads, upload = [], flash.upload
    monkeypatch.setattr(flash, "upload", lambda *x: uploads.append(x) or upload(*x))
    for _ in range(3):
        mask = Mask((0, 4, 23), 21, 5)
        run(chosen(), mask, *tensors(mask, (2, 1, 8), CPU, torch.float16))
    assert len(uploads) == 2  # the bounds of the queries and of the keys


@pytest.mark.parametrize(
    ("installed", "major", "head_dim", "expected"),
    [
        (EVERYTHING, 9, 128, "flash (flash-attn 4)"),
        (EVERYTHING, 9, 256, "flash (flash-attn 3)"),
        (EVERYTHING, 8, 128, "flash (flash-attn 2)"),
        (["flash-attn-3"], 10, 128, "flash (torch)"),
        ([], 9, 128, "flash (torch)"),
    ],
)
def test_the_fastest_library_that_can_do_the_job_is_named(machine, installed, major, head_dim, expected):
    machine(*installed, major=major)
    assert describe(chosen("flash", head_dim=head_dim)) == describe(chosen(head_dim=head_dim)) == expected


def test_a_broken_install_is_passed_over_with_a_warning(machine, monkeypatch, capsys):
    machine("flash-attn")
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", None)
    assert describe(chosen()) == "flash (torch)"
    assert "flash-attn is installed but cannot be imported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("major", "job", "cause"),
    [
        (9, {"device": CPU}, "needs a CUDA device"),
        (9, {"dtype": torch.float32}, "train.precision=bf16"),
        (9, {"head_dim": 36}, "head_dim=36"),
        (9, {"head_dim": 264}, "head_dim=264"),
        (9, {"alibi": True}, "only flash-attn 2 has ALiBi"),
        (7, {}, "Ampere"),
    ],
)
def test_what_flash_cannot_do_is_refused(machine, major, job, cause):
    machine(major=major)
    with pytest.raises(UserError, match=cause):
        chosen("flash", **job)


@pytest.mark.parametrize("job", [{"dtype": torch.float32}, {"head_dim": 36}, {"alibi": True}])
def test_auto_falls_back_to_triton_and_never_to_the_reference(machine, monkeypatch, job):
    pytest.importorskip("triton")
    machine()
    assert describe(chosen(**job)) == "triton"
    monkeypatch.setattr(choosing, "find_spec", lambda name: None)
    for name in "auto", "triton":
        with pytest.raises(UserError, match="pip install triton"):
            chosen(name, **job)


def test_auto_takes_triton_only_where_the_record_shows_it_faster(machine, monkeypatch):
    launch = pytest.importorskip("farspan.kernels.triton.launch")
    machine()
    assert describe(chosen()) == "flash (torch)"
    tiles = dict.fromkeys(launch.PROGRAMS, (16, 32, 4, 2))
    for window, beats in (512, ["flash (torch)"]), (4096, []):
        record.add(CUDA, {record.shape(torch.bfloat16, 16, 4, 128, window): {"tiles": tiles, "beats": beats}})
    assert describe(chosen()) == "triton"
    q, k = (SimpleNamespace(device=CUDA, is_cuda=True, dtype=torch.bfloat16, shape=(9, n, 128)) for n in (16, 4))
    assert launch.best_tiles(q, k, 512, False) == tiles != launch.best_tiles(q, k, 513, False)

    for other in {"window": 4096}, {"window": 513}, {"head_dim": 64}, {"dtype": torch.float16}, {"name": "flash"}:
        assert describe(chosen(**other)) == "flash (torch)"
    machine(card="A100")
    assert describe(chosen()) == "flash (torch)"
    machine("flash-attn-3")
    assert describe(chosen()) == "flash (flash-attn 3)"
    machine()
    monkeypatch.setattr(record, "version", lambda name: "0.1")
    assert describe(chosen()) == "flash (torch)"
