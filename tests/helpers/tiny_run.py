"""A tiny run on a tiny corpus."""

import random
from pathlib import Path

import torch
from launching import metrics
from safetensors.torch import load_file

from farspan import store

CONFIG = """
model: {{layers: 2, dim: 32, heads: 4, kv_heads: 2, head_dim: 8, mlp_dim: 48, pattern: LF, window: 12}}
data: {{path: {folder}/text, vocab_size: 300, length: 64, validation: 0.1, cache: {folder}/prepared}}
train: {{steps: 12, rows: 4, micro_rows: 1, lr: 1e-2, save_every: 4}}
eval: {{every: 0}}
wandb: {{mode: disabled}}
"""


def write_job(folder):
    """About 20 rows, so a dozen steps reach a third epoch."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(1, 5))) for _ in range(40)]
    (folder / "text").mkdir()
    for number in range(12):
        (folder / "text" / f"{number}.txt").write_text(" ".join(rng.choices(words, k=rng.randint(5, 90))))
    (folder / "job.yaml").write_text(CONFIG.format(folder=folder))
    return folder / "job.yaml"


def losses(run):
    return [(record["step"], record["loss"]) for record in metrics(run)]


def final_tensors(run):
    newest = store.checkpoints(Path(run))[0]
    return {name: x for path in newest.glob("*-*.safetensors") for name, x in load_file(path).items()}


def assert_same_tensors(one, other):
    first, second = final_tensors(one), final_tensors(other)
    assert first and first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
