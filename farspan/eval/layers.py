"""Which layers of a trained model need far keys.

Layers cover for each other, so scoring each one alone picks badly. Starting from full attention, every round tries each
remaining full layer as a local one, and converts those that cost least.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from farspan import console
from farspan.batch import Batch
from farspan.data.synthetic import quiz
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require
from farspan.kernels.ops import linear
from farspan.model.attend import WholeRow
from farspan.model.decoder import Decoder
from farspan.model.positions import position_tables

FACTS = 5  # in each prompt
TEXT_TOKENS = 128  # scored in each prompt: the output head costs as much as several layers
SHARE = 0.4  # of the layers still to convert, in one round


class Probe(NamedTuple):
    row: Batch
    text: Tensor  # tokens beyond the window that predict ordinary text
    answers: Tensor  # tokens that predict an answer, whose fact lies beyond the window


class Cost(NamedTuple):
    """In nats per token. Either can stay low while the other is ruined, so layers are judged by their sum."""

    text_divergence: float  # from the predictions of full attention
    answer_loss: float


def probe(tokenizer: Tokenizer, text: np.ndarray, length: int, window: int, samples: int, seed: int) -> Probe:
    """`samples` passages of `text` in one row, each with facts that it asks for at its end."""
    rng = np.random.default_rng(seed)
    prompts, texts, answers = [], [], []
    for sample in range(samples):
        filler = np.resize(np.roll(text, -rng.integers(len(text))), length)
        tokens, asked, plain = quiz(tokenizer, filler, window, FACTS, rng)
        far = np.flatnonzero(plain[window + 1 :]) + window
        require(
            asked.any() and len(far),
            f"a prompt of {length} tokens has no room for facts beyond a window of {window}; "
            f"use a --length of at least {2 * window + 256}",
        )
        prompts.append(tokens)
        texts.append(sample * length + rng.permutation(far)[:TEXT_TOKENS])
        answers.append(sample * length + np.flatnonzero(asked) - 1)
    return Probe(Batch.pack(prompts), *(torch.from_numpy(np.concatenate(x)) for x in (texts, answers)))


class Trials:
    """Runs the probe under any pattern, from any layer on."""

    def __init__(self, model: Decoder, probe: Probe) -> None:
        self.model, self.probe, self.row = model, probe, probe.row.to(model.device)
        self.blocks, self.tables = {}, {}
        for kind in "LF":
            with torch.device("meta"):
                twin = Decoder(replace(model.config, pattern=kind))
            twin.load_state_dict(model.state_dict(), assign=True)  # the same tensors, not copies
            self.blocks[kind] = twin.blocks
            self.tables[kind] = position_tables(twin.config, self.row)
        self.embedded = model.embedded(self.row.tokens)
        self.original = self._predict(self.through("F" * model.config.layers, self.embedded), probe.text)

    def through(self, kinds: str, x: Tensor, first: int = 0) -> Tensor:
        for index, kind in enumerate(kinds, first):
            x = self.blocks[kind][index](x, self.tables[kind][index], WholeRow(self.row.bounds))
        return x

    def _predict(self, x: Tensor, where: Tensor) -> Tensor:
        return linear(self.model.last_hidden(x[where]), self.model.output).float().log_softmax(-1)

    def cost(self, x: Tensor) -> Cost:
        """From the last layer's output."""
        _, text, answers = self.probe
        divergence = F.kl_div(self._predict(x, text), self.original, reduction="batchmean", log_target=True)
        return Cost(float(divergence), float(F.nll_loss(self._predict(x, answers), self.row.targets[answers])))

    def each_local(self, pattern: str) -> Iterator[tuple[int, Cost]]:
        """The cost with one more layer local, for each full one. The layers below it are run only once."""
        x = self.embedded
        for index, kind in enumerate(pattern[: pattern.rindex("F") + 1]):
            if kind == "F":
                yield index, self.cost(self.through("L" + pattern[index + 1 :], x, index))
            x = self.through(kind, x, index)


def rounds(layers: int, budget: int) -> list[int]:
    """How many layers stay full after each round. The last choices matter most, so they are made one at a time.

    >>> rounds(30, 10)
    [22, 17, 14, 12, 11, 10]
    """
    left = layers - math.ceil(SHARE * (layers - budget))
    return [left, *rounds(left, budget)] if layers > budget else []


@torch.no_grad()
def choose(model: Decoder, probe: Probe, budget: int) -> dict[str, Any]:
    """The report of `farspan layers`: a pattern with `budget` full layers, and the cost after each round."""
    trials, pattern = Trials(model, probe), "F" * model.config.layers
    counts = [len(pattern), *rounds(len(pattern), budget)]
    steps = []
    with console.progress() as bar:
        task = bar.add_task("trying layers", total=sum(counts[:-1]))
        for count in counts:
            costs = {}
            if count < pattern.count("F"):  # the first round only measures full attention
                for index, cost in trials.each_local(pattern):
                    costs[index] = sum(cost)
                    bar.advance(task)
            dropped = sorted(costs, key=costs.__getitem__)[: len(costs) - count]
            pattern = "".join("L" if index in dropped else kind for index, kind in enumerate(pattern))
            cost = trials.cost(trials.through(pattern, trials.embedded))
            steps.append({"full": count, "pattern": pattern, **cost._asdict()})
            console.say(f"{count} full layers: {pattern}")
    full = [index for index, kind in enumerate(pattern) if kind == "F"]
    return {"pattern": pattern, "full_layers": full, "rounds": steps}
