"""`farspan train` and `farspan verify`."""

import math
import os
from typing import Any

import click

from farspan import console, launcher
from farspan.cli import shared
from farspan.errors import require


@click.command(cls=shared.Command)
@shared.config_argument
@shared.overrides_argument
@shared.json_option
@shared.rank_option
def train(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Train as CONFIG says, or resume if the run has begun.

    CONFIG is a YAML file or the name of a bundled recipe.
    """
    from farspan.config.load import load_stages

    stages = load_stages(config, overrides)

    from farspan.train import loop

    result = loop.train(stages, [config, *overrides])
    if as_json:
        shared.print_json(result)


@click.command()
@shared.config_argument
@shared.overrides_argument
@click.option(
    "--ranks", type=click.IntRange(1), help="Ranks to start, when not under a launcher. [default: parallel.sp]"
)
@shared.json_option
def verify(config: str, overrides: tuple[str, ...], ranks: int | None, as_json: bool) -> None:
    """Compare CONFIG's parallel layout, at a reduced size, with one plain process."""
    from farspan.config.load import load_stages

    stages = load_stages(config, overrides)
    if "WORLD_SIZE" in os.environ:
        launched = launcher.world_size()
        require(ranks in (None, launched), f"--ranks {ranks} differs from the launcher's {launched}; drop it")
    else:
        ranks = ranks or math.lcm(*(stage.parallel.sp for stage in stages))
        if ranks > 1:
            from farspan.parallel.launch import launch

            options = ["--json"] if as_json else []
            raise SystemExit(launch(ranks, ["verify", *options, "--", config, *overrides]))

    from farspan.verify import verify

    cases = verify(stages)
    passed = all(case["passed"] for case in cases)
    if as_json:
        shared.print_json({"passed": passed, "cases": cases})
    else:
        for case in cases:
            _show(case)
    require(passed, "this layout does NOT match one plain process; do not train with it")
    console.say("the loss and every gradient match one plain process")


def _show(case: dict[str, Any]) -> None:
    """The error of the loss, and the worst of the others."""
    errors = case["errors"]
    others = sorted((name for name in errors if name != "loss"), key=errors.get, reverse=True)
    rows = [(name, f"{errors[name]:.1e}") for name in ["loss", *others[:4]]]
    console.table(["", f"relative error (limit {case['limit']:.0e})"], rows, case["name"])
