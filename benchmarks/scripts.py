"""Whole commands, from start to exit, beside the transformers scripts in benchmarks/peer.py."""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.attention import fastest
from benchmarks.step import row
from farspan import store
from farspan.config.pretrained import locate
from farspan.data.read import documents
from farspan.data.tokenizer import Tokenizer

PEER = Path(__file__).with_name("peer.py")
SMOL = "HuggingFaceTB/SmolLM2-135M"
CHARACTERS, TURNS = 100_000, 3


def random_model(folder: Path, recipe: str, precision: str, tokenizer: Tokenizer) -> None:
    import transformers

    from farspan.config.load import load_config
    from farspan.hf.choose import choose
    from farspan.hf.settings import to_config

    model = load_config(recipe, ["model.vocab_size=${data.vocab_size}", "model.context_length=16384"]).model
    config = transformers.AutoConfig.for_model(**to_config(choose(model), model))
    transformers.AutoModelForCausalLM.from_config(config, dtype=precision).save_pretrained(folder)
    tokenizer.save(folder)
    for file in folder.iterdir():  # or the disk would be busy with them later
        store.sync(file)


def race(case: str, ours: str, theirs: str, folder: Path) -> dict:
    """By turns. Each may write `out`, which is removed after the clock stops."""

    def seconds(*words: str | Path) -> float:
        taken = fastest(
            partial(subprocess.run, [sys.executable, *words], capture_output=True, check=True, cwd=folder), 1
        )
        shutil.rmtree(folder / "out", ignore_errors=True)
        return taken

    times = [(seconds("-m", "farspan", *ours.split()), seconds(PEER, *theirs.split())) for _ in range(TURNS)]
    return row(case, "s", *map(min, zip(*times, strict=True)), "a transformers script")


def run(quick: bool, text: str) -> list[dict]:
    texts, cases = list(documents(text)), {}
    tokenizer = Tokenizer.train(texts, 8192)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.txt").write_text("\n".join(texts)[:CHARACTERS], "utf-8")
        random_model(folder / "small", "small", "float32", tokenizer)
        if not quick:
            (folder / "SmolLM2-135M").symlink_to(locate(SMOL))
            random_model(folder / "1B", "1b", "bfloat16", tokenizer)
        for model in ("small", "SmolLM2-135M", "1B"):
            cases[f"export, {model}"] = f"export {model} out", f"export {model} out"
        for model in ("small", "SmolLM2-135M", "1B"):
            cases[f"generate 32 tokens, {model}"] = (
                f"generate {model} --prompt The --max-tokens 32 --ignore-eos",
                f"generate {model} The 32",
            )
        for model, length, count in (("small", 256, 256), ("small", 16384, 16384), ("SmolLM2-135M", 1024, 4096)):
            cases[f"perplexity of {count:,} tokens, {model}"] = (
                f"eval perplexity {model} --data text.txt --length {length} --max-tokens {count - count // length}",
                f"perplexity {model} text.txt {length} {count}",
            )
        settings = "run.dir=out/run data.path=text.txt data.tokenizer=small data.validation=0 wandb.mode=offline"
        for steps, length in ((1, 256), (20, 2048)):
            cases[f"train small, {steps} x {length:,} tokens, and save"] = (
                f"train small {settings} train.steps={steps} data.length={length}",
                f"train small text.txt {length} {steps} out",
            )
        return [race(case, *commands, folder) for case, commands in list(cases.items())[: 1 if quick else None]]
