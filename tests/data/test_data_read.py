import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from farspan.data import read
from farspan.data.read import documents
from farspan.data.sources import files
from farspan.errors import UserError

TEXTS = ['naïve, "quoted"; text\nsecond line', "NA", "007", "2020-01-01", "a\u2028b\u2029c\x85d"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
JSONL = LINES.encode()


def table(mark):
    return f"id{mark}text\n" + "".join(f'1{mark}"' + text.replace('"', '""') + '"\n' for text in TEXTS)


FORMS = {
    "plain.jsonl": JSONL,
    "windows.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n")).encode(),
    "no final newline.ndjson": JSONL[:-1],
    "blank lines.jsonl": b"\n" + JSONL.replace(b"\n", b"\n \n"),
    "empty and null.jsonl": b'{"text": null}\n{"text": ""}\nnull\n' + JSONL,
    "[данные] 本.JSONL": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.jsonl.GZ": gzip.compress(JSONL),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "two frames.jsonl.zst": zstandard.compress(JSONL[:30]) + zstandard.compress(JSONL[30:]),
    "comma.csv": table(",").encode(),
    "excel.CSV": ("\ufeff" + table(";") + ";\n\n").replace("\n", "\r\n").encode(),
    "typed.csv": table(", ").replace("text\n", "Text\n  \n", 1).encode(),
    "hinted.csv": ("sep=;\n" + table(";")).encode(),
    "tabs.tsv": table("\t").encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_records_as_people_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert list(documents(str(tmp_path / name))) == TEXTS


@pytest.mark.parametrize(
    "content, encoding",
    [
        ("é\n\nb\n".encode(), "utf-8"),
        ("\ufeffé\r\n\r\nb\r\n".encode(), "UTF8"),
        ("é\n\nb".encode(), "utf-8"),
        ("é\r\n\r\nb\r\n".encode("utf-16"), "utf-16"),
        ("é\n\nb\n".encode("cp1252"), "cp1252"),
    ],
)
def test_a_text_file_is_one_document(content, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    assert list(documents(str(tmp_path), encoding=encoding)) == ["é\n\nb\n"]


def test_folders_and_globs_are_ordered_and_leave_out_hidden_files(tmp_path):
    root = tmp_path / ".corpus [1]"
    for name in ["b.txt", "a/z.txt", "a.md", ".hidden.txt", ".git/HEAD", "a/__pycache__/z.txt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    assert list(documents(f"{root}/**/*.txt")) == ["a/z.txt\n", "b.txt\n"]
    assert list(documents(f"{root}/**")) == ["a/z.txt\n", "a.md\n", "b.txt\n"]
    (root / "a/loop").symlink_to(root)
    assert list(documents(str(root))) == ["a/z.txt\n", "a.md\n", "b.txt\n"]


@pytest.mark.parametrize("indent", [None, 1])
def test_json_records_survive_the_edges_of_the_buffer(indent, tmp_path):
    texts = ["😀é\\" * (size * 1009) for size in range(1, 20)]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text, "ok": True} for text in texts], indent=indent))
    assert list(documents(str(tmp_path))) == texts


def test_parquet_and_data_sets(tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    for split, texts in {"train": [None, *TEXTS], "test": ["held"]}.items():
        pq.write_table(pa.table({"id": range(len(texts)), "body": texts}), folder / f"{split}.parquet")
    (tmp_path / "[a] b.PARQUET").write_bytes((folder / "train.parquet").read_bytes())
    assert list(documents(str(tmp_path / "[a] b.PARQUET"), "body")) == TEXTS
    with pa.ipc.new_stream(tmp_path / "a.arrow", pa.schema({"text": pa.string()})) as arrow:
        arrow.write(pa.table({"text": TEXTS}))
    assert list(documents(str(tmp_path / "a.arrow"))) == TEXTS
    assert list(documents(f"hf:{folder}", "body")) == TEXTS
    assert list(documents(f"hf:{folder}:default:test", "body")) == ["held"]
    with pytest.raises(UserError, match=r"row 1 has no field 'text'.*\['id', 'body'\]"):
        list(documents(str(folder)))
    with pytest.raises(UserError, match="dev"):
        list(documents(f"hf:{folder}::dev", "body"))


def test_the_standard_library_without_its_tests():
    found = files("stdlib:")
    assert 5e6 < sum(file.stat().st_size for file in found) < 25e6
    assert [file.name for file in found if file.name in ("argparse.py", "test_argparse.py")] == ["argparse.py"]


MISTAKES = {
    "latin.txt": (b"a" * 20_000 + b"\xe9 ", r"byte 20,000; set data\.encoding"),
    "latin.jsonl": (b'"a"\n' * 400_000 + b'"\xe9"', r"byte 1,600,001; set data\.encoding"),
    "latin.txt.zst": (zstandard.compress(b"caf\xe9 "), r"byte 3; set data\.encoding"),
    "wide.txt": ("text".encode("utf-16-le"), r"zero byte.*data\.encoding"),
    "broken.jsonl": (b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3 starts a broken JSON record"),
    "cut.jsonl": (JSONL[:-3], "line 5 starts a broken"),
    "cut.json": (b'[{"text": "a"},\n', "line 2 starts a broken"),
    "other.jsonl": (b'{"text": "a"}\n{"body": "b"}', r"line 2 has no field 'text'; set data\.column.*body"),
    "number.jsonl": (b'{"text": 5}', r"line 1 holds 5 and not text; data\.column"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "line 1.*surrogate"),
    "other.csv": (b"id;body\n1;a\n", r"no column 'text'; set data\.column to one of \['id', 'body'\]"),
    "unquoted.csv": (b"id,text\n1,a\n2,b, c\n", "line 3 is broken CSV"),
    "cut.csv": (b'text\n"a\nb', "line 2 is broken CSV"),
    "cut.txt.gz": (gzip.compress(JSONL)[:-9], "cut short"),
    "cut.txt.zst": (zstandard.compress(JSONL)[:-9], "cut short"),
    "cut.parquet": (b"PAR1 and no more", "cannot be read"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_the_file_the_place_and_the_setting(name, tmp_path):
    content, message = MISTAKES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(documents(str(tmp_path)))


def test_refusals_of_paths_encodings_and_sizes(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="no file matches"):
        list(documents(str(tmp_path / "missing")))
    with pytest.raises(UserError, match="holds no files"):
        list(documents(str(tmp_path)))
    (tmp_path / "a.txt").write_text("x" * 200)
    with pytest.raises(UserError, match=r"data\.encoding=ansii is unknown"):
        list(documents(str(tmp_path), encoding="ansii"))
    monkeypatch.setattr(read, "MAX_DOCUMENT", 100)
    with pytest.raises(UserError, match="over 100 characters"):
        list(documents(str(tmp_path)))
