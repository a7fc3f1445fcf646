"""A whole conversion: choose the full layers, fit the sinks, distil, export, and judge the export."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from farspan import console
from farspan.config.schema import Config
from farspan.convert import defaults, layers, sinks
from farspan.convert.distill import distill
from farspan.convert.judge import judge, suite_for
from farspan.convert.passages import Passage, groups, passages
from farspan.data.tokenizer import Tokenizer
from farspan.errors import require
from farspan.eval.quiz import check
from farspan.hf.choose import describe
from farspan.hf.export import check_target, export
from farspan.model import weights
from farspan.model.decoder import Decoder
from farspan.model.load import from_config, load

PASSAGES = 2  # for the choice of layers, and as many for the fit


@dataclass(frozen=True)
class Options:
    budget: int | None  # the layers that stay full; None takes model.pattern as it is
    length: int  # of the passages
    distill: int  # steps
    chat: bool
    seed: int


class Calibration(NamedTuple):
    for_choice: list[Passage]
    for_fit: list[Passage]
    for_distillation: list[list[Passage]]


def convert(config: Config, tokenizer: Tokenizer, text: np.ndarray, folder: Path, options: Options) -> dict[str, Any]:
    """The report of `farspan convert`. `config` has the window. The last passage of `text` is kept for judging."""
    length = options.length
    # Every refusal comes before the long work.
    check_target(folder)
    require(
        len(text) >= (PASSAGES + 1) * length,
        f"the text has {len(text):,} tokens, and {PASSAGES + 1} passages take {(PASSAGES + 1) * length:,}; "
        "give more with --data, or lower --length",
    )
    require(
        describe(sinks.with_sinks(config.model))[0],
        f"no class that servers run has learned sinks beside the other settings of {config.model.pretrained}; "
        "choose its full layers with `farspan layers`, and train it with that model.pattern",
    )
    suite = suite_for(length, options.chat, options.seed)
    check(suite, tokenizer)
    text, held_out = np.split(text, [len(text) - length])
    calibration = _calibration(tokenizer, text, cast(int, config.model.window), options)

    full = replace(config, model=replace(config.model, pattern="F"))
    hybrid, rounds = _hybrid(from_config(full), config.model.pattern, tokenizer, calibration, options)
    report: dict[str, Any] = {"pattern": hybrid.config.pattern, "window": config.model.window, "length": length}
    report |= {"chat": options.chat, "rounds": rounds, "export": _export(config, hybrid, folder, tokenizer)}
    del hybrid  # so that two models are never on the device at once

    console.say(f"wrote {folder}; comparing it with the original")
    report["original"] = judge(from_config(full), tokenizer, held_out, suite)
    report["converted"] = judge(load(folder, f"train.precision={config.train.precision}"), tokenizer, held_out, suite)
    return report


def _calibration(tokenizer: Tokenizer, text: np.ndarray, window: int, options: Options) -> Calibration:
    """The fit reads each passage once. The other two steps cost more, and take shorter ones."""
    draw = partial(passages, tokenizer, text, window=window, chat=options.chat)
    shorter = min(options.length, max(options.length // 2, 3 * window + 256))
    return Calibration(
        draw(shorter, count=PASSAGES, seed=options.seed),
        draw(options.length, count=PASSAGES, seed=options.seed + 1),
        groups(tokenizer, text, shorter, window, options.distill, options.seed + 2, options.chat),
    )


def _hybrid(
    original: Decoder, pattern: str, tokenizer: Tokenizer, calibration: Calibration, options: Options
) -> tuple[Decoder, list[dict[str, Any]]]:
    """With the rounds of the choice of layers, if there was one."""
    shape, rounds = original.config, []
    if options.budget is not None:
        console.say(f"choosing {options.budget} of {shape.layers} layers to stay full, at window {shape.window}")
        with_tokens = weights.twin(original, replace(shape, sink_tokens=defaults.SINK_TOKENS))
        chosen = layers.choose(with_tokens, calibration.for_choice, options.budget)
        pattern, rounds = chosen["pattern"], chosen["rounds"]
    console.say(f"fitting the sinks on {PASSAGES} passages of {options.length:,} tokens")
    firsts = sinks.first_tokens(tokenizer, calibration.for_fit, options.seed)
    hybrid = sinks.fit(original, pattern, calibration.for_fit, firsts, options.seed)
    if options.distill:
        console.say(f"distilling for {options.distill:,} steps")
        distill(hybrid, original, calibration.for_distillation)
    return hybrid, rounds


def _export(config: Config, hybrid: Decoder, folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """In the type that the original is stored in, whatever the fit ran in."""
    dtype = weights.stored_pieces(config.model)("embed.weight")[0].dtype

    def source(name: str) -> list[torch.Tensor]:
        return [hybrid.get_parameter(name).to("cpu", dtype)]

    return export(Config(model=hybrid.config), folder, tokenizer, source)
