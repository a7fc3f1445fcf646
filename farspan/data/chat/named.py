"""The template that `data.chat_template` names."""

from pathlib import Path

from farspan.config.pretrained import locate, small_files
from farspan.data.chat.render import Renderer
from farspan.data.chat.template import templates_of, with_templates
from farspan.data.companions import Companions
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError, require


def read(name: str) -> dict[str, str]:
    """From a file of Jinja, or from a model: a folder, a run or a hub id."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix != ".json":
        try:
            return {"default": path.read_text("utf-8-sig")}
        except UnicodeError:
            raise UserError(f"data.chat_template={name} is not UTF-8 text; save it as UTF-8") from None
    advice = "name a .jinja file, or the folder or hub id of a chat model"
    require(path.suffix not in (".jinja", ".json") and "{" not in name, f"data.chat_template={name:.80}: {advice}")
    templates = templates_of(Companions.read(small_files(locate(name, weights=False))))
    require(templates, f"data.chat_template={name} has no chat template; {advice}")
    return templates


def adopt(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """With that template, and stopping at its end of turn. Checkpoints and exports then carry both."""
    if name is None:
        return tokenizer
    adopted = with_templates(tokenizer, read(name))
    return Tokenizer(adopted.raw, adopted.eos, adopted.companions.stopping_at(Renderer(adopted).stops))
