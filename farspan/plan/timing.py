"""How long a step takes, from the work that it really does and a few rates."""

from typing import NamedTuple

from farspan.config.schema import Config
from farspan.plan import compute, memory
from farspan.plan.hardware import CARDS, NODE_DEVICES, Machine
from farspan.plan.memory import Budget

# Assumed for GPUs, and not measured: the shares of the rated peak, and bytes per second.
MATMUL_SHARE, ATTENTION_SHARE, LINK_SHARE = 0.65, 0.5, 0.7
NETWORK, PCIE, DISK = 40e9, 25e9, 3e9
HIDDEN_SHARE = 0.7  # of ZeRO's traffic, behind the computation
GPU_UPDATES, HOST_UPDATES = 50e9, 0.5e9  # parameters per second through the optimizer
CPU_HALF_RATE_DIM = 100
CPU_LINK_COPIES = 20  # gloo's bytes go at this fraction of the memory's rate
CPU_UPDATE_BYTES = 400  # the optimizer and ZeRO's copies cost as much as moving this many for each parameter


class Rates(NamedTuple):
    """Of one rank, per second."""

    matmul: float  # FLOPs of a layer outside attention, with its elementwise work
    attention: float  # FLOPs over visible pairs, in a long document
    link: float  # bytes to the other ranks
    updates: float  # parameters through the optimizer
    half_rate_tokens: int  # in a pass this short, the fixed costs take as long as the products
    half_rate_keys: int  # the same for attention over so few keys


def card_rates(machine: Machine) -> Rates:
    card = CARDS[machine.card]
    link = card.link * LINK_SHARE if machine.devices <= NODE_DEVICES else NETWORK
    return Rates(card.flops * MATMUL_SHARE, card.flops * ATTENTION_SHARE, link, GPU_UPDATES, 1024, 256)


def cpu_rates(config: Config, machine: Machine) -> Rates:
    """Measured on this machine, with the threads that one rank would have. The shares are fitted to real runs."""
    import torch

    from farspan.kernels.cpu import rates

    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // machine.devices))
    matmul = rates.matmul_flops(dtype)
    attention = rates.attention_flops(dtype, config.model.head_dim)
    bandwidth = rates.bytes_per_second()
    torch.set_num_threads(threads)
    # The narrower a model, the larger the share of its elementwise work.
    matmul *= config.model.dim / (config.model.dim + CPU_HALF_RATE_DIM)
    return Rates(matmul, attention, bandwidth / CPU_LINK_COPIES, bandwidth / CPU_UPDATE_BYTES, 32, 256)


def step_seconds(config: Config, machine: Machine, budget: Budget, rates: Rates) -> float:
    """With each row as one document, which is the dearest case."""
    rows = memory.step_rows(config, machine.devices)
    attention = rows * _attention_seconds(config, budget, rates)
    dense = rows * _dense_seconds(config, machine, budget, rates)
    # Keys travel while attention runs, so the slower of the two counts.
    attention = max(attention, rows * _key_seconds(config, machine))
    return (
        dense + attention + _traffic_seconds(config, machine, budget, rates) + _update_seconds(config, machine, rates)
    )


def _chunks(config: Config) -> int:
    return -(-config.data.length // (config.train.chunk or config.data.length))


def _first_pass(config: Config) -> float:
    """The share of a row that goes forward once more, to make its keys."""
    return 1 - 1 / _chunks(config)


def _dense_seconds(config: Config, machine: Machine, budget: Budget, rates: Rates) -> float:
    """For one row. A forward pass is the unit, and a backward pass is two, or one if the weights are frozen."""
    model, train = config.model, config.train
    both_ways = 2 if train.lora.rank else 3
    teacher = 1 if train.distill else 0
    layer_passes = model.layers * (both_ways + teacher + train.recompute) + (model.layers - 1) * _first_pass(config)
    weights = layer_passes * compute.layer_matrices(model) + (both_ways + teacher) * compute.embedding(model)
    in_pass = memory.pass_tokens(config, machine.devices, budget)
    tokens = min(train.chunk or in_pass, in_pass) / config.parallel.sp
    rate = rates.matmul * tokens / (tokens + rates.half_rate_tokens)
    return 2 * weights * config.data.length / config.parallel.sp / rate


def _attention_seconds(config: Config, budget: Budget, rates: Rates) -> float:
    """For one row. A forward pass is the unit, and a backward pass is two and a half."""
    model, length = config.model, config.data.length
    pairs = 0.0
    for index, layer in enumerate(model.schedule):
        # The last layer has no first pass, and a full layer may keep the results of its own.
        has_first_pass = _chunks(config) > 1 and index < model.layers - 1
        kept = has_first_pass and budget.keep_outputs and layer.window is None
        passes = 3.5
        if has_first_pass and not kept:
            passes += _first_pass(config)
        if config.train.recompute and index not in budget.keep_attention and not kept:
            passes += 1
        pairs += passes * (compute.visible_pairs(length, layer) + length * rates.half_rate_keys)
    if config.train.distill:
        pairs += model.layers * length * (length + 1) / 2
    return 4 * model.heads * model.head_dim * pairs / config.parallel.sp / rates.attention


def _key_seconds(config: Config, machine: Machine) -> float:
    """For one row: each chunk reads all earlier keys on both ways, and reads and writes their gradient."""
    place = config.parallel.offload_keys
    if place is None or not machine.gpu:
        return 0
    full_layers = sum(layer.window is None for layer in config.model.schedule)
    keys_visited = full_layers * config.data.length * (_chunks(config) - 1) / 2
    size = memory.value_bytes(config, machine.gpu)
    moved = keys_visited * memory.key_width(config) * (2 * size + 2 * 4)
    return moved / (PCIE if place == "host" else DISK)


def _traffic_seconds(config: Config, machine: Machine, budget: Budget, rates: Rates) -> float:
    model, sp = config.model, config.parallel.sp
    rows, size = memory.step_rows(config, machine.devices), memory.value_bytes(config, machine.gpu)
    # A halo travels behind the computation, but an all-to-all does not.
    exchanging = model.layers if config.train.chunk else sum(layer.window is None for layer in model.schedule)
    values = 2 * (model.heads + model.kv_heads) * model.head_dim * config.data.length / sp * (sp - 1) / sp
    sp_bytes = rows * exchanging * (2 + _first_pass(config)) * values * size
    zero_bytes = compute.zero_bytes_sent(config, machine.devices, -(-rows // budget.pass_rows), size)
    if machine.gpu and config.parallel.zero > 1:
        return (sp_bytes + zero_bytes * (1 - HIDDEN_SHARE)) / rates.link
    return (sp_bytes + zero_bytes) / rates.link


def _update_seconds(config: Config, machine: Machine, rates: Rates) -> float:
    own = compute.trained_parameters(config) / machine.devices
    if not (config.parallel.offload and machine.gpu):
        return own / rates.updates
    # ZeRO-3 adds each backward pass's gradient to the host's. The other stages copy the sum once.
    copies = memory.step_rows(config, machine.devices) * _chunks(config) if config.parallel.zero == 3 else 1
    return own / HOST_UPDATES + copies * 2 * 4 * own / PCIE
