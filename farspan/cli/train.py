"""`farspan train` and `farspan verify`."""

import click

from farspan.cli import shared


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
    from farspan.train.stop import follow_launcher

    follow_launcher()
    stages = load_stages(config, overrides)

    from farspan.train import loop

    result = loop.train(stages)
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
    import math
    import os

    from farspan import console
    from farspan.config.load import load_stages
    from farspan.errors import require

    stages = load_stages(config, overrides)
    launched = int(os.environ.get("WORLD_SIZE", 0))
    require(
        not launched or ranks in (None, launched), f"--ranks {ranks} differs from the launcher's {launched}; drop it"
    )
    ranks = ranks or math.lcm(*(stage.parallel.sp for stage in stages))
    if not launched and ranks > 1:
        raise SystemExit(shared.launch(ranks, ["verify", config, *overrides, *["--json"] * as_json]))

    from farspan.verify import verify

    cases = verify(stages)
    passed = all(case["passed"] for case in cases)
    if as_json:
        shared.print_json({"passed": passed, "cases": cases})
    for case in () if as_json else cases:
        worst = sorted(case["errors"].items(), key=lambda item: -item[1])
        rows = [
            (name, f"{error:.1e}")
            for name, error in [("loss", case["errors"]["loss"]), *(x for x in worst[:4] if x[0] != "loss")]
        ]
        console.table(["", f"relative error (limit {case['limit']:.0e})"], rows, case["name"])
    require(passed, "this layout does NOT match one plain process; do not train with it")
    console.say("the loss and every gradient match one plain process")
