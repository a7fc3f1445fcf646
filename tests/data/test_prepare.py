"""From sources to shards."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from farspan import store
from farspan.cli import main
from farspan.config.load import load_config
from farspan.config.schema import Config, DataConfig, RunConfig
from farspan.data import checksums, encode, hub, job, learn, parts
from farspan.data import shard as shards
from farspan.data.cache import fingerprint, folder_of
from farspan.data.prepare import prepare, prepare_stages
from farspan.data.sources import Listing, local_listing
from farspan.data.tokenize import Sources
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError

BYTES = Tokenizer.train([], 257)
TEXTS = [f"document {index} " + "word " * (index % 9) for index in range(40)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenized(monkeypatch):
    """How many documents were in each batch that this process has tokenized."""
    counts, real = [], parts.tokenize
    monkeypatch.setattr(parts, "tokenize", lambda texts, *rest: counts.append(len(texts)) or real(texts, *rest))
    return counts


def shard_of(path, **data):
    (shard,) = prepare(configure(path, **data), BYTES).shards.values()
    return shard


def texts_of(shard):
    return [BYTES.decode(ids[:-1].tolist()) for ids in np.split(shard.ids, shard.ends)[:-1]]


def write_files(count=8):
    Path("many").mkdir()
    for number in range(count):
        write(TEXTS[number * 40 // count : (number + 1) * 40 // count], f"many/{number}.jsonl")
    return "many"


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


def test_many_callers_prepare_once(tokenized):
    with ThreadPoolExecutor(4) as pool:
        digests = {corpus.digest for corpus in pool.map(prepare, [configure(write(TEXTS))] * 4)}
    assert (len(digests), sum(tokenized)) == (1, len(TEXTS))


def test_a_failed_write_is_reported_and_harms_nothing():
    config, limits = configure(write(["word " * 10_000])), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write.*data\.cache"):
            prepare(config, BYTES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert prepare(config, BYTES).tokens == 50_001


@pytest.mark.parametrize(
    "path, message",
    [
        (None, r"data\.path is empty"),
        ("synthetic:cpoy", "use one of.*synthetic:copy"),
        (["synthetic:copy", "a.jsonl"], "give data.path weights"),
        ([{"path": "b.txt", "min_length": 9}], "all 1 documents of b.txt are under min_length=9"),
        ("a.jsonl", r"holds no text \(empty documents: 2\)"),
    ],
)
def test_refusals(path, message):
    write(["", None])
    Path("b.txt").write_text("b")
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
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not {"torch", "datasets", "pandas", "pathspec", "backports.zstd"} & imported


@pytest.mark.parametrize(
    "path, message",
    [
        ("[{path: a, max_token: 5}]", "unknown option max_token; did you mean max_tokens"),
        ("[{path: a, max_tokens: 2B}]", "whole number of tokens"),
        ("[{path: a, weight: 1}, b]", "no weight to b"),
        ("[{weight: 1}]", "has no path"),
        ("[{path: a, weight: 1}, {path: a, weight: 2}]", "lists a twice"),
        ("[{path: 'synthetic:copy', min_length: 5}]", "takes only a weight"),
    ],
)
def test_a_mistaken_source_is_refused(path, message):
    with pytest.raises(UserError, match=message):
        load_config(None, [f"data.path={path}"])


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
        "data: {path: &a [*a]}",
        "data: {path: " + "[" * 600 + "]" * 600 + "}",
    ],
    ids=["aliases", "merges", "circle", "deep"],
)
def test_yaml_past_the_limits_is_refused(text):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=r"over 100,000 values|nested over 32"):
        load_config("c.yaml")


@pytest.mark.parametrize("seed", range(8))
def test_a_budget_and_a_least_length_take_the_same_documents_however_the_work_is_cut(seed, monkeypatch, tokenized):
    rng = random.Random(seed)
    budget, least = rng.randint(1, 1200), rng.randint(1, 40)
    monkeypatch.setattr(parts, "PART", rng.choice([1, 500, 10**6]))
    monkeypatch.setattr(encode, "BLOCK", rng.choice([16, 100, 10**6]))
    wanted = []
    for text in TEXTS:
        if len(text) + 1 >= least and sum(len(each) + 1 for each in wanted) < budget:
            wanted.append(text)
    shard = shard_of([{"path": write_files(), "max_tokens": budget, "min_length": least}])
    read = TEXTS.index(wanted[-1]) + 1 if len(shard.ids) >= budget else len(TEXTS)
    assert texts_of(shard) == wanted
    assert sum(tokenized) == read == len(wanted) + sum(counts["short"] for counts in shard.left_out.values())


def test_each_source_has_its_own_options_and_its_line_in_the_report():
    Path("code.jsonl").write_bytes('{"content": "café!!!"}\n'.encode("cp1252"))
    Path("c.yaml").write_text(f"""
        train: {{steps: 10, rows: 4}}
        data:
          vocab_size: 257
          length: 9
          validation: 0
          path:
            - {{path: {write(["a" * 8, "b" * 17, ""])}, weight: 1}}
            - {{path: a.jsonl, min_length: 1e1, weight: "2"}}
            - {{path: code.jsonl, column: content, encoding: cp1252, name: code, weight: 1}}
    """)
    sources = json.loads(CliRunner().invoke(main, ["prepare", "c.yaml", "--json"]).stdout)["sources"]
    assert [[source[key] for key in ("name", "tokens", "longest", "share", "passes")] for source in sources] == [
        ["a.jsonl", 27, 18, 0.25, 10 / 3],
        ["a.jsonl min_length=10", 18, 18, 0.5, 10],
        ["code", 9, 9, 0.25, 10],
    ]
    shown = CliRunner().invoke(main, ["prepare", "c.yaml"]).stdout
    assert "10.00" in shown and "left out 1 empty documents, 1 documents under min_length" in shown


def test_overlapping_entries_of_a_list_give_each_file_once():
    shard = shard_of([f"{write_files()}/0.jsonl", "many/*.jsonl", "./many"])
    assert texts_of(shard) == TEXTS
    assert [len(documents) for documents in shard.sources.values()] == [5, 35, 0]


def test_the_working_folder_is_a_source_without_what_runs_write_there():
    write(TEXTS)
    digest = prepare(configure(".")).digest
    for name in (f"{configure('.').run.dir}/log.txt", "runs/other/config.yaml", "runs/other/metrics.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
    assert prepare(configure(".")).digest == prepare(configure(".", cache="elsewhere")).digest == digest


def test_a_copy_that_gained_a_final_newline_has_the_same_hash():
    Path("b.txt").write_text("a book")
    assert len(set(shard_of([write(["a book"]), "b.txt"]).hashes)) == 1


@pytest.mark.parametrize("damage", [False, True])
def test_work_that_was_cut_short_is_kept_unless_it_is_damaged(damage, monkeypatch, tokenized):
    monkeypatch.setattr(encode, "BLOCK", 16)
    monkeypatch.setattr(parts, "SAVE_EVERY", 0)
    save = parts.Part._save

    def interrupted(part, state):
        if state.documents == 23:
            raise KeyboardInterrupt
        save(part, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts.Part, "_save", interrupted)
        shard_of(write_files())
    assert not list(Path().glob("runs/prepared/tokens-*"))
    if damage:
        flip(next(Path().glob("runs/prepared/.parts-*/*/ids.bin")), 4)
    tokenized.clear()
    assert texts_of(shard_of("many")) == TEXTS
    assert sum(tokenized) == 18 + 40 * damage


def test_mending_a_file_keeps_the_work_on_those_before_it(monkeypatch, tokenized):
    monkeypatch.setattr(parts, "PART", 1)
    monkeypatch.setattr(job, "_cores", lambda: 1)
    Path(write_files(), "7.jsonl").write_text("{broken")
    with pytest.raises(UserError, match=r"7\.jsonl line 1"):
        shard_of("many")
    write(TEXTS[35:], "many/7.jsonl")
    assert (texts_of(shard_of("many")), sum(tokenized)) == (TEXTS, 40)


def test_spare_cores_get_workers_that_share_the_parts(monkeypatch, tokenized):
    monkeypatch.setattr(parts, "PART", 1)
    monkeypatch.setattr(job, "_cores", lambda: 4)
    extend = parts.Part.extend

    def after_the_others(part, *arguments):
        deadline = time.monotonic() + 120
        while len(list(part.folder.parent.glob("*/state.json"))) < 7 and time.monotonic() < deadline:
            time.sleep(0.05)
        extend(part, *arguments)

    monkeypatch.setattr(parts.Part, "extend", after_the_others)
    assert texts_of(shard_of(write_files())) == TEXTS
    assert sum(tokenized) <= 5


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_in_any_prepared_file_is_found_and_mended(capsys):
    config = configure(write(TEXTS), validation=0.1, vocab_size=270)
    prepare(config)
    files = {path: path.read_bytes() for path in Path("runs/prepared").glob("[!.]*/*")}
    assert {"ids.bin", "ends.bin", "facts.json", "train-pieces.npy", "tokenizer.json"} <= {x.name for x in files}
    for path in files:
        times = path.stat()
        flip(path, times.st_size // 2)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        prepare(config)
        assert f"{path.parent.name} is damaged" in capsys.readouterr().err
        assert path.read_bytes() == files[path]
    os.truncate(ids := next(path for path in files if path.name == "ids.bin"), 10)
    assert prepare(config).tokens * 2 == len(files[ids])


@pytest.mark.parametrize("change", ["none", "flipped bit", "misread", "hub"])
def test_prepared_data_of_format_1_opens_unless_it_is_wrong(change, tokenized):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1", ".", dirs_exist_ok=True)
    folder, saved = next(Path("prepared").glob("tokens-*")), Path("run/checkpoints/step-00000003")
    ids, config = (folder / "ids.bin").read_bytes(), load_config("job.yaml")
    if change == "flipped bit":
        flip(folder / "ids.bin", 100)
    elif change == "misread":
        flip(folder / "hashes.bin", 0)
    elif change == "hub":
        config = load_config("job.yaml", ["data.path=hf:a/b"])
        key = [[fingerprint(["hf:a/b", []]), "text", "utf-8"], Tokenizer.load(saved).digest]
        folder = folder.rename(folder_of(folder.parent, "tokens", key))
    sources = Sources(config, commits={})
    (shard,) = sources.shards(Tokenizer.load(saved) if change == "hub" else sources.tokenizer()).values()
    assert (shard.folder.name, shard.ids.tobytes()) == (folder.name, ids)
    assert fingerprint([shard.digest]) == json.loads((saved / "manifest.json").read_text())["corpus"]["digest"]
    assert sum(tokenized) == (0 if change in ("none", "hub") else 3)


@pytest.mark.parametrize("alphabet", ["ACGT", "中文字符测试"])
def test_a_new_tokenizer_learns_from_short_words_and_few_long_ones(alphabet, monkeypatch):
    samples, train = [], Tokenizer.train
    monkeypatch.setattr(Tokenizer, "train", lambda texts, size: samples.append(texts) or train(texts, size))
    monkeypatch.setattr(learn, "LONG_WORDS", 50_000)
    text = "".join(random.Random(0).choices(alphabet, k=200_000))
    assert prepare(configure(write([text, text[::-1]]), vocab_size=300, length=16384)).tokens < 300_000
    assert max(len(piece.encode()) for piece in samples[-1]) <= learn.LONGEST_WORD
    assert 49_000 < len("".join(samples[-1]).encode()) < 51_000


@pytest.mark.parametrize("budget", [300, 700, 5000])
def test_callers_that_work_ahead_of_each_other_end_at_the_same_document(budget, monkeypatch):
    monkeypatch.setattr(parts, "PART", 1)
    monkeypatch.setattr(job, "_cores", lambda: 1)
    monkeypatch.setattr(job, "MOST_TOKENS_PER_BYTE", 0.1)  # so that they go too far
    path = [{"path": write_files(), "max_tokens": budget}]
    with ThreadPoolExecutor(3) as pool:
        shards = list(pool.map(shard_of, [path] * 3))
    assert {shard.digest for shard in shards} == {shard_of(path, cache="alone").digest}
    assert not list(Path().glob("runs/prepared/.parts-*"))


@pytest.fixture
def moving_hub(monkeypatch):
    """A hub whose data sets are `a.jsonl`, and which has a new commit whenever it is asked."""
    commits = iter("abcdef")

    def hub_listing(source, commit, _):
        return Listing(source, local_listing(replace(source, path="a.jsonl")).files, commit=commit)

    monkeypatch.setattr(hub, "current_commit", lambda *_: next(commits) * 40)
    monkeypatch.setattr(hub, "hub_listing", hub_listing)
    write(TEXTS)


def test_the_stages_of_a_new_run_read_one_commit(moving_hub):
    corpora = prepare_stages([configure("hf:a/b"), configure("a.jsonl"), configure("hf:a/b:other")], BYTES)
    commits = [shard.commits for corpus in corpora for shard in corpus.shards.values()]
    assert commits == [{"a/b": "a" * 40}, {}, {"a/b": "a" * 40}]


@pytest.mark.parametrize("option", [{}, {"min_length": 30}, {"max_tokens": 50}, {"files": "a*"}, {"join": "text"}])
def test_a_hub_shard_of_format_1_serves_only_a_source_without_options(option, moving_hub):
    old = shard_of(write(["old"], "old.jsonl")).folder
    old.rename(folder_of(old.parent, "tokens", [[fingerprint(["hf:a/b", []]), "text", "utf-8"], BYTES.digest]))
    (shard,) = Sources(configure([{"path": "hf:a/b", **option}]), commits={}).shards(BYTES).values()
    assert (texts_of(shard) == ["old"]) == (not option)


def test_each_split_of_a_saved_data_set_is_known_by_its_own_files():
    Path("saved/held").mkdir(parents=True)
    Path("saved/dataset_dict.json").touch()
    Path("saved/held/dataset_info.json").touch()
    Path("saved/held/state.json").write_text(json.dumps({"_data_files": [{"filename": "0.jsonl"}]}))
    for texts in (["no train split"], ["beside a train split"], ["changed"]):
        write(texts, "saved/held/0.jsonl")
        assert texts_of(shard_of("hf:saved::held")) == texts
        if not Path("saved/train").exists():
            shutil.copytree("saved/held", "saved/train")


def test_each_joined_folder_is_one_document_however_small_the_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART", 1)
    monkeypatch.setattr(job, "_cores", lambda: 1)
    for name in ("a/1.py", "a/deep/2.py", "b/1.py", "b/2.py"):
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", name).write_text("x\n")
    path = [{"path": "code", "join": "folder"}]
    before = shard_of(path)
    assert texts_of(before) == ["### a/1.py\nx\n\n### a/deep/2.py\nx\n", "### b/1.py\nx\n\n### b/2.py\nx\n"]
    Path("code/b").rename("code/c")
    after = shard_of(path)
    assert after.digest != before.digest and texts_of(after)[1].startswith("### c/1.py")


@pytest.mark.parametrize("meanwhile", ["finds its shard", "builds its shard"])
def test_a_run_leaves_alone_the_parts_that_another_is_using(meanwhile, monkeypatch):
    monkeypatch.setattr(parts, "PART", 1)
    monkeypatch.setattr(job, "_cores", lambda: 1)
    fewer = [{"path": write_files(), "name": "same", "files": "[0-3].jsonl"}]
    if meanwhile == "finds its shard":
        shard_of(fewer)
    assemble = shards.assemble

    def after_the_other_run(*arguments):
        monkeypatch.setattr(shards, "assemble", assemble)
        assert texts_of(shard_of(fewer)) == TEXTS[:20]
        return assemble(*arguments)

    monkeypatch.setattr(shards, "assemble", after_the_other_run)
    assert texts_of(shard_of([{"path": "many", "name": "same"}])) == TEXTS
    assert not list(Path().glob("runs/prepared/.parts-*"))


@pytest.mark.parametrize("name", [parts.IDS, parts.DOCUMENTS])
def test_a_part_that_is_lost_after_its_check_makes_no_shard(name, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="removed or cut short"):
        patch.setattr(parts.Part, "sound", lambda part: (part.folder / name).unlink() or True)
        shard_of(write(TEXTS))
    assert not list(Path().glob("runs/prepared/tokens-*"))
    assert texts_of(shard_of("a.jsonl")) == TEXTS


def test_a_node_reads_its_data_once_for_each_start_and_still_finds_a_rotten_bit(monkeypatch, tokenized):
    monkeypatch.setattr(checksums, "SHARED_FROM", 1)
    config, reads, rotten, checksum = configure(write(TEXTS)), [], [], store.checksum
    prepare(config, BYTES)

    def reading(path):
        """Rot changes what is read from the old file, and none of its times."""
        is_old_ids = path.name == "ids.bin" and path.parent.name.startswith("tokens-") and sum(tokenized) == len(TEXTS)
        reads.extend([path] * is_old_ids)
        return "other" if is_old_ids and rotten else checksum(path)

    def start():
        monkeypatch.setattr(checksums, "STARTED", time.time())
        with ThreadPoolExecutor(4) as pool:
            assert len({stages[0].digest for stages in pool.map(prepare_stages, [[config] * 2] * 4, [BYTES] * 4)}) == 1

    monkeypatch.setattr(store, "checksum", reading)
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "_once_in_a_process", checksums._once_in_a_process.__wrapped__)  # threads as ranks
        start()
        assert (len(reads), sum(tokenized)) == (1, len(TEXTS))
        rotten.append(True)
        start()
        assert (len(reads), sum(tokenized)) == (2, 2 * len(TEXTS))


def test_a_process_that_cannot_write_to_the_cache_reads_its_data_once(monkeypatch):
    def refuse(*_):
        raise PermissionError

    config, reads, checksum = configure(write(TEXTS)), [], store.checksum
    prepare(config, BYTES)
    monkeypatch.setattr(checksums, "SHARED_FROM", 1)
    monkeypatch.setattr(checksums, "FileLock", refuse)
    monkeypatch.setattr(store, "checksum", lambda path: reads.append(path.name) or checksum(path))
    prepare_stages([config] * 3, BYTES)
    assert reads.count("ids.bin") == 1
