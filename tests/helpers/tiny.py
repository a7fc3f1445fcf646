"""Small seeded models and rows, and an oracle that shares no attention code with the package."""

import numpy as np
import torch

from farspan.batch import Batch
from farspan.config.load import load_config
from farspan.model import weights

CPU = torch.device("cpu")
SHAPE = ["model.dim=32", "model.head_dim=8", "model.mlp_dim=48", "model.vocab_size=300", "model.window=8"]


def tiny_config(*overrides):
    # Weights this large make attention far from uniform, so a wrong key shows.
    return load_config(None, [*SHAPE, "model.init_std=0.2", *overrides])


def tiny_model(*overrides, dtype=torch.float32):
    config = tiny_config(*overrides).model
    return weights.build(config, weights.fresh(config, 0), CPU, dtype)


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(0, 300, length)


def random_row(lengths, length=0, seed=0):
    return Batch.pack([random_tokens(n, seed + index) for index, n in enumerate(lengths)], length)


def dense_attention(q, k, v, lengths, window=None, sink_tokens=0, slopes=None, sink_logits=None):
    """By autograd. The queries are the last keys."""
    document = torch.repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(n) for n in lengths])
    age = (torch.arange(len(k))[:, None] - torch.arange(len(k)))[-len(q) :]
    near = (age < (window or len(k))) | (position < sink_tokens)
    visible = (document[-len(q) :, None] == document) & (age >= 0) & near
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    if slopes is not None:
        scores = scores - slopes[:, None, None].to(q.dtype) * age
    scores = scores.masked_fill(~visible, -torch.inf)
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hts,shd->thd", scores.softmax(-1)[..., : len(k)], v)
