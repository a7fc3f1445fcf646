"""What the GPU back ends share: the work asked of them, the card, and the layout of their inputs."""

from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from farspan.kernels.mask import Mask

MAX_HEAD_DIM = 256
MASKS_KEPT = 32  # by each back end; a pass uses one for each distinct window, and for each piece of a split row
FEW_KEYS = 512
SHARE = 2048  # queries to each copy of so few keys
HOPPER = 9
BLACKWELL = 10, 11  # the data-centre cards; 12 is the desktop ones, whose matrix units are like Ampere's


class Workload(NamedTuple):
    """One kind of layer on one device: all that the choice of a kernel depends on."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    alibi: bool = False


@cache
def major(device: torch.device) -> int:
    """The card's generation, as its compute capability counts it: 8 is Ampere. 0 if the device is no CUDA card."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def library_obstacle(work: Workload) -> str | None:
    """Why neither FlashAttention nor cuDNN can do the work, with the fix."""
    if not major(work.device):
        return f"it needs a CUDA device, not {work.device}; use model.kernel=auto on a CPU"
    if major(work.device) < 8:
        return "it needs an Ampere card or newer; use model.kernel=triton with train.precision=fp32"
    if work.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes only bf16 and fp16, not {work.dtype}; set train.precision=bf16"
    if work.head_dim % 8 or work.head_dim > MAX_HEAD_DIM:
        return f"head_dim={work.head_dim} is not supported; use a multiple of 8 up to {MAX_HEAD_DIM}"
    return None


def key_copies(mask: Mask) -> int:
    """How many copies of the keys the backward pass should work on, each for its own share of the queries.

    Fused backward passes deal the keys over the card. A block of few keys, such as sink tokens, would leave a handful
    of processors to walk through every query.

    >>> key_copies(Mask.block(32768, 4)), key_copies(Mask.block(32768, 16384))
    (16, 1)
    """
    return 1 if mask.causal or mask.keys > FEW_KEYS else -(-mask.queries // SHARE)


def sum_copies(x: Tensor, copies: int) -> Tensor:
    """The gradients of the copies [copies * S, G, D], summed in fp32."""
    return x.unflatten(0, (copies, -1)).sum(0, dtype=torch.float32)


def upload(indices: np.ndarray, device: torch.device) -> Tensor:
    """As int32 on the device. A copy from pinned memory does not make the host wait for the work queued there."""
    host = torch.from_numpy(indices.astype(np.int32))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def aligned(x: Tensor) -> Tensor:
    """x [T, H, D], fit for 16-byte loads, with a token's heads side by side. A slice of a fused projection is."""
    _, heads, dim = x.shape
    stride = x.stride(0)
    # Below 2**23, offsets inside a tile of 256 tokens fit in 32 bits.
    tokens_fit = stride == heads * dim or (heads * dim < stride < 2**23 and stride % 8 == 0)
    fits = tokens_fit and x.stride()[1:] == (dim, 1) and x.data_ptr() % 16 == 0
    return x if fits else x.new_empty(x.shape).copy_(x)


def sdpa_without_cudnn() -> AbstractContextManager:
    """For decoding. torch prefers cuDNN on Hopper and Blackwell, and cuDNN builds a plan for every new key length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
