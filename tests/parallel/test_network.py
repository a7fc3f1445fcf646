"""Meeting, when it cannot work."""

import socket
from datetime import timedelta

import pytest

from farspan.errors import UserError
from farspan.parallel import network


@pytest.fixture
def two_ranks(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_SIZE": "2", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)


def test_a_port_in_use_is_refused_with_the_option_to_change(two_ranks, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        monkeypatch.setenv("MASTER_PORT", str(other_job.getsockname()[1]))
        with pytest.raises(UserError, match=r"already in use.*--master_port"):
            network.meet(timedelta(seconds=5))


def test_a_world_size_with_no_launcher_is_refused(two_ranks, monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(UserError, match="WORLD_SIZE is 2, but MASTER_PORT is not set"):
        network.meet(timedelta(seconds=5))
