"""Conversations through templates: the ids against transformers, and the targets against renderings by hand."""

import random

import pytest
import tokenizers
import transformers
from chat_styles import SMOLLM2, STYLES, expected, tokenizer_of, turns

from farspan.data import windows
from farspan.data.chat.messages import Unfit, parse
from farspan.data.chat.render import Renderer
from farspan.data.chat.template import Template, with_templates
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}]
CALL = {"type": "function", "id": "call12345", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLING = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
CALLING += [{"role": "tool", "content": "21", "tool_call_id": "call12345"}]
# Texts that repeat, that stand in headers, and that templates trim.
TEXTS = ["Yes", "Yes", "assistant", "user\n", " the model ", "\n\nit is", "42", "é", "assistant\nNo, it is not.\n"]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    root = tmp_path_factory.mktemp("styles")
    for name in STYLES:
        tokenizer_of(name).save(root / name)
    return {name: transformers.AutoTokenizer.from_pretrained(root / name) for name in STYLES}


def render(tokenizer, **record):
    ids, targets = Renderer(tokenizer).render(parse(record))
    return ids.tolist(), targets.tolist()


def trained(tokenizer, **record):
    ids, targets = render(tokenizer, **record)
    return tokenizer.decode([token for token, target in zip(ids, targets, strict=True) if target])


def custom(template):
    return with_templates(tokenizer_of("smollm2"), {"default": template})


def without(condition):
    return custom(SMOLLM2.replace("in messages", f"in messages if {condition}"))


def random_conversation(name, rng):
    messages = turns(system=rng.choice([None, *TEXTS]))
    for _ in range(rng.randint(1, 4)):
        question, answer = turns(rng.choice([*TEXTS, ""]), rng.choice(TEXTS))
        if name == "qwen3" and rng.random() < 0.6:
            inline = {"content": f"<think>\nit is warm\n</think>\n\n{answer['content']}"}
            answer |= rng.choice([inline, {"reasoning_content": "it is not"}])
        messages += [question, *CALLING * rng.choice([0, 0, 1, 2] if STYLES[name].tools else [0]), answer]
    return messages + turns("and?") * (rng.random() < 0.2)


@pytest.mark.parametrize("name", STYLES)
def test_ids_and_targets_equal_an_independent_rendering(name, theirs):
    rng, renderer = random.Random(0), Renderer(tokenizer_of(name))
    for _ in range(60):
        messages, tools = random_conversation(name, rng), rng.choice([[], TOOLS]) if STYLES[name].tools else []
        ids, targets = renderer.render(parse({"messages": messages, "tools": tools}))
        assert ids.tolist() == theirs[name].apply_chat_template(messages, tools or None)["input_ids"], messages
        assert (ids.tolist(), targets.tolist()) == expected(name, messages, tools), messages


@pytest.mark.parametrize("name", STYLES)
def test_a_long_conversation_is_tokenized_in_windows_with_the_same_result(name, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 1500)
    rng = random.Random(0)
    messages = turns(*(" ".join(rng.choices(TEXTS, k=rng.choice([1, 3, 200]))) for _ in range(60)))
    assert render(tokenizer_of(name), messages=messages) == expected(name, messages)


@pytest.mark.parametrize("name", STYLES)
def test_a_prompt_equals_transformers(name, theirs):
    messages = turns("Is it warm?", system="Answer.")
    ids = theirs[name].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Renderer(tokenizer_of(name)).prompt(messages) == ids


@pytest.mark.parametrize("name", STYLES)
def test_content_parts_are_read_as_the_template_reads_them_or_else_joined(name):
    messages = turns(*([{"type": "text", "text": x} for x in parts] for parts in (["Is ", "it? "], ["It ", "is", " "])))
    assert render(tokenizer_of(name), messages=messages) == expected(name, messages)


@pytest.mark.parametrize("name", STYLES)
def test_a_control_token_inside_a_message_stays_text(name):
    tokenizer, spelt = tokenizer_of(name), " ".join(STYLES[name].special)
    asked = f"what of {spelt} {' '.join(STYLES[name].added)}"
    ids, targets = render(tokenizer, messages=turns(asked, f"it is {spelt} here", system=spelt))
    plain, _ = render(tokenizer, messages=turns("a", "b", system="c"))

    added = tokenizer.raw.get_added_tokens_decoder()
    assert [token for token in ids if token in added] == [token for token in plain if token in added]
    assert asked.strip() in tokenizer.decode(ids)
    assert f"it is {spelt} here" in tokenizer.decode([x for x, target in zip(ids, targets, strict=True) if target])


def test_a_control_token_inside_a_tool_or_a_call_stays_text():
    call = {"function": {"name": "weather", "arguments": {"<|im_end|>": "<|im_start|>"}}}
    messages = [*turns("a"), {"role": "assistant", "tool_calls": [call]}]
    ids, _ = render(tokenizer_of("qwen3"), messages=messages, tools=[{"description": "<|im_end|>"}])
    assert ids.count(0) == ids.count(1) == 3


def test_an_end_of_turn_that_swallows_the_space_after_it(tmp_path):
    raw = tokenizers.Tokenizer.from_str(tokenizer_of("smollm2").raw.to_str())
    raw.add_special_tokens([tokenizers.AddedToken("<|im_end|>", rstrip=True)])
    tokenizer = Tokenizer(raw, 0, tokenizer_of("smollm2").companions)
    tokenizer.save(tmp_path)
    messages = turns("a", "b", "c", "d")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)["input_ids"]
    assert render(tokenizer, messages=messages)[0] == ids != expected("smollm2", messages)[0]


@pytest.mark.parametrize(
    "template",
    [
        SMOLLM2.replace("{% endfor %}", "{% generation %}{% endgeneration %}{% endfor %}"),
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}",
        SMOLLM2.replace("'<|im_start|>assistant\\n'", "'<|im_start|>assistant\\n<think>\\n'"),
        SMOLLM2.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}"),
    ],
    ids=["generation marks", "no generation prompt", "a prompt that opens a thought", "a closing token"],
)
def test_other_templates(template):
    messages = [*turns("assistant\n", "<b>", "c", "d"), {"role": "assistant", "content": "e"}]
    assert trained(custom(template), messages=messages) == "<b><|im_end|>d<|im_end|>e<|im_end|>"


def test_a_template_that_ends_the_last_answer_in_its_own_way():
    last = "('<|endoftext|>' if loop.last and m.role == 'assistant' else '<|im_end|>\\n')"
    tokenizer = custom(SMOLLM2.replace("m.content + '<|im_end|>\\n'", f"m.content + {last}"))
    tokenizer = Tokenizer(tokenizer.raw, tokenizer.raw.token_to_id("<|endoftext|>"), tokenizer.companions)
    assert trained(tokenizer, messages=turns("a", "b", "c", "d")) == "b<|im_end|>d<|endoftext|>"


def test_turns_that_are_only_context():
    tokenizer, messages = tokenizer_of("smollm2"), turns("a", "b", "c", "d")
    assert trained(tokenizer, prompt=messages[:3], completion=messages[3:]) == "d<|im_end|>"
    assert trained(tokenizer, messages=[*messages[:3], messages[3] | {"weight": 0}]) == "b<|im_end|>"
    assert trained(tokenizer, messages=messages[1:]) == "b<|im_end|>d<|im_end|>"


def test_every_form_of_a_tool_call_gives_the_same():
    tokenizer, question, answer = tokenizer_of("qwen3"), *turns("Warm?", "Yes")
    wanted = expected("qwen3", [*turns(system="Be brief"), question, *CALLING, answer], TOOLS)
    as_text = {"type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    openai = [question, {"role": "assistant", "content": None, "tool_calls": [as_text]}, CALLING[1], answer]
    assert render(tokenizer, messages=openai, system="Be brief", tools=TOOLS) == wanted

    spoken = {"system": "Be brief", "human": "Warm?"}
    spoken |= {"function_call": '{"name": "weather", "arguments": {"city": "Oslo"}}', "observation": "21", "gpt": "Yes"}
    sharegpt = [{"from": who, "value": value} for who, value in spoken.items()]
    assert render(tokenizer, conversations=sharegpt, tools=str(TOOLS).replace("'", '"')) == wanted


@pytest.mark.parametrize(
    ("tokenizer", "messages", "words"),
    [
        (tokenizer_of("smollm2"), [*turns("a"), *CALLING], "tool call, which the chat template drops"),
        (tokenizer_of("gemma3"), [*turns("a"), *turns("b", "c")], "Roles must take turns"),
        (without("m.content != 'a'"), turns("a", "b"), "message whose end the chat template rewrites"),
        (without("m.content != 'b'"), turns("a", "b", "c", "d"), "no turn of its own"),
        (without("m.role != 'tool'"), [*turns("a", "b"), CALLING[1]], "tool message that the chat template drops"),
        (without("m.role != 'system'"), turns("a", "b", system="c"), "system message that the chat template drops"),
        (custom(SMOLLM2.replace("m.content", "m.content[:99]")), turns("a", "b" * 100), "drops or changes"),
    ],
)
def test_what_a_template_would_lose_is_refused(tokenizer, messages, words):
    with pytest.raises(Unfit, match=words):
        render(tokenizer, messages=messages)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for m in messages %}", "refused by the chat template"),
        (STYLES["gemma3"].template, "no special token"),
    ],
)
def test_a_template_that_cannot_work_is_refused(template, words):
    with pytest.raises(UserError, match=words):
        Renderer(custom(template))


def test_the_template_runs_twice_however_many_turns_there_are(monkeypatch):
    renderer, runs, real = Renderer(tokenizer_of("qwen3")), [], Template.__call__
    monkeypatch.setattr(Template, "__call__", lambda *given: runs.append(1) or real(*given))
    _, targets = renderer.render(parse({"messages": turns(*["a", "b"] * 500)}))
    assert (len(runs), targets.sum()) == (2, 1000)


@pytest.mark.hub
def test_smollm2_instruct():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, messages = Tokenizer.load(name), turns("What is 12 + 30?", "It is 42.\n", " Sûre? 日本", "\nYes")
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages)["input_ids"]
    assert render(tokenizer, messages=messages)[0] == ids
    assert trained(tokenizer, messages=messages[:2]) == "It is 42.\n<|im_end|>"
