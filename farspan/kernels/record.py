"""What launch/gpu_check.sh measured on each card: the best tiles of the Triton kernels, and where they beat flash."""

import json
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from farspan import store

PATH = Path(__file__).with_name("record.json")


def setup(device: torch.device) -> str:
    """What a measurement holds for. Another card, compiler or kernel source has to be measured afresh."""
    source = sha256((Path(__file__).parent / "triton" / "programs.py").read_text("utf-8").encode()).hexdigest()[:8]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{card}, triton {version('triton')}, programs {source}"


def shape(dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int, window: int | None) -> str:
    """
    >>> shape(torch.bfloat16, 16, 4, 128, None)
    'bfloat16, 16/4 heads of 128, window full'
    """
    return f"{str(dtype).removeprefix('torch.')}, {heads}/{kv_heads} heads of {head_dim}, window {window or 'full'}"


def _read() -> dict[str, Any]:
    return json.loads(PATH.read_text()) if PATH.exists() else {}


@cache
def measured(device: torch.device) -> dict[str, Any]:
    """For each `shape`, its `tiles` and the names of the back ends that it `beats` in every case timed."""
    return _read().get(setup(device), {})


def add(device: torch.device, shapes: dict[str, Any]) -> None:
    record = _read()
    record.setdefault(setup(device), {}).update(shapes)
    store.replace_file(PATH, json.dumps(record, indent=1, sort_keys=True) + "\n")
    measured.cache_clear()
