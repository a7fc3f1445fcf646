"""The training step with each family's block, with LoRA and with offloaded keys, beside transformers' own class.

The model has the shape of the recipe `small`. The peer has SDPA where the class has it, and PEFT for LoRA.
"""

from collections.abc import Iterator

from benchmarks.step import IN_A_FOLDER, measure, token_file

POST_NORMS = "model.norms=post model.qk_norm=true"
CASES = {
    "Gemma 3": "model.family=gemma3_text model.norms=both model.activation=geglu model.qk_norm=true "
    "model.embedding_scale=16",
    "OLMo 3": f"model.family=olmo3 {POST_NORMS} model.qk_norm_over=all",
    "EXAONE 4": f"model.family=exaone4 {POST_NORMS} model.positions.full=none",
    "GraniteSWA": "model.family=granite_swa model.learned_sinks=true --attention=eager",
    "LoRA of rank 16": "train.lora.rank=16",
    "chunks of 2,048, keys in a folder": f"train.chunk=2048 {IN_A_FOLDER}",
}
STEPS = {8192: 1, 1024: 6}  # by the row's length, after one to warm up; the fastest counts


def run(quick: bool, text: str) -> Iterator[dict]:
    for case, settings in CASES.items():
        for length, steps in ({640: 1} if quick else STEPS).items():
            arguments = [f"--tokens={token_file(text)}", f"data.length={length}", f"--steps={steps}", *settings.split()]
            ours, peer = (measure(who, "small", *arguments) for who in ("farspan", "transformers"))
            yield {
                "case": case,
                "tokens": length,
                "tokens/s": ours["tokens_per_second"],
                "transformers": peer["tokens_per_second"],
                "ratio": peer["seconds"] / ours["seconds"],
                "peak MiB": ours["peak_memory_bytes"] / 2**20,
                "transformers' MiB": peer["peak_memory_bytes"] / 2**20,
            }
