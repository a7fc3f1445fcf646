"""The output head and its loss, a slice of tokens at a time: 131,072 tokens by 32,768 classes is 16 GiB of logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from farspan.batch import NO_TARGET
from farspan.kernels.dense import compiled, wide
from farspan.kernels.ops import ops
from farspan.kernels.sizes import padded_vocabulary, slice_tokens

IMPOSSIBLE = -1e30  # the logit of a padding class; it is finite, so that the difference of two is not NaN


class Teacher(NamedTuple):
    hidden: Tensor  # [T, its dim]
    head: Tensor  # [vocabulary, its dim]
    share: float  # of the loss


def _padded(head: Tensor) -> Tensor:
    """With rows of zeros up to a width that matrix units take. GPT-2's 50,257 would get cuBLAS's slowest kernel."""
    extra = padded_vocabulary(len(head)) - len(head)
    return F.pad(head, (0, 0, 0, extra)) if extra else head


def _logits(hidden: Tensor, padded_head: Tensor, vocabulary: int, spare: Tensor | None = None) -> Tensor:
    logits = ops(hidden).matmul(hidden, padded_head, spare=spare)
    logits[:, vocabulary:] = IMPOSSIBLE
    return logits


def _loss_and_gradient(
    logits: Tensor, targets: Tensor, teacher_logits: Tensor | None, share: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss and its gradient by the logits, whether or not it has a target. It may overwrite the logits."""
    device_ops = ops(logits)
    log_p = device_ops.log_softmax_(logits)
    index = targets.clamp_min(0)[:, None]
    loss = -log_p.gather(1, index)[:, 0] * (1 - share)
    if teacher_logits is None:
        gradient = device_ops.exp_(log_p)
    else:
        log_q = device_ops.log_softmax_(teacher_logits)
        q = device_ops.exp_(log_q.clone())
        divergence = log_q.sub_(log_p).mul_(q).sum(-1)
        loss += share * divergence
        gradient = device_ops.exp_(log_p).sub_(q, alpha=share)
    if torch.compiler.is_compiling():  # a comparison fuses into the same pass, and a scatter does not
        is_target = torch.arange(logits.shape[1], device=logits.device) == index
        gradient = gradient - (1 - share) * is_target
    else:
        gradient.scatter_add_(1, index, gradient.new_full(index.shape, -(1 - share)))
    return loss, gradient.to(logits.dtype)


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, teacher: Teacher | None = None, compile: bool = False
) -> Tensor:
    """Cross-entropy summed over the targets, mixed with the KL divergence from a teacher if there is one."""
    return _Loss.apply(hidden, head, targets, teacher, compile)


class _Loss(torch.autograd.Function):
    """The gradients are made in the forward pass, while each slice's logits exist, and only scaled afterwards."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, teacher: Teacher | None, compile: bool
    ) -> Tensor:
        device_ops = ops(hidden)
        loss_and_gradient = compiled(_loss_and_gradient) if compile else _loss_and_gradient
        vocabulary = len(head)
        head = _padded(head)
        if teacher:
            teacher = teacher._replace(head=_padded(teacher.head))

        total = hidden.new_zeros((), dtype=wide(hidden.dtype))
        dhidden = torch.empty_like(hidden)
        dhead = total.new_zeros(head.shape) if ctx.needs_input_grad[1] else None
        dlogits = None
        step = slice_tokens(vocabulary, hidden.is_cuda)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = _logits(hidden[rows], head, vocabulary, spare=dlogits)
            if teacher:
                teacher_logits = _logits(teacher.hidden[rows], teacher.head, vocabulary)
                loss, dlogits = loss_and_gradient(logits, targets[rows], teacher_logits, teacher.share)
            else:
                loss, dlogits = loss_and_gradient(logits, targets[rows], None, 0.0)
            has_target = targets[rows] != NO_TARGET
            total += loss.where(has_target, 0).sum()
            dhidden[rows] = device_ops.matmul(dlogits, head.T) * has_target[:, None]
            if dhead is not None:
                device_ops.add_weight_gradient(dhead, dlogits, hidden[rows] * has_target[:, None])
        ctx.save_for_backward(dhidden, None if dhead is None else dhead[:vocabulary])
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dhead = ctx.saved_tensors
        dtype = dhidden.dtype
        dhidden = (dhidden.to(scale.dtype) * scale).to(dtype)
        if dhead is not None:
            dhead = (dhead * scale).to(dtype)
        return dhidden, dhead, None, None, None


def token_scores(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """[T, 2] Each target's loss, and 1 where it is the likeliest token. Tokens with no target are skipped."""
    scores = hidden.new_zeros((len(hidden), 2), dtype=torch.float32)
    vocabulary = len(head)
    head = _padded(head)
    scored = (targets != NO_TARGET).nonzero()[:, 0]
    logits = None
    for rows in scored.split(slice_tokens(vocabulary, hidden.is_cuda)):
        logits = _logits(hidden[rows], head, vocabulary, spare=logits).float()
        logits -= logits.amax(-1, keepdim=True)
        target_logit = logits.gather(1, targets[rows, None])[:, 0]
        loss = ops(logits).exp_(logits).sum(-1).log() - target_logit
        scores[rows] = torch.stack([loss, target_logit == 0], 1)
    return scores
