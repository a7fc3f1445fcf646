"""Chat templates in the styles of five families, each with a tokenizer of its kind and a rendering written by hand.

A hand rendering is a list of pieces: (text, whether it is a target). No template is run for it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from farspan.data.companions import Companions
from farspan.data.tokenizer import Tokenizer


def said(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def calls(message):
    return [call["function"] for call in message.get("tool_calls", [])]


def split_system(messages, default=None):
    return (said(messages[0]), messages[1:]) if messages[0]["role"] == "system" else (default, messages)


SMOLLM2 = r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are small.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def smollm2(messages, tools):
    system, rest = split_system(messages, "You are small.")
    yield f"<|im_start|>system\n{system}<|im_end|>\n", False
    for m in rest:
        yield f"<|im_start|>{m['role']}\n", False
        yield said(m) + "<|im_end|>", m["role"] == "assistant"
        yield "\n", False


LLAMA3 = r"""
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set first = 1 if messages[0].role == 'system' else 0 %}
{{- bos_token + head('system') }}
{%- for tool in tools or [] %}{{ tool | tojson(indent=1) + '\n' }}{% endfor %}
{{- (messages[0].content | trim if first else '') + '<|eot_id|>' }}
{%- for m in messages[first:] %}
  {%- if 'tool_calls' in m %}
    {%- set f = m.tool_calls[0].function %}
    {{- head('assistant') + '<|python_tag|>{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson }}
    {{- '}<|eom_id|>' }}
  {%- elif m.role == 'tool' %}{{ head('ipython') + m.content | tojson + '<|eot_id|>' }}
  {%- else %}{{ head(m.role) + m.content | trim + '<|eot_id|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""


def llama3(messages, tools):
    system, rest = split_system(messages, "")
    listed = "".join(json.dumps(tool, indent=1) + "\n" for tool in tools)
    yield f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{listed}{system.strip()}<|eot_id|>", False
    for m in rest:
        yield f"<|start_header_id|>{m['role'].replace('tool', 'ipython')}<|end_header_id|>\n\n", False
        if calls(m):
            call = {"name": calls(m)[0]["name"], "parameters": calls(m)[0]["arguments"]}
            yield f"<|python_tag|>{json.dumps(call)}<|eom_id|>", True
        elif m["role"] == "tool":
            yield json.dumps(said(m)) + "<|eot_id|>", False
        else:
            yield said(m).strip() + "<|eot_id|>", m["role"] == "assistant"


QWEN3 = r"""
{%- set seen = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\n<tools>' + tools | tojson + '</tools><|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set halves = m.content.split('</think>') %}
    {%- set thought = halves[0].replace('<think>', '') if halves[1:] else m.reasoning_content or '' %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index > seen.question and (thought or loop.last) %}
      {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' }}
    {%- endif %}
    {{- halves[-1].lstrip('\n') }}
    {%- for call in m.tool_calls %}{{ '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""


def qwen3(messages, tools):
    if tools:
        yield f"<|im_start|>system\n<tools>{json.dumps(tools)}</tools><|im_end|>\n", False
    for number, m in enumerate(messages):
        if m["role"] == "tool":
            yield f"<|im_start|>user\n<tool_response>\n{said(m)}\n</tool_response><|im_end|>\n", False
        elif m["role"] != "assistant":
            yield f"<|im_start|>{m['role']}\n{said(m)}<|im_end|>\n", False
        else:
            inline, _, answer = said(m).rpartition("</think>")
            thought = inline.removeprefix("<think>").strip("\n") or m.get("reasoning_content")
            yield "<|im_start|>assistant\n", False
            if thought and all(later["role"] != "user" for later in messages[number:]):
                yield f"<think>\n{thought}\n</think>\n\n", True
            elif number == len(messages) - 1:
                yield "<think>\n\n</think>\n\n", False
            called = "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls(m))
            yield answer.lstrip("\n") + called + "<|im_end|>", True
            yield "\n", False


MISTRAL = r"""
{%- set first = 1 if messages[0].role == 'system' else 0 %}
{%- set last_question = messages | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in messages[first:] %}
  {%- if m.role == 'user' %}
    {%- if loop.previtem and loop.previtem.role == 'user' %}{{ raise_exception('Roles must take turns') }}{% endif %}
    {%- if m is sameas last_question and tools %}{{ '[TOOLS] ' + tools | tojson + '[/TOOLS]' }}{% endif %}
    {{- '[INST] ' + (messages[0].content + '\n\n' if first and m is sameas last_question else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {{- '[RESULTS] {"content": ' + m.content + ', "call_id": "' + m.tool_call_id + '"}[/RESULTS]' }}
  {%- elif m.tool_calls %}{{ '[CALLS] ' + m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
  {%- else %}{{ ' ' + m.content | trim + eos_token }}
  {%- endif %}
{%- endfor %}"""


def mistral(messages, tools):
    system, rest = split_system(messages)
    yield "<s>", False
    for number, m in enumerate(rest):
        if m["role"] == "user":
            last = all(later["role"] != "user" for later in rest[number + 1 :])
            yield f"[TOOLS] {json.dumps(tools)}[/TOOLS]" if last and tools else "", False
            yield "[INST] " + (f"{system}\n\n" if last and system is not None else "") + said(m) + "[/INST]", False
        elif m["role"] == "tool":
            yield f'[RESULTS] {{"content": {said(m)}, "call_id": "{m["tool_call_id"]}"}}[/RESULTS]', False
        else:
            yield (f"[CALLS] {json.dumps(calls(m))}" if calls(m) else " " + said(m).strip()) + "</s>", True


GEMMA3 = r"""
{%- macro text(content) %}
  {%- if content is string %}{{ content | trim }}
  {%- else %}{% for part in content %}{{ part.text | trim }}{% endfor %}{% endif %}
{%- endmacro %}
{%- set first = 1 if messages[0].role == 'system' else 0 %}
{{- bos_token }}
{%- for m in messages[first:] %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must take turns') }}{% endif %}
  {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' }}
  {{- (text(messages[0].content) + '\n\n' if first and loop.first else '') + text(m.content) + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def gemma3(messages, tools):
    system, rest = split_system(messages)
    yield "<bos>", False
    for number, m in enumerate(rest):
        parts = [m["content"]] if isinstance(m["content"], str) else [part["text"] for part in m["content"]]
        yield "<start_of_turn>model\n" if number % 2 else "<start_of_turn>user\n", False
        yield f"{system.strip()}\n\n" if number == 0 and system is not None else "", False
        yield "".join(map(str.strip, parts)) + "<end_of_turn>", bool(number % 2)
        yield "\n", False


@dataclass(frozen=True)
class Style:
    template: str
    by_hand: Callable
    special: list[str]  # the first ends documents; with `bos`, the second opens them
    bos: bool = False
    added: list[str] = field(default_factory=list)  # tokens that are not special
    stops: list[str] = field(default_factory=list)
    sentencepiece: bool = False
    tools: bool = False


CHATML = ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]
HEADERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"]
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
BRACKETS = [f"[{slash}{name}]" for name in ("INST", "TOOLS", "RESULTS") for slash in ("", "/")]
STYLES = {
    "smollm2": Style(SMOLLM2, smollm2, CHATML),
    "llama3": Style(
        LLAMA3, llama3, ["<|eot_id|>", "<|begin_of_text|>", *HEADERS], bos=True, stops=["<|eom_id|>"], tools=True
    ),
    "qwen3": Style(QWEN3, qwen3, CHATML, added=TAGS, tools=True),
    "mistral": Style(MISTRAL, mistral, ["</s>", "<s>", "[CALLS]", *BRACKETS], bos=True, sentencepiece=True, tools=True),
    "gemma3": Style(
        GEMMA3, gemma3, ["<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"], bos=True, sentencepiece=True
    ),
}
WORDS = "the user and the assistant ask and answer:\n\nYes, it is. No, it is not. The model is warm. " * 9


@cache
def tokenizer_of(name, template=True):
    """Under 300 ids, with merges that reach across the edges of messages."""
    style, raw = STYLES[name], tokenizers.Tokenizer(models.BPE())
    if style.sentencepiece:
        raw.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        raw.decoder, alphabet, size = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(9, 127)), "é"], 160
    else:
        raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet, size = pre_tokenizers.ByteLevel.alphabet(), 290
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=style.special, initial_alphabet=alphabet, show_progress=False
    )
    raw.train_from_iterator([WORDS], trainer)
    raw.add_tokens([AddedToken(tag, normalized=False) for tag in style.added])

    settings = {"chat_template": style.template} if template else {}
    if style.bos:
        bos = settings["bos_token"] = style.special[1]
        raw.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    return Tokenizer(raw, 0, Companions(settings).stopping_at([*map(raw.token_to_id, style.stops)]))


def expected(name, messages, tools=()):
    """The ids of the hand rendering, and for each whether any of its characters is a target."""
    pieces = list(STYLES[name].by_hand(messages, list(tools)))
    is_target = [target for text, target in pieces for _ in text]
    raw = tokenizers.Tokenizer.from_str(tokenizer_of(name).raw.to_str())
    encoding = raw.encode("".join(text for text, _ in pieces), add_special_tokens=False)
    return encoding.ids, [any(is_target[start:end]) for start, end in encoding.offsets]


def turns(*contents, system=None):
    opening = [] if system is None else [{"role": "system", "content": system}]
    return opening + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
