"""One step on one rank: what work it does and skips, and how the engine lays the model out."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from tiny import random_row, random_tokens, tiny_config, tiny_model
from torch.nn import functional as F

from farspan.batch import NO_TARGET, Batch
from farspan.kernels import cpu, loss
from farspan.kernels.choose import relative_error
from farspan.model import weights
from farspan.model.attend import WholeRow
from farspan.model.modules import Linear
from farspan.parallel.shares import deal
from farspan.train.engine import Engine
from farspan.train.step import accumulate, fetch
from farspan.verify import compare


@pytest.fixture
def engine_of():
    engines = []

    def build(*settings):
        config = tiny_config("train.beta1=0", "train.clip=0", *settings)
        engines.append(Engine(config, weights.fresh(config.model, 0)))
        return engines[-1]

    yield build
    for engine in engines:
        engine.close()


@pytest.fixture
def forward_pairs(monkeypatch):
    """The pairs that the kernel's forward pass is given, by whether they have a window."""
    pairs, forward = Counter(), cpu.forward

    def counted(q, k, v, mask, slopes):
        pairs["local" if mask.window else "full"] += mask.pairs
        return forward(q, k, v, mask, slopes)

    monkeypatch.setattr(cpu, "forward", counted)
    return pairs


def step(engine, row):
    accumulate(engine, fetch(engine, lambda _: row, [0]))
    engine.step(0.0)
    return dict(engine.whole("exp_avg"))


@pytest.mark.parametrize(
    "settings", ["train.recompute=true", "train.chunk=16", "train.chunk=16 train.recompute=true parallel.zero=3"]
)
@pytest.mark.parametrize("room", [True, False])
def test_full_attention_runs_forward_once_where_there_is_room(engine_of, forward_pairs, monkeypatch, settings, room):
    if not room:
        monkeypatch.setattr("farspan.plan.budget.SPENDABLE", 0)
    step(engine_of("model.layers=2", "model.pattern=F", "data.length=64", *settings.split()), random_row([64]))
    assert (forward_pairs["full"] == 2 * 64 * 65 // 2) == room


@pytest.mark.parametrize("pattern", ["LF", "FL"])
@pytest.mark.parametrize("settings", ["", "train.chunk=150 train.recompute=true parallel.zero=3"])
def test_the_last_layer_and_the_head_work_at_the_targets_alone(engine_of, forward_pairs, pattern, settings):
    shape = "model.layers=2", f"model.pattern={pattern}", "model.sink_tokens=2", "model.init_std=0.1"
    answers = torch.zeros(600, dtype=torch.bool)
    answers[[*range(290, 299), 330, *range(580, 599)]] = True
    row = random_row([300, 300]).scored(answers)
    engine, rows_seen = engine_of(*shape, "data.length=600", *settings.split()), []
    engine.model.module.norm.register_forward_hook(lambda _, inputs, out: rows_seen.append(len(out)))
    gradients = step(engine, row)
    assert 29 <= sum(rows_seen) <= 30  # a chunk with no target sends one token through
    if pattern == "LF":
        assert forward_pairs["full"] < 0.12 * 2 * 300 * 301 // 2

    plain = tiny_model(*shape, "model.kernel=reference", dtype=torch.float64)
    F.cross_entropy(torch.cat([plain.logits(tokens) for tokens in row.tokens.split(300)]), row.targets).backward()
    assert max(relative_error(gradients[name], x.grad) for name, x in plain.named_parameters()) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_chunks_of_random_rows_give_the_exact_gradient(seed, tmp_path):
    rng = random.Random(seed)
    config = tiny_config(
        "model.layers=3",
        "model.init_std=0.1",
        "data.length=90",
        f"model.pattern={rng.choice(['LF', 'FL', 'FFL'])}",
        f"model.window={rng.choice([1, 5, 40])}",
        f"model.sink_tokens={rng.choice([0, 1, 12])}",
        f"model.positions.full={rng.choice(['rope', 'alibi'])}",
        f"train.chunk={rng.choice([7, 16, 45])}",
        f"train.recompute={rng.random() < 0.5}",
        f"parallel.offload_keys={rng.choice(['null', 'host', tmp_path])}",
    )
    cuts = sorted(rng.sample(range(1, 90), rng.randint(0, 3)))
    assert max(compare(config, [np.split(random_tokens(90, seed), cuts)])["errors"].values()) < 1e-5


@pytest.mark.parametrize("zero", [1, 2])
def test_every_weight_starts_on_16_bytes_as_compiled_kernels_assume(engine_of, zero):
    engine = engine_of("model.learned_sinks=true", "train.precision=bf16", f"parallel.zero={zero}")
    assert {parameter.data_ptr() % 16 for parameter in engine.parameters.values()} == {0}


def test_the_model_is_never_built_on_the_host_first(engine_of, monkeypatch):
    devices = []
    monkeypatch.setattr(Linear, "reset_parameters", lambda layer: devices.append(layer.weight.device.type))
    engine_of()
    assert set(devices) == {"meta"}


def test_zero_3_holds_no_gathered_matrix_until_the_backward_pass(engine_of):
    engine, row, views = engine_of("parallel.zero=3"), random_row([20]), []

    def note(saved):
        views.append(isinstance(saved._base, torch.nn.Parameter))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        engine.model(row, WholeRow(row.bounds), partial(loss.summed_loss, targets=row.targets))
    assert views and not any(views)


def test_only_the_adapters_get_a_gradient():
    config = tiny_config("train.lora.rank=2", "data.length=30", "model.init_std=0.1")
    rows = [[random_tokens(30)]]
    errors = compare(config, rows)["errors"]
    assert max(errors.values()) < 1e-5
    assert len(errors) == 2 + 8 * config.model.layers  # the loss and its norm, and A and B of four fused layers


@pytest.mark.parametrize("seed", range(20))
def test_dealing_gives_each_row_once_and_evens_the_ranks(seed):
    rng = random.Random(seed)
    dp = rng.randint(1, 8)
    costs = [rng.paretovariate(2) for _ in range(rng.randint(1, 30))]
    hands = deal(costs, dp)
    assert sorted(row for hand in hands for row in hand) == list(range(len(costs)))
    assert max(map(len, hands)) - min(map(len, hands)) <= 1
    loads = [sum(costs[row] for row in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(costs) + 1e-9


def test_two_rows_each_are_dealt_at_least_as_evenly_as_by_turns():
    for seed in range(50):
        costs = np.random.default_rng(seed).pareto(2, 16)
        dearest = max(costs[hand].sum() for hand in deal(costs.tolist(), 8))
        assert dearest <= costs.reshape(2, 8).sum(0).max()


def test_a_step_with_no_target_has_no_loss_and_no_gradient(engine_of):
    row = Batch.pack([], 40)
    assert (row.targets == NO_TARGET).all()
    assert not any(gradient.any() for gradient in step(engine_of("data.length=40"), row).values())
