"""Seeded cases of the kernel contract, shared by the GPU back ends' tests with and without a GPU."""

import random
from itertools import accumulate

import torch

from farspan.kernels import reference
from farspan.kernels.choose import relative_error
from farspan.kernels.mask import Mask

SHAPES = [(4, 1, 128), (9, 3, 64), (7, 1, 40), (2, 2, 32), (4, 2, 256), (6, 1, 96)]  # heads, key heads, head_dim
BLOCKS = [Mask.block(150, 1), Mask.block(150, 4), Mask.block(1, 70), Mask.block(70, 203), Mask.block(128, 64)]


def random_mask(seed, longest=150):
    """The first document may start with keys that are not queries, even some that no query sees."""
    rng = random.Random(seed)
    lengths = [rng.randint(longest // 2, longest)]
    lengths += [rng.choice([1, 2, 63, 64, 65, rng.randint(1, longest)]) for _ in range(rng.randint(0, 3))]
    earlier = rng.choice([0, rng.randrange(lengths[0]), lengths[0] - 1])
    window = [None, 2, 17, 64, longest * 2 // 3, 10**10, 33][seed % 7]
    return Mask((0, *accumulate(lengths)), sum(lengths) - earlier, window)


def tensors(mask, shape, device, dtype):
    """dout, and q, k and v as slices of one projection."""
    heads, kv_heads, head_dim = shape
    generator = torch.Generator().manual_seed(mask.keys)
    tokens = max(mask.queries, mask.keys)
    fused = torch.randn(tokens, 2 * heads + 2 * kv_heads, head_dim, generator=generator).to(device, dtype)
    dout, q, k, v = fused.split([heads, heads, kv_heads, kv_heads], 1)
    return dout[-mask.queries :], q[-mask.queries :], k[-mask.keys :], v[-mask.keys :]


def run(kernel, mask, dout, q, k, v, slopes=None, into=None, sink=None):
    """out, lse, dq, dk and dv. With a `sink` logit, the backward pass is given more than the kernel's own keys."""
    out, lse = merged = kernel.forward(q, k, v, mask, slopes)
    if sink is not None:
        total = torch.logaddexp(lse, torch.full_like(lse, sink))
        merged = (out * (lse - total).exp()[..., None]).to(out.dtype), total
    return out, lse, *kernel.backward(dout, q, k, v, *merged, mask, slopes, into)


def worst_error(kernel, mask, shape, device, dtype, alibi=False, add=False, sink=None):
    """Of the five results, against fp64."""
    inputs = tensors(mask, shape, device, dtype)
    slopes = torch.linspace(0.3, 0.004, shape[0], device=device) if alibi else None

    def into(dtype):
        return tuple(torch.full(inputs[2].shape, x, dtype=dtype, device=device) for x in (0.1, -0.2)) if add else None

    sums = into(torch.float32)
    got = run(kernel, mask, *inputs, slopes, sums, sink)
    expected = run(reference, mask, *(x.double() for x in inputs), slopes, into(torch.float64), sink)
    assert [x.shape for x in got] == [x.shape for x in expected]
    assert [x.dtype for x in got] == [dtype, torch.float32, dtype, *[torch.float32 if add else dtype] * 2]
    assert not add or (got[3] is sums[0] and got[4] is sums[1])
    return max(map(relative_error, got, expected))
