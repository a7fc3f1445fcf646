"""What one rank needs on its device, on its host and on a disk."""

from dataclasses import dataclass

from farspan.config.schema import Config
from farspan.kernels import sizes
from farspan.parallel.shares import head_split
from farspan.plan import compute
from farspan.plan.hardware import Machine

ADVICE = (
    "Set train.recompute=true, train.chunk=4096 or train.micro_rows=1; with several devices, raise parallel.sp or "
    "parallel.zero; or lower data.length. `farspan plan CONFIG --devices N --memory GIB` says what fits"
)
GPU_RUNTIME = 2 * 2**30  # the CUDA context, NCCL and the libraries' workspaces
HOST_RUNTIME = 4 * 2**30  # of a GPU's rank: the CUDA libraries, the compiler, and a checkpoint on its way to disk
SLACK = 1.15  # what an allocator holds for each byte of short-lived tensors
ROW_BYTES = 32  # for each token: four columns of int64


@dataclass(frozen=True)
class Budget:
    """The choices that trade memory for time, which a run makes for itself."""

    pass_rows: int  # rows in one forward pass
    keep_attention: frozenset[int] = frozenset()  # the layers whose attention is not recomputed
    keep_outputs: bool = False  # in chunks, full layers keep their attention's results from the first pass


def value_bytes(config: Config, gpu: bool) -> int:
    precision = config.train.precision
    return 2 if precision == "bf16" or (precision == "auto" and gpu) else 4


def step_rows(config: Config, devices: int) -> int:
    """The rows that the busiest dp rank has in a step."""
    return -(-config.train.rows * config.parallel.sp // devices)


def pass_tokens(config: Config, devices: int, budget: Budget) -> int:
    """The tokens of one pass, over all of its sp ranks."""
    return min(step_rows(config, devices), budget.pass_rows) * config.data.length


def repeated_full_layers(config: Config) -> int:
    """Those whose attention a first pass through the chunks runs. It needs only the keys of the last layer."""
    return sum(layer.window is None for layer in config.model.schedule[:-1])


def peak(config: Config, machine: Machine, budget: Budget) -> dict[str, int]:
    """Bytes on the device, by part. On a CPU they add up to the whole process."""
    size = value_bytes(config, machine.gpu)
    in_pass = pass_tokens(config, machine.devices, budget)
    tokens = min(config.train.chunk or in_pass, in_pass) // config.parallel.sp
    activations = SLACK * tokens * _token_bytes(config, budget, size, machine.gpu)
    loss, loss_is_freed = _loss_bytes(config, tokens, size, machine.gpu)
    parts = {
        "runtime": GPU_RUNTIME if machine.gpu else _cpu_runtime(),
        **_model_state(config, machine, budget, size),
        "activations": activations,
        "loss": loss,
        "keys": _keys_on_device(config, machine, budget, size),
        "rows": ROW_BYTES * tokens if machine.gpu else _row_bytes(config, machine),
    }
    # ZeRO's buckets come once the logits have gone, and the update once the activations have gone too.
    freed = loss if loss_is_freed else 0
    buckets = _bucket_bytes(config, size, machine.gpu) - freed
    update = _update_bytes(config, machine) - freed - (activations if machine.gpu else 0)
    parts["buffers"] = max(buckets, update, 0)
    return {name: int(part) for name, part in parts.items()}


def host(config: Config, machine: Machine, budget: Budget) -> int:
    """Bytes of host memory."""
    if not machine.gpu:
        return sum(peak(config, machine, budget).values())
    total = HOST_RUNTIME + _row_bytes(config, machine)
    if config.parallel.offload:
        total += 16 * compute.trained_parameters(config) // machine.devices  # fp32 weights, gradients and two moments
    if config.parallel.offload_keys == "host":
        total += shelved(config, machine, budget)
    return total


def disk(config: Config, machine: Machine, budget: Budget) -> int:
    """Bytes in the folder parallel.offload_keys."""
    return 0 if config.parallel.offload_keys in (None, "host") else shelved(config, machine, budget)


def _cpu_runtime() -> int:
    from farspan.kernels.cpu.tuning import RUNTIME_BYTES  # imports torch, which a plan for GPUs does without

    return RUNTIME_BYTES


def _row_bytes(config: Config, machine: Machine) -> int:
    """Every rank sees all of a step's rows, and keeps its own for this step and the next."""
    return ROW_BYTES * config.data.length * (config.train.rows + 2 * step_rows(config, machine.devices))


def _model_state(config: Config, machine: Machine, budget: Budget, size: int) -> dict[str, float]:
    model, zero = config.model, config.parallel.zero
    count, trained = compute.parameters(model), compute.trained_parameters(config)
    adapters = trained if config.train.lora.rank else 0
    own = trained / machine.devices
    offloaded = config.parallel.offload and machine.gpu
    # ZeRO-3 has the embedding and the head whole, with one layer and the next.
    gathered = compute.embedding(model) * (2 - model.tie_embeddings) + 2 * compute.layer_matrices(model)

    weights: float = size * (count + adapters)
    if zero == 3:
        weights = weights / machine.devices + size * gathered
    if config.train.distill:
        weights += size * count
    fresh_gradients = size * min(gathered, trained)  # those that the backward pass has made and ZeRO has not yet taken
    if _keeps_one_sum(config, size):
        gradients: float = 4 * trained + fresh_gradients
    elif zero == 1:
        # It sums all gradients until the last backward pass of a step, and then keeps only its own share.
        sums = config.train.chunk or step_rows(config, machine.devices) > budget.pass_rows
        gradients = 4 * own + (4 * trained if sums else 0)
    elif zero == 3 and offloaded:
        gradients = fresh_gradients
    else:
        gradients = 4 * own + fresh_gradients
    return {
        "weights": weights,
        "gradients": gradients,
        "optimizer": 0 if offloaded else 12 * own,  # fp32 weights and two moments
    }


def _keeps_one_sum(config: Config, size: int) -> bool:
    """Under ZeRO-1 in bf16, DeepSpeed has an optimizer that reduces one whole fp32 gradient where it lies."""
    return config.parallel.zero == 1 and size == 2 and not config.parallel.offload


def _bucket_bytes(config: Config, size: int, gpu: bool) -> float:
    """One bucket of gradients fills while another travels. ZeRO-3 also copies the one that it sends."""
    trained = compute.trained_parameters(config)
    if _keeps_one_sum(config, size):
        return 0
    if config.parallel.zero == 3:
        return 3 * 4 * sizes.bucket(trained)
    room = 2 * sizes.bucket(trained)
    return 4 * (room if gpu else min(room, trained))  # on a CPU, pages that are never written take no memory


def _update_bytes(config: Config, machine: Machine) -> float:
    """ZeRO puts this rank's gradients side by side, and takes their norm from an fp64 copy of one at a time."""
    if config.parallel.offload and machine.gpu:
        return 0
    own = compute.trained_parameters(config) / machine.devices
    largest = max(compute.embedding(config.model), 2 * config.model.mlp_dim * config.model.dim)
    return max(4 * own, 8 * min(largest, own))


def _loss_bytes(config: Config, tokens: int, size: int, gpu: bool) -> tuple[float, bool]:
    """The bytes, and whether the allocator can use them for anything else afterwards."""
    vocabulary = config.model.vocab_size or 1
    logits = min(tokens, sizes.slice_tokens(vocabulary, gpu)) * vocabulary
    in_place = size == 4 and not gpu  # a CPU turns fp32 logits into their gradient where they are
    total = logits * (4 if in_place else size + 4) * (3 if config.train.distill else 1)
    # A CPU's heap keeps blocks under 32 MiB, with gaps between them.
    freed = gpu or 4 * logits >= 2**25
    if not freed:
        total *= 4
    if not config.train.lora.rank:
        total += 4 * compute.embedding(config.model)  # the head's gradient, summed in fp32
    return total, freed


def _token_bytes(config: Config, budget: Budget, size: int, gpu: bool) -> float:
    """What one token holds at the start of the backward pass, with the temporaries of one layer."""
    model = config.model
    q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
    # A layer keeps each norm's input and output, the queries and attention's output, the keys and values, and the
    # gate and up projections.
    layer = (6 if model.norms == "both" else 4) * model.dim + 2 * q + 2 * kv + 2 * model.mlp_dim
    if config.train.compile or (config.train.compile is None and gpu):  # the compiler keeps their product too
        layer += model.mlp_dim
    if model.qk_norm:
        layer += q + 2 * kv
    attention_results = q
    if config.parallel.sp > 1:  # attention's output is held both by heads and by tokens
        layer += q
        attention_results += 2 * q + 2 * kv

    if config.train.recompute:
        kept = model.layers * model.dim + layer + len(budget.keep_attention) * attention_results
    else:
        kept = model.layers * layer
    passing = 4 * model.dim + 2 * q + 2 * kv
    if gpu:  # a CPU works on slices
        passing += 3 * model.mlp_dim
    rotary_tables = 4 * 4 * model.head_dim
    return size * (kept + passing) + rotary_tables


def key_width(config: Config) -> int:
    """The numbers in one token's keys and values, for the heads that a rank attends with."""
    model = config.model
    parts = head_split(config.parallel.sp, model.heads, model.kv_heads)
    return 2 * model.head_dim * max(model.kv_heads // parts, 1)


def _reaches(config: Config) -> list[int]:
    """For each local layer, the earlier keys that a query sees."""
    return [layer.window - 1 + layer.sink_tokens for layer in config.model.schedule if layer.window]


def shelved(config: Config, machine: Machine, budget: Budget) -> int:
    """The bytes that wait for the way back through the chunks, wherever they wait."""
    model, chunk = config.model, config.train.chunk
    tokens = pass_tokens(config, machine.devices, budget)
    if not chunk or chunk >= tokens:
        return 0
    size, width, reaches = value_bytes(config, machine.gpu), key_width(config), _reaches(config)
    full_layers = model.layers - len(reaches)
    full_keys = full_layers * tokens
    local_keys = sum(tokens // chunk * min(chunk, reach) for reach in reaches)
    local_gradients = sum(min(tokens, reach + chunk) for reach in reaches)
    if config.parallel.offload_keys not in (None, "host"):  # a file does not reuse what is freed
        local_gradients = local_keys
    own_chunk, own_tokens = chunk // config.parallel.sp, tokens // config.parallel.sp
    pinned = machine.gpu and config.parallel.offload_keys == "host"
    total = width * (size * (full_keys + local_keys) + 4 * (full_keys + local_gradients))
    if pinned:
        total = _pinned(total, block=chunk * width)
    if budget.keep_outputs:
        outputs = repeated_full_layers(config) * own_tokens * model.heads * (model.head_dim * size + 4)
        total += _pinned(outputs, block=own_chunk * model.heads * model.head_dim) if pinned else outputs
    if config.train.distill:  # the teacher's last hidden states, and its keys if all its layers are full
        total += size * (own_tokens * model.dim + model.layers * tokens * width)
    return total


def _pinned(total: int, block: int) -> int:
    """torch rounds each pinned block up to a power of two.

    >>> _pinned(800, block=80), _pinned(640, block=64)
    (1280, 640)
    """
    return total * 2 ** (block - 1).bit_length() // block


def _keys_on_device(config: Config, machine: Machine, budget: Budget, size: int) -> float:
    """Keys and values from outside this rank's shard or this chunk, with their gradients."""
    model, chunk = config.model, config.train.chunk
    tokens, width, reaches = pass_tokens(config, machine.devices, budget), key_width(config), _reaches(config)
    if chunk and chunk < tokens:
        # Each layer that is live has the chunk's keys for its heads, and a local one has its window's before them.
        live = [chunk + min(tokens, reach) for reach in reaches] + [chunk] * (model.layers - len(reaches))
        if config.train.recompute:
            live = [max(live)] * (1 + len(budget.keep_attention) * (config.parallel.sp > 1))
        in_flight = 3 * chunk * (size + 4)  # blocks that are being read, used and written
        waits_here = config.parallel.offload_keys is None or (
            config.parallel.offload_keys == "host" and not machine.gpu
        )
        return width * (size * sum(live) + in_flight) + waits_here * shelved(config, machine, budget)
    if config.parallel.sp == 1:
        return 0
    halos = [min(tokens, reach) * 2 * model.kv_heads * model.head_dim for reach in reaches]
    held = halos + [tokens * width] * (model.layers - len(reaches))
    live_layers = sorted(held, reverse=True)[: len(budget.keep_attention)] if config.train.recompute else held
    return size * (sum(live_layers) + 3 * max(held))
