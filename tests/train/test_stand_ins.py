"""data.stand_ins."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from commands import BYTES
from launching import ROOT, deepspeed, metrics, run
from tiny import dense_attention, random_row, random_tokens, tiny_config, tiny_model
from torch.nn import functional as F

from farspan.batch import NO_TARGET, Batch
from farspan.data.prepare import prepare
from farspan.data.rows import Rows
from farspan.data.stand_ins import span_sizes, with_stand_ins
from farspan.errors import UserError
from farspan.kernels.ops import linear
from farspan.model import weights
from farspan.model.attend import WholeRow
from farspan.model.positions import PositionTables, position_tables
from farspan.train.engine import Engine
from farspan.train.step import accumulate, fetch
from farspan.verify import verify

SETTINGS = "data.length=64", "model.context_length=300", "data.skip_positions=true", "data.stand_ins=0.21"
FOREIGN = 299  # the token of every span


def stretched(row, seed=0, tokens=14, line_ends=()):
    spans = [np.full(size, FOREIGN) for size in span_sizes(tokens)]
    return with_stand_ins(row, spans, 300, np.array(line_ends, int), np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(30))
def test_the_longest_document_keeps_its_text_and_counts_for_the_whole_context(seed):
    rng = np.random.default_rng(seed)
    lengths, added = rng.integers(2, 40, 3), int(rng.integers(1, 20))
    plain = Batch.pack([random_tokens(n, seed) % FOREIGN for n in lengths], lengths.sum() + rng.integers(100))
    row = stretched(plain, seed, added)
    own = row.tokens != FOREIGN
    assert len(row) == len(plain) + added and torch.equal(row.tokens[own], plain.tokens)

    scored = row.targets != NO_TARGET
    assert not scored[~own].any() and not row.stands_for[own].any()
    assert torch.equal(row.targets[scored], plain.targets[scored[own]])
    assert (plain.targets != NO_TARGET).sum() - scored.sum() <= 4

    for index, (start, end) in enumerate(pairwise(row.bounds)):
        positions = (row.positions + row.skips)[start:end]
        assert positions[0] == 0 and (positions.diff() >= 1).all()
        length = 300 if index == lengths.argmax() else end - start
        assert positions[-1] == length - 1
        assert abs((1 + row.stands_for[start:end]).sum() - length) <= added / 2


@pytest.mark.parametrize("seed", range(10))
def test_gaps_come_between_the_lines_of_a_prompt(seed):
    tokens = np.resize([1, 2, 3, 4, 10], 100)
    row = stretched(Batch.pack([tokens]).predicting(np.arange(100) >= 80), seed, line_ends=[10])
    foreign = (row.tokens == FOREIGN).nonzero()[:, 0]
    assert set(row.tokens[foreign - 1].tolist()) == {10, FOREIGN}
    assert (row.targets != NO_TARGET).sum() == 20 and (row.targets[: foreign[-1]] == NO_TARGET).all()


def with_real_copies(row):
    """Attention in which the queries past a gap see each of its keys as many times as it counts."""

    def attend(q, k, v, spec):
        outs = []
        for start, end in pairwise(row.bounds):
            for query in range(start, end):
                seen = slice(start, query + 1)
                copies = 1 + row.stands_for[seen] * (row.gaps[seen] < row.gaps[query])
                keys, values = (x[seen].repeat_interleave(copies, 0) for x in (k, v))
                outs.append(dense_attention(q[query : query + 1], keys, values, [len(keys)]))
        return torch.cat(outs)

    return attend


@pytest.mark.parametrize("settings", ["", "train.recompute=true", "train.chunk=16 parallel.offload_keys=host"])
def test_the_gradient_is_that_of_real_copies_in_full_layers_alone(settings):
    shape = "model.pattern=FL", "model.attention_scale=0.5"
    config = tiny_config(*SETTINGS, *shape, "train.beta1=0", "train.clip=0", "train.rows=2", *settings.split())
    rows = [stretched(random_row([15, 35])), random_row([64], seed=5)]
    engine = Engine(config, weights.fresh(config.model, 0))
    accumulate(engine, fetch(engine, rows.__getitem__, [0, 1]))
    engine.step(0.0)
    gradients = dict(engine.whole("exp_avg"))
    engine.close()

    model, row = tiny_model(*shape), Batch.join(rows)
    x = model.embedded(row.tokens)
    for block, tables, kind in zip(model.blocks, position_tables(model.config, row), "FLFL", strict=True):
        attend = with_real_copies(row) if kind == "F" else WholeRow(row.bounds)
        x = block(x, PositionTables(tables.cos, tables.sin), attend)
    F.cross_entropy(linear(model.last_hidden(x), model.output), row.targets).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-5, rtol=1e-4)


def test_they_come_from_training_text_and_go_into_generated_rows_and_a_third_of_the_others(tmp_path):
    letters = "abcdefghijklmnopqrst"
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": letter * 49}) + "\n" for letter in letters))
    data = f"data.path={{{tmp_path}/text.jsonl: 1, 'synthetic:copy': 1}}", "data.validation=0.5"
    config = tiny_config(*SETTINGS, *data, f"run.dir={tmp_path}/run")
    rows = Rows(prepare(config, BYTES), config)
    (held_out,) = rows.validation(20).values()
    trained = set(letters) - {BYTES.decode(row.tokens[:1].tolist()) for row in held_out}
    made = [rows.train(number) for number in range(60)]
    assert [len(row) for row in made] == [rows.tokens(number) for number in range(60)]
    assert [len(row) for row in made[:6]] == [64, 64, 50, 64, 50, 64] and made[2].skips is None
    spans = [row.tokens[row.stands_for > 0] for row in made if row.skips is not None]
    assert set(BYTES.decode(torch.cat(spans).tolist())) == trained
    assert all(map(torch.equal, made[3].columns, Rows(prepare(config, BYTES), config).train(3).columns))


def test_two_ranks_that_share_each_row_train_as_one_does(job, train, tmp_path):
    settings = *SETTINGS, "train.steps=3", "train.rows=2", "eval.every=0"
    one = train(*settings)
    layout = "parallel.sp=2", "parallel.zero=3", f"run.dir={tmp_path}/two"
    run(deepspeed(2, ROOT / "train.py", job, *settings, *layout))
    for key in ("loss", "grad_norm"):
        assert [x[key] for x in metrics(tmp_path / "two")] == pytest.approx([x[key] for x in metrics(one)], rel=1e-4)
    with pytest.raises(UserError, match="stand_ins"):
        train(*settings, "train.steps=4", "data.stand_ins=0")


@pytest.mark.parametrize(("share", "name"), [(0.25, "stand-ins"), (0, "skipped positions")])
def test_verify_checks_them_and_sees_a_step_that_loses_them(share, name, monkeypatch):
    config = tiny_config(*SETTINGS, f"data.stand_ins={share}", "train.chunk=32")
    assert all(case["passed"] and name in case["name"] for case in verify([config]))
    monkeypatch.setattr(Batch, "to", lambda piece, _: piece.unskipped)
    assert not any(case["passed"] for case in verify([config]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.skip_positions=false", "both or neither"),
        ("data.stand_ins=0.6", "0.5"),
        ("model.head_dim=256", "widens heads"),
        ("data.path=synthetic:copy", "taken from text"),
    ],
)
def test_they_are_refused_where_they_cannot_work(setting, message):
    with pytest.raises(UserError, match=message):
        tiny_config(*SETTINGS, setting)
