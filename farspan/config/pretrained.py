"""Where a MODEL is, and the settings that it brings."""

import re
from functools import cache, partialmethod
from pathlib import Path
from typing import Any

from farspan import store
from farspan.errors import UserError, require

# All that is read of a Hugging Face folder, besides the weights.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "token_ids.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]


def locate(model: str, weights: bool = True) -> Path:
    """The local folder of a run's newest checkpoint, a checkpoint, a Hugging Face folder or a hub id."""
    path = Path(model).expanduser()
    if not path.is_dir():
        return _download(model, weights)
    folder, *older = store.checkpoints(path) or [path]
    if not is_checkpoint(folder):
        run = (path / "config.yaml").exists() and not (path / "config.json").exists()
        require(not run, f"the run {model} has no checkpoint yet")
        return folder
    try:
        manifest = store.read_manifest(folder)
        skipped = ("optimizer-",) if weights else ("optimizer-", "model-")
        store.check_files(folder, manifest, [name for name in manifest["files"] if not name.startswith(skipped)])
    except store.Damaged as error:
        raise UserError(f"{error}; name the one before it, {older[0]}" if older else str(error)) from None
    return folder


def is_checkpoint(folder: Path) -> bool:
    """Ours, as opposed to a Hugging Face folder."""
    ours = (folder / store.MANIFEST).exists() or folder.parent.name == "checkpoints"
    return ours and not (folder / "config.json").exists()


def small_files(folder: Path) -> dict[str, Path]:
    """A model's files but for its tensors, by name. Of a checkpoint, only what its manifest vouches for."""
    if not is_checkpoint(folder):
        found = (path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern)))
        return {path.relative_to(folder).as_posix(): path for path in found}
    manifest = store.read_manifest(folder)
    names = [name for name in SMALL_FILES if name in manifest["files"]]
    store.check_files(folder, manifest, names)
    return {name: folder / name for name in names}


@cache  # settings, tokenizer and weights each ask, and each answer is a round trip to the hub
def _download(model: str, weights: bool) -> Path:
    require(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII), f"there is no folder {model}")
    parent = Path(model).parent
    require(parent == Path() or not parent.is_dir(), f"there is no folder {model} in {parent.resolve()}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Late(tqdm):  # no bar for files that are already here
        __init__ = partialmethod(tqdm.__init__, delay=2)

    patterns = SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, tqdm_class=Late))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{model} is no folder, and the hub did not give it ({reason}); check the name, or run `hf auth login`"
        ) from None


def settings_of(model: str) -> dict[str, Any]:
    """The keys of ModelConfig that describe a MODEL."""
    folder = locate(model, weights=False)
    if is_checkpoint(folder):
        # The kernel belongs to the machine that trained it.
        return {**store.read_manifest(folder)["config"]["model"], "pretrained": model, "kernel": "auto"}
    require((folder / "config.json").exists(), f"{model} is neither a run folder nor a Hugging Face folder")

    from farspan.config.huggingface import read_settings

    return read_settings(folder)
