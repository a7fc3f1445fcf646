"""From a config to rows."""

import json
import shutil
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest
import tokenizers

from farspan.batch import NO_TARGET
from farspan.config.schema import Config, DataConfig, RunConfig
from farspan.data.prepare import prepare
from farspan.data.rows import Rows, interleave, shuffled
from farspan.data.tokenizer import Tokenizer

BYTES = Tokenizer.train([], 257)
TEXTS = [f"document {index} " + "word " * (index % 9) for index in range(40)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(texts, name="a.jsonl"):
    with open(name, "w") as file:  # noqa: PTH123
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return name


def configure(path, seed=0, **data):
    return Config(run=RunConfig(seed=seed), data=DataConfig(path=path, **{"length": 64, "validation": 0} | data))


def rows_of(path, **settings):
    config = configure(path, **settings)
    return Rows(prepare(config, BYTES), config)


def texts_in(rows):
    parts = (row.piece(start, end) for row in rows for start, end in pairwise(row.bounds))
    return [BYTES.decode(part.tokens[:-1].tolist()) for part in parts if (part.targets != NO_TARGET).any()]


def epoch(rows, number=0):
    return texts_in(rows.train(number * rows.epoch + index) for index in range(rows.epoch))


def test_each_epoch_holds_every_document_once_in_a_new_order():
    rows = rows_of(write(TEXTS))
    assert sorted(epoch(rows, 0)) == sorted(epoch(rows, 10**9)) == sorted(TEXTS)
    assert epoch(rows, 0) != epoch(rows, 1)
    assert epoch(rows, 0) != epoch(rows_of("a.jsonl", seed=1))
    assert {len(rows.train(index)) for index in range(rows.epoch)} == {64}


def test_packing_a_slab_at_a_time_loses_nothing(monkeypatch):
    monkeypatch.setattr("farspan.data.corpus.SLAB", 7)
    assert sorted(epoch(rows_of(write(TEXTS)))) == sorted(TEXTS)


def test_a_stream_resumed_in_the_second_epoch_equals_the_unbroken_one():
    unbroken = texts_in(map(rows_of(write(TEXTS[4:9])).train, range(17)))
    shutil.rmtree("runs")
    assert texts_in(map(rows_of("a.jsonl").train, range(7, 17))) == unbroken[7:]


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "key") for index in range(count)) == list(range(count))


def test_the_end_token_is_a_target_and_padding_is_not():
    a, b = BYTES.encode("ab")
    row = rows_of(write(["ab"]), length=4).train(0)
    assert (row.tokens.tolist(), row.targets.tolist()) == ([a, b, 0, 0], [b, 0, NO_TARGET, NO_TARGET])


@pytest.mark.parametrize("count, share, held", [(40, 0, 0), (40, 0.001, 1), (40, 0.25, 10), (2, 0.5, 1), (1, 0.5, 0)])
def test_validation_is_held_out_by_document(count, share, held):
    rows = rows_of(write(TEXTS[:count]), validation=share)
    validation = texts_in(rows.validation(100))
    assert len(validation) == held
    assert sorted(validation + epoch(rows)) == sorted(TEXTS[:count])
    assert len(rows.validation(1)) == min(held, 1)


def test_the_same_documents_are_held_out_whatever_the_seed_order_or_length():
    first = rows_of(write(TEXTS), validation=0.2)
    second = rows_of(write(TEXTS[::-1], "b.jsonl"), validation=0.2, seed=5, length=200)
    assert sorted(texts_in(first.validation(100))) == sorted(texts_in(second.validation(100)))


def test_weights_are_shares_of_rows():
    rows = rows_of({write(["a" * 63] * 9): 0.3, write(["b" * 63] * 50, "b.jsonl"): 0.1}, validation=0.5)
    for start in range(0, 40, 4):
        assert Counter(text[0] for text in texts_in(map(rows.train, range(start, start + 4)))) == {"a": 3, "b": 1}
    assert Counter(text[0] for text in texts_in(rows.validation(4))) == {"a": 3, "b": 1}
    assert rows.epoch is None


def test_interleaving_is_even_and_skips_no_turn():
    weights, turns = [Fraction(weight) for weight in (5, 1, 11, 3)], Counter()
    for index in range(200):
        source, turn = interleave(index, weights)
        assert turn == turns[source] and abs(turn - index * weights[source] / 20) < 2
        turns[source] += 1


def test_a_list_of_sources_is_one_corpus():
    halves = [write(TEXTS[:7], "b.jsonl"), write(TEXTS[7:], "c.jsonl")]
    assert prepare(configure(halves)).digest == prepare(configure(write(TEXTS))).digest
    assert sorted(epoch(rows_of(halves))) == sorted(TEXTS)


def test_synthetic_rows_need_no_files_and_mix_with_text():
    config = configure("synthetic:copy")
    corpus = prepare(config)
    rows = Rows(corpus, config)
    assert (corpus.tokenizer.digest, corpus.tokens, rows.epoch, len(rows.train(0))) == (BYTES.digest, 0, None, 64)
    assert rows.train(5).tokens.tolist() == rows.train(5).tokens.tolist() != rows.train(6).tokens.tolist()
    mixed = rows_of({"synthetic:copy": 1, write(["only this"]): 1})
    assert mixed.train(0).tokens.tolist() == rows.train(0).tokens.tolist()
    assert texts_in([mixed.train(1)]) == ["only this"]


def test_ids_beyond_16_bits_round_trip():
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "a": 65535, "b": 65536, "c": 128255}, "end"))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    config = configure(write(["a b c"]), length=4)
    assert Rows(prepare(config, Tokenizer(raw, 0, {})), config).train(0).tokens.tolist() == [65535, 65536, 128255, 0]


@pytest.mark.parametrize("note", ["a", "read me", "notes", "see the book", "hello"])
def test_a_book_beside_its_readme_is_trained_on(note):
    assert texts_in(rows_of(write(["long " * 500, note]), validation=0.01).validation(100)) == [note]
