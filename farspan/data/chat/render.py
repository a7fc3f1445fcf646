"""A conversation's token ids, and which of them the assistant wrote.

Few templates mark the assistant's text, and some rewrite a turn once others follow it, so the rendering of a
conversation's start need not be the start of its rendering. The whole is therefore rendered at once, with a mark at
the end of each message that is not the assistant's. A turn's targets begin after the first generation prompt that
follows the mark before it, and run through the next end-of-turn token. Tiny conversations show what those two are.
"""

import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from farspan.data.chat.control import NONCE, REAL, ControlTokens, any_of
from farspan.data.chat.messages import Chat, Message, Unfit, function_of, has_parts, text_of
from farspan.data.chat.targets import Written
from farspan.data.chat.template import Template
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require

MARK = re.compile(f"Z{NONCE}m([0-9]+)Z")
RULES, QUESTION, ANSWER = f"Z{NONCE}y", f"Z{NONCE}q", f"Z{NONCE}a"
CALL_ID = NONCE[:9]  # Mistral accepts no other length
ASKED, ANSWERED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
THINK, END_THINK = "<think>", "</think>"
# Qwen3 and SmolLM3 put this before an answer that has no reasoning, as they do in a prompt with thinking turned off.
NO_REASONING = re.compile(rf"(?:{REAL})?{THINK}\s*(?:{REAL})?{END_THINK}\n*")
OTHER_TEMPLATE = "name another as data.chat_template"
SYSTEM_DROPPED = f"has a system message that the chat template drops; move it into the user's, or {OTHER_TEMPLATE}"


class Rendered(NamedTuple):
    ids: np.ndarray  # [T]
    targets: np.ndarray  # [T] of bool: whether the token is to be predicted


class Renderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = Template(tokenizer)
        self.control = ControlTokens(tokenizer, "\0".join(self.template.sources.values()))
        try:
            answered, continued = self._text([ASKED, ANSWERED]), self._text([ASKED, ANSWERED, ASKED])
            self._after_user = self._generation_prompt(continued)
            closing = self._text([ASKED]).partition(QUESTION)[2]
        except Unfit as error:
            raise UserError(f"even a plain question and answer {error}") from None
        self._header = self._after_user.removeprefix(_shared_start(closing, self._after_user))

        # OLMo 3 ends the last answer with another token than the earlier ones.
        after_answers = [text.partition(ANSWER)[2].partition(QUESTION)[0] for text in (answered, continued)]
        found = [self.control.pattern.search(text) for text in after_answers]
        require(
            found[0] and QUESTION in answered,
            f"the chat template ends an answer with {after_answers[0]!r:.60}, which holds no special "
            "token of this tokenizer, so the model could never stop; name a template that is written for it as "
            "data.chat_template, or end each turn with {{ eos_token }}",
        )
        self.stops = list(dict.fromkeys([*(self.control.ids[end[0]] for end in found if end), *tokenizer.stops]))
        ends = [spelling for spelling, index in self.control.ids.items() if index in self.stops]
        self._end = re.compile(any_of(REAL + spelling for spelling in ends))
        # The assistant itself writes the tags around its reasoning and its tool calls.
        tags = {spelling for spelling, index in self.control.ids.items() if index not in tokenizer.special}
        self._tags = (tags - set(ends)) | {THINK, END_THINK}

    def render(self, chat: Chat) -> Rendered:
        return self.encode([self.write(chat)])[0]

    def write(self, chat: Chat) -> Written:
        messages, options = list(map(self._prepared, chat.messages)), self.control.escape(chat.options)
        if self._loses_system(messages):
            raise Unfit(SYSTEM_DROPPED)
        text, marks = self._with_marks(messages, options)
        self._check_options(text, messages, options)
        spans = [span for number, span in self._turns(text, marks, messages).items() if number not in chat.untrained]
        return Written(text, spans)

    def encode(self, conversations: Sequence[Written]) -> list[Rendered]:
        rendered = [Rendered(*each) for each in self.control.encode_with_targets(conversations)]
        for each in rendered:
            each.targets[0] = False  # nothing predicts it
        return rendered

    def prompt(self, messages: list[Message], **options: Any) -> list[int]:
        """The ids after which the assistant answers."""
        prepared = list(map(self._prepared, messages))
        text = self._text(prepared, options, prompting=True)
        # Some templates keep a system message only in a prompt, so this one is looked at itself.
        if self._loses_system(prepared) and text == self._text(prepared[1:], options, prompting=True):
            raise Unfit(SYSTEM_DROPPED)
        return self.control.encode(text)

    def frame(self, **options: Any) -> tuple[list[int], list[int]]:
        """The ids before and after the text of a prompt's only message."""
        before, _, after = self._text([ASKED], options, prompting=True).partition(QUESTION)
        return self.control.encode(before), self.control.encode(after)

    def _text(self, messages: list[Message], options: dict[str, Any] | None = None, prompting: bool = False) -> str:
        return self.control.resolve(self.template(messages, options or {}, prompting))

    def _prepared(self, message: Message) -> Message:
        if has_parts(message) and not self._takes_parts:
            message = message | {"content": text_of(message)}
        return self.control.escape(message, self._tags if message["role"] == "assistant" else ())

    def _loses_system(self, messages: list[Message]) -> bool:
        return messages[0]["role"] == "system" and bool(text_of(messages[0]).strip()) and not self._keeps_system

    def _with_marks(self, messages: list[Message], options: dict[str, Any]) -> tuple[str, dict[int, int]]:
        """The text, and by their numbers, where the messages that are not the assistant's end in it."""
        numbers = [number for number in range(len(messages)) if _needs_mark(messages, number)]
        marked = list(messages)
        for number in numbers:
            marked[number] = _marked(messages[number], f"Z{NONCE}m{number}Z")
        pieces = MARK.split(self._text(marked, options))
        texts, found = pieces[::2], map(int, pieces[1::2])
        marks = dict(zip(found, np.cumsum([len(text) for text in texts[:-1]]).tolist(), strict=True))

        for number in numbers:
            if number not in marks:
                role = messages[number]["role"]
                raise Unfit(f"has a {role} message that the chat template drops; {OTHER_TEMPLATE}")
        text = "".join(texts)
        if text != self._text(messages, options):
            raise Unfit(f"has a message whose end the chat template rewrites; {OTHER_TEMPLATE}")
        return text, marks

    def _check_options(self, text: str, messages: list[Message], options: dict[str, Any]) -> None:
        """An answer that rests on tools or documents which the model never sees would teach it to make things up."""
        for name in ("tools", "documents"):
            others = {key: value for key, value in options.items() if key != name}
            if options.get(name) and text == self._text(messages, others):
                raise Unfit(f"has `{name}` that the chat template drops; put them in a message, or {OTHER_TEMPLATE}")

    def _turns(self, text: str, marks: dict[int, int], messages: list[Message]) -> dict[int, tuple[int, int]]:
        """The characters that each of the assistant's messages comes to, by its number."""
        limits = [len(text)] * (len(messages) + 1)  # of each message: the next mark
        for number in reversed(range(len(messages))):
            limits[number] = marks.get(number, limits[number + 1])

        turns, at, previous = {}, 0, None
        for number, message in enumerate(messages):
            at = marks.get(number, at)
            if message["role"] == "assistant":
                opening = self._opening(previous)
                found = text.find(opening, at, limits[number])
                start = found + len(opening)
                end = self._end.search(text, start, limits[number])
                if found < 0 or not end:
                    raise Unfit(f"has an answer that the chat template gives no turn of its own; {OTHER_TEMPLATE}")
                if empty := NO_REASONING.match(text, start):
                    start = empty.end()
                self._check_turn(text[start : end.start()], message)
                turns[number], at = (start, end.end()), end.end()
            previous = message["role"]
        return turns

    def _opening(self, previous: str | None) -> str:
        """What the template writes last before an answer that follows a message of this role."""
        if previous == "user":
            return self._after_user
        if previous in ("tool", "ipython") and not self._header.strip():
            return self._after_tool  # Mistral's answers have no header, and just follow the message before
        return self._header

    def _check_turn(self, turn: str, message: Message) -> None:
        for call in message.get("tool_calls", []):
            if self.control.resolve(function_of(call)["name"]) not in turn:
                raise Unfit(f"has a tool call, which the chat template drops; {OTHER_TEMPLATE}")
        # A template may drop the reasoning, the space around a part, and the text beside a tool call.
        answer = self.control.resolve(text_of(message).rpartition(END_THINK)[2])
        if "tool_calls" not in message and "".join(answer.split()) not in "".join(turn.split()):
            raise Unfit(f"has an answer that the chat template drops or changes; {OTHER_TEMPLATE}")

    def _generation_prompt(self, continued: str) -> str:
        """From the end of the user's text to where the model takes over."""
        before_answer = continued.partition(QUESTION)[2].partition(ANSWER)[0]
        if "add_generation_prompt" not in self.template.sources["default"]:
            return before_answer.rstrip(" ")  # the model must choose between " " and " Yes", so the space is its own
        # A prompt may go on to open a reasoning block that finished turns lack.
        return _shared_start(before_answer, self._text([ASKED], prompting=True).partition(QUESTION)[2])

    @cached_property
    def _after_tool(self) -> str:
        call = {"type": "function", "id": CALL_ID, "function": {"name": "f", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": CALL_ID, "tool_call_id": CALL_ID}
        return self._text([ASKED, calling, result], prompting=True).rpartition(CALL_ID)[2]

    @cached_property
    def _takes_parts(self) -> bool:
        in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (ASKED, ANSWERED)]
        try:
            return self._text(in_parts) == self._text([ASKED, ANSWERED])
        except Unfit:
            return False

    @cached_property
    def _keeps_system(self) -> bool:
        return RULES in self._text([{"role": "system", "content": RULES}, ASKED, ANSWERED])


@lru_cache(maxsize=1)
def renderer_of(tokenizer: Tokenizer) -> Renderer:
    """It holds a copy of the tokenizer, which takes a while to make."""
    return Renderer(tokenizer)


def _shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _needs_mark(messages: list[Message], number: int) -> bool:
    """Templates edit an opening system message and test for empty ones, and a mark would change what they do."""
    role = messages[number]["role"]
    if number == 0 and role == "system" and messages[1]["role"] != "assistant":
        return False
    return role != "assistant" and bool(text_of(messages[number]).strip())


def _marked(message: Message, mark: str) -> Message:
    """The mark goes before any space at the end, which the template may trim."""

    def insert(text: str) -> str:
        end = len(text.rstrip())
        return text[:end] + mark + text[end:]

    if not has_parts(message):
        return message | {"content": insert(message["content"])}
    parts = list(message["content"])
    last = max(number for number, part in enumerate(parts) if part["text"].strip())
    parts[last] = parts[last] | {"text": insert(parts[last]["text"])}
    return message | {"content": parts}
