"""`farspan generate`."""

from typing import TYPE_CHECKING, Any

import click

from farspan import console
from farspan.cli import shared
from farspan.errors import UserError, require

if TYPE_CHECKING:
    from farspan.data.tokenizer import Tokenizer


def _typed(text: str) -> str:
    try:  # in an ASCII locale, other scripts arrive as escaped bytes
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise UserError("a --prompt is not UTF-8 text; set the terminal to UTF-8") from None


def _prompts(texts: tuple[str, ...], files: tuple[str, ...]) -> list[str]:
    require(texts or files, "there is nothing to continue; give --prompt TEXT or --prompt-file FILE")
    prompts = list(map(_typed, texts))
    for name in files:
        try:
            with click.open_file(name, "rb") as file:
                prompts.append(file.read().decode("utf-8-sig").replace("\r\n", "\n"))
        except UnicodeError:
            raise UserError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    return prompts


def _chat(
    tokenizer: "Tokenizer", texts: list[str], system: str | None, no_think: bool
) -> tuple[list[list[int]], list[int]]:
    """Each text as the user's message, and the tokens that end an answer."""
    from farspan.data.chat.render import Renderer
    from farspan.data.prompts import chat_prompt

    renderer, options = Renderer(tokenizer), {"enable_thinking": False} if no_think else {}
    obeyed = "enable_thinking" in renderer.template.sources["default"]
    require(obeyed or not no_think, "--no-think has no effect, as this chat template has no such switch; leave it out")
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompts = [chat_prompt(renderer, [*opening, {"role": "user", "content": text}], options) for text in texts]
    return prompts, renderer.stops


@click.command()
@click.argument("model")
@shared.overrides_argument
@click.option("--prompt", "texts", multiple=True, help="Text to continue. Repeat it for a batch.")
@click.option("--prompt-file", "files", multiple=True, metavar="FILE", help="The same from a file, or - for stdin.")
@click.option("--chat", is_flag=True, help="Give each prompt as the user's message, through the model's chat template.")
@click.option("--system", help="With --chat, a system message.")
@click.option("--no-think", is_flag=True, help="With --chat, ask a reasoning model such as Qwen3 to answer at once.")
@click.option("--max-tokens", default=128, show_default=True, type=click.IntRange(1), help="New tokens per prompt.")
@click.option("--temperature", type=float, help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(0), help="Sample from this many of the likeliest tokens; 0 for all.")
@click.option("--top-p", type=float, help="Sample from the likeliest tokens that hold this probability.")
@click.option("--min-p", type=float, help="Leave out tokens with less than this share of the top probability.")
@click.option("--repetition-penalty", type=float, help="Above 1, tokens that the text already holds are less likely.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="Of the sampling.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's stop tokens.")
@shared.json_option
def generate(
    model: str,
    overrides: tuple[str, ...],
    texts: tuple[str, ...],
    files: tuple[str, ...],
    chat: bool,
    system: str | None,
    no_think: bool,
    max_tokens: int,
    ignore_eos: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue text with MODEL. The first prompt's continuation is printed as it comes.

    Sampling follows the model's generation_config.json, and is greedy without one.
    """
    from farspan.cli.models import settings
    from farspan.data.prompts import Text, plain_prompt
    from farspan.data.vocabulary import tokenizer_of

    prompt_texts = _prompts(texts, files)
    require(chat or (system is None and not no_think), "--system and --no-think are for conversations; add --chat")
    config = settings(model, overrides)
    tokenizer = tokenizer_of(config)
    if chat:
        prompts, stops = _chat(tokenizer, prompt_texts, system and _typed(system), no_think)
    else:
        prompts = [plain_prompt(tokenizer, text) for text in prompt_texts]
        stops = tokenizer.stops

    from farspan.generate import Sampling, stream
    from farspan.model.load import from_config

    sampling = Sampling.of(tokenizer, **options)

    def show(text: str) -> None:
        if not as_json:
            console.write(text)

    outputs = [Text(tokenizer, prompt) for prompt in prompts]
    for step in stream(from_config(config), prompts, max_tokens, sampling, None if ignore_eos else stops):
        for index, token in step.items():
            new = outputs[index].add(token)
            if index == 0:
                show(new)
    show(outputs[0].flush())
    for output in outputs[1:]:
        output.flush()
        show(f"\n---\n{output.text}")
    show("\n")
    if as_json:
        results = [{"text": out.text, "tokens": out.tokens, "prompt_tokens": out.prompt_tokens} for out in outputs]
        shared.print_json(results[0] | ({"outputs": results} if len(results) > 1 else {}))
