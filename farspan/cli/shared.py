"""What all commands have in common: their arguments, their JSON, and how they report a mistake."""

import json
import os
import sys
import time
import traceback
from typing import Any, NoReturn

import click

from farspan import console
from farspan.errors import UserError, require

config_argument = click.argument("config")
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
# The deepspeed launcher passes it first; the rank is read from the environment.
rank_option = click.option("--local_rank", hidden=True, expose_value=False)


def print_json(result: dict[str, Any]) -> None:
    if console.FIRST_RANK:
        click.echo(json.dumps(console.finite(result)))


def launch(ranks: int, arguments: list[str]) -> int:
    """Run a farspan command on several ranks of this machine, and give its exit code."""
    import socket
    import subprocess

    import torch

    gpus = torch.cuda.device_count()
    require(
        not 0 < gpus < ranks, f'{ranks} ranks need {ranks} GPUs, not {gpus}; for CPU ranks set CUDA_VISIBLE_DEVICES=""'
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = {"WORLD_SIZE": ranks, "LOCAL_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environments = [{name: str(x) for name, x in (common | {"RANK": n, "LOCAL_RANK": n}).items()} for n in range(ranks)]
    running = [
        subprocess.Popen([sys.executable, "-m", "farspan", *arguments], env=os.environ | x) for x in environments
    ]
    try:
        while not any(codes := [process.poll() for process in running]) and None in codes:
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for process in running:
            process.kill()


class Command(click.Command):
    """Shows a user's mistake, or the system's refusal of a file, as one message."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            mistake = isinstance(error, UserError | OSError)
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                _leave_ranks(f"Error: {error}" if mistake else traceback.format_exc())
            if mistake:
                raise click.ClickException(str(error)) from None
            raise


def _leave_ranks(message: str) -> NoReturn:
    if not console.FIRST_RANK:
        time.sleep(5)  # if rank 0 has the same to say, the launcher ends this rank before it is repeated
    click.echo(message, err=True)
    sys.stdout.flush()
    os._exit(1)  # an orderly shutdown would wait for ranks that are waiting for this one


class Group(Command, click.Group):
    pass
