"""A made-up card on the CPU, with stand-ins that take each library's arguments and keep its conventions."""

import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from farspan.kernels import choose, cudnn, flash, gpu, record

DISTRIBUTIONS = {"flash4": "flash-attn-4", "flash3": "flash-attn-3", "flash2": "flash-attn"}
asked_for_determinism = []
launches = []  # of the flash libraries: the documents' keys, and the length that sizes the grid
cudnn_plans = {}  # by what torch's cache looks at, the layouts that were built into the plan


def documents(q, k, cu_q, cu_k, max_q, max_k, causal, left, right, scale=None, slopes=None):
    """Each document's queries, keys, scale and bias [H, t, s], by the rules of FlashAttention-2's C++."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max() and type(max_q) is type(max_k) is int
    assert max_q > 1  # or it would take its path for decoding
    launches.append((cu_k.diff().tolist(), max_k))
    left, right = -1 if left >= max_k else left, 0 if causal else right
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        key = torch.arange(k1 - k0)
        age = torch.arange(q0 - q1, 0)[:, None] + len(key) - key  # the last query stands at the last key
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


def cudnn_scores(q, k, v, causal):
    """[1, H, T, S]. cuDNN's diagonal starts at the top left, so earlier keys would be masked wrongly."""
    for x in q, k, v:
        assert x.dtype in (torch.float16, torch.bfloat16) and x.ndim == 4 and x.data_ptr() % 16 == 0
        assert x.stride(3) == 1 and x.stride(2) % 8 == 0 and x.shape[2] % cudnn.STEP == 0
    scores = q.float() @ by_query_head(k, q).mT * q.shape[3] ** -0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf) if causal else scores


def by_query_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert bias is None and with_lse and not dropout and not debug and scale is None
    scores = cudnn_scores(q, k, v, causal)
    out = torch.empty_like(q).copy_(scores.softmax(-1) @ by_query_head(v, q))
    seed = torch.empty((), dtype=torch.int64)
    return out, scores.logsumexp(-1, keepdim=True), None, None, q.shape[2], k.shape[2], seed, seed, None


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal):
    assert bias is cu_q is cu_k is None and seed is not None and offset is not None and not dropout
    assert (max_q, max_k) == (q.shape[2], k.shape[2]) and dout.shape == out.shape == q.shape
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and lse.dtype == torch.float32
    assert all(x.data_ptr() % 16 == 0 for x in (dout, out, lse))
    layouts = dout.stride(), out.stride()
    assert cudnn_plans.setdefault((causal, *((x.shape, x.stride()) for x in (q, k, v))), layouts) == layouts
    dout, out = dout.float(), out.float()
    weights = (cudnn_scores(q, k, v, causal) - lse).exp()
    dscores = weights * (dout @ by_query_head(v, q).mT - (dout * out).sum(-1, keepdim=True)) * q.shape[3] ** -0.5
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ dout))
    return tuple(torch.empty_like(x).copy_(dx) for x, dx in ((q, dscores @ by_query_head(k, q)), (k, dk), (v, dv)))


def hub(cached):
    """The `kernels` package. Its cache holds the build if `cached`, or once it has been downloaded."""
    downloads = []

    def install_kernel(repo_id, *, version, local_files_only):
        if not local_files_only:
            downloads.append(repo_id)
        if not (cached or downloads):
            raise FileNotFoundError(repo_id)
        return "folder"

    package = SimpleNamespace(__spec__=ModuleSpec("kernels", None), install_kernel=install_kernel, downloads=downloads)
    package.get_local_kernel = {"folder": SimpleNamespace(__name__="hub_build")}.__getitem__
    return package


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Call it with the flash libraries that are installed, to make the CPU stand for a card beside them."""
    three = SimpleNamespace(fwd=three_forward, bwd=three_backward)
    modules = {
        "flash_attn.cute.interface": SimpleNamespace(_flash_attn_fwd=four_forward, _flash_attn_bwd=four_backward),
        "flash_attn_3._C": SimpleNamespace(),
        "hub_build._ops": SimpleNamespace(ops=three),
        "flash_attn.flash_attn_interface": SimpleNamespace(
            _flash_attn_varlen_forward=two_forward, _flash_attn_varlen_backward=two_backward
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(torch.ops, "flash_attn_3", three)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(record, "PATH", tmp_path / "record.json")
    for name, size in {"STEP": 8, "LONG": 64, "LARGEST": 128}.items():  # so that short rows reach every path
        monkeypatch.setattr(cudnn, name, size)
    monkeypatch.setattr(gpu, "SHARE", 32)
    real_version = metadata.version

    def forget():
        flash._import.cache_clear()
        flash._hub_build.cache_clear()
        for kept in choose._chosen, launches, cudnn_plans:
            kept.clear()

    def set_up(*installed, major=9):
        def version(name):
            if name not in DISTRIBUTIONS.values():
                return real_version(name)
            if name not in map(DISTRIBUTIONS.get, installed):
                raise metadata.PackageNotFoundError(name)
            return "1"

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(gpu, "major", lambda device: major)
        monkeypatch.setitem(sys.modules, "kernels", hub(cached="hub" in installed))
        forget()

    # Registered with the dispatcher, so that our calls are bound by the real ops' schemas.
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_flash_attention_forward", torch_forward, "CPU")
        aten.impl("_flash_attention_backward", torch_backward, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention", cudnn_forward, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
        yield set_up
    forget()
