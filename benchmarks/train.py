"""The whole training step beside transformers with SDPA."""

from benchmarks.step import measure, row, token_file
from farspan import console

SMOL = "model.layers=30 model.dim=576 model.heads=9 model.kv_heads=3 model.mlp_dim=1536 model.vocab_size=49152"
ONCE = "--steps=1"  # after the warm-up, for steps that take many seconds
CASES = {
    "small LLLF, 2,048": "data.length=2048 --steps=5",
    "small LLLF, 16,384": "--steps=2",
    # Without recomputation, transformers runs out of 24 GiB.
    "SmolLM2-135M's shape, LLLF, 8,192, both recomputing": (
        f"{SMOL} data.length=8192 train.recompute=true --warmup=0 {ONCE}"
    ),
    "small, 7/1 heads, 3,000": "model.heads=7 model.kv_heads=1 data.length=3000 --steps=2",
    "small, 2,048 documents in 8,192": f"data.length=8192 --document=4 {ONCE}",
    "small, 128K vocabulary, 2,048": f"model.vocab_size=131072 data.length=2048 {ONCE}",
    "small, bf16, 4,096": "train.precision=bf16 data.length=4096 --steps=2",
    "SmolLM2-135M's shape, 512": f"{SMOL} data.length=512",
    "small, 32": "data.length=32 --steps=100",
    "small, 256": "data.length=256 --steps=20",
}


def run(quick: bool, text: str) -> list[dict]:
    tokens, rows = f"--tokens={token_file(text)}", []
    for name, settings in list(CASES.items())[-1 if quick else 0 :]:
        ours = measure("farspan", "small", tokens, *settings.split())
        peers = {"transformers, hybrid": []}
        if name == "small LLLF, 16,384":  # it needs no dense mask there, so that is its faster way
            peers["transformers, full attention"] = ["model.pattern=F"]
        for peer_name, more in peers.items():
            try:
                peer = measure("transformers", "small", tokens, *more, *settings.split())
            except RuntimeError as error:  # such as too little memory: the other cases still count
                console.warn(str(error))
                rows.append(row(name, "tokens/s", ours["tokens_per_second"], None, f"{peer_name}: failed"))
                continue
            rows.append(row(name, "tokens/s", ours["tokens_per_second"], peer["tokens_per_second"], peer_name))
            rows.append(
                row(name, "MiB", ours["peak_memory_bytes"] / 2**20, peer["peak_memory_bytes"] / 2**20, peer_name)
            )
    rates: dict[int, list[float]] = {} if quick else {4096: [], 16384: [], 65536: []}
    for length in [*rates] * 3:  # by turns, since these rows are compared with one another and the machine drifts
        settings = "model.pattern=L", f"data.length={length}", f"--steps={max(3, 32768 // length)}"
        rates[length].append(measure("farspan", "small", tokens, *settings)["tokens_per_second"])
    rows += [row(f"small L, {length:,}", "tokens/s", max(found)) for length, found in rates.items()]
    return rows
