"""`farspan generate`."""

from typing import TYPE_CHECKING, Any

import click

from farspan import process
from farspan.cli import shared
from farspan.errors import UserError, require

if TYPE_CHECKING:
    from farspan.data.tokenizer import Tokenizer


class Text:
    """Tokens into text as they come. A token may be part of a character, and its spelling may depend on the last."""

    def __init__(self, tokenizer: "Tokenizer", prompt: list[int]) -> None:
        self.decode, self.start, self.shown, self.tokens = tokenizer.decode, len(prompt), len(prompt), list(prompt)
        self.origin, self.text = max(0, len(prompt) - 8), ""

    def add(self, *tokens: int) -> str:
        """The text that is now complete. With no token, whatever is left."""
        self.tokens += tokens
        text = self.decode(self.tokens[self.origin :])
        if tokens and text.endswith("\ufffd"):
            return ""
        new = text[len(self.decode(self.tokens[self.origin : self.shown])) :]
        self.origin, self.shown, self.text = self.shown, len(self.tokens), self.text + new
        return new


def _read(name: str) -> str:
    try:
        with click.open_file(name, "rb") as file:
            return file.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8 text; save it as UTF-8") from None


@click.command()
@click.argument("model")
@shared.overrides_argument
@click.option("--prompt", "texts", multiple=True, help="Text to continue. Repeat it for a batch.")
@click.option("--prompt-file", "files", multiple=True, metavar="FILE", help="The same from a file, or - for stdin.")
@click.option("--max-tokens", default=128, show_default=True, type=click.IntRange(1), help="New tokens per prompt.")
@click.option("--temperature", default=0.0, type=float, help="0, the default, is greedy.")
@click.option("--top-k", type=click.IntRange(1), help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", default=1.0, type=float, help="Sample from the likeliest tokens that hold this probability.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the sampling.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end-of-text token.")
@shared.json_option
def generate(
    model: str,
    overrides: tuple[str, ...],
    texts: tuple[str, ...],
    files: tuple[str, ...],
    max_tokens: int,
    ignore_eos: bool,
    as_json: bool,
    **sampling: Any,
) -> None:
    """Continue text with MODEL. The first prompt's continuation is printed as it comes."""
    from farspan.cli.models import settings, tokenizer_of

    require(texts or files, "there is nothing to continue; give --prompt TEXT or --prompt-file FILE")
    require(0 <= sampling["temperature"] < float("inf"), "--temperature must be 0 or more")
    require(0 < sampling["top_p"] <= 1, "--top-p must be above 0 and at most 1")
    require(
        sampling["temperature"] or (sampling["top_k"] is None and sampling["top_p"] == 1),
        "--top-k and --top-p have no effect on greedy generation; add --temperature 1",
    )
    try:  # in an ASCII locale, other scripts arrive as escaped bytes
        texts = *(text.encode(errors="surrogateescape").decode() for text in texts), *map(_read, files)
    except UnicodeError:
        raise UserError("a --prompt is not UTF-8 text; set the terminal to UTF-8") from None
    config = settings(model, overrides)
    tokenizer = tokenizer_of(config)
    prompts = [tokenizer.prefix + tokenizer.encode(text) or [tokenizer.eos] for text in texts]

    process.keep_freed_memory()
    from farspan.generate import Sampling, stream
    from farspan.model.load import from_config

    def show(text: str) -> None:
        if not as_json:
            click.echo(text.encode(), nl=False)

    outputs, stop = [Text(tokenizer, prompt) for prompt in prompts], None if ignore_eos else tokenizer.eos
    for step in stream(from_config(config), prompts, max_tokens, Sampling(**sampling, vocabulary=tokenizer.size), stop):
        show({index: outputs[index].add(token) for index, token in step.items()}.get(0, ""))
    rest = [output.add() for output in outputs]
    show("".join([rest[0], *(f"\n---\n{output.text}" for output in outputs[1:]), "\n"]))
    if as_json:
        results = [{"text": out.text, "tokens": out.tokens[out.start :], "prompt_tokens": out.start} for out in outputs]
        shared.print_json(results[0] | ({"outputs": results} if results[1:] else {}))
