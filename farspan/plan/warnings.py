"""Settings that work, but are probably not what was meant."""

from farspan.config.model import SECTIONS
from farspan.config.schema import Config
from farspan.plan.compute import letters


def warnings(config: Config, dp: int) -> list[str]:
    model, length, found = config.model, config.data.length, []
    windows = [layer.window for layer in model.schedule if layer.window]
    if windows and min(windows) >= length:
        found.append(f"model.window={model.window} is no shorter than data.length={length}, so no layer is local")
    if model.receptive_field and model.receptive_field < length:
        found.append(
            f"no layer is full, so a token can draw on only the last {model.receptive_field:,} of a row's {length:,}; "
            "for retrieval, put an F in model.pattern"
        )
    if len(model.pattern) > model.layers:
        found.append(f"model.pattern={model.pattern} is longer than model.layers, so the layers are {letters(model)}")
    for kind, name in SECTIONS.items():
        rope = model.ropes.get(kind)
        if getattr(model.rope, name) and not rope:
            found.append(f"model.rope.{name} has no effect, as no {name} layer uses RoPE")
        if rope and rope.scaling not in ("none", "dynamic") and rope.factor == 1:
            found.append(f"the {rope.scaling} scaling of {name} layers extends nothing until model.rope.factor is set")
    if model.sink_tokens and not windows:
        found.append("model.sink_tokens has no effect, as no layer is local")
    if config.train.warmup > config.train.steps:
        found.append(f"train.warmup={config.train.warmup:.0f} outlasts train.steps, so train.lr is never reached")
    if config.train.schedule != "wsd" and config.train.decay != Config().train.decay:
        found.append("train.decay has no effect without train.schedule=wsd")
    if config.eval.tasks and not config.eval.every:
        found.append("eval.tasks has no effect with eval.every=0")
    if config.train.rows % dp:
        found.append(f"train.rows={config.train.rows} leaves ranks idle; use a multiple of {dp}, or raise parallel.sp")
    return found
