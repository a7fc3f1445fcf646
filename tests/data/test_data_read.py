import bz2
import gzip
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from farspan.config.data import Source
from farspan.data import delimited, record
from farspan.data.read import Reader, documents, listing
from farspan.data.sources import files
from farspan.errors import UserError

TEXTS = ['naïve, "quoted"; text\nsecond line', "NA", "007", "2020-01-01", "a\u2028b\u2029c\x85d"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
JSONL = LINES.encode()


def table(mark):
    return f"id{mark}text\n" + "".join(f'1{mark}"' + text.replace('"', '""') + '"\n' for text in TEXTS)


def long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    packer = zstandard.ZstdCompressor().compressobj()
    frame = bytearray(packer.compress(content) + packer.flush())
    frame[5] = (31 - 10) << 3  # the window's size, which a real compressor would allocate
    return bytes(frame)


def arrow(new):
    sink, rows = pa.BufferOutputStream(), pa.table({"id": range(len(TEXTS)), "text": TEXTS})
    with new(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)
    return sink.getvalue().to_pybytes()


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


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
    "commas.tsv": table(",").encode(),
    "one column.tsv": ("text\n" + "".join('"' + text.replace('"', '""') + '"\n' for text in TEXTS)).encode(),
    "0.jsonl": JSONL,
    "part.jsonl.0001": JSONL,
    "part.jsonl-00000-of-00002": JSONL,
    "part.json.gz-00000-of-00002": gzip.compress(JSONL),
    "part.jsonl.0001.gz": gzip.compress(JSONL),
    "a.jsonlines": JSONL,
    "a.jl": JSONL,
    "wrapped.json": json.dumps({"version": 2, "data": [{"text": text} for text in TEXTS]}, indent=1).encode(),
    "long window.jsonl.zst": long_window(JSONL),
    "wide.jsonl": LINES.encode("utf-16"),
    "wide.tsv": ("\ufeff" + table("\t")).encode("utf-16-be"),
    "title.csv": ("Export\n" + table(",")).encode(),
    "title and date.csv": ("Export;\nMade;today\n;\n" + table(";")).encode(),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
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
        ("é\n\nb\n".encode("utf-8-sig"), "cp1252"),
        ("é\n\nb\n".encode("utf-16"), "utf-8"),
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
    assert list(documents(f"hf:{folder}", "body")) == TEXTS
    assert list(documents(f"hf:{folder}:default:test", "body")) == ["held"]
    with pytest.raises(UserError, match=r"test.parquet has no field 'text'.*\['id', 'body'\]"):
        list(documents(str(folder)))
    with pytest.raises(UserError, match="dev"):
        list(documents(f"hf:{folder}::dev", "body"))


def test_the_standard_library_without_its_tests():
    found = files("stdlib:")
    assert 5e6 < sum(file.stat().st_size for file in found) < 25e6
    assert [file.name for file in found if file.name in ("argparse.py", "test_argparse.py")] == ["argparse.py"]


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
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
    "unnamed.jsonl": (b'["id7", "some text"]\n["id8", "more"]\n', "line 2 is a list of unnamed fields"),
    "records.dump": (JSONL, r"holds JSON records.*\.jsonl"),
    "pointer.txt": (POINTER, "Git LFS pointer.*git lfs pull"),
    "pointer.jsonl.zst": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "deep.jsonl": (b'{"text": "a", "more": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "line 1 is nested too deeply"),
    "stray.tsv": (b'id\ttext\n1\t"Wait\n2\tno\n3\tsix inches"\n', "line 2 opens a quote that a later row closes"),
    "cell.csv": (b"kind,body\nimage,a\ntext,b\nsound,c\n", "line 1 has no column 'text'"),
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
    monkeypatch.setattr(record, "MAX_DOCUMENT", 100)
    with pytest.raises(UserError, match="over 100 characters"):
        list(documents(str(tmp_path)))


@pytest.mark.parametrize("name", ["a.csv.zst", "a.jsonl.zst", "a.txt.zst"])
def test_a_huge_field_is_refused_without_being_unpacked(name, tmp_path, monkeypatch):
    opening = b'{"text": "' if "json" in name else b"text\n"
    (tmp_path / name).write_bytes(zstandard.compress(opening) + zstandard.compress(b"a" * 2**24) * 2**10)  # 16 GiB
    monkeypatch.setattr(record, "MAX_DOCUMENT", 10**6)
    with pytest.raises(UserError, match="over 1,000,000 characters"):
        list(documents(str(tmp_path)))


@pytest.mark.parametrize("before, first", [(0, "id\t"), (50, "id\t"), (0, "")])
@pytest.mark.parametrize(
    "texts", [['"Hello," she said.', 'a 6" nail', '"Quite so."'], ['"Never closed', "plain"], ['"a', 'b"', '"c" d']]
)
def test_a_tsv_file_without_quoting_keeps_its_quotes(texts, before, first, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "LOOK_AHEAD", 200)
    texts = ["no quotes"] * before + texts
    write(tmp_path, {"a.tsv": "".join(f"{first}{text}\n" for text in ["text", *texts])})
    assert list(documents(str(tmp_path))) == texts


def test_julia_is_not_json_lines(tmp_path):
    write(tmp_path, {"a.jl": "f(x) = 2x\n"})
    assert list(documents(str(tmp_path))) == ["f(x) = 2x\n"]


def test_a_data_set_of_text_files_has_a_document_for_each(tmp_path):
    write(tmp_path, {"a.txt": "one\ntwo\n", "b.txt": "three\n\nfour\n"})
    assert list(documents(f"hf:{tmp_path}")) == list(documents(str(tmp_path))) == ["one\ntwo\n", "three\n\nfour\n"]


def test_a_data_set_in_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.writestr("a.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    assert list(documents(f"hf:{tmp_path}")) == ["a", "b"]


def test_a_saved_data_set_gives_its_training_split(tmp_path):
    import datasets

    splits = {"train": TEXTS, "test": ["held"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": x}) for name, x in splits.items()})
    saved.save_to_disk(tmp_path)
    write(tmp_path, {"train/cache-1.arrow": arrow(pa.ipc.new_stream)})
    for path in (tmp_path, tmp_path / "train", f"hf:{tmp_path}"):
        assert list(documents(str(path))) == TEXTS
    assert list(documents(str(tmp_path / "test"))) == list(documents(f"hf:{tmp_path}::test")) == ["held"]


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "*/*.txt", "*"])
def test_links_lead_to_each_file_once(pattern, tmp_path):
    write(tmp_path, {"v2/a.txt": "a", "v2/b.txt": "b"})
    for link, target in {"latest": "v2", "v2/up": "..", "v2/again": "..", "v2/c.txt": "a.txt"}.items():
        (tmp_path / link).symlink_to(target)
    assert list(documents(str(tmp_path / pattern))) == ["a\n", "b\n"]


def test_files_chooses_by_patterns(tmp_path):
    write(tmp_path, {name: name for name in ["a.py", "src/b.py", "src/c.md", "tests/d.py", "x/src/e.md"]})

    def chosen(*patterns):
        return [file.name for file in listing(Source(str(tmp_path), files=patterns)).files]

    assert chosen("*.py", "!tests/**") == ["a.py", "src/b.py"]
    assert chosen("src/*") == ["src/b.py", "src/c.md"]
    with pytest.raises(UserError, match=r"\*\.rs matches none"):
        chosen("*.rs")


def test_each_folder_is_joined_without_its_binary_and_ignored_files(tmp_path):
    kept = {
        "one/b.py": "b = 2",
        "one/a/keep.log": "kept",
        "one/a/z.json": '{"a": 1}',
        "two/x.csv": "a,b",
        "six.py": "6",
    }
    binary = {"one/fast.so": b"\x7fELF\0", "one/logo.png": b"\x89PNG", "three/only.bin": b"\0"}
    rules = {"one/.gitignore": "*.log\nbuild/\n!\n", "one/a/.gitignore": "!keep.log"}
    ignored = {"one/.git/HEAD": "x", "one/run.log": "x", "one/build/a.c": "x", "one/build/b.c": "x"}
    write(tmp_path / "repos", kept | binary | rules | ignored | {"../secret": "key"})
    (tmp_path / "repos/two/link").symlink_to(tmp_path / "secret")
    listed = listing(Source(str(tmp_path / "repos"), join="folder"))
    reader = Reader(listed)
    assert list(reader) == [
        '### one/a/keep.log\nkept\n\n### one/a/z.json\n{"a": 1}\n\n### one/b.py\nb = 2\n',
        "### six.py\n6\n",
        "### two/x.csv\na,b\n",
    ]
    assert (reader.position.binary, listed.ignored) == (3, 7)


@pytest.fixture
def repositories(tmp_path):
    """Records in three formats, with runs that cross from one file to the next."""
    rows = [("r", "b", "1"), ("r", "a", "2"), ("s", "", "3"), ("s", "", "4"), (None, "", "5"), (None, "", "6")]
    rows += [("t", "", " "), ("r", "c", "7"), ("r", "d", "8")]
    records = [dict(zip(("repo", "path", "text"), row, strict=True)) for row in rows]
    write(tmp_path, {"1.jsonl": "\n".join(map(json.dumps, records[:3])), "3.csv": "Repo,path,text\nr,d,8\n"})
    pq.write_table(pa.Table.from_pylist(records[3:-1]), tmp_path / "2.parquet", row_group_size=2)
    return str(tmp_path)


def test_runs_of_records_are_joined_by_a_field(repositories):
    joined = ["### a\n2\n\n### b\n1\n", "3\n\n4\n", "5\n", "6\n", "### c\n7\n\n### d\n8\n"]
    assert list(Reader(listing(Source(repositories, join="repo")))) == joined
    with pytest.raises(UserError, match="has no field 'project'; set `join`"):
        list(Reader(listing(Source(repositories, join="project"))))


@pytest.mark.parametrize("join", [None, "repo", "folder"])
def test_a_reader_goes_on_from_any_position(join, repositories):
    listed = listing(Source(repositories, join=join))
    whole, reader = list(Reader(listed)), Reader(listed)
    rests = [Reader(listed, start=reader.position) for _ in reader]
    for count, rest in enumerate(rests, 1):
        assert list(rest) == whole[count:]
        assert rest.position == reader.position


def test_a_record_that_lists_files_is_one_document(tmp_path):
    listed = [[{"file_path": "b", "content": "1"}, {"file_path": "a", "content": "2"}], []]
    pq.write_table(pa.table({"files": listed}), tmp_path / "a.parquet")
    assert list(documents(str(tmp_path), "files")) == ["### a\n2\n\n### b\n1\n"]
