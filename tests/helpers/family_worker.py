"""Run by the launcher on Hugging Face folders: it leaves each model's raw gradients, in each layout, beside it."""

import sys
from pathlib import Path

from safetensors.torch import save_file
from tiny import random_tokens

LAYOUTS = {"sp": "parallel.sp=2", "chunks": "train.chunk=12"}
# Two rows of 41 tokens, whose documents lie across the cuts between ranks and between chunks.
DOCUMENTS = [[random_tokens(41)], [random_tokens(13, 1), random_tokens(26, 2)]]
# With no momentum and no clipping, Adam's first moment is the raw gradient.
SETTINGS = ["data.length=41", "train.rows=2", "train.beta1=0", "train.clip=0", "parallel.zero=3"]

if __name__ == "__main__":
    from farspan.batch import Batch
    from farspan.config.load import load_config
    from farspan.model import weights
    from farspan.train.engine import Engine
    from farspan.train.step import accumulate, fetch

    for folder in (Path(argument) for argument in sys.argv[1:] if not argument.startswith("--")):
        for name, layout in LAYOUTS.items():
            config = load_config(None, [f"model.pretrained={folder}", layout, *SETTINGS])
            engine = Engine(config, weights.pretrained(config.model))
            accumulate(engine, fetch(engine, lambda number: Batch.pack(DOCUMENTS[number], 41), range(2)))
            engine.step(0.0)
            gradients = {key: gradient.cpu().clone() for key, gradient in engine.whole("exp_avg")}
            if engine.layout.rank == 0:
                save_file(gradients, folder.parent / f"{folder.name} {name}")
            engine.close()
