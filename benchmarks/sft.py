"""One step of SmolLM2-135M-Instruct on a long document with a short answer, beside TRL's SFTTrainer.

It needs `pip install trl`. Each side runs in a process of its own.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.step import row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"all full": [], "LLLF, window 512": ["model.pattern=LLLF", "model.window=512"]}
ANSWER, RANK = 64, 16


def farspan_step(folder: str, tokens: np.ndarray, settings: list[str]) -> tuple[float, float]:
    import torch

    from farspan.batch import Batch
    from farspan.config.load import load_config
    from farspan.model import lora, weights
    from farspan.train.engine import Engine
    from farspan.train.step import accumulate, fetch

    rank = RANK if "lora" in settings else 0
    overrides = f"model.pretrained={folder}", f"data.length={len(tokens)}", f"train.lora.rank={rank}"
    config = load_config(None, [*overrides, "train.recompute=true"])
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
    done = subprocess.run(command, capture_output=True, text=True)
    if "can't allocate memory" in done.stderr:
        return None
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def run(quick: bool, text: str) -> list[dict]:
    from farspan.data.read import documents
    from farspan.data.tokenizer import Tokenizer

    length, rows = 256 if quick else 8192, []
    longest = max(documents(text), key=len)
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch, "tokens.npy")
        np.save(tokens, Tokenizer.load(MODEL).encode(longest[: 20 * length])[:length])
        folders = {name: Path(scratch, str(number)) for number, name in enumerate(MODELS)}
        for name, overrides in MODELS.items():
            export = [sys.executable, "-m", "farspan", "export", MODEL, str(folders[name]), *overrides]
            subprocess.run(export, check=True, capture_output=True)
        for (name, folder), settings in product(folders.items(), [[], ["lora"]]):
            ours = measure("farspan", folder, tokens, *settings)
            # TRL is fastest without its default gradient checkpointing, if that fits.
            peer, peer_name = measure("trl", folder, tokens, *settings), "TRL"
            if peer is None:
                peer, peer_name = measure("trl", folder, tokens, *settings, "checkpointing"), "TRL, checkpointing"
            assert ours and peer and abs(ours["loss"] - peer["loss"]) < 1e-3, "the two must do the same work"
            case = f"{name}, {length:,}, {'LoRA' if settings else 'every weight'}"
            rows.append(row(case, "tokens/s", length / ours["seconds"], length / peer["seconds"], peer_name))
            rows.append(row(case, "MiB", ours["peak"] / 2**20, peer["peak"] / 2**20, peer_name))
    return rows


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
