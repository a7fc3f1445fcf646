"""A long hybrid row in chunks, with its keys in a folder: beside the unchunked step, and on two ranks beside one."""

from benchmarks.step import IN_A_FOLDER, measure, row, token_file


def run(quick: bool, text: str) -> list[dict]:
    length = 8192 if quick else 65536
    once = f"--tokens={token_file(text)}", f"data.length={length}", "--warmup=0", "--steps=1"
    chunked = "train.chunk=4096", IN_A_FOLDER

    def rate(*settings: str, ranks: int = 1, threads: int | None = None) -> float:
        return measure("farspan", "small", *once, *settings, ranks=ranks, threads=threads)["tokens_per_second"]

    name = f"small LLLF, {length:,}, chunks of 4,096, keys in a folder"
    two_ranks, one_rank = rate(*chunked, "parallel.sp=2", ranks=2, threads=1), rate(*chunked, threads=1)
    return [
        row(name, "tokens/s", rate(*chunked), rate(), "unchunked"),
        row(f"{name}, sp 2", "tokens/s", two_ranks, one_rank, "one rank"),
    ]
