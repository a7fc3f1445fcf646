"""Seeded runs through random stops, stages, reweightings and layouts."""

import json
import random
from itertools import pairwise

import pytest
from commands import BYTES
from launching import metrics

from farspan.batch import NO_TARGET
from farspan.train import loop

LAYOUTS = ["", "parallel.zero=2", "parallel.zero=3", "train.micro_rows=2", "train.chunk=20", "train.recompute=true"]


def write_sources(folder, rng):
    """Each document fills a row. The sources overlap, one is part of another, and one holds copies."""
    texts = [f"{number:02d}" + "".join(rng.choices("abcdefgh ", k=28)) + "." for number in range(40)]
    sources = {"a": texts[:14], "b": texts[11:22], "part": rng.sample(texts[:14], 7), "new": texts[20:]}
    sources["copies"] = rng.sample(texts, 5) * 2
    for name, documents in sources.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return {str(folder / f"{name}.jsonl"): documents for name, documents in sources.items()}


def text_of(row):
    assert [end - start for start, end in pairwise(row.bounds)] == [32] and row.targets[0] != NO_TARGET
    return BYTES.decode(row.tokens[:-1].tolist())


@pytest.fixture
def trained(monkeypatch):
    """The source and the text of each row that a step has used, in order."""
    fetched, used = {}, []
    fetch, accumulate = loop.fetch, loop.accumulate

    def fetching(engine, row, numbers):
        work, rows = fetch(engine, row, numbers), row.__self__
        fetched[id(work)] = [(rows.groups[rows._turn(number)[0]][0], text_of(row(number))) for number in numbers]
        return work

    def accumulating(engine, work, *rest):
        used.extend(fetched[id(work)])
        return accumulate(engine, work, *rest)

    monkeypatch.setattr(loop, "fetch", fetching)
    monkeypatch.setattr(loop, "accumulate", accumulating)
    return used


@pytest.mark.parametrize("seed", range(3))
def test_no_row_repeats_nothing_held_out_is_trained_on_and_the_config_reproduces(train, job, tmp_path, trained, seed):
    rng, config = random.Random(seed), tmp_path / "random.yaml"
    sources = write_sources(tmp_path, rng)
    BYTES.save(tmp_path / "bytes")
    data = {"tokenizer": str(tmp_path / "bytes"), "vocab_size": 8192, "length": 32, "validation": 0.2}

    def new_stage():
        path = {name: rng.randint(1, 3) for name in rng.sample(list(sources), rng.randint(1, 3))}
        return {"data": {"path": path}, "train": {"steps": rng.randint(3, 7), "rows": rng.randint(1, 4)}}

    stages, added = [new_stage() for _ in range(rng.randint(1, 2))], False
    while True:
        config.write_text(json.dumps({"base": str(job), "data": data, "stages": stages}))
        run = train(*rng.choice(LAYOUTS).split(), config=config, stop_after=rng.randint(1, 4))
        step, number = metrics(run)[-1]["step"], metrics(run)[-1]["stage"] - 1
        if step == sum(stage["train"]["steps"] for stage in stages):
            if added:
                break
            stages, added = [*stages, new_stage()], True
        elif step < sum(stage["train"]["steps"] for stage in stages[: number + 1]):
            stage = stages[number]
            stage["data"]["path"] = {name: rng.randint(1, 5) for name in stage["data"]["path"]}
            stage["train"] |= rng.choice([{"lr": 3e-3}, {"rows": 3}, {"steps": stage["train"]["steps"] + 1}, {}])
            if number + 1 < len(stages) and rng.random() < 0.5:
                stages[-1] = new_stage()

    listed = [json.loads(line) for path in run.glob("held-out/*") for line in path.read_text().splitlines()]
    held = {record["text"] for record in listed}
    assert held and held.isdisjoint(text for _, text in trained)
    for source, documents in sources.items():
        one_pass = sorted(text for text in documents if text not in held)
        rows = [text for name, text in trained if name == source]
        for start in range(0, len(rows), len(one_pass) or 1):
            part = rows[start : start + len(one_pass)]
            assert all(part.count(text) <= one_pass.count(text) for text in part)

    first = trained.copy()
    trained.clear()
    again = train(config=run / "config.yaml", name="again")
    assert trained == first
    assert [record["lr"] for record in metrics(again)] == [record["lr"] for record in metrics(run)]
    assert [x["loss"] for x in metrics(again)] == pytest.approx([x["loss"] for x in metrics(run)], abs=1e-4)
