"""The operations outside attention, in plain torch, as a GPU runs them. `kernels.cpu.dense` has the same functions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Layer kinds, evaluation and stages each add variants. Under fullgraph, one too many would end a run.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    # A recomputed layer must get the variant that its forward pass had, and not one that was compiled since.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    return torch.compile(function)


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Keep only the arguments, and run `function` again in the backward pass. The compiler makes its own choice."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type for sums of such values: at least fp32."""
    return torch.promote_types(dtype, torch.float32)


def by_token(function: Callable[..., Sequence[Tensor]], x: Tensor, *more: Tensor | None) -> Sequence[Tensor]:
    """Call a function that does not mix tokens, so that a device may take them a slice at a time."""
    return function(x, *more)


def embedding(tokens: Tensor, table: Tensor) -> Tensor:
    return F.embedding(tokens, table)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def matmul(a: Tensor, b: Tensor, spare: Tensor | None = None) -> Tensor:
    """a @ b.T, with no gradient. `spare` is an earlier result, which may be overwritten."""
    return a @ b.T


def add_weight_gradient(total: Tensor, dout: Tensor, x: Tensor) -> None:
    total.add_(dout.T @ x)


def log_softmax_(logits: Tensor) -> Tensor:
    """In at least fp32. It may overwrite `logits`."""
    return logits.log_softmax(-1, dtype=wide(logits.dtype))


def exp_(x: Tensor) -> Tensor:
    return x.exp_()
