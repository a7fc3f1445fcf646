"""Conversations from files to rows: their forms, their packing, what is refused, and the commands."""

import csv
import json
import random
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_styles import SMOLLM2, STYLES, expected, tokenizer_of, turns, write
from commands import command

from farspan.batch import NO_TARGET
from farspan.config.load import load_config
from farspan.data import encode, parts, tokenize
from farspan.data.cache import folder_of
from farspan.data.chat import alike
from farspan.data.chat.template import with_templates
from farspan.data.prepare import prepare
from farspan.data.read import documents
from farspan.data.report import report
from farspan.data.rows import Rows
from farspan.errors import UserError
from farspan.eval import puzzles

CHATS = [turns(f"Is it {n}?" + " warm" * n, f"It is {n}", system="Answer" if n % 3 else None) for n in range(12)]
FILE = Path("chats.jsonl")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FILE, [{"messages": chat} for chat in CHATS])


def configure(*overrides):
    return load_config(None, [f"data.path={FILE}", "data.length=200", "data.validation=0", *overrides])


def prepared(*overrides, style="llama3"):
    config = configure(*overrides)
    return Rows(prepare(config, tokenizer_of(style)), config)


def documents_of(batches):
    """Each one's ids, and whether each is a target. Padding has none, and is left out."""
    found = []
    for batch in batches:
        for start, end in zip(batch.bounds, batch.bounds[1:], strict=False):
            ids, targets = batch.tokens[start:end].tolist(), batch.targets[start:end].tolist()
            assert all(target in (NO_TARGET, token) for target, token in zip(targets, [*ids[1:], None], strict=True))
            found.append((ids, [False] + [target != NO_TARGET for target in targets[:-1]]))
    return sorted(document for document in found if any(document[1]))


def an_epoch(rows):
    return documents_of(map(rows.train, range(rows.epoch)))


def labelled(ids, targets):
    return {"input_ids": ids, "labels": [x if target else -100 for x, target in zip(ids, targets, strict=True)]}


def padded(ids, targets):
    mask = [0, 0] + [1] * len(ids)
    return {"input_ids": [0, 0, *ids], "attention_mask": mask, "assistant_masks": [0, 0, *map(int, targets)]}


SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": lambda chat: {"id": 7, "prompt": "a copy of the question", "messages": chat},
    "sharegpt": lambda chat: {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in chat]},
    "lists": lambda chat: {"prompt": chat[:-1], "completion": chat[-1:]},
    "texts": lambda chat: {
        "system": chat[0]["content"] if len(chat) == 3 else None,
        "prompt": chat[-2]["content"],
        "completion": chat[-1]["content"],
    },
    "labels": lambda chat: labelled(*expected("llama3", chat)),
    "masks": lambda chat: padded(*expected("llama3", chat)),
}


def save(path, records, spelt=json.dumps):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1), "utf-8-sig")
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows({k: spelt(v) if isinstance(v, list) else v for k, v in x.items()} for x in records)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format_gives_the_same_rows(form):
    for suffix in (".json", ".parquet", ".csv"):
        path = save(FILE.with_suffix(suffix), list(map(FORMS[form], CHATS)))
        assert an_epoch(prepared(f"data.path={path}")) == sorted(expected("llama3", chat) for chat in CHATS), suffix


def test_a_table_adds_no_null_arguments_to_tool_calls():
    chats = [
        [*turns("a"), {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {key: 1}}}]}]
        for key in "xy"
    ]
    path = save(Path("calls.parquet"), [{"messages": chat} for chat in chats])
    assert an_epoch(prepared(f"data.path={path}", style="qwen3")) == sorted(expected("qwen3", chat) for chat in chats)


def test_the_column_decides_between_a_text_and_a_conversation():
    write(FILE, [{"text": "plain", "messages": CHATS[0], "chosen": CHATS[1]}])
    assert [tokenizer_of("llama3").decode(ids[1:-1]) for ids, _ in an_epoch(prepared())] == ["plain"]
    assert an_epoch(prepared("data.column=messages")) == [expected("llama3", CHATS[0])]
    assert an_epoch(prepared("data.column=chosen")) == [expected("llama3", CHATS[1])]


@pytest.mark.parametrize(("column", "suffix"), [("chosen", ".parquet"), ("completion", ".csv")])
def test_a_column_of_answers_is_read_with_its_prompt(column, suffix):
    chat, plain = turns("Is it?", "Yes", "Sure?", "No"), turns("Is it?", "Yes")
    last_answer = prepared(f"data.path={save(Path('a.json'), [FORMS['lists'](chat)])}")
    for prompt, value, wanted in [
        (chat[:-1], chat[-1:], an_epoch(last_answer)),
        (chat[:2], chat[2:], an_epoch(last_answer)),
        (chat[:-1], chat, [expected("llama3", chat)]),
        ("Is it?", plain[1:], [expected("llama3", plain)]),
        ("Is it?", plain, [expected("llama3", plain)]),
    ]:
        path = save(FILE.with_suffix(suffix), [{"prompt": prompt, column: value, "rejected": plain[1:]}])
        assert an_epoch(prepared(f"data.path={path}", f"data.column={column}")) == wanted


@pytest.mark.parametrize("spelt", [json.dumps, repr, lambda value: json.dumps(value, indent=2, sort_keys=True)])
def test_messages_in_a_cell_are_a_conversation_however_they_are_spelt(spelt):
    chat = turns("Isn't it?", 'It is "so"', system="Answer")
    for column, record in ("chosen", {"system": "Answer", "chosen": chat[1:]}), ("text", FORMS["lists"](chat)):
        path = save(Path("a.csv"), [record], spelt)
        assert an_epoch(prepared(f"data.path={path}", f"data.column={column}")) == [expected("llama3", chat)]
    # NumPy prints no commas between the items of an array.
    path = save(Path("a.csv"), [{"chosen": chat}], lambda value: str(np.array(value)))
    with pytest.raises(UserError, match=r"a\.csv line 2 .* write it as JSON"):
        prepared(f"data.path={path}", "data.column=chosen")


def test_json_that_is_the_text_stays_text():
    answer = '[{"role": "cook", "content": "soup"}]'
    write(FILE, [{"prompt": "Who?", "completion": answer}])
    assert an_epoch(prepared()) == [expected("llama3", turns("Who?", answer))]
    write(FILE, [{"content": json.dumps(CHATS[0])}])
    assert list(documents(str(FILE), "content")) == [json.dumps(CHATS[0])]


@pytest.mark.parametrize(("name", "style"), [("tools", "smollm2"), ("documents", "smollm2"), ("documents", "llama3")])
def test_tools_or_documents_that_the_template_leaves_out_are_refused(name, style):
    write(FILE, [{"messages": CHATS[0], "tools": [{"name": "f"}] * (style == "llama3"), name: [{"text": "a"}]}])
    with pytest.raises(UserError, match=f"line 1 has `{name}` that the chat template drops"):
        prepared(style=style)


def test_format_1_data_that_missed_conversations_is_made_again_for_each_template():
    def with_template(template):
        return with_templates(tokenizer_of("smollm2"), {"default": template})

    # Format 1 kept the text, and took the other record for an empty one.
    records, sources = [{"text": "plain"}, {"text": None, "messages": turns("a", "b")}], tokenize.Sources(configure())
    write(FILE, records[:1])
    (old,) = sources.shards(tokenizer_of("smollm2", template=False)).values()
    facts = {"format": 1, "sizes": {}, "dtype": old.ids.dtype.str, "skipped": 1, "digest": old.digest}
    (old.folder / "facts.json").write_text(json.dumps(facts))
    write(FILE, records)
    sources = tokenize.Sources(configure())
    key = [sources._key(sources._listed(tuple(sources.data.sources))), with_template(SMOLLM2).digest]
    folder = old.folder.rename(folder_of(sources.root, "tokens", key))

    for word in ("small", "large"):
        tokenizer = with_template(SMOLLM2.replace("small", word))
        (shard,) = sources.shards(tokenizer).values()
        assert word in tokenizer.decode(shard.ids.tolist())
    assert not folder.exists()


@pytest.mark.parametrize("seed", range(4))
def test_conversations_stay_whole_among_text_that_is_cut(seed, monkeypatch):
    monkeypatch.setattr(encode, "BLOCK", 400)  # many batches
    monkeypatch.setattr(parts, "PART", 1)  # a part for each file
    rng, tokenizer = random.Random(seed), tokenizer_of("llama3")
    texts = ["the model " * rng.randint(1, 200) for _ in range(8)]
    records = [*({"messages": x} for x in CHATS), *({"text": x} for x in texts), {"input_ids": [9, 8, 7]}]
    rng.shuffle(records)
    Path("mixed").mkdir()
    for number in range(3):
        write(Path(f"mixed/{number}.jsonl"), records[number::3])

    length = max(len(expected("llama3", chat)[0]) for chat in CHATS) + seed
    settings = "data.path=mixed", f"data.length={length}"
    rows = prepared(*settings)
    found = an_epoch(rows)
    assert report(rows.corpus, configure(*settings))["targets"] == sum(sum(targets) for _, targets in found)
    for conversation in [*(expected("llama3", chat) for chat in CHATS), ([9, 8, 7], [False, True, True])]:
        found.remove(conversation)
    assert all(ids[0] == 1 and all(targets[1:]) for ids, targets in found)
    assert sum(len(ids) - 1 for ids, _ in found) == sum(len(tokenizer.encode(text)) + 1 for text in texts)


def test_a_budget_and_a_least_length_keep_targets_and_places_in_step():
    wanted = [expected("llama3", chat) for chat in CHATS]
    least = len(wanted[4][0])
    kept = [document for document in wanted if len(document[0]) >= least][:3]
    write(Path("more.jsonl"), [{"messages": turns("a", "b")}, {"messages": turns("a " * 300, "b")}])
    first = f"{{path: {FILE}, min_length: {least}, max_tokens: {sum(len(ids) for ids, _ in kept) - 1}}}"
    with pytest.raises(UserError, match=r"more\.jsonl line 2 has"):
        prepared(f"data.path=[{first}, more.jsonl]")
    rows = prepared(f"data.path=[{first}, more.jsonl]", "data.unfit=skip")
    assert an_epoch(rows) == sorted([*kept, expected("llama3", turns("a", "b"))])


def test_held_out_conversations_are_whole_and_known_in_any_form():
    rows = prepared("data.validation=0.25")
    held = documents_of(rows.validation(99)[str(FILE)])
    assert len(held) == 3
    assert sorted(held + an_epoch(rows)) == sorted(expected("llama3", chat) for chat in CHATS)

    write(Path("held.jsonl"), map(FORMS["sharegpt"], CHATS[:4]))
    assert an_epoch(prepared("data.validation_path=held.jsonl")) == sorted(expected("llama3", x) for x in CHATS[4:])

    write(FILE, [{"messages": CHATS[-1]}])  # a lone text would give its tail
    assert an_epoch(prepared("data.validation=0.25")) == [expected("llama3", CHATS[-1])]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": turns("a " * 300, "b")}, r"has 329 tokens, more than data.length=200.*set data.length=329"),
        ({"messages": turns("a")}, "has no target"),
        ({"messages": []}, "has no target"),
        ({"prompt": "a", "completion": None}, "has no target"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "has the unknown role 'narrator' in message 1; use"),
        ({"conversations": [{"from": "bard", "value": "a"}]}, "has the unknown role 'bard'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no `content` in message 1"),
        ({"messages": turns([{"type": "image"}], "b")}, "has {'type': 'image'} in message 1"),
        ({"messages": turns("\ud800", "b")}, "holds .* half of a surrogate pair"),
        ({"messages": turns("a", "b"), "tools": '[{"a":' * 400 + "1" + "}]" * 400}, "is nested too deeply"),
        ({"messages": turns("a", "b"), "chat_template_kwargs": {"messages": 1}}, "is refused by the chat template"),
        ({"messages": ["a", "b"]}, "has .* make that a list of objects"),
        ({"input_ids": [5, 6, 7], "labels": [-100] * 3}, "has no target"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "has a label that is not its token"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "has 3 input_ids and 2 labels"),
        ({"input_ids": [5, 70000]}, "has the id 70000"),
    ],
)
def test_an_unfit_conversation_is_refused_with_its_place_or_skipped_aloud(record, words, capsys):
    write(FILE, [{"messages": CHATS[0]}, record])
    with pytest.raises(UserError, match=rf"1 of the 2 .*\n.*chats.jsonl line 2 {words}.*\n.*data.unfit=skip"):
        prepared()
    assert an_epoch(prepared("data.unfit=skip")) == [expected("llama3", CHATS[0])]
    assert "chats.jsonl line 2" in capsys.readouterr().err

    write(FILE, [record])
    with pytest.raises(UserError, match=f"chats.jsonl line 1 {words}"):
        prepared("data.unfit=skip")


def test_what_cannot_take_conversations_says_so():
    with pytest.raises(UserError, match=r"set data\.chat_template"):
        prepare(configure(), tokenizer_of("llama3", template=False))
    with pytest.raises(UserError, match="remove `join`"):
        prepared(f"data.path=[{{path: {FILE}, join: id}}]")
    with pytest.raises(UserError, match="reads plain text"):
        list(documents(str(FILE)))


@pytest.mark.parametrize("template", [True, False])
def test_text_that_is_full_of_chat_markers_is_pointed_to_conversations(template, capsys):
    tokenizer = tokenizer_of("smollm2", template)
    write(FILE, [{"text": f"plain {n}"} for n in range(9)] + [{"text": "what <|im_start|> means"}])
    prepare(configure(), tokenizer)
    assert "warning" not in capsys.readouterr().err
    write(FILE, [{"text": tokenizer.decode(expected("smollm2", chat)[0])} for chat in CHATS])
    prepare(configure(), tokenizer)
    assert '{"messages"' in capsys.readouterr().err


def test_other_targets_or_another_template_are_other_data():
    def digest(template=SMOLLM2):
        return prepare(configure(), with_templates(tokenizer_of("smollm2"), {"default": template})).digest

    first = digest()
    assert digest(SMOLLM2.replace("small", "large")) != first == digest()
    digests = set()
    for weight in (0, 1):
        write(FILE, [{"messages": [*turns("a", "b"), {"role": "assistant", "content": "c", "weight": weight}]}])
        digests.add(digest())
    assert len(digests) == 2


def test_a_resume_renders_the_date_that_the_run_began_with(monkeypatch):
    tokenizer = with_templates(tokenizer_of("smollm2"), {"default": "{{ strftime_now('%d %b %Y') }}" + SMOLLM2})

    def shard_on(day, commits=None):
        monkeypatch.setattr(tokenize, "date", type("Day", (date,), {"today": lambda: date(2025, 3, day)}))
        (shard,) = tokenize.Sources(configure(), commits).shards(tokenizer).values()
        return shard

    first = shard_on(1)
    assert tokenizer.decode(first.ids[:20].tolist()).startswith("01 Mar 2025")
    assert shard_on(2).folder == first.folder
    shutil.rmtree("runs/prepared")
    assert shard_on(3).digest != first.digest == shard_on(3, first.commits).digest


def test_prepare_shows_rows_with_their_targets_marked():
    tokenizer_of("mistral").save("tokenizer")
    write(FILE, [{"messages": turns("Is it?", "Yes é", "Sure?", "No")}])
    words = "prepare", "tiny", f"data.path={FILE}", "data.tokenizer=tokenizer", "data.length=64", "--show", 2
    shown = command(*words).stdout
    assert shown.count("<s>[INST] Is it?[/INST]⟦ Yes é</s>⟧[INST] Sure?[/INST]⟦ No</s>⟧") == 2
    result = json.loads(command(*words, "--json").stdout)
    (runs,) = result["shown"][0]
    assert result["targets"] == sum(len(run["ids"]) for run in runs if run["target"]) < result["tokens"]


def test_a_tokenizer_that_is_trained_here_takes_a_template():
    Path("plain.jinja").write_text("{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}{% endfor %}")
    settings = f"data.path={FILE}", "data.chat_template=plain.jinja", "data.vocab_size=270", "data.length=200"
    assert "assistant:\n⟦It is" in command("prepare", "tiny", *settings, "--show", 1).stdout


def test_plain_text_does_not_import_transformers():
    tokenizer_of("smollm2").save("tokenizer")
    write(FILE, [{"text": "plain"}])
    words = ["prepare", "tiny", f"data.path={FILE}", "data.tokenizer=tokenizer"]
    script = f"import sys, farspan.cli as c; c.main({words}, standalone_mode=False); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "farspan.data.chat.render" in modules
    assert not {"transformers", "torch", "jinja2"} & set(modules)


def test_lookups_train_on_no_word_that_the_evaluation_asks_about():
    asked = {*puzzles.COLOURS, *puzzles.OBJECTS, *puzzles.THINGS, *" ".join(puzzles.KINDS).split()}
    for group in (*alike.KINDS, *alike.ADJECTIVES, *alike.NOUNS):
        assert asked.isdisjoint(group)
        assert len(set(group)) == len(group) >= 10


@pytest.mark.parametrize("source", ["chat", "lookup"])
@pytest.mark.parametrize("style", STYLES)
def test_generated_conversations_fill_their_rows_and_answer_from_their_passages(style, source):
    rows, tokenizer = prepared(f"data.path=synthetic:{source}", "data.length=900", style=style), tokenizer_of(style)
    for number in range(3):
        ((ids, targets),) = documents_of([rows.train(number)])
        assert 800 < len(ids) <= 900
        asked, answered = (tokenizer.decode(np.array(ids)[mask].tolist()) for mask in (~np.array(targets), targets))
        numbers = [word for word in answered.replace(".", " ").replace(",", " ").split() if word.isdecimal()]
        assert numbers
        assert all(f" {word}." in asked for word in numbers)
