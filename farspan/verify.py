"""A user's own layout at a reduced size, held against one plain process."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from farspan.batch import NO_TARGET, Batch
from farspan.config.model import ModelConfig
from farspan.config.schema import Config
from farspan.data.skips import with_skips
from farspan.data.stand_ins import span_sizes, with_stand_ins
from farspan.kernels.choose import relative_error
from farspan.model import lora, weights
from farspan.model.attend import WholeRow
from farspan.model.decoder import Decoder
from farspan.model.weights import Weights
from farspan.parallel import ranks
from farspan.parallel.shares import check_sp
from farspan.plan.compute import letters
from farspan.train.engine import Engine
from farspan.train.step import accumulate, fetch

LIMIT = {torch.float32: 1e-5, torch.bfloat16: 5e-2}
SHARD = 48  # tokens on each rank, and in a chunk
STRETCH = 4  # how many times its length a row with skipped positions spans
CPU = torch.device("cpu")


def verify(stages: list[Config]) -> list[dict[str, Any]]:
    """Every rank must call it."""
    cases: list[Config] = []
    for stage in stages:
        cases += [config for config in reduced(stage, ranks.world_size()) if config not in cases]
    return [compare(config, documents(config)) for config in cases]


def reduced(config: Config, world: int) -> list[Config]:
    """The same heads, pattern, kernel and layout, with a window shorter than a shard or chunk, and a longer one."""
    model, sp = config.model, config.parallel.sp
    check_sp(sp, world)
    length = SHARD * max(sp, 4) + 1  # sp does not divide it
    chunk = max(SHARD, sp) if config.train.chunk else None
    train = replace(config.train, rows=2 * world // sp, micro_rows=1, chunk=chunk)
    model = replace(
        model,
        pretrained=None,
        layers=min(model.layers, max(2, len(model.pattern))),
        dim=64,
        mlp_dim=96,
        vocab_size=256,
        init_std=0.1,
        window=1,
        sink_tokens=min(model.sink_tokens, 8),
    )
    data = replace(
        Config().data, length=length, skip_positions=config.data.skip_positions, stand_ins=config.data.stand_ins
    )
    windows = [SHARD // 3, SHARD + SHARD // 2] if "L" in letters(model) else [1]
    return [Config(model=replace(model, window=w), data=data, train=train, parallel=config.parallel) for w in windows]


def documents(config: Config) -> list[list[np.ndarray]]:
    """Rows of documents that lie across the cuts. The last is so short that most ranks hold only padding."""
    length, rng = config.data.room, np.random.default_rng(0)
    rows = []
    for number in range(config.train.rows):
        short = 1 + (7 * number + 5) % (length // 8)
        long = length * 3 // 5
        lengths = [length // 5] if number == config.train.rows - 1 else [1, short, long, length - 1 - short - long]
        rows.append([rng.integers(0, config.model.vocab_size, n) for n in lengths])
    return rows


def compare(config: Config, rows: list[list[np.ndarray]]) -> dict[str, Any]:
    """The relative errors of one real optimizer step."""
    # With no momentum and no clipping, Adam's first moment is the raw gradient just as the optimizer received it.
    config = replace(config, train=replace(config.train, beta1=0.0, clip=0.0))
    values = _values(config, seed=0)
    engine = Engine(config, values)
    dtype, layout = engine.dtype, engine.layout
    teacher = weights.build(*_teacher(config), engine.device, dtype) if config.train.distill else None
    packed = [_packed(config, row) for row in rows]
    work = fetch(engine, packed.__getitem__, range(len(rows)))
    (loss,) = ranks.reduce([accumulate(engine, work, teacher and teacher.requires_grad_(False)).item()])
    got = {"loss": torch.tensor(loss), "grad_norm": torch.tensor(engine.step(0.0))}
    got |= {name: gradient.cpu() for name, gradient in engine.whole("exp_avg")}
    engine.close()

    errors = None
    if layout.rank == 0:
        if config.data.skip_positions:
            alone = [document for row in packed for document in row.documents]
        else:
            alone = [_unpacked(tokens) for row in rows for tokens in row]
        expected = _plain(config, values, dtype, alone)
        errors = {name: min(relative_error(got[name], x), 1e30) for name, x in expected.items()}
    errors = ranks.gather(errors)[0]
    assert errors is not None
    passed = max(errors.values()) <= LIMIT[dtype]
    return {"name": _name(config, layout), "errors": errors, "limit": LIMIT[dtype], "passed": passed}


def _packed(config: Config, documents: list[np.ndarray]) -> Batch:
    data, rng = config.data, np.random.default_rng([len(tokens) for tokens in documents])
    row, context_length = Batch.pack(documents, data.room), STRETCH * data.length
    if data.room < data.length:
        spans = [rng.integers(0, config.model.vocab_size, size) for size in span_sizes(data.length - data.room)]
        return with_stand_ins(row, spans, context_length, np.zeros(0), rng)
    return with_skips(row, context_length, rng) if data.skip_positions else row


def _unpacked(tokens: np.ndarray) -> Batch:
    """One document for the reference. Its targets are written out here, so that a fault in packing's would show."""
    return replace(Batch.pack([tokens]), targets=torch.tensor([*tokens[1:].tolist(), NO_TARGET]))


def _name(config: Config, layout: ranks.Layout) -> str:
    words = [letters(config.model), f"window {config.model.window}", f"dp {layout.dp} x sp {layout.sp}"]
    words.append(f"ZeRO-{config.parallel.zero}")
    if config.train.chunk:
        words.append(f"chunks of {config.train.chunk}")
    if config.parallel.offload_keys:
        words.append(f"keys in {config.parallel.offload_keys}")
    if config.data.skip_positions:
        words.append("stand-ins" if config.data.stand_ins else "skipped positions")
    if config.train.lora.rank:
        words.append("LoRA")
    if config.train.distill:
        words.append("distilled")
    return ", ".join(words)


def _values(config: Config, seed: int) -> Weights:
    """New weights. Adapters are random, since one that starts at zero hides the gradient of its other half."""
    fresh = weights.fresh(config.model, seed)
    shapes = lora.adapter_shapes(config.model, config.train.lora)
    generator = torch.Generator().manual_seed(seed)
    adapters = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return lambda name: adapters[name] if name in adapters else fresh(name)


def _teacher(config: Config) -> tuple[ModelConfig, Weights]:
    model = replace(config.model, pattern="F")
    return model, weights.fresh(model, seed=1)


def _in_fp64(model: ModelConfig, values: Weights, dtype: torch.dtype) -> Decoder:
    """With the values as they are after rounding to `dtype`."""
    return weights.build(replace(model, kernel="reference"), lambda name: values(name).to(dtype), CPU, torch.float64)


def _plain(config: Config, values: Weights, dtype: torch.dtype, documents: list[Batch]) -> dict[str, Tensor]:
    """No engine, packing, sharding or fused loss: one document at a time, in fp64, on the reference kernel."""
    model, share = _in_fp64(config.model, values, dtype), config.train.distill
    trained: dict[str, Tensor] = dict(model.named_parameters())
    if config.train.lora.rank:
        trained = _merge_adapters(model, config, lambda name: values(name).to(dtype))
    teacher = _in_fp64(*_teacher(config), dtype).requires_grad_(False) if share else None

    targets = sum(int((document.targets != NO_TARGET).sum()) for document in documents)
    loss = torch.zeros((), dtype=torch.float64)
    for document in documents:
        scored = (document.targets != NO_TARGET).nonzero()[:, 0]
        log_p = model(document, WholeRow(document.bounds), F.linear)[scored].log_softmax(-1)
        part = (1 - share) * F.nll_loss(log_p, document.tokens[scored + 1], reduction="sum")
        if teacher:
            part = part + share * F.kl_div(log_p, teacher.logits(document.tokens)[scored].softmax(-1), reduction="sum")
        (part / targets).backward(retain_graph=True)  # the merged matrices serve every document
        loss += part.detach() / targets
    gradients = {name: leaf.grad for name, leaf in trained.items() if leaf.grad is not None}
    norm = math.hypot(*(float(gradient.norm()) for gradient in gradients.values()))
    return {"loss": loss, "grad_norm": torch.tensor(norm), **gradients}


def _merge_adapters(model: Decoder, config: Config, values: Weights) -> dict[str, Tensor]:
    """Replace each adapted matrix by its merged one, through which the gradient reaches the adapters returned."""
    names = lora.adapter_shapes(config.model, config.train.lora)
    adapters = {name: values(name).double().requires_grad_() for name in names}
    model.requires_grad_(False)
    for name, layer in lora.adapted_layers(model):
        pairs = lora.adapters_of(name, layer.widths, adapters.__getitem__)
        merged = lora.merged(layer.weight, pairs, config.train.lora.scale)
        del layer.weight
        layer.weight = merged
    return adapters
