"""One configuration's whole training step (forward, backward, clipping, AdamW), in a process of its own.

python -m benchmarks.step {farspan,transformers,ulysses} CONFIG [key=value ...] [--tokens FILE] [--steps N]
"""

import argparse
import atexit
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

MARK = "RESULT "
IN_A_FOLDER = f"parallel.offload_keys={tempfile.gettempdir()}"


def row(case: str, unit: str, ours: float, peer: float | None = None, peer_name: str = "") -> dict[str, Any]:
    """One line of a benchmark's table."""
    return {
        "case": case,
        "unit": unit,
        "ours": ours,
        "peer": peer,
        "peer_name": peer_name,
        "ratio": peer and ours / peer,
    }


def launched(ranks: int, module: str, *arguments: str) -> list[str]:
    if ranks == 1:
        return [sys.executable, "-m", module, *arguments]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launcher = str(Path(sys.executable).with_name("deepspeed"))
    return [launcher, "--num_gpus", str(ranks), "--master_port", port, "--module", module, *arguments]


def measure(who: str, config: str, *arguments: str, ranks: int = 1, threads: int | None = None) -> dict[str, Any]:
    """The figures of a fresh process, so that its peak memory is its own."""
    command = launched(ranks, "benchmarks.step", who, config, *arguments)
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=Path(__file__).parents[1])
    found = [line.removeprefix(MARK) for line in done.stdout.splitlines() if line.startswith(MARK)]
    if not found:
        raise RuntimeError(f"{' '.join(command)} failed with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(found[0])


@cache
def token_file(text: str) -> str:
    """The text as one run of tokens under a BPE of 8,192 trained on it, saved for the timed processes to map."""
    import numpy as np

    from farspan.data.read import documents
    from farspan.data.tokenizer import Tokenizer

    texts = list(islice(documents(text), 2000))
    tokenizer = Tokenizer.train(texts, 8192)
    path = Path(tempfile.mkdtemp(prefix="farspan-benchmark-")) / "tokens.npy"
    atexit.register(shutil.rmtree, path.parent)
    np.save(path, np.concatenate([np.array(tokenizer.encode(one), np.int32) for one in texts]))
    return str(path)


def farspan_step(config: Any, documents: list[Any], ulysses: bool) -> Any:

    from farspan.batch import Batch
    from farspan.model import lora, weights
    from farspan.train.engine import Engine
    from farspan.train.step import accumulate, fetch

    if ulysses:
        from benchmarks.ulysses import Ulysses

        mock.patch("farspan.train.step.row_attention", Ulysses).start()
    fresh = weights.fresh(config.model, 0)
    trained = lora.fresh_adapters(config.model, config.train.lora, 0) if config.train.lora.rank else fresh
    engine = Engine(config, trained, fresh)

    def step() -> tuple[float, int]:
        work = fetch(engine, lambda _: Batch.pack(documents), range(config.train.rows))
        loss = accumulate(engine, work)
        engine.step(config.train.lr)
        return loss.item(), work.traffic.bytes_sent

    return step


def transformers_step(config: Any, documents: list[Any], attention: str) -> Any:
    """With no DeepSpeed around it, which could only slow it. On a GPU, fp32 weights under bf16 autocast."""
    import numpy as np
    import torch
    import transformers

    from farspan.device import default_device, dtype_of

    ours, device = config.model, default_device()
    kinds = ["sliding_attention" if layer.window else "full_attention" for layer in ours.schedule]
    shape = {
        "vocab_size": ours.vocab_size,
        "hidden_size": ours.dim,
        "intermediate_size": ours.mlp_dim,
        "num_hidden_layers": ours.layers,
        "num_attention_heads": ours.heads,
        "num_key_value_heads": ours.kv_heads,
        "head_dim": ours.head_dim,
        "tie_word_embeddings": ours.tie_embeddings,
        "max_position_embeddings": config.data.length,
        "use_cache": False,
    }
    hybrid = "sliding_attention" in kinds
    settings = (
        transformers.MinistralConfig(**shape, layer_types=kinds, sliding_window=ours.window)
        if hybrid
        else transformers.LlamaConfig(**shape)  # it builds no mask
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation=attention).train()
    if config.train.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), config.train.lr, fused=True)
    forward = torch.compile(model) if config.train.compile else model
    tokens = torch.from_numpy(np.concatenate(documents)).long()[None].to(device)
    # Positions that restart are how it is told of packed documents.
    packed = {"position_ids": torch.cat([torch.arange(len(x)) for x in documents])[None].to(device)}
    half = dtype_of(config.train.precision, device) == torch.bfloat16

    def step() -> tuple[float, int]:
        for _ in range(config.train.rows):
            with torch.autocast(device.type, torch.bfloat16, enabled=half):
                loss = forward(tokens, labels=tokens, **(packed if len(documents) > 1 else {})).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), 0

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("who", choices=["farspan", "transformers", "ulysses"])
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--tokens", help="a .npy file of token ids; random ones without it")
    parser.add_argument("--document", type=int, help="cut the row into documents of about this length")
    parser.add_argument("--attention", default="sdpa", help="transformers' attn_implementation")
    parser.add_argument("--steps", type=int, default=3, help="the fastest counts")
    parser.add_argument("--warmup", type=int, default=1)
    parser.add_argument("--activations", action="store_true", help="count what the warm-up saves for backward")
    parser.add_argument("--local_rank")
    options = parser.parse_intermixed_args()

    from dataclasses import replace

    import numpy as np
    import torch

    from farspan.config.load import load_config
    from farspan.device import default_device, dtype_of
    from farspan.plan.compute import training_flops
    from farspan.train import machine

    config = load_config(options.config, options.overrides)
    config = replace(config, model=replace(config.model, vocab_size=config.model.vocab_size or config.data.vocab_size))
    length, rng, device = config.data.length, np.random.default_rng(0), default_device()
    tokens = np.resize(np.load(options.tokens), length) if options.tokens else rng.integers(0, 2**21, length)
    cuts = rng.choice(np.arange(1, length), length // options.document, replace=False) if options.document else []
    documents = np.split(tokens % config.model.vocab_size, sorted(cuts))
    if options.who == "transformers":
        step = transformers_step(config, documents, options.attention)
    else:
        step = farspan_step(config, documents, options.who == "ulysses")

    times, saved = [], {}

    def note(tensor: Any) -> Any:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for number in range(options.warmup + options.steps):
        counting = options.activations and not number
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x) if counting else nullcontext():
            start = time.perf_counter()
            loss, sent = step()
            times.append(time.perf_counter() - start)
    seconds, peak = min(times[options.warmup :]), machine.peak_memory(device)
    flops = config.train.rows * training_flops(
        config.model, (0, *sorted(map(int, cuts)), length), config.train.lora.rank > 0
    )
    if os.environ.get("RANK", "0") == "0":
        rate = machine.peak_flops(device, dtype_of(config.train.precision, device))
        result = {
            "seconds": seconds,
            "tokens_per_second": config.train.rows * length / seconds,
            "flops_per_second": flops / seconds,
            "mfu": flops / seconds / rate / int(os.environ.get("WORLD_SIZE", 1)),
            "peak_memory_bytes": peak,
            "activation_bytes": sum(saved.values()),
            "sp_bytes_sent": sent,
            "loss": loss,
        }
        print(MARK + json.dumps(result))


if __name__ == "__main__":
    main()
