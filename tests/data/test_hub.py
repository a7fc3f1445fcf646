"""Hub data sets, from a hub on loopback. Its libraries read their address on import, so each case is a process."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from commands import BYTES
from local_hub import Hub, parquet

from farspan.config.schema import Config, DataConfig
from farspan.data.prepare import prepare
from farspan.errors import UserError

CARD = b"""---
configs:
- {config_name: default, data_files: [{split: train, path: data/*/*}]}
- {config_name: sample-10BT, data_files: [{split: train, path: sample/10BT/*}]}
---
"""


def texts(seed, count, size):
    letters = np.random.default_rng(seed).choice(np.arange(ord("a"), ord("z") + 1, dtype=np.uint8), (count, size))
    letters[:, ::4] = ord(" ")
    return [row.tobytes().decode() for row in letters]


def web(seed):
    return parquet({"text": texts(seed, 1000, 1000), "url": texts(seed + 100, 1000, 500)}, 20)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BYTES.save("bytes")
    with Hub(tmp_path / "home") as hub:
        yield hub


def start(hub, path, *command):
    with open("job.yaml", "w") as file:  # noqa: PTH123
        json.dump({"data": {"path": path, "tokenizer": "bytes", "length": 4096}}, file)
    command = [sys.executable, *(command or ["-m", "farspan", "prepare", "job.yaml", "--json"])]
    return subprocess.Popen(command, env=hub.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def report(hub, path, *command):
    stdout, stderr = start(hub, path, *command).communicate()
    assert stdout, stderr
    return json.loads(stdout) | {"stderr": stderr}


def test_a_hundredth_of_three_data_sets_costs_under_three_hundredths_of_their_bytes(hub):
    fineweb = {
        "README.md": CARD,
        "data/2013/0.parquet": web(9),
        **{f"sample/10BT/{n}.parquet": web(n) for n in range(8)},
    }
    stack = {
        f"data/{language}/train-{n}.parquet": parquet({"content": texts(n, 1000, 1000), "size": range(1000)}, 20)
        for language in ("c", "python")
        for n in range(8)
    }
    books = {f"data/train-{n}.parquet": parquet({"text": texts(n, 25, 40_000)}, 1) for n in range(8)}
    books["data/test-0.parquet"] = parquet({"text": ["not for training"]}, 1)
    commits = [hub.push(f"a/{name}", files) for name, files in {"web": fineweb, "stack": stack, "books": books}.items()]
    budget = {"max_tokens": 80_000, "weight": 1}
    path = [
        {"path": "hf:a/web:sample-10BT", **budget},
        {"path": "hf:a/stack", "files": "data/python/*", "column": "content", **budget},
        {"path": "hf:a/books", **budget},
    ]
    sources = report(hub, path)["sources"]
    assert [(x["tokens"], x["commit"]) for x in sources] == list(zip([80_080, 80_080, 80_002], commits, strict=True))
    size = 8 * sum(map(len, [web(0), stack["data/c/train-0.parquet"], books["data/train-0.parquet"]]))
    assert hub.served < 0.03 * size


def test_kills_server_errors_and_dropped_connections_change_nothing_and_repeat_little(hub, tmp_path):
    files = {f"data/{n}.parquet": web(n) for n in range(3)}
    files["data/3.jsonl"] = "\n".join(json.dumps({"text": text}) for text in texts(3, 1000, 1000)).encode()
    hub.push("a/web", files)
    path = [{"path": "hf:a/web", "files": "data/*"}]
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    clean = prepare(Config(data=DataConfig(path="data", cache="clean")), BYTES)
    # One column of each table, and the 64 KiB that Arrow reads to find the footer.
    needed = 3 * (len(parquet({"text": texts(0, 1000, 1000)}, 20)) + 2**16) + len(files["data/3.jsonl"])

    for share in (0.25, 0.5, 0.9):
        process = start(hub, path)
        hub.before_file = lambda process=process, share=share: hub.served > share * needed and process.kill()
        process.communicate()
        assert process.returncode < 0

    def fail():
        hub.before_file, hub.drops, hub.down_until = lambda: None, 1, time.monotonic() + 1

    hub.before_file = fail
    result = report(hub, path)
    assert result["digest"] == clean.digest and "waiting for the hub" in result["stderr"]
    assert hub.served < 1.1 * needed  # so the other column was not fetched, either
    assert not list(tmp_path.glob("runs/prepared/.parts-*"))


RESUME = """
import json, sys
from farspan.config.load import load_stages
from farspan.data.prepare import tokenize
print(json.dumps({"digest": tokenize(load_stages("job.yaml"), None, json.loads(sys.argv[1]))[0].digest}))
"""


def test_a_new_run_reads_the_new_commit_and_a_resumed_one_its_own(hub):
    path = [{"path": "hf:a/b", "files": "*.txt"}]
    old = hub.push("a/b", {"1.txt": b"one\nbook", "2.txt": b"two\nbooks"})
    first = report(hub, path)
    new = hub.push("a/b", {"1.txt": b"one\nbook", "2.txt": b"two\nbooks", "3.txt": b"three"})
    second = report(hub, path)
    assert [(x["documents"], x["sources"][0]["commit"]) for x in (first, second)] == [(2, old), (3, new)]
    assert report(hub, path, "-c", RESUME, json.dumps({"a/b": old}))["digest"] == first["digest"]
    hub.down_until = time.monotonic() + 600
    offline = report(hub, path)
    assert offline["digest"] == second["digest"] and f"using commit {new[:12]}" in offline["stderr"]


def test_a_data_set_that_does_not_exist_is_refused_at_once(hub):
    _, stderr = start(hub, "hf:a/missing").communicate(timeout=120)
    assert "hf:a/missing cannot be read" in stderr and "Traceback" not in stderr


DOWNLOAD = """
import json, time
from farspan.config.pretrained import locate
sleep = time.sleep
time.sleep = lambda seconds: sleep(seconds / 20)
print(json.dumps({"size": (locate("a/model") / "model.safetensors").stat().st_size}))
"""


def test_a_model_download_that_keeps_dropping_is_finished(hub):
    hub.push("a/model", {"model.safetensors": bytes(100_000)})
    hub.drops = 8  # more than the hub's own client puts up with
    assert report(hub, None, "-c", DOWNLOAD)["size"] == 100_000
    assert hub.drops == 0


def test_nodes_that_read_different_data_do_not_train(tmp_path, monkeypatch):
    from farspan.train import start as starting

    monkeypatch.chdir(tmp_path)
    corpora = []
    for node, text in enumerate(["before the change", "after the change!"]):
        (tmp_path / "a.txt").write_text(text)
        corpora.append(prepare(Config(data=DataConfig(path="a.txt", cache=f"node{node}")), BYTES))
    monkeypatch.setattr(starting.ranks, "gather", lambda own: [own, own, [starting.fingerprint(corpora[1])]])
    starting._check_ranks_agree(corpora[1:])
    with pytest.raises(UserError, match="ranks 0 and 2 have read different data"):
        starting._check_ranks_agree(corpora[:1])
