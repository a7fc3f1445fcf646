"""One step of SmolLM2-135M-Instruct on a long document with a short answer, beside TRL's SFTTrainer.

It needs `pip install trl`. Each side runs in a process of its own.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The hybrid is a Ministral, since GraniteSWA has no SDPA and TRL would be the slower for it.
MODELS = {"LLLF with window 512": ["model.pattern=LLLF", "model.window=512", "model.family=ministral"], "all full": []}
ANSWER, RANK, CHUNK = 64, 16, 512


def farspan_step(folder: str, tokens: np.ndarray, settings: list[str]) -> tuple[float, float]:
    import torch

    from farspan.batch import Batch
    from farspan.config.load import load_config
    from farspan.model import lora, weights
    from farspan.train.engine import Engine
    from farspan.train.step import accumulate, fetch

    rank = RANK if "lora" in settings else 0
    overrides = [f"model.pretrained={folder}", f"data.length={len(tokens)}", f"train.lora.rank={rank}"]
    # Chunks take less memory than recomputation. The all-full model is far below TRL's memory without them.
    hybrid = "L" in load_config(None, overrides).model.pattern
    config = load_config(None, [*overrides, f"train.chunk={CHUNK}" if hybrid else "train.recompute=true"])
    base = weights.pretrained(config.model)
    engine = Engine(config, lora.fresh_adapters(config.model, config.train.lora, 0) if rank else base, base)
    start = time.perf_counter()
    document = Batch.pack([tokens]).scored(torch.arange(len(tokens)) >= len(tokens) - ANSWER - 1)
    loss = accumulate(engine, fetch(engine, lambda _: document, [0])).item()
    engine.step(1e-5)
    return time.perf_counter() - start, loss


def trl_step(folder: str, tokens: np.ndarray, settings: list[str]) -> tuple[float, float]:
    import datasets
    import peft
    import transformers
    import trl

    moments = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        on_step_end = on_step_begin

    labels = [-100] * (len(tokens) - ANSWER) + tokens[-ANSWER:].tolist()
    arguments = trl.SFTConfig(
        str(Path(folder).with_name("trl")),
        max_steps=1,
        per_device_train_batch_size=1,
        max_length=None,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing="checkpointing" in settings,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.SFTTrainer(
        folder,
        arguments,
        train_dataset=datasets.Dataset.from_list([{"input_ids": tokens.tolist(), "labels": labels}]),
        peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear") if "lora" in settings else None,
        callbacks=[Clock()],
    )
    loss = trainer.train().training_loss
    return moments[1] - moments[0], loss


def measure(who: str, folder: Path, tokens: Path, *settings: str) -> dict[str, float] | None:
    """None if it runs out of memory."""
    command = [sys.executable, "-m", "benchmarks.sft", who, str(folder), str(tokens), *settings]
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"}  # farspan asks torch for them, so TRL gets them too
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | huge_pages)
    if "can't allocate memory" in done.stderr:
        return None
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def run(quick: bool, text: str) -> Iterator[dict]:
    from farspan.data.read import documents
    from farspan.data.tokenizer import Tokenizer

    length = 128 if quick else 8192
    longest = max(documents(text), key=len)
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch, "tokens.npy")
        np.save(tokens, Tokenizer.load(MODEL).encode(longest[: 20 * length])[:length])
        folders = {name: Path(scratch, str(number)) for number, name in enumerate(MODELS)}
        for name, overrides in MODELS.items():
            export = [sys.executable, "-m", "farspan", "export", MODEL, str(folders[name]), *overrides]
            subprocess.run(export, check=True, capture_output=True)
        for settings, (name, folder) in product([[], ["lora"]], folders.items()):
            ours = measure("farspan", folder, tokens, *settings)
            # TRL is fastest without its default gradient checkpointing, if that fits.
            plain = measure("trl", folder, tokens, *settings)
            peer = plain or measure("trl", folder, tokens, *settings, "checkpointing")
            assert ours and peer and abs(ours["loss"] - peer["loss"]) < 1e-3, "the two must do the same work"
            yield {
                "case": f"{name}, {f'LoRA of rank {RANK}' if settings else 'every weight'}",
                "seconds": ours["seconds"],
                "TRL": peer["seconds"],
                "speed ratio": peer["seconds"] / ours["seconds"],
                "peak MiB": ours["peak"] / 2**20,
                "TRL's MiB": peer["peak"] / 2**20,
                "TRL's checkpointing": "off" if plain else "on, to fit",
            }


def main(who: str, folder: str, tokens: str, *settings: str) -> None:
    import torch

    from farspan.train.machine import peak_memory

    # A failed allocation can be reported, where the system would kill a process of its own choice.
    limit = int(0.9 * psutil.virtual_memory().available)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    seconds, loss = {"farspan": farspan_step, "trl": trl_step}[who](folder, np.load(tokens), list(settings))
    print(json.dumps({"seconds": seconds, "loss": loss, "peak": peak_memory(torch.device("cpu"))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
