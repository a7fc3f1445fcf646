"""The peak memory of one rank, by part, and the layouts that fit a given device."""

from collections.abc import Iterator
from dataclasses import replace

from farspan.config.schema import Config
from farspan.kernels import sizes
from farspan.parallel.shares import full_shares
from farspan.plan import compute

ADVICE = (
    "Set train.recompute=true, train.chunk=4096 or train.micro_rows=1; with several devices, raise parallel.sp or "
    "parallel.zero; or lower data.length. `farspan plan CONFIG --devices N --memory GIB` says what fits"
)
CPU_RUNTIME = 720 * 2**20  # Python with torch, DeepSpeed and wandb, and oneDNN's compiled kernels
GPU_RUNTIME = 2 * 2**30  # the CUDA context, NCCL and the libraries' workspaces
SLACK = 1.15  # what an allocator holds for each byte of short-lived tensors
USABLE = 0.9  # of a device, so that a proposal survives the plan's own error


def value_bytes(config: Config, gpu: bool) -> int:
    return 2 if config.train.precision == "bf16" or (config.train.precision == "auto" and gpu) else 4


def peak(config: Config, world: int, gpu: bool) -> dict[str, int]:
    """Bytes by part. On a CPU they add up to the whole process."""
    model, zero, size = config.model, config.parallel.zero, value_bytes(config, gpu)
    count = compute.parameters(model)
    own, rows = count / world, -(-config.train.rows * config.parallel.sp // world)
    row_tokens = min(rows, config.micro_rows) * config.data.length
    tokens = min(config.train.chunk or row_tokens, row_tokens) // config.parallel.sp
    gathered = compute.embedding(model) * (2 - model.tie_embeddings) + 2 * compute.layer_matrices(model)
    offloaded = config.parallel.offload and gpu

    scored = min(tokens, sizes.slice_tokens(model.vocab_size or 1, gpu)) * (model.vocab_size or 0)
    # A CPU's heap keeps blocks under 32 MiB, with gaps between them. Larger ones, and a GPU's, are free for reuse.
    reused = gpu or 4 * scored >= 2**25
    logit = 4 if size == 4 and not gpu else size + 4  # a CPU turns fp32 logits into their gradient in place
    logits = scored * logit * (1 + 2 * bool(config.train.distill)) * (1 if reused else 4)
    loss = logits + compute.embedding(model) * (4 + size)
    activations = SLACK * tokens * _token_bytes(config, size, gpu)
    # A step flattens this rank's gradients once those have gone. ZeRO-1 makes its bucket then too, the others sooner.
    bucket, freed = 4 * sizes.bucket(count, gpu), loss * reused + activations * gpu
    late = 4 * own * (not offloaded) + bucket * (zero == 1)
    if not gpu and world == 1 and zero == 1 and size == 4:  # nothing is reduced, and a group is flattened at a time
        late = max(bucket, 4 * compute.embedding(model))
    parts = {
        "runtime": GPU_RUNTIME if gpu else CPU_RUNTIME,
        "weights": size * (count if zero < 3 else own + gathered) + size * count * bool(config.train.distill),
        "gradients": (4 + 2 * (size == 2)) * count if zero == 1 else 4 * own * (not offloaded) + size * gathered,
        "optimizer": 0 if offloaded else 12 * own,  # fp32 weights and two moments
        "buffers": bucket * (zero - 1) + max(late - freed, 0),  # ZeRO-3 copies its bucket to send it
        "activations": activations,
        "loss": loss,
        "keys": _kept_keys(config, row_tokens, size, gpu) if tokens < row_tokens else 0,
        "rows": 2 * 32 * rows * config.data.length,  # this step's and the next one's
    }
    return {name: int(part) for name, part in parts.items()}


def _token_bytes(config: Config, size: int, gpu: bool) -> float:
    """What one token holds at the start of the backward pass, with the temporaries of one layer."""
    m = config.model
    q, kv = m.heads * m.head_dim, m.kv_heads * m.head_dim
    # Two norms' inputs and outputs, the queries and outputs, the keys and values, and the gate and up projections.
    layer = 4 * m.dim + 2 * q + 2 * kv + 2 * m.mlp_dim + m.qk_norm * (q + kv) + bool(m.sink_tokens) * 2 * q
    layer += (config.parallel.sp > 1) * q
    kept = m.layers * m.dim + layer if config.train.recompute else m.layers * layer
    passing = 4 * m.dim + 2 * q + 2 * kv + gpu * 3 * m.mlp_dim  # a CPU works on slices
    return size * (kept + passing) + 4 * 4 * m.head_dim  # the cosines and sines


def _kept_keys(config: Config, tokens: int, size: int, gpu: bool) -> float:
    """Keys and values from outside this rank's piece or this chunk, with their gradients."""
    model, chunk = config.model, config.train.chunk
    windows = [layer.window - 1 + layer.sink_tokens for layer in model.schedule if layer.window]
    full, width = model.layers - len(windows), 2 * model.head_dim
    if chunk:
        local = sum(tokens // chunk * min(chunk, reach) + 4 * min(tokens, reach) for reach in windows)
        # Flash makes one layer's gradient afresh: for each query head, and then summed over each group.
        afresh = (1 + model.heads // model.kv_heads) * size * (gpu and full > 0 and model.kernel != "triton")
        return (local * size + tokens * (full * (size + 4) + afresh)) * width * model.kv_heads
    _, keys = full_shares((0, tokens), config.parallel.sp, model.heads, model.kv_heads)
    halos = [min(tokens, reach) * model.kv_heads for reach in windows]
    held = [*halos, *[max(box.size for box in keys)] * full]
    return ((0 if config.train.recompute else sum(held)) + 3 * max(held)) * width * size


def proposals(config: Config, world: int, memory: int, gpu: bool) -> Iterator[Config]:
    """The layouts that fit, cheapest first: few idle ranks, then no second forward pass, then little traffic."""
    length, stages = config.data.length, (1, 2, 3) if world > 1 else (1,)
    sps = [sp for sp in range(1, min(world, length) + 1) if world % sp == 0]
    chunks = [2**power for power in range(17, 8, -1) if 2**power < length and not config.train.distill]
    choices = [(sp, recompute, None) for sp in sps for recompute in (False, True)]
    choices += [(1, recompute, chunk) for recompute in (False, True) for chunk in chunks]

    def cost(choice: tuple[int, bool, int | None]) -> float:
        sp, recompute, chunk = choice
        rounds = -(-config.train.rows * sp // world)
        return rounds / sp * (3 + recompute + bool(chunk))

    for offload in (False, True) if gpu else (False,):
        for sp, recompute, chunk in sorted(choices, key=cost):
            for zero in stages:
                train = replace(config.train, recompute=recompute, chunk=chunk)
                parallel = replace(config.parallel, sp=sp, zero=zero, offload=offload)
                candidate = replace(config, train=train, parallel=parallel)
                if sum(peak(candidate, world, gpu).values()) <= USABLE * memory:
                    yield candidate
