"""What launch/gpu_check.sh measured: the best tiles of the Triton kernels, and the kernels in order of speed.

An entry holds for a generation of cards, under any version of torch and Triton. That is safe, because every choice
is checked on the machine before it is used.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from farspan import store
from farspan.kernels import gpu
from farspan.kernels.gpu import Workload

PATH = Path(__file__).with_name("record.json")
FORMAT = 1


def key(work: Workload) -> str:
    """It counts the heads in a group, which stay the same when sequence parallelism deals out the groups.

    >>> import torch
    >>> key(Workload(torch.device("cpu"), torch.bfloat16, 16, 4, 128, None))
    'sm_0x, bfloat16, groups of 4 heads of 128, window full'
    """
    dtype = str(work.dtype).removeprefix("torch.")
    heads = f"groups of {work.heads // work.kv_heads} heads of {work.head_dim}"
    alibi = ", ALiBi" if work.alibi else ""
    return f"sm_{gpu.major(work.device)}x, {dtype}, {heads}, window {work.window or 'full'}{alibi}"


@cache
def _entries(path: Path) -> dict[str, Any]:
    found = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return found["entries"] if found.get("format") == FORMAT else {}


def read(work: Workload) -> dict[str, Any]:
    """May hold `tiles`, by program; `order`, the kernels' names with the fastest first; and `measured_on`."""
    return _entries(PATH).get(key(work), {})


def update(work: Workload, **measured: Any) -> None:
    entries = _entries(PATH) | {key(work): read(work) | measured}
    store.replace_file(PATH, json.dumps({"format": FORMAT, "entries": entries}, indent=1, sort_keys=True) + "\n")
    _entries.cache_clear()
