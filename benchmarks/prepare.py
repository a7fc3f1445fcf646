"""Wall time and peak memory of `farspan prepare`, beside the usual `datasets.map` script and the bare tokenizer.

Every figure is of a whole process, imports included, on all cores, with an empty cache. Four kinds of text are
also prepared at two sizes, to show how time and memory grow.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.step import row
from farspan.data.read import documents
from farspan.data.tokenizer import Tokenizer

LENGTH = 16384
KINDS, SCALING_SIZES = ["English", "Chinese", "code", "DNA"], (4 * 10**6, 4 * 10**7)

# Both peers take the text, the tokenizer's folder, a scratch folder and the row length.
DATASETS_MAP = """
import itertools, os, sys
import datasets, transformers

text, folder, scratch, length = *sys.argv[1:4], int(sys.argv[4])
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

def tokenize(batch):
    return {"ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

def group(batch):
    ids = list(itertools.chain.from_iterable(ids + [tokenizer.eos_token_id] for ids in batch["ids"]))
    return {"ids": [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]}

data = datasets.Dataset.from_parquet(text + ".parquet", cache_dir=scratch)
data = data.map(tokenize, batched=True, remove_columns=["text"], num_proc=os.cpu_count())
data.map(group, batched=True, num_proc=os.cpu_count())
"""
# The least that a script could do: the fastest call, in batches of 16 MB, keeping nothing.
BARE_TOKENIZER = """
import json, sys
import tokenizers

tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2] + "/tokenizer.json")
with open(sys.argv[1], "rb") as file:
    while lines := file.readlines(2**24):
        tokenizer.encode_batch_fast([json.loads(line)["text"] for line in lines], add_special_tokens=False)
"""


def write_corpus(texts: list[str], size: int, file: Path) -> None:
    """
    Copies of the texts, as JSON Lines of about `size` bytes.

    Plain copies would flatter farspan, which remembers words. So each copy respells the words that occur only once,
    and new words keep arriving at the rate that they did at the end of the real text (the Good-Turing estimate).
    """
    counts = Counter(word for text in texts for word in text.split())
    marked = [re.sub(r"\S+", lambda word: word[0] + "\0" * (counts[word[0]] == 1), text) for text in texts]
    with file.open("wb") as out:
        for copy in count():
            suffix = str(copy or "").translate(str.maketrans("0123456789", "etaoinshrd"))
            for text in marked:
                out.write(json.dumps({"text": text.replace("\0", suffix)}, ensure_ascii=False).encode() + b"\n")
                if out.tell() >= size:
                    return


def copy_to_parquet(file: Path) -> None:
    """For `datasets`, whose JSON reader fails on a record as long as a novel. The copying is not timed."""
    pq.write_table(pa.table({"text": list(documents(str(file)))}), f"{file}.parquet", row_group_size=100)


def measure(command: list[str]) -> tuple[float, int]:
    """Seconds, and the peak memory of the process with its children. Pages that they share count once."""
    start, peak, children = time.perf_counter(), 0, []
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                children = process.children(recursive=True)
                sizes = [each.memory_full_info().pss for each in (process, *children)] if children else []
                peak = max(peak, sum(sizes) or process.memory_info().rss)
            time.sleep(0.1 if children else 0.02)
        log.seek(0)
        if process.returncode:
            raise RuntimeError(log.read().decode())
    return time.perf_counter() - start, peak


def chinese(size: int) -> str:
    """Lines of characters that follow Zipf's law, with no spaces."""
    rng, ranks = np.random.default_rng(0), np.arange(3000)
    codes = 0x4E00 + rng.choice(ranks, size // 3, p=1 / (ranks + 1) / (1 / (ranks + 1)).sum())
    codes[11::12], codes[46::48], codes[47::48] = ord("，"), ord("。"), ord("\n")
    return codes.astype("<u4").tobytes().decode("utf-32-le")


def write_kind(kind: str, texts: list[str], size: int, folder: Path) -> dict:
    """About `size` bytes of one kind of text, and the `data` settings that read it. Chinese and DNA are one file."""
    file = folder / ("a.txt" if kind in ("Chinese", "DNA") else "a.jsonl")
    if kind == "Chinese":
        file.write_text(chinese(size), encoding="utf-8")
    elif kind == "DNA":
        file.write_bytes(np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), size).tobytes())
    else:
        write_corpus(list(documents("stdlib:")) if kind == "code" else texts, size, file)
    return {"path": str(file)}


def scaling(kind: str, texts: list[str]) -> list[dict]:
    """CPU time and memory at two sizes, with the default tokenizer, whose training is included."""
    results = []
    for size in SCALING_SIZES:
        with tempfile.TemporaryDirectory() as temporary:
            data = write_kind(kind, texts, size, Path(temporary)) | {"cache": f"{temporary}/cache"}
            config = Path(temporary, "a.yaml")
            config.write_text(json.dumps({"data": data}))
            before = os.times()
            _, peak = measure([sys.executable, "-m", "farspan", "prepare", str(config)])
            after = os.times()
        seconds = after.children_user + after.children_system - before.children_user - before.children_system
        case = f"{kind}, {size / 1e6:g} MB"
        results += [row(case, "CPU s", seconds), row(case, "MiB", peak / 2**20)]
    return results


def beside_peers(texts: list[str], sizes: list[int]) -> list[dict]:
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        corpus, folder, scratch, config = (Path(temporary, name) for name in ("a.jsonl", "bpe", "scratch", "a.yaml"))
        Tokenizer.train(texts, 8192).save(folder)
        data = {"path": str(corpus), "tokenizer": str(folder), "cache": str(scratch), "length": LENGTH}
        config.write_text(json.dumps({"data": data}))
        arguments = [str(corpus), str(folder), str(scratch), str(LENGTH)]
        commands = {
            "farspan prepare": ["-m", "farspan", "prepare", str(config)],
            "datasets.map": ["-c", DATASETS_MAP, *arguments],
            "bare tokenizer": ["-c", BARE_TOKENIZER, *arguments],
        }
        for size in sizes:
            write_corpus(texts, size, corpus)
            if peers := size <= 10**8:
                copy_to_parquet(corpus)
            measured = {}
            for name in commands if peers else ["farspan prepare"]:
                measured[name] = measure([sys.executable, *commands[name]])
                shutil.rmtree(scratch, ignore_errors=True)
            (seconds, peak), case = measured.pop("farspan prepare"), f"{corpus.stat().st_size / 1e6:,.0f} MB"
            for name, (peer_seconds, peer_peak) in (measured or {"": (None, None)}).items():
                results.append(row(case, "s", seconds, peer_seconds, name))
                results.append(row(case, "MiB", peak / 2**20, peer_peak and peer_peak / 2**20, name))
    return results


def run(quick: bool, text: str) -> list[dict]:
    texts = list(documents(text))
    unrepeated = min(sum(len(each.encode()) for each in texts), 20 * 10**6)
    if quick:
        return beside_peers(texts, [unrepeated])
    results = beside_peers(texts, [unrepeated, 10**8, 10**9])
    return results + [each for kind in KINDS for each in scaling(kind, texts)]
