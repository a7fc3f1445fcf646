"""Retrieval prompts, made offline from a seed. Imports no torch.

A task draws some needles and a question. `build` lays the needles into filler and ends the prompt with the question.
"""

import math
import string
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from farspan.config.limits import MAX_LENGTH
from farspan.data.chat.render import renderer_of
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require

NOISE = "The tide comes in. The gulls fly out. The boats lie still. The day goes by. "
COLOURS = ["red", "blue", "green", "black", "white", "grey", "pink", "gold", "brown", "silver"]
THINGS = ["door", "boat", "safe", "gate", "desk", "lamp", "barn", "tower", "chest", "cabin", "wagon", "clock"]
SPAN = 32  # tokens in the span of `copy`, when the prompt is at least four times as long


class Line(NamedTuple):
    tokens: list[int]
    values: dict[str, range]  # where each value that it states or asks for lies


class Question(NamedTuple):
    text: str
    answer: list[str]  # text, value, text, value...
    implied: bool = False  # the answer's first words say what is wanted, so only a chat model is given the question


Puzzle = tuple[list[Line], Question | Line]  # the needles in order, and what the prompt ends with
Frame = tuple[list[int], list[int]]  # the tokens that a chat template puts before and after the user's message


@dataclass(frozen=True)
class Prompt:
    task: str
    depth: float
    tokens: np.ndarray  # they end with the answer
    answers: dict[str, range]  # the values asked for, and their tokens, which are the ones scored
    distance: int | None  # from a token that predicts the answer back to its copy in the farthest needle
    reply: int | None = None  # in a chat, the token at which the assistant's turn starts

    @property
    def answer_tokens(self) -> np.ndarray:
        return np.concatenate([np.asarray(span) for span in self.answers.values()])


def _line(tokenizer: Tokenizer, *pieces: str) -> Line:
    """From text, value, text, value... It is tokenized whole, as a model would have met it in training."""
    tokens = tokenizer.encode("".join(pieces))

    def shared(count: int) -> int:
        start = tokenizer.encode("".join(pieces[:count]))
        differing = (index for index, (a, b) in enumerate(zip(start, tokens, strict=False)) if a != b)
        return next(differing, min(len(start), len(tokens)))

    spans = {pieces[i]: range(shared(i), max(shared(i + 1), shared(i) + 1)) for i in range(1, len(pieces), 2)}
    return Line(tokens, spans)


def _listed(question: str, heading: str, values: list[str]) -> Question:
    """Numbered, so that no scored token is a guess at how the list is laid out."""
    pieces = [piece for number, value in enumerate(values, 1) for piece in (f"\n{number}. ", value)]
    return Question(question, [f"{heading}, in order:{pieces[0]}", *pieces[1:]], implied=True)


def _ending(tokenizer: Tokenizer, question: Question | Line, frame: Frame | None) -> tuple[list[int], Line]:
    """What follows the filler: in a chat, the rest of the user's turn; and then the line that holds the answer."""
    if isinstance(question, Line):
        return [], question
    if frame:
        return tokenizer.encode(f"\n\n{question.text}") + frame[1], _line(tokenizer, *question.answer)
    lead = "\n" if question.implied else f"\n{question.text} "
    return [], _line(tokenizer, lead + question.answer[0], *question.answer[1:])


def _numbers(rng: Generator, count: int, digits: int = 7) -> list[str]:
    low = 10 ** (digits - 1)
    return [str(low + number) for number in rng.choice(9 * low, count, replace=False)]


def passkey(tokenizer: Tokenizer, length: int, rng: Generator) -> Puzzle:
    (key,) = _numbers(rng, 1, digits=5)
    needle = _line(tokenizer, "\nThe pass key is ", key, ". Remember it.\n")
    return [needle], Question("What is the pass key?", ["The pass key is ", key])


def codes(tokenizer: Tokenizer, length: int, rng: Generator, keys: int = 1, values: int = 1, asked: int = 1) -> Puzzle:
    """`keys` things with `values` codes each, and a question about `asked` of the things."""
    names = [f"the {a} {b}" for a, b in zip(rng.permutation(COLOURS), rng.permutation(THINGS)[:keys], strict=False)]
    facts = list(zip(names * values, _numbers(rng, keys * values), strict=True))
    needles = [_line(tokenizer, f"\nThe secret code of {name} is ", code, ".\n") for name, code in facts]
    if values > 1:
        question = f"What are all the secret codes of {names[0]}?"
        return needles, _listed(question, f"The secret codes of {names[0]}", [code for _, code in facts])
    questions, pieces = [], []
    for index in rng.permutation(asked):
        questions.append(f"What is the secret code of {names[index]}?")
        pieces += [f"\nThe secret code of {names[index]} is ", facts[index][1]]
    return needles, Question(" ".join(questions), [pieces[0].lstrip(), *pieces[1:]], implied=asked > 1)


def variable_tracking(tokenizer: Tokenizer, length: int, rng: Generator) -> Puzzle:
    """Two chains of three assignments, and a question about one."""
    letters = rng.permutation(list(string.ascii_uppercase))[:24].reshape(2, 3, 4)
    chains = [[number, *map("".join, names)] for number, names in zip(_numbers(rng, 2, 5), letters, strict=True)]
    needles = [_line(tokenizer, "\nlet ", chain[i + 1], f" = {chain[i]}\n") for chain in chains for i in range(3)]
    number, *names = chains[0]
    return needles, _listed(f"Which variables equal {number}?", f"The variables that equal {number}", names)


def copy(tokenizer: Tokenizer, length: int, rng: Generator) -> Puzzle:
    """A random span, which the prompt ends with again. Its first tokens are the cue, and the rest are scored."""
    ordinary = tokenizer.ordinary
    size = min(SPAN, length // 4)
    # Long enough that the filler holds the cue by chance in under one prompt in 10,000.
    cue = max(size // 4, math.ceil(math.log(1e4 * length, len(ordinary))))
    span = rng.choice(ordinary, max(size, cue + 4)).tolist()
    line = Line(span, {"span": range(cue, len(span))})
    return [line], line


TASKS: dict[str, Callable[[Tokenizer, int, Generator], Puzzle]] = {
    "passkey": passkey,
    "needle": codes,
    "multi_key": partial(codes, keys=4),
    "multi_value": partial(codes, values=3),
    "multi_query": partial(codes, keys=3, asked=3),
    "variable_tracking": variable_tracking,
    "copy": copy,
}
IN_TEXT = TASKS.keys() - {"passkey", "copy"}


def haystack(tokenizer: Tokenizer, length: int, texts: Iterable[str] | None = None) -> np.ndarray:
    """Real text for prompts of up to `length`. The default is the language reference that comes with Python."""
    if texts is None:
        from pydoc_data.topics import topics

        texts = dict.fromkeys(" ".join(topic.split()) for topic in topics.values())
    room, kept = max(8 * length, 2**18), []  # characters
    for text in texts:
        kept.append(text[:room])
        if (room := room - len(text)) <= 0:
            break
    require(kept, "the haystack holds no text; name a file or folder that does")
    return np.array(tokenizer.encode("\n".join(kept)))


def build(
    task: str,
    tokenizer: Tokenizer,
    length: int,
    depth: float,
    rng: Generator,
    text: np.ndarray | None = None,
    control: bool = False,
    frame: Frame | None = None,
) -> Prompt:
    """`length` tokens. The first needle that the answer needs lies at `depth`, from 0 (start) to 1 (end).

    `text` is a `haystack`. A control is the same prompt with filler over the needles that the answer needs.
    With a `frame`, the filler and the question are the user's message, and the answer is the assistant's.
    """
    needles, wanted = TASKS[task](tokenizer, length, rng)
    opening = frame[0] if frame else tokenizer.prefix
    closing, question = _ending(tokenizer, wanted, frame)
    fixed = len(opening) + len(closing) + sum(len(line.tokens) for line in [*needles, question])
    require(
        fixed <= length,
        f"a {task} prompt of {length} tokens cannot hold its needles and question, which take {fixed}; "
        f"use a length of at least {fixed * 5 // 4}",
    )
    needed = np.array([not question.values.keys().isdisjoint(line.values) for line in needles])
    depths = np.empty(len(needles))
    depths[needed] = np.sort([depth, *rng.uniform(depth, 1, needed.sum() - 1)])
    depths[~needed] = np.sort(rng.random((~needed).sum()))

    if task == "copy":
        tokens = rng.choice(tokenizer.ordinary, length)
    else:
        if task not in IN_TEXT:
            text = np.array(tokenizer.encode(" " + NOISE.strip()))
        elif text is None:
            text = haystack(tokenizer, length)
        tokens = np.resize(np.roll(text, -rng.integers(len(text))), length)
    end = length - len(question.tokens)
    tokens[: len(opening)] = opening
    tokens[end - len(closing) :] = closing + question.tokens
    answers = {value: range(end + span.start, end + span.stop) for value, span in question.values.items()}
    laid, distances = len(opening), []
    for index in depths.argsort(kind="stable"):
        needle, start = needles[index], laid + round(depths[index] * (length - fixed))
        laid += len(needle.tokens)
        if not (control and needed[index]):
            tokens[start : start + len(needle.tokens)] = needle.tokens
            distances += [answers[v].start - 1 - start - at.start for v, at in needle.values.items() if v in answers]
    return Prompt(task, depth, tokens, answers, max(distances, default=None), end if frame else None)


@dataclass(frozen=True)
class Suite:
    """A grid of prompts. A sample has the same needles at every length, and does not depend on the rest of the grid."""

    tasks: tuple[str, ...]
    lengths: tuple[int, ...]
    depths: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    samples: int = 4  # for each task, length and depth
    seed: int = 0
    controls: bool = True  # add `samples` prompts with no needle to each task and length
    chat: bool = False  # ask through the model's chat template

    def __post_init__(self) -> None:
        for task in self.tasks:
            require(task in TASKS, f"there is no retrieval task {task!r}; use any of {', '.join(TASKS)}")
        require(not (self.chat and "copy" in self.tasks), "copy asks no question, so it has no --chat; leave it out")
        require(all(2 <= n <= MAX_LENGTH for n in self.lengths), f"lengths must be from 2 to {MAX_LENGTH}")
        require(all(0 <= depth <= 1 for depth in self.depths), "depths must be from 0 (the start) to 1 (the end)")
        for name in ("tasks", "lengths", "depths"):
            values = getattr(self, name)
            require(0 < len(values) == len(set(values)), f"{name} must list each value once; got {list(values)}")

    def __len__(self) -> int:
        return len(self.tasks) * len(self.lengths) * (len(self.depths) + self.controls) * self.samples

    def prompts(self, tokenizer: Tokenizer, text: np.ndarray | None = None) -> Iterator[Prompt]:
        if text is None and IN_TEXT.intersection(self.tasks):
            text = haystack(tokenizer, max(self.lengths))
        frame = renderer_of(tokenizer).frame(enable_thinking=False) if self.chat else None
        rows = [(depth, False) for depth in sorted(self.depths)] + [(0.5, True)] * self.controls
        for task, length, (depth, control), sample in product(
            self.tasks, sorted(self.lengths), rows, range(self.samples)
        ):
            rng = np.random.default_rng([self.seed, zlib.crc32(f"{task} {float(depth)}".encode()), sample])
            yield build(task, tokenizer, length, depth, rng, text, control, frame)

    def check(self, tokenizer: Tokenizer) -> None:
        """Refuse prompts that cannot fit, before any is scored."""
        for _ in replace(self, lengths=(min(self.lengths),)).prompts(tokenizer, np.zeros(1, np.int64)):
            pass
