import json
import random
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from farspan.data import encode, windows
from farspan.data.chat.control import ControlTokens
from farspan.data.chat.targets import Written
from farspan.data.chat.targets import encode as encode_chats
from farspan.data.cuts import EXPRESSIONS, safe_cuts
from farspan.data.encode import Encoder
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError

PARTS = [
    *"  \n\n\t\r\x0b\x1c\x00.,!'_/<>▁ab12Zéя中。😀\u0301\u0338\xa0\x85\u1680\u180e\u2003\u2028\u202f\u205f\u3000",
    *["the", " the", " of the", "'s", "'LL", "\r\n", "    ", "2024", "<s>", "</s>", "<tag>", "x y", ".\n"],
]


def awkward(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 80))) for _ in range(count)]


def bytewise(*first, regex=True):
    return pre.Sequence([*first, pre.ByteLevel(add_prefix_space=False, use_regex=regex)])


SPACES = normalizers.Replace(" ", "▁")
FAMILIES = {  # normalizer, pre-tokenizer, whether text can be cut
    "gpt2": (None, bytewise(), True),
    "smollm2": (None, bytewise(pre.Digits(individual_digits=True)), True),
    "llama3": (None, bytewise(pre.Split(Regex(EXPRESSIONS[0]), "isolated"), regex=False), True),
    "qwen": (normalizers.NFC(), bytewise(pre.Split(Regex(EXPRESSIONS[1]), "isolated"), regex=False), True),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False), True),
    "gemma": (SPACES, pre.Split(" ", "merged_with_previous"), True),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None, False),
    "prefix space": (None, pre.ByteLevel(add_prefix_space=True), False),
    "no splitting": (None, bytewise(regex=False), False),
}


def family(name, added=(), sample=()):
    raw = tokenizers.Tokenizer(models.BPE())
    raw.normalizer, raw.pre_tokenizer, _ = FAMILIES[name]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    raw.train_from_iterator([*awkward(0, 200), *sample], trainer)
    raw.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    raw.add_tokens(list(added))
    return Tokenizer(raw, 1)


def encoded(tokenizer, texts):
    ids, sizes = Encoder(tokenizer).whole(text.encode() for text in texts)
    return [part.tolist() for part in np.split(ids, sizes.cumsum())[:-1]]


def expected(tokenizer, texts):
    return [[*tokenizer.prefix, *tokenizer.encode(text), tokenizer.eos] for text in texts]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("added", [[], ["x y", "    ", ".\n", AddedToken("<tag>", lstrip=True)]])
def test_cutting_text_changes_no_token(name, added, monkeypatch):
    monkeypatch.setattr(encode, "BLOCK", 500)
    monkeypatch.setattr(encode, "KNOWN_WORDS", 300)
    tokenizer, texts = family(name, added), [*awkward(1, 300), "".join(awkward(2, 100))]
    assert safe_cuts(tokenizer).any() == FAMILIES[name][2]
    assert encoded(tokenizer, texts) == expected(tokenizer, texts)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("strips", [{}, {"lstrip": True}, {"rstrip": True}], ids=str)
def test_a_conversation_from_cached_words_has_the_ids_and_targets_of_one_call(name, strips):
    control, rng = ControlTokens(family(name, [AddedToken("<tag>", **strips)]), "<tag>"), random.Random(5)
    chats = []
    for text in map(control.resolve, awkward(6, 150)):
        edges = sorted(rng.sample(range(len(text) + 1), min(6, (len(text) + 1) // 2 * 2)))
        chats.append(Written(text, list(zip(edges[::2], edges[1::2], strict=True))))
    for (text, spans), (ids, targets) in zip(chats, control.encode_with_targets(chats), strict=True):
        offsets = control._raw.encode(text).offsets
        assert ids.tolist() == control.encode(text)
        assert targets.tolist() == [any(a < end and start < b for a, b in spans) for start, end in offsets]


@pytest.mark.parametrize("token", [AddedToken("<tag>", rstrip=True), AddedToken("tag", single_word=True)], ids=str)
def test_a_token_that_looks_at_its_neighbours_prevents_cutting(token):
    tokenizer, texts = family("gpt2", [token]), ["a<tag> the a_tag"]
    assert encoded(tokenizer, texts) == expected(tokenizer, texts)


def test_a_long_document_is_tokenized_in_bounded_blocks(monkeypatch):
    monkeypatch.setattr(encode, "BLOCK", 1000)
    runs = list(Encoder(Tokenizer.train([], 257))([b"some words " * 1000]))
    assert max(len(ids) for ids, _ in runs) < 1010


def test_text_that_cannot_be_cut_is_refused_before_it_exhausts_memory(monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW", 100_000)
    with pytest.raises(UserError, match=r"over 100,000 characters.*split its document"):
        encoded(Tokenizer.train([], 257), [" " * 200_000])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stretch_with_no_cut_is_tokenized_exactly_in_small_windows(name, monkeypatch):
    rng = random.Random(3)
    chinese = "".join(
        "".join(rng.choices("中文字符测试一二，", k=30)) + "。" + rng.choice(["", "\n", "\n\n"]) for _ in range(300)
    )
    texts = [chinese, "".join(rng.choices("ACGT", k=20_000)), "".join(awkward(4, 300))]
    # Where tokens start in these runs depends on where the run started, which a window may not have seen.
    runs = ["a" + "N" * 9001 + "ACGT" * 500, "x" + "".join(rng.choices("012", k=9000)), "a\n" + " " * 9000 + "\nb"]
    tokenizer = family(name, sample=[text[:2000] for text in texts + runs])
    monkeypatch.setattr(encode, "CALL", 100)
    monkeypatch.setattr(windows, "WINDOW", 1500)
    assert encoded(tokenizer, runs) == expected(tokenizer, runs)
    monkeypatch.setattr(windows, "MAX_WINDOW", 7000)
    assert encoded(tokenizer, texts) == expected(tokenizer, texts)


def test_a_wrong_rule_for_cutting_is_found():
    encoder = Encoder(family("gpt2"))
    encoder.safe[ord(" "), ord("t")] = True
    with pytest.raises(UserError, match="other ids than the tokenizer"):
        encoder.whole([b"of the the"])
    with pytest.raises(UserError, match="other ids than the tokenizer"):
        encode_chats(encoder, [Written("of the the", [(0, 2)])])


def test_training_is_deterministic_and_lossless():
    first, second = (Tokenizer.train(awkward(0, 100), 400) for _ in range(2))
    assert (first.size, first.digest, first.prefix) == (400, second.digest, [])
    assert first.digest != Tokenizer.train(awkward(1, 100), 400).digest
    assert all(first.decode(first.encode(text)) == text for text in awkward(2, 50))


def test_a_control_token_in_text_stays_text():
    tokenizer = Tokenizer.train(["a <|endoftext|> b"] * 9, 300)
    (ids,) = encoded(tokenizer, ["a <|endoftext|> b"])
    assert ids.index(tokenizer.eos) == len(ids) - 1
    assert tokenizer.decode(ids[:-1]) == "a <|endoftext|> b"


def test_saved_truncation_and_padding_are_off(tmp_path):
    tokenizer = family("gpt2")
    ids = tokenizer.encode("the the the the")
    tokenizer.raw.enable_truncation(2)
    tokenizer.raw.enable_padding(length=50)
    tokenizer.save(tmp_path)
    loaded = Tokenizer.load(tmp_path / "tokenizer.json")
    assert (loaded.encode("the the the the"), loaded.prefix, loaded.special) == (ids, [0], {0, 1})


def test_a_copy_is_the_same_to_us_and_to_transformers(tmp_path):
    from transformers import AutoTokenizer

    original = family("smollm2")
    original.save(tmp_path / "a")
    settings = {"eos_token": {"content": "</s>"}, "tokenizer_class": "GPT2Tokenizer"}
    (tmp_path / "a/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "a/chat_template.jinja").write_text("{{ messages }}")
    Tokenizer.load(tmp_path / "a").save(tmp_path / "b")
    theirs, text = AutoTokenizer.from_pretrained(tmp_path / "b"), "the  2024 of the\n中"
    assert Tokenizer.load(tmp_path / "b").digest == original.digest
    assert theirs(text).input_ids == [0, *original.encode(text), 1]
    assert (theirs.eos_token_id, theirs.chat_template) == (1, "{{ messages }}")


def test_the_end_token_comes_from_the_model_config_or_is_asked_for(tmp_path):
    family("gpt2").raw.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="eos_token"):
        Tokenizer.load(tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 0]}')
    assert Tokenizer.load(tmp_path).eos == 1


def test_a_folder_or_file_that_is_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    with pytest.raises(UserError, match="is not a tokenizer"):
        Tokenizer.load(tmp_path / "vocab.json")


def test_the_tokenizer_imports_no_heavy_library():
    code = "import sys, farspan.data.tokenizer; print({'torch', 'datasets', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
