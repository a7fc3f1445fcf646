"""A run of the `convert` recipe beside its original and beside conversions with no training.

python -m benchmarks.convert RUN --text PATH [--only NAME ...]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from farspan import console
from farspan.config.load import load_config
from farspan.data.read import documents
from farspan.data.tokenizer import Tokenizer
from farspan.errors import UserError
from farspan.eval import perplexity, retrieval
from farspan.eval.scoring import Scorer
from farspan.eval.tasks import Suite, haystack
from farspan.model.load import load

LENGTH = 2048
PASSAGES = 2  # from the middle of each document, which is clear of title pages
# The nearest needle lies 400 tokens before its question, beyond the recipe's window.
NEEDLES = Suite(("needle",), (LENGTH,), depths=(0.0, 0.2, 0.4, 0.6, 0.8), samples=8, controls=False)


def variants(run: Path) -> dict[str, list[str]]:
    model = load_config(run / "config.yaml").model
    original, sinks = str(model.pretrained), f"model.sink_tokens={model.sink_tokens}"
    naive, chosen = ([original, f"model.pattern={x}", f"model.window={model.window}"] for x in ("LLLF", model.pattern))
    return {
        "original": [original],
        "naive": naive,
        "naive+sinks": [*naive, sinks],
        "chosen": chosen,
        "chosen+sinks": [*chosen, sinks],
        "trained": [str(run)],
    }


def measure(words: list[str], texts: list[str]) -> dict[str, Any]:
    model, tokenizer = load(*words, "train.precision=bf16"), Tokenizer.load(words[0])
    score = Scorer(model, model.device)
    middles = [text[len(text) // 2 :][: 8 * PASSAGES * LENGTH] for text in texts]
    passages = (x for text in middles for x in list(perplexity.passages([text], tokenizer, LENGTH))[:PASSAGES])
    losses = perplexity.evaluate(score, passages)
    prompts = NEEDLES.prompts(tokenizer, haystack(tokenizer, LENGTH, middles))
    outcomes = list(retrieval.teacher_forced(score, prompts))
    return {
        "full_layers": sum(layer.window is None for layer in model.config.schedule),
        "loss": losses["loss"],
        "tokens": losses["tokens"],
        "needles": sum(int(outcome.accuracy) for outcome in outcomes),
        "prompts": len(outcomes),
        "answer_loss": float(np.mean([outcome.loss for outcome in outcomes])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--text", required=True, help="long documents that the run did not train on")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the variants, such as original and trained")
    arguments = parser.parse_args()
    results = {}
    try:
        texts, known = list(documents(arguments.text)), variants(arguments.run)
        if not known.keys() >= set(arguments.only or ()):
            parser.error(f"--only takes any of {', '.join(known)}")
        for name in arguments.only or known:
            results[name] = measure(known[name], texts)
            console.say(f"{name}: {results[name]}")
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
