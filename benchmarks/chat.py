"""A chat model's generated answers on `multi_value`, in books: run it on the `chat` recipe's run and on its original.

python -m benchmarks.chat MODEL --text PATH [--depths 0 0.25 ...]
"""

import argparse
import json
import time
from itertools import islice

from farspan.data.read import documents
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError
from farspan.eval import retrieval
from farspan.eval.tasks import Suite, haystack
from farspan.model.load import load

TASK, LENGTH, SAMPLES = "multi_value", 768, 10
DEPTHS = [0.0, 0.25, 0.5, 0.75, 1.0]  # each has a book of its own


def measure(name: str, books: list[str], depths: list[float]) -> dict:
    model, tokenizer = load(name), Tokenizer.load(name)
    right = {}
    for depth in depths:
        book = books[DEPTHS.index(depth) % len(books)]
        filler = haystack(tokenizer, LENGTH, [book[len(book) // 2 :]])  # the middle is clear of title pages
        suite = Suite((TASK,), (LENGTH,), (depth,), SAMPLES, controls=False, chat=True)
        right[depth] = sum(int(retrieval.generated(model, tokenizer, x)) for x in suite.prompts(tokenizer, filler))
    prompts = SAMPLES * len(depths)
    accuracy = sum(right.values()) / prompts
    return {
        "right_by_depth": right,
        "prompts": prompts,
        "accuracy": accuracy,
        "interval": retrieval.wilson(accuracy, prompts),
        "cpu_seconds": round(time.process_time()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", required=True, help="books that the model did not train on")
    parser.add_argument("--depths", nargs="+", type=float, choices=DEPTHS, default=DEPTHS)
    arguments = parser.parse_args()
    try:
        books = list(islice(documents(arguments.text), len(DEPTHS)))
        print(json.dumps(measure(arguments.model, books, arguments.depths)))
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
