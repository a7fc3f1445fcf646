"""Where ranks meet and listen. The ranks of one node use loopback alone, so nothing outside can reach them."""

import os
import socket
from datetime import timedelta

import psutil
from torch import distributed as dist

from farspan import launcher
from farspan.errors import UserError, require

LOOPBACK = "127.0.0.1"


def meet(timeout: timedelta) -> dist.Store:
    """The store that the ranks share. It also tells gloo and NCCL which network interface to listen on."""
    world = launcher.world_size()
    if world == 1:
        _listen_on_loopback()
        return dist.HashStore()
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    require(not missing, f"WORLD_SIZE is {world}, but {', '.join(missing)} is not set; unset it, or use a launcher")
    if launcher.local_size() == world or os.environ["MASTER_ADDR"] in (LOOPBACK, "localhost"):
        _listen_on_loopback()
        return _loopback_store(timeout)
    store = _torch_store(timeout)
    # gloo would listen on whatever the host's name resolves to, which on many machines is loopback. For that reason
    # the first node may not know its own address either, so the last rank, which has reached it, tells everyone.
    if launcher.rank() == world - 1:
        *_, (address, *_) = socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0]
        store.set("first node", str(address))
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = interface_to(store.get("first node").decode())
    return store


def interface_to(address: str) -> str:
    """The name of the network interface by which this node reaches an IP address."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route, and sends nothing
        own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    raise UserError(f"no network interface of this node leads to {address}; name one in GLOO_SOCKET_IFNAME")


def _listen_on_loopback() -> None:
    # A cluster's profile often names its fast network for every job, and one node has no use for that.
    name = interface_to(LOOPBACK)
    os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)


def _torch_store(timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store


def _loopback_store(timeout: timedelta) -> dist.Store:
    """torch's own store listens on every interface, whatever address it is given, unless it is handed a socket."""
    if dist.is_torchelastic_launched():  # torchrun has made the store already
        return _torch_store(timeout)
    port, first = int(os.environ["MASTER_PORT"]), launcher.rank() == 0
    try:
        listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN).detach() if first else None
    except OSError as error:
        raise UserError(
            f"the ranks cannot meet on port {port} ({os.strerror(error.errno or 0)}); "
            "choose another with --master_port, or with MASTER_PORT for the launch scripts"
        ) from None
    store = dist.TCPStore(LOOPBACK, port, is_master=first, timeout=timeout, master_listen_fd=listener)
    if launcher.local_size() == launcher.world_size() and launcher.deepspeed_processes():
        # A second job that was given the same port finds this store too, and its ranks must not join ours.
        return dist.PrefixStore(str(os.getppid()), store)
    return store
