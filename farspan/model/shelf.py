"""Where the keys of earlier chunks wait: on the device, in host memory, or in a file."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from farspan import console
from farspan.errors import UserError

WRITES_IN_FLIGHT = 2  # each holds a tensor on the device


class Shelf:
    """Tensors by name. This one leaves them on the device."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._tensors

    def put(self, name: Hashable, tensor: Tensor) -> None:
        """The tensor must be contiguous, and must not be changed afterwards."""
        self._tensors[name] = tensor

    def get(self, name: Hashable) -> Tensor:
        """A change to the result lasts only once it is put back."""
        return self._fetch(name)()

    def stream(self, groups: Iterable[Sequence[Hashable]]) -> Iterator[list[Tensor]]:
        """Each group's tensors in turn. The next group is on its way while the caller works on this one."""
        arriving: list[Callable[[], Tensor]] = []
        for names in groups:
            arrived = [wait() for wait in arriving]
            arriving = [self._fetch(name) for name in names]
            if arrived:
                yield arrived
        if arriving:
            yield [wait() for wait in arriving]

    def drop(self, name: Hashable) -> None:
        self._tensors.pop(name, None)

    def clear(self) -> None:
        self._tensors.clear()

    def close(self) -> None:
        self.clear()

    def _fetch(self, name: Hashable) -> Callable[[], Tensor]:
        """Start a tensor on its way to the device. The result waits for it."""
        tensor = self._tensors[name]
        return lambda: tensor


class _OffDevice(Shelf):
    """One thread makes the copies in the order asked, on its own CUDA stream, while the device computes.

    `_tensors` holds only each tensor's shape and type.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._copier = ThreadPoolExecutor(1)
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._copier.submit(torch.cuda.set_device, device).result()  # a new thread would otherwise open card 0
        self._writes: deque[Future[None]] = deque()

    def put(self, name: Hashable, tensor: Tensor) -> None:
        self._wait_for_writes(WRITES_IN_FLIGHT - 1)
        self._tensors[name] = tensor.to("meta")
        self._writes.append(self._submit(self._write, name, tensor))

    def clear(self) -> None:
        self._wait_for_writes(0)
        super().clear()

    def close(self) -> None:
        self._copier.shutdown()
        self._tensors.clear()

    def _fetch(self, name: Hashable) -> Callable[[], Tensor]:
        tensor = torch.empty_like(self._tensors[name], device=self.device)
        earlier_writes = list(self._writes)
        reading = self._submit(self._read, name, tensor)

        def wait() -> Tensor:
            for copy in (*earlier_writes, reading):  # a write that failed must not pass for one that worked
                copy.result()
            return tensor

        return wait

    def _wait_for_writes(self, unfinished: int) -> None:
        while len(self._writes) > unfinished:
            self._writes.popleft().result()

    def _submit(self, copy: Callable[[Hashable, Tensor], None], name: Hashable, tensor: Tensor) -> Future[None]:
        stream = self._stream
        if stream is None:
            return self._copier.submit(copy, name, tensor)
        # Work that is already queued may still be writing the tensor, or using the memory that it was given.
        queued = torch.cuda.current_stream(self.device).record_event()

        def copy_on_own_stream() -> None:
            with torch.cuda.stream(stream):
                stream.wait_event(queued)
                copy(name, tensor)
                stream.synchronize()

        return self._copier.submit(copy_on_own_stream)

    def _host_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)

    def _write(self, name: Hashable, tensor: Tensor) -> None:
        raise NotImplementedError

    def _read(self, name: Hashable, tensor: Tensor) -> None:
        raise NotImplementedError


class HostShelf(_OffDevice):
    """In pinned host memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copies: dict[Hashable, Tensor] = {}  # only the copying thread touches it

    def drop(self, name: Hashable) -> None:
        super().drop(name)
        self._copier.submit(self._copies.pop, name, None)

    def clear(self) -> None:
        super().clear()
        self._copier.submit(self._copies.clear).result()

    def close(self) -> None:
        super().close()
        self._copies.clear()
        if self.device.type == "cuda":
            torch._C._host_emptyCache()  # torch keeps pinned blocks by size, and the next stage may want others

    def _write(self, name: Hashable, tensor: Tensor) -> None:
        if name not in self._copies:
            self._copies[name] = self._host_like(tensor)
        self._copies[name].copy_(tensor)

    def _read(self, name: Hashable, tensor: Tensor) -> None:
        tensor.copy_(self._copies[name])


class FileShelf(_OffDevice):
    """In a file that has no name, so the system frees it however the process ends."""

    def __init__(self, device: torch.device, folder: Path, reserve: int = 0) -> None:
        """`reserve` bytes are taken at once, so that a disk that is too small fails now."""
        super().__init__(device)
        self.folder = folder
        self._offsets: dict[Hashable, int] = {}  # only the copying thread touches these two
        self._end = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it)
            if reserve:
                os.posix_fallocate(self._file.fileno(), 0, reserve)
        except OSError as error:
            raise self._refusal(f"{console.size(reserve)} of keys", error) from None

    def clear(self) -> None:
        super().clear()
        self._offsets.clear()
        self._end = 0

    def close(self) -> None:
        super().close()
        self._file.close()

    def _write(self, name: Hashable, tensor: Tensor) -> None:
        if name not in self._offsets:
            self._offsets[name] = self._end
            self._end += tensor.nbytes
        host = tensor if tensor.is_cpu else self._host_like(tensor).copy_(tensor)
        try:
            self._file.seek(self._offsets[name])
            self._file.write(_bytes(host))
            self._file.flush()
        except OSError as error:
            raise self._refusal("the keys", error) from None

    def _read(self, name: Hashable, tensor: Tensor) -> None:
        host = tensor if tensor.is_cpu else self._host_like(tensor)
        self._file.seek(self._offsets[name])
        count = self._file.readinto(_bytes(host))
        assert count == host.nbytes, "the file is as long as what was written"
        if host is not tensor:
            tensor.copy_(host)

    def _refusal(self, what: str, error: OSError) -> UserError:
        return UserError(
            f"{self.folder} cannot hold {what} ({error.strerror}); make room, "
            "or set parallel.offload_keys to another folder or to `host`"
        )


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def open_shelf(place: str | None, device: torch.device, reserve: int = 0) -> Shelf:
    """`place` is the setting parallel.offload_keys."""
    if place is None:
        return Shelf()
    if place == "host":
        return HostShelf(device)
    return FileShelf(device, Path(place).expanduser(), reserve)
