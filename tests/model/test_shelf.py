"""Where the keys of earlier chunks wait."""

import random
import resource
from collections import namedtuple

import pytest
import torch
from tiny import CPU, tiny_config

from farspan.errors import UserError
from farspan.model.shelf import open_shelf
from farspan.plan.hardware import cpus
from farspan.train import room


@pytest.mark.parametrize("place", [None, "host", "folder"])
def test_random_use_gives_back_what_was_last_put(place, tmp_path):
    shelf, rng, expected = open_shelf(str(tmp_path) if place == "folder" else place, CPU), random.Random(0), {}
    for step in range(300):
        name = rng.randrange(8)
        if step % 100 == 99:
            shelf.clear()
            expected.clear()
        elif rng.random() < 0.5:
            expected[name] = torch.randn(name + 1, 33).to(torch.bfloat16 if name % 2 else torch.float32)
            shelf.put(name, expected[name].clone())
        elif rng.random() < 0.2:
            shelf.drop(name)
            expected.pop(name, None)
        assert [name in shelf for name in range(8)] == [name in expected for name in range(8)]
        streamed = [tensor for (tensor,) in shelf.stream([name] for name in expected)]
        assert len(streamed) == len(expected) and all(map(torch.equal, streamed, expected.values()))
    assert not list(tmp_path.iterdir())  # so a kill leaves nothing
    shelf.close()


def test_a_disk_that_fills_is_a_message(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot hold 1\.0 MiB of keys"):
            open_shelf(str(tmp_path), CPU, reserve=2**20)
        shelf = open_shelf(str(tmp_path), CPU)
        shelf.put("keys", torch.zeros(2**18))
        with pytest.raises(UserError, match="cannot hold the keys"):
            shelf.get("keys")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_too_little_room_for_the_keys_is_refused_beforehand(tmp_path, monkeypatch):
    long = "data.length=16000000", "train.chunk=512"
    with pytest.raises(UserError, match=r"host needs .* of host memory.*name a folder"):
        room.check(tiny_config(*long, "parallel.offload_keys=host"), cpus(1, gib=3))
    monkeypatch.setattr(room.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**30))
    with pytest.raises(UserError, match=r"needs .* of disk, and has 1\.0 GiB free"):
        room.check(tiny_config(*long, f"parallel.offload_keys={tmp_path}/new"), cpus(1))
