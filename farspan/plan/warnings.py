"""Settings that work, but are probably not what was meant."""

from collections.abc import Iterator

from farspan.config.model import SECTIONS
from farspan.config.reach import context_length
from farspan.config.schema import Config
from farspan.plan.compute import letters


def warnings(config: Config, dp: int) -> list[str]:
    return [*_of_windows(config), *_of_positions(config), *_of_training(config, dp)]


def _of_windows(config: Config) -> Iterator[str]:
    model, length = config.model, config.data.length
    windows = [layer.window for layer in model.schedule if layer.window]
    if windows and min(windows) >= length:
        yield f"model.window={model.window} is no shorter than data.length={length}, so no layer is local"
    if model.receptive_field and model.receptive_field < length:
        yield (
            f"no layer is full, so a token can draw on only the last {model.receptive_field:,} of a row's {length:,}; "
            "for retrieval, put an F in model.pattern"
        )
    if len(model.pattern) > model.layers:
        yield f"model.pattern={model.pattern} is longer than model.layers, so the layers are {letters(model)}"
    if model.sink_tokens and not windows:
        yield "model.sink_tokens has no effect, as no layer is local"


def _of_positions(config: Config) -> Iterator[str]:
    model, length = config.model, config.data.length
    for kind, name in SECTIONS.items():
        rope = model.ropes.get(kind)
        if getattr(model.rope, name) and not rope:
            yield f"model.rope.{name} has no effect, as no {name} layer uses RoPE"
        if rope and rope.scaling not in ("none", "dynamic") and rope.factor == 1:
            yield f"the {rope.scaling} scaling of {name} layers extends nothing until model.rope.factor is set"
    fixed = [layer for layer in model.schedule if layer.rope and layer.rope.scaling != "dynamic"]
    farthest = max((min(layer.window or length, length) for layer in fixed), default=0)
    if 0 < context_length(model) < farthest:
        yield (
            f"rows of {length:,} tokens outrun RoPE, which is set for {context_length(model):,}; "
            "extend it with model.rope.scaling and factor, or with a larger theta and model.context_length"
        )


def _of_training(config: Config, dp: int) -> Iterator[str]:
    train = config.train
    if train.warmup > train.steps:
        yield f"train.warmup={train.warmup:.0f} outlasts train.steps, so train.lr is never reached"
    if train.schedule != "wsd" and train.decay != Config().train.decay:
        yield "train.decay has no effect without train.schedule=wsd"
    if config.eval.tasks and not config.eval.every:
        yield "eval.tasks has no effect with eval.every=0"
    if train.rows % dp:
        yield f"train.rows={train.rows} leaves ranks idle; use a multiple of {dp}, or raise parallel.sp"
