"""`farspan prepare` on each kind of source, beside a `datasets` script that reads and tokenizes the same file.

Every figure is of a whole process, on all cores, with an empty cache and SmolLM2's tokenizer and chat template.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.prepare import measure, write_corpus
from benchmarks.sft import MODEL
from farspan.config.pretrained import locate
from farspan.data.read import documents

SIZES = 4 * 10**6, 4 * 10**7
SHORT, LONG = 2000, 30000  # characters in a record; the long ones come to about 8,192 tokens

# It takes the file, its format, the tokenizer's folder and a scratch folder. It does not pack, or find the targets.
PEER = """
import os, sys
import datasets, transformers

file, kind, folder, scratch = sys.argv[1:]
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

def tokenize(batch):
    if "messages" in batch:
        return {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
    return {"ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

data = datasets.load_dataset(kind, data_files=file, split="train", cache_dir=scratch)
data.map(tokenize, batched=True, remove_columns=data.column_names, num_proc=os.cpu_count())
"""


def cut(texts: list[str], size: int) -> list[str]:
    return [text[start : start + size] for text in texts for start in range(0, len(text) - size, size)]


def conversation(turns: list[str]) -> dict:
    roles = ["user", "assistant"] * (len(turns) // 2)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]}


def write_lines(file: Path, records: list[dict]) -> None:
    with pa.output_stream(file) as out:  # it compresses as the name says
        out.write("".join(json.dumps(record) + "\n" for record in records).encode())


def write_sources(texts: list[str], folder: Path) -> dict[str, tuple[Path, str]]:
    """The same text in each form, with the name that `datasets` has for its format."""
    short, long = cut(texts, SHORT), cut(texts, LONG)
    table, quarter = pa.table({"text": short}), SHORT // 4
    pyarrow.parquet.write_table(table, folder / "text.parquet")
    pyarrow.csv.write_csv(table, folder / "text.csv")
    write_lines(folder / "text.jsonl.zst", table.to_pylist())
    turns = [[text[start : start + quarter] for start in range(0, SHORT, quarter)] for text in short]
    write_lines(folder / "short.jsonl", [conversation(each) for each in turns])
    write_lines(folder / "long.jsonl", [conversation([text[:-quarter], text[-quarter:]]) for text in long])
    return {
        "Parquet": (folder / "text.parquet", "parquet"),
        "CSV": (folder / "text.csv", "csv"),
        "JSON Lines in zstd": (folder / "text.jsonl.zst", "json"),
        "chats of four short turns": (folder / "short.jsonl", "json"),
        "chats about a long document": (folder / "long.jsonl", "json"),
    }


def run(quick: bool, text: str) -> Iterator[dict]:
    texts, tokenizer = list(documents(text)), locate(MODEL, weights=False)
    for size in SIZES[:1] if quick else SIZES:
        with tempfile.TemporaryDirectory() as name:
            corpus, scratch = Path(name, "corpus.jsonl"), Path(name, "scratch")
            write_corpus(texts, size, corpus)
            for case, (file, kind) in write_sources(list(documents(str(corpus))), Path(name)).items():
                settings = f"data.path={file}", f"data.tokenizer={tokenizer}", f"data.cache={scratch}"
                seconds, peak = measure([sys.executable, "-m", "farspan", "prepare", "small", *settings])
                peer = measure([sys.executable, "-c", PEER, str(file), kind, str(tokenizer), str(scratch)])
                shutil.rmtree(scratch)
                yield {
                    "source": case,
                    "MB": size // 10**6,
                    "seconds": seconds,
                    "datasets": peer[0],
                    "speed ratio": peer[0] / seconds,
                    "peak MiB": peak / 2**20,
                    "datasets' MiB": peer[1] / 2**20,
                }
