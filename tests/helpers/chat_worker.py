"""Raw gradients of one pass over a file of conversations. Each folder holds a model, chats.jsonl and adapters."""

import sys
from pathlib import Path

from family_worker import save_gradients
from safetensors.torch import load_file

LENGTH, RANK = 193, 3
ALONE = {"one rank": ["parallel.zero=1"]}
LAUNCHED = {
    "sp": ["parallel.sp=2", "parallel.zero=3"],
    "chunks": ["train.chunk=48", "parallel.zero=2"],  # some chunks, and some ranks, have no target
}
# With no momentum and no clipping, Adam's first moment is the raw gradient.
SETTINGS = [f"data.length={LENGTH}", "data.validation=0", "train.rows=2", "train.beta1=0", "train.clip=0"]


def run(folder, layouts):
    from farspan.config.load import load_config
    from farspan.data.prepare import prepare
    from farspan.data.rows import Rows
    from farspan.model import weights
    from farspan.train.engine import Engine

    places = [f"model.pretrained={folder / 'model'}", f"data.path={folder / 'chats.jsonl'}", f"run.dir={folder}/run"]
    for name, layout in layouts.items():
        config = load_config(None, [*places, *layout, *SETTINGS])
        rows, base = Rows(prepare(config), config), weights.pretrained(config.model)
        assert rows.epoch == 2
        save_gradients(Engine(config, base), rows.train, 2, folder / name)
        if (folder / "adapters").exists():
            config = load_config(None, [*places, *layout, *SETTINGS, f"train.lora.rank={RANK}"])
            engine = Engine(config, load_file(folder / "adapters").__getitem__, base)
            save_gradients(engine, rows.train, 2, folder / f"{name} LoRA")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        if not argument.startswith("--"):
            run(Path(argument), LAUNCHED)
