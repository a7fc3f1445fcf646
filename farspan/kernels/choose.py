"""From a kernel's name to a back end that has been checked against the reference on this machine."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from farspan import console
from farspan.config.model import ModelConfig
from farspan.errors import UserError, require
from farspan.kernels import cudnn, gpu, ranking, reference
from farspan.kernels.gpu import Workload
from farspan.kernels.mask import Kernel, Mask

# Relative error, by norm, that rounding alone stays under.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
MAX_CHECKED_WINDOW = 16384  # the check's documents never reach the edge of a wider one

Gather = Callable[[Any], list[Any]]  # from this rank's value to every rank's

_chosen: dict[tuple[str, Workload, bool], Kernel] = {}


def _key(name: str, work: Workload) -> tuple[str, Workload, bool]:
    return name, work, torch.are_deterministic_algorithms_enabled()  # which some back ends cannot honour


def _alone(value: Any) -> list[Any]:
    return [value]


def choose(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None,
    alibi: bool = False,
) -> Kernel:
    """The back end for one kind of layer: the one that `settle` took, or on a GPU the first to pass its check now."""
    work = Workload(device, dtype, heads, kv_heads, head_dim, window, alibi)
    key = _key(name, work)
    if key in _chosen:
        return _chosen[key]
    if not gpu.major(device):
        return ranking.build(ranking.candidates(name, work)[0])
    _chosen[key], _ = _first_to_pass(name, [work], _alone)
    return _chosen[key]


def settle(
    model: ModelConfig, device: torch.device, dtype: torch.dtype, gather: Gather = _alone, head_split: int = 1
) -> list[str]:
    """Chooses and checks the kernel of each kind of layer, for all later calls of `choose`. Returns lines to show.

    Every rank must call it. All take the same kernels, or all raise the same error. `head_split` is the number of
    parts into which sequence parallelism deals the heads of a full layer.
    """
    kinds = dict.fromkeys((layer.window, layer.positions == "alibi") for layer in model.schedule)
    require(
        model.kernel != "cudnn" or (None, False) in kinds,
        "model.kernel=cudnn serves full layers without ALiBi, and this model has none; use model.kernel=auto",
    )
    lines, advice = [], []
    for window, alibi in kinds:
        work = Workload(device, dtype, model.heads, model.kv_heads, model.head_dim, window, alibi)
        shapes = [work]
        if window is None and head_split > 1:
            shapes.append(work._replace(heads=work.heads // head_split, kv_heads=max(work.kv_heads // head_split, 1)))
        kernel, error = _first_to_pass(model.kernel, shapes, gather)
        _chosen[_key(model.kernel, work)] = kernel
        lines.append(f"kernel: {describe(kernel)} for {_layers(work)}, within {error:.0e} of the reference")
        if model.kernel in ("auto", "flash"):
            advice.append(ranking.faster_install(describe(kernel), work))
    return lines + [line for line in dict.fromkeys(advice) if line]


def _first_to_pass(name: str, shapes: list[Workload], gather: Gather) -> tuple[Kernel, float]:
    """The best candidate that passes its check on every rank, and its largest error."""
    work = shapes[0]
    own: list[str] = []
    refusal = None
    try:
        own = ranking.candidates(name, work)
    except UserError as error:
        refusal = str(error)
    for found in gather(refusal):
        require(not found, found)
    lists = gather(own)
    shared = [one for one in lists[0] if all(one in other for other in lists)]
    require(shared, f"the ranks have no kernel in common for {_layers(work)}; install the same packages on every node")

    for candidate in shared:
        kernel, outcome = _try(candidate, shapes)
        outcomes = gather(outcome)
        failures = [one for one in outcomes if isinstance(one, str)]
        if kernel is not None and not failures:
            return kernel, max(outcomes)
        problem = f"kernel {candidate} failed its check for {_layers(work)}: {failures[0]}"
        if candidate != shared[-1]:
            console.warn(f"{problem}. Taking the next best")
    raise UserError(f"{problem}. Set another model.kernel")


def _try(name: str, shapes: list[Workload]) -> tuple[Kernel | None, float | str]:
    """The back end and its largest error, or None and what went wrong."""
    try:
        kernel = ranking.build(name)
        return kernel, max(self_check(kernel, *shape) for shape in shapes)
    except UserError as error:
        return None, str(error)
    except Exception as error:  # a missing compiler, a tile that does not fit, a library built for another card
        return None, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _layers(work: Workload) -> str:
    return f"window {work.window:,}" if work.window else "full layers"


def describe(kernel: Kernel) -> str:
    """Its name in model.kernel, such as "cpu", "triton" or "flash3"."""
    return kernel.__name__.rpartition(".")[2]


def relative_error(got: Tensor, expected: Tensor) -> float:
    """By norm. NaN comes out as infinity, so that it cannot pass a comparison."""
    got, expected = got.detach().double(), expected.detach().double()
    error = (got - expected).norm() / expected.norm().clamp_min(1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


def self_check(
    kernel: Kernel,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None,
    alibi: bool = False,
) -> float:
    """The largest error of the output and gradients, at this very window. Raises if rounding cannot explain it."""
    work = Workload(device, dtype, heads, kv_heads, head_dim, window, alibi)
    length = cudnn.LONG if describe(kernel) == "cudnn" else 256  # it hands shorter documents to another kernel
    queries = length // 8 + 75
    start = min(window or length, MAX_CHECKED_WINDOW) + 13
    row = Mask((0, length, length + 1, length + 60), length + 60, window)
    continued = Mask.between((0, start + queries - 45, start + queries), start, start + queries, window)

    # Attention to a lone key has no gradient in q or k to compare, unless it is a part.
    errors = [_error(kernel, work, row, is_part=window == 1), _error(kernel, work, continued, is_part=True)]
    if not alibi:
        past_chunk = Mask.block(queries, length // 4 + 3)
        sink_tokens = Mask.block(gpu.SHARE + 75, 4)
        errors += [_error(kernel, work, block, is_part=True) for block in (past_chunk, sink_tokens)]
    require(max(errors) <= TOLERANCE[dtype], f"it is off the reference by {max(errors):.1e}")
    return max(errors)


def _error(kernel: Kernel, work: Workload, mask: Mask, is_part: bool) -> float:
    """A part, as in chunked training, is merged with other keys before its backward pass, and adds into dk and dv."""
    dout, q, k, v = _inputs(work, mask)
    slopes = torch.linspace(8, 1, work.heads, device=work.device) / mask.keys if work.alibi else None

    def results(kernel: Kernel, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> list[Tensor]:
        out, lse = kernel.forward(q, k, v, mask, slopes)
        if not is_part:
            return [out, lse, *kernel.backward(dout, q, k, v, out, lse, mask, slopes)]
        merged = out / 2, lse + math.log(2)  # with keys that take half of the weight and have zero values
        into = lse.new_zeros(k.shape), lse.new_zeros(v.shape)
        return [out, lse, *kernel.backward(dout, q, k, v, *merged, mask, slopes, into)]

    got = results(kernel, dout, q, k, v, slopes)
    expected = [torch.zeros_like(x, dtype=torch.float64) for x in got]
    for head in range(work.heads):  # one at a time, because the reference holds a [T, S] tensor for each
        own = slice(head, head + 1)
        kv_head = head * work.kv_heads // work.heads
        shared = slice(kv_head, kv_head + 1)
        dout_head, q_head, k_head, v_head = (x.double() for x in (dout[:, own], q[:, own], k[:, shared], v[:, shared]))
        slope = None if slopes is None else slopes[own]
        parts = results(cast(Kernel, reference), dout_head, q_head, k_head, v_head, slope)
        for total, where, part in zip(expected, (own, own, own, shared, shared), parts, strict=True):
            total[:, where] += part
    return max(map(relative_error, got, expected))


def _inputs(work: Workload, mask: Mask) -> list[Tensor]:
    """dout, q, k and v. They have a generator of their own, so the check leaves a run's random numbers alone."""
    generator = torch.Generator(work.device).manual_seed(0)
    shapes = [(mask.queries, work.heads)] * 2 + [(mask.keys, work.kv_heads)] * 2
    dout, q, k, v = (torch.randn(*shape, work.head_dim, generator=generator, device=work.device) for shape in shapes)
    if mask.window and mask.window < mask.keys:
        # Among thousands of random keys, one too many or too few would hide in bf16's rounding. So each query is
        # turned towards the keys on both sides of its window's edge, until either weighs as much as all the rest.
        pull = math.log(mask.window) / math.sqrt(work.head_dim)
        outside = torch.arange(mask.earlier, mask.keys, device=work.device) - mask.window
        for edge in outside, outside + 1:
            targets = k[edge.clamp_min(0)].repeat_interleave(work.heads // work.kv_heads, 1)
            q += pull * targets * (edge >= 0)[:, None, None]
    return [x.to(work.dtype) for x in (dout, q, k, v)]
