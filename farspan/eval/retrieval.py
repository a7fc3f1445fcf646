"""Scoring retrieval prompts, and summing them up by length, depth and distance."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee
from statistics import fmean
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from farspan import console
from farspan.batch import Batch
from farspan.config.model import ModelConfig
from farspan.data.chat.render import renderer_of
from farspan.data.tokenizer import Tokenizer
from farspan.eval.scoring import Scorer
from farspan.eval.tasks import Prompt, Suite
from farspan.generate import generate
from farspan.hf.layers import windows_of
from farspan.model.decoder import Decoder
from farspan.parallel.ranks import gather

EFFECTIVE = 0.85  # the accuracy that a length must reach to count as usable
ZONES = "window", "stack", "beyond"
SLACK = 16  # tokens that a generated answer may spend on other words


class Outcome(NamedTuple):
    task: str
    length: int
    depth: float
    distance: int | None  # None in a control
    accuracy: float
    loss: float


class Reach(NamedTuple):
    """Tokens, the query included, that the widest local layer and the whole stack of local layers can see."""

    window: int
    stack: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Reach | None":
        windows = list(filter(None, windows_of(config)))
        return cls(max(windows), 1 + sum(window - 1 for window in windows)) if windows else None


def row_of(prompt: Prompt) -> Batch:
    """With the answer's tokens as its only targets."""
    predicting = torch.zeros(len(prompt.tokens), dtype=torch.bool)
    predicting[prompt.answer_tokens - 1] = True
    return Batch.pack([prompt.tokens]).scored(predicting)


def teacher_forced(score: Scorer, prompts: Iterable[Prompt]) -> Iterator[Outcome]:
    prompts, ahead = tee(prompts)
    for prompt, (_, scores) in zip(prompts, score(map(row_of, ahead)), strict=True):
        loss, hits = scores[prompt.answer_tokens - 1].double().T
        accuracy = hits.mean() if prompt.task == "copy" else hits.min()
        yield Outcome(
            prompt.task, len(prompt.tokens), prompt.depth, prompt.distance, float(accuracy), float(loss.mean())
        )


def generated(model: Decoder, tokenizer: Tokenizer, prompt: Prompt) -> float:
    """The accuracy of a greedy answer: whether it holds every value, or for `copy` its share of right tokens."""
    question, answer = np.split(prompt.tokens, [prompt.answer_tokens[0]])
    if prompt.task == "copy":
        return float(np.mean(generate(model, [question], len(answer))[0] == answer))
    room, stops = len(answer) + SLACK, tokenizer.stops
    if prompt.reply is not None:  # a chat model is not given the first words, and may choose longer ones
        question, room = prompt.tokens[: prompt.reply], len(prompt.tokens) - prompt.reply + 2 * SLACK
        stops = renderer_of(tokenizer).stops
    text = tokenizer.decode(generate(model, [question], room, stop=stops)[0])
    return float(all(states(text, value) for value in prompt.answers))


def states(text: str, value: str) -> bool:
    """Whether `value` stands in `text` whole, and not as part of a longer number or name.

    >>> states("It is 8619177.", "8619177"), states("86191778", "8619177"), states("1. ABCDE", "ABCD")
    (True, False, False)
    """
    longer = "[0-9]" if value.isdecimal() else "[A-Za-z]"
    return bool(re.search(f"(?<!{longer}){re.escape(value)}(?!{longer})", text))


def evaluate(
    score: Scorer,
    suite: Suite,
    tokenizer: Tokenizer,
    reach: Reach | None,
    text: np.ndarray | None = None,
    generating: bool = False,
) -> dict[str, Any]:
    """The report of `farspan eval retrieval`, on every rank. Generating needs a Scorer over a plain Decoder."""
    with console.progress() as bar:
        scored = teacher_forced(score, suite.prompts(tokenizer, text))
        outcomes = list(bar.track(scored, len(suite), description="retrieval"))
        if generating:
            rank, world = score.layout.rank, score.layout.world
            own = islice(suite.prompts(tokenizer, text), rank, None, world)
            tracked = bar.track(own, len(range(rank, len(suite), world)), description="generating")
            shares = gather([generated(cast(Decoder, score.model), tokenizer, prompt) for prompt in tracked])
            outcomes = [old._replace(accuracy=shares[i % world][i // world]) for i, old in enumerate(outcomes)]
    return summarize(outcomes, reach)


def summarize(outcomes: list[Outcome], reach: Reach | None) -> dict[str, Any]:
    def zone(outcome: Outcome) -> int:
        """Its place in ZONES: how many of the limits its distance has passed."""
        if reach is None or outcome.distance is None:
            return 0
        return sum(outcome.distance >= limit for limit in reach)

    found = [outcome for outcome in outcomes if outcome.distance is not None]
    by_length = _grouped(found, ["task", "length"])
    by_distance = _grouped(sorted(found, key=zone), ["task"], zone=lambda outcome: ZONES[zone(outcome)])
    effective = {}
    for task in dict.fromkeys(outcome.task for outcome in found):
        rows = [row for row in by_length if row["task"] == task]
        failed = min((row["length"] for row in rows if row["accuracy"] < EFFECTIVE), default=math.inf)
        effective[task] = max((row["length"] for row in rows if row["length"] < failed), default=0)
    return {
        "cells": _grouped(found, ["task", "length", "depth"]),
        "by_length": by_length,
        "by_distance": sorted(by_distance, key=lambda row: list(effective).index(row["task"])),
        "controls": _grouped([outcome for outcome in outcomes if outcome.distance is None], ["task", "length"]),
        "effective_length": effective,
        "reach": reach and reach._asdict(),
    }


def _grouped(outcomes: list[Outcome], fields: list[str], **derived: Callable[[Outcome], Any]) -> list[dict[str, Any]]:
    groups: dict[tuple[Any, ...], list[Outcome]] = {}
    for outcome in outcomes:
        key = *(getattr(outcome, name) for name in fields), *(of(outcome) for of in derived.values())
        groups.setdefault(key, []).append(outcome)
    rows = []
    for key, group in groups.items():
        accuracy, loss = fmean(outcome.accuracy for outcome in group), fmean(outcome.loss for outcome in group)
        figures = {"accuracy": accuracy, "interval": wilson(accuracy, len(group)), "answer_loss": loss}
        rows.append(dict(zip([*fields, *derived], key, strict=True)) | figures | {"samples": len(group)})
    return rows


def wilson(accuracy: float, samples: int) -> list[float]:
    """The 95% interval. A prompt counts once even if it is scored per token, since its tokens fail together.

    >>> [round(end, 3) for end in wilson(0.8, 10)], wilson(1, 4)[1]
    ([0.49, 0.943], 1.0)
    """
    weight = 1.96**2 / samples
    centre, half = accuracy + weight / 2, math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return [abs(round((centre + sign * half) / (1 + weight), 6)) for sign in (-1, 1)]
