"""From sources to shards."""

import json
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

from farspan.cli import main
from farspan.config.schema import Config, DataConfig, RunConfig
from farspan.data.prepare import prepare
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError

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


def test_a_record_of_20_megabytes_stays_whole():
    texts = ["first", "many words " * 2_000_000, "last"]
    (shard,) = prepare(configure(write(texts), length=16384), BYTES).shards.values()
    assert shard.sizes.tolist() == [len(text) + 1 for text in texts]
    assert np.array_equal(shard.ids[6 : shard.ends[1] - 1], np.tile(BYTES.encode("many words "), 2_000_000))


def test_only_a_change_of_content_tokenizes_again(capsys):
    digest = prepare(configure(write(TEXTS))).digest
    assert "tokenizing" in capsys.readouterr().err
    os.utime("a.jsonl", (0, 0))
    for config in configure("a.jsonl", seed=3, length=32, validation=0.3), configure(write(TEXTS, "b.jsonl")):
        assert prepare(config).digest == digest
    assert capsys.readouterr().err == ""
    write([text.replace("word", "ward") for text in TEXTS])
    os.utime("a.jsonl", (0, 0))  # the same name, size and time
    assert prepare(configure("a.jsonl"), BYTES).digest != prepare(configure("b.jsonl"), BYTES).digest
    assert prepare(configure("b.jsonl", vocab_size=260)).tokenizer.size == 260


def test_many_callers_prepare_once(capsys):
    with ThreadPoolExecutor(4) as pool:
        digests = {corpus.digest for corpus in pool.map(prepare, [configure(write(TEXTS))] * 4)}
    assert (len(digests), capsys.readouterr().err.count("tokenizing")) == (1, 1)


def test_a_kill_leaves_nothing_half_done(tmp_path):
    BYTES.save("bytes")
    settings = f"path={write(['many words ' * 1000] * 2000)!r}, tokenizer='bytes'"
    imports = "from farspan.data.prepare import *; from farspan.config.schema import *"
    code = f"{imports}; prepare(Config(data=DataConfig({settings})))"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and not list(tmp_path.glob("runs/prepared/.tokens-*/ids.bin")):
            time.sleep(0.002)
        process.kill()
    assert not list(tmp_path.glob("runs/prepared/tokens-*"))
    assert prepare(configure("a.jsonl", length=16384), BYTES).tokens == 2000 * 11_001
    assert not list(tmp_path.glob("runs/prepared/.*.draft"))


def test_a_failed_write_is_reported_and_harms_nothing():
    config, limits = configure(write(["word " * 10_000])), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write.*data\.cache"):
            prepare(config, BYTES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert prepare(config, BYTES).tokens == 50_001


def test_truncated_prepared_data_is_named(tmp_path):
    config = configure(write(TEXTS), cache="elsewhere")
    prepare(config, BYTES)
    os.truncate(next(tmp_path.glob("elsewhere/tokens-*/ids.bin")), 10)
    with pytest.raises(UserError, match=r"elsewhere/tokens-.* is damaged; delete it"):
        prepare(config, BYTES)


@pytest.mark.parametrize(
    "path, message",
    [
        (None, r"data\.path is empty"),
        ("synthetic:cpoy", "use one of.*synthetic:copy"),
        (["synthetic:copy", "a.jsonl"], "give data.path weights"),
        ("a.jsonl", r"holds no text \(empty documents: 2\)"),
    ],
)
def test_refusals(path, message):
    write(["", None])
    with pytest.raises(UserError, match=message):
        prepare(configure(path))


def test_the_command_reports_every_stage(tmp_path):
    write(["a" * 9, "bb", "", None])
    (tmp_path / "c.yaml").write_text(
        "model: {window: 2}\ndata: {path: a.jsonl, vocab_size: 257, length: 4, validation: 0}\n"
        "stages: [{}, {data: {length: 16}}]"
    )
    report = json.loads(CliRunner().invoke(main, ["prepare", "c.yaml", "--json"]).stdout)
    wanted = {"documents": 2, "tokens": 13, "skipped": 2, "rows": 4, "padding": 3 / 16, "beyond_window": 9}
    assert {key: report[key] for key in wanted} == wanted
    assert [stage["beyond_window_in_rows"] for stage in report["stages"]] == [5, 9]
    assert [list(bar.values()) for bar in report["histogram"]] == [[4, 1, 3], [16, 1, 10]]
    assert "18.75%" in CliRunner().invoke(main, ["prepare", "c.yaml"]).stdout


def test_an_ascii_locale_and_no_heavy_imports(tmp_path):
    (tmp_path / "c.yaml").write_bytes(f"data: {{path: {write(['é'], 'книга.jsonl')}, vocab_size: 257}}".encode())
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-X", "importtime", "-m", "farspan", "prepare", "c.yaml", "--json"]
    result = subprocess.run(command, env=ascii_locale, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["tokens"] == 3
    assert not {"torch", "datasets", "pandas"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
