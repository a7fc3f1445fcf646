"""FlashAttention: flash-attn 4, 3 or 2 when installed, and the FlashAttention-2 inside torch.

Their public functions hide the backward pass, which has to take our merged `out` and `lse`, so the layer below them
is called. All four take packed documents, align queries to the end of a document's keys and return lse as [H, T].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from farspan.console import warn
from farspan.errors import require
from farspan.kernels import gpu
from farspan.kernels.mask import Gradients, Kernel, Mask, add_into
from farspan.kernels.split import Band, Call, Split, documents

HUB_BUILD = "kernels-community/flash-attn3"
HUB_VERSION = 2
BLOCK = 128  # tokens that one block of a launch serves
SPARE_BLOCKS = 256  # for each head; so many empty blocks cost about as much as another call


class _Bounds(NamedTuple):
    """In the order, and by the names, that the libraries use."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Rules(NamedTuple):
    """A mask in the libraries' terms."""

    bounds: _Bounds
    causal: bool
    left: int | None  # earlier keys that a query sees; our window also counts the query
    slopes: Tensor | None

    def window(self, unlimited: int | None = -1) -> dict[str, Any]:
        if self.left is None:
            return {"window_size_left": unlimited, "window_size_right": unlimited}
        return {"window_size_left": self.left, "window_size_right": 0}


@lru_cache(16 * gpu.MASKS_KEPT)  # they are tiny, and a long row may be split into a hundred calls
def _bounds(mask: Mask, device: torch.device, copies: int) -> _Bounds:
    if mask.causal:
        keys = np.asarray(mask.bounds)
        queries = np.maximum(keys - mask.earlier, 0)
    else:  # each copy of the keys is a document
        keys = np.arange(copies + 1) * mask.keys
        queries = np.arange(copies + 1) * mask.queries // copies
    # A bound of 1 would take the libraries' path for decoding, whose lse has had another layout in some releases.
    longest_queries = max(int(np.diff(queries).max()), 2)
    longest_keys = int(np.diff(keys).max())
    return _Bounds(gpu.upload(queries, device), gpu.upload(keys, device), longest_queries, longest_keys)


def _rules(mask: Mask, device: torch.device, slopes: Tensor | None, copies: int = 1) -> _Rules:
    bounds = _bounds(mask, device, copies)
    window = min(mask.window or mask.keys, bounds.max_seqlen_k)
    if slopes is not None:
        assert mask.causal, "the libraries would measure a block's distances from its last key"
        # With no window, flash-attn 2 adds slope * j in place of slope * (j - i), which shifts the lse.
        return _Rules(bounds, True, window - 1, slopes.contiguous())
    left = window - 1 if window < bounds.max_seqlen_k else None
    return _Rules(bounds, mask.causal, left, None)


def _deterministic() -> bool:
    """Off by default, as in torch: dq is otherwise summed by atomics, in any order."""
    return torch.are_deterministic_algorithms_enabled()


class _Flash(ABC):
    """The kernel contract over one library's two calls. In those, `inputs` is q, k, v or dout, q, k, v, out, lse."""

    install: str  # how a user gets the library

    def __init__(self, name: str, library: Any) -> None:
        self.__name__ = name
        self.library = library

    @staticmethod
    @abstractmethod
    def find() -> Any:
        """The library, or None if this machine lacks it."""

    @staticmethod
    def limit(work: gpu.Workload) -> str | None:
        """What keeps this library, unlike others, from the work."""
        return None

    @abstractmethod
    def _forward(self, inputs: list[Tensor], rules: _Rules) -> Any: ...

    @abstractmethod
    def _backward(self, inputs: list[Tensor], rules: _Rules) -> Any: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slopes: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._forward([gpu.aligned(x) for x in (q, k, v)], _rules(mask, q.device, slopes))
        return out, lse.T

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        mask: Mask,
        slopes: Tensor | None,
        into: tuple[Tensor, Tensor] | None = None,
    ) -> Gradients:
        copies = gpu.key_copies(mask)
        if copies > 1:
            k, v = k.repeat(copies, 1, 1), v.repeat(copies, 1, 1)
        inputs = [*map(gpu.aligned, (dout, q, k, v, out)), lse.T.contiguous()]
        dq, dk, dv = self._backward(inputs, _rules(mask, q.device, slopes, copies))
        if copies > 1:
            dk, dv = (gpu.sum_copies(x, copies).to(q.dtype) for x in (dk, dv))
        return add_into(into, dq, dk, dv)


class _Torch(_Flash):
    install = "install a CUDA build of torch"

    @staticmethod
    def find() -> Any:
        return torch.ops.aten if torch.backends.cuda.is_flash_attention_available() else None

    def _forward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        options = {"dropout_p": 0.0, "is_causal": rules.causal, "return_debug_mask": False}
        return self.library._flash_attention_forward(*inputs, *rules.bounds, **options, **rules.window())

    def _backward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        seed = inputs[0].new_empty(2, dtype=torch.uint64)  # read only with dropout
        options = {"dropout_p": 0.0, "is_causal": rules.causal, "rng_state": seed, "unused": seed}
        return self.library._flash_attention_backward(*inputs, *rules.bounds, **options, **rules.window())


class _Two(_Flash):
    install = "run `pip install flash-attn`"

    @staticmethod
    def find() -> Any:
        return _import("flash-attn", "flash_attn.flash_attn_interface")

    @staticmethod
    def _options(q: Tensor, rules: _Rules) -> dict[str, Any]:
        options = {"dropout_p": 0.0, "softmax_scale": q.shape[-1] ** -0.5, "causal": rules.causal, "softcap": 0.0}
        return {**options, "alibi_slopes": rules.slopes, **rules.window()}

    def _forward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        return self.library._flash_attn_varlen_forward(*inputs, *rules.bounds, **self._options(inputs[0], rules))

    def _backward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        gradients = [x.new_empty(x.shape) for x in inputs[1:4]]
        options = {**self._options(inputs[0], rules), "deterministic": _deterministic()}
        self.library._flash_attn_varlen_backward(*inputs, *gradients, *rules.bounds, **options)
        return gradients


class _Three(_Flash):
    # Through its registered ops, which its wheels and the hub's build share, and which have outlasted its functions.

    install = "install PyTorch's flash-attn-3 wheel, or set model.kernel=flash3 to fetch the Hugging Face hub's build"

    @staticmethod
    def find() -> Any:
        if _import("flash-attn-3", "flash_attn_3._C"):
            return torch.ops.flash_attn_3
        return _hub_build(download=False)

    @staticmethod
    def limit(work: gpu.Workload) -> str | None:
        if gpu.major(work.device) != gpu.HOPPER:
            return "it needs a Hopper card"
        if work.head_dim > 192 and _deterministic():
            return "it is not deterministic above head_dim=192"
        return None

    def _forward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        options = {**rules.bounds._asdict(), **rules.window(), "is_causal": rules.causal}
        return self.library.fwd(*inputs, **options, num_splits=1)

    def _backward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        gradients = [x.new_empty(x.shape) for x in inputs[1:4]]
        options = {**rules.bounds._asdict(), **rules.window(), "is_causal": rules.causal}
        self.library.bwd(*inputs, *gradients, **options, deterministic=_deterministic())
        return gradients


class _Four(_Flash):
    install = "run `pip install --pre flash-attn-4`"

    @staticmethod
    def find() -> Any:
        return _import("flash-attn-4", "flash_attn.cute.interface")

    @staticmethod
    def limit(work: gpu.Workload) -> str | None:
        major = gpu.major(work.device)
        if major == gpu.HOPPER:
            return None
        if major not in gpu.BLACKWELL:
            return "it needs a Hopper or data-centre Blackwell card"
        if work.head_dim <= 128 or (work.head_dim == 256 and not work.window and not _deterministic()):
            return None
        return "on Blackwell it takes a head_dim up to 128, or 256 with no window and no determinism"

    def _forward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        options = {**rules.bounds._asdict(), **rules.window(unlimited=None), "causal": rules.causal}
        return self.library._flash_attn_fwd(*(x.detach() for x in inputs), **options, return_lse=True)

    def _backward(self, inputs: list[Tensor], rules: _Rules) -> Any:
        dout, q, k, v, out, lse = (x.detach() for x in inputs)
        options = {**rules.bounds._asdict(), **rules.window(unlimited=None), "causal": rules.causal}
        return self.library._flash_attn_bwd(q, k, v, out, dout, lse, **options, deterministic=_deterministic())


# By their names in model.kernel, fastest first.
LIBRARIES: dict[str, type[_Flash]] = {"flash4": _Four, "flash3": _Three, "flash2": _Two, "flash-torch": _Torch}


@cache
def _import(distribution: str, module: str) -> ModuleType | None:
    # Asked by distribution, because flash-attn 2.8 ships an unfinished copy of flash-attn 4's module.
    try:
        metadata.version(distribution)
        return import_module(module)
    except metadata.PackageNotFoundError:
        return None
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        warn(f"{distribution} is installed but cannot be imported, so it is not used; reinstall it ({error})")
        return None


@cache
def _hub_build(download: bool) -> Any:
    """FlashAttention-3's ops from the Hugging Face hub. Without `download`, only if they are in its cache."""
    if not find_spec("kernels"):
        require(not download, "the hub's build of FlashAttention-3 needs `pip install kernels`")
        return None
    try:
        hub = import_module("kernels")
        folder = hub.install_kernel(HUB_BUILD, version=HUB_VERSION, local_files_only=not download)
        return import_module(f"{hub.get_local_kernel(folder).__name__}._ops").ops
    except Exception as error:  # not in the cache, no network, or no build for this torch
        require(not download, f"{HUB_BUILD} could not be fetched from the Hugging Face hub ({error})")
        return None


def limit(name: str, work: gpu.Workload) -> str | None:
    """Why a library could not do the work even if it were installed, with the fix."""
    if shared := gpu.library_obstacle(work):
        return shared
    if work.alibi and name != "flash2":
        return "only flash-attn 2 has ALiBi; run `pip install flash-attn`, or use model.kernel=triton"
    if own := LIBRARIES[name].limit(work):
        return f"{own}; use model.kernel=auto"
    return None


def obstacle(name: str, work: gpu.Workload) -> str | None:
    """Why a library cannot do the work on this machine as it is, with the fix."""
    if found := limit(name, work):
        return found
    if LIBRARIES[name].find() is None:
        return f"it is not installed; {LIBRARIES[name].install}"
    return None


def kernel(name: str) -> Kernel:
    """For a library that is installed, or for flash3, which is fetched if it is not."""
    library = LIBRARIES[name].find()
    if library is None and name == "flash3":
        library = _hub_build(download=True)
    whole = LIBRARIES[name](name, library)
    if name == "flash4":  # it launches only the blocks that have work
        return whole
    return Split(name, partial(_similar_lengths, whole))


def _similar_lengths(whole: Kernel, mask: Mask) -> Iterator[Band]:
    """Cuts a row into calls whose blocks are at least half in use.

    A call launches, for every document, as many blocks as its longest needs. One document of 16K tokens with 32 of
    256 would leave 95% of them empty.
    """
    if not mask.causal:
        yield Band(slice(0, mask.queries), [Call(whole, slice(0, mask.keys), mask)])
        return
    needs = (-(-np.diff(mask.bounds) // BLOCK)).tolist()
    first = longest = used = 0
    for index, need in enumerate(needs):
        longest = max(longest, need)
        used += need
        empty = longest * (index + 1 - first) - used
        if empty > max(used, SPARE_BLOCKS):
            yield documents(mask, first, index, whole)
            first, longest, used = index, need, need
    yield documents(mask, first, len(needs), whole)
