"""What a user of transformers would write in place of each command. It imports nothing of farspan's."""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def export(folder: str, out: str) -> None:
    AutoModelForCausalLM.from_pretrained(folder, dtype="auto").save_pretrained(out)
    AutoTokenizer.from_pretrained(folder).save_pretrained(out)


def generate(folder: str, prompt: str, count: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    print(tokenizer.decode(model.generate(ids, min_new_tokens=int(count), max_new_tokens=int(count))[0]))


@torch.inference_mode()
def perplexity(folder: str, text: str, length: str, count: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text("utf-8"), return_tensors="pt").input_ids
    print([model(row, labels=row, use_cache=False).loss for row in ids[:, : int(count)].split(int(length), 1)])


def train(folder: str, text: str, length: str, steps: str, out: str) -> None:
    """A bare loop and one save, with no DeepSpeed or wandb."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32).train()
    ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text("utf-8"), return_tensors="pt").input_ids
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), ids[0].unfold(0, int(length), int(length))
    for step in range(int(steps)):
        row = rows[None, step % len(rows)]
        model(row, labels=row, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    torch.save(optimizer.state_dict(), Path(out, "optimizer.pt"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
