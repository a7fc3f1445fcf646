"""What recomputation costs where attention is most of the step."""

from benchmarks.step import measure, row, token_file


def run(quick: bool, text: str) -> list[dict]:
    length = 1024 if quick else 12000
    settings = f"--tokens={token_file(text)}", "model.pattern=F", f"data.length={length}", "--steps=1"
    runs: dict[bool, list[dict]] = {True: [], False: []}
    for recompute in [True, False] * 2:  # by turns, since the machine drifts
        runs[recompute].append(measure("farspan", "small", *settings, f"train.recompute={recompute}"))

    def least(key: str, unit: float = 1) -> list[float]:
        return [min(result[key] for result in runs[recompute]) / unit for recompute in (True, False)]

    name = f"small F, {length:,}, recomputed"
    return [
        row(name, "s a step", *least("seconds"), "not recomputed"),
        row(name, "MiB", *least("peak_memory_bytes", 2**20), "not recomputed"),
    ]
