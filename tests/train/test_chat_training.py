"""Training on conversations against transformers and PEFT, and the way from a base model to a chat model."""

import json
import re
from pathlib import Path

import chat_worker
import peft
import pytest
import torch
import transformers
from chat_styles import SMOLLM2, STYLES, expected, tokenizer_of, turns, write
from chat_worker import ALONE, LAUNCHED, LENGTH, RANK
from commands import command
from hf_models import save_random, their_model
from launching import ROOT, deepspeed, metrics, run
from safetensors.torch import load_file, save_file

from farspan.config.load import load_config
from farspan.data.tokenizer import Tokenizer
from farspan.hf import families
from farspan.hf.tensors import parts

MODELS = {"smollm2": "llama", "llama3": "llama3", "qwen3": "qwen3", "mistral": "mistral", "gemma3": "gemma3"}
WITH_LORA = ["qwen3", "gemma3"]
# One row is a long question with a short answer. The other has two conversations, and padding.
CHATS = [
    turns("the model is warm and " * 16, "Yes"),
    turns("Is it?", "No, it is not.", "Sure?", " Yes\n", system="ask"),
    turns("and", "42"),
]


def error(ours, theirs):
    return float((ours - theirs).abs().max() / theirs.abs().max())


def reference(folder, lora):
    """transformers' model, or PEFT's with random adapters, and the parameters that each of ours is stacked from."""
    model, config = their_model(folder / "model"), load_config(None, [f"model.pretrained={folder / 'model'}"]).model
    names = parts(families.FAMILIES[config.family], config)
    if not lora:
        return model, {own: [*map(model.get_parameter, each)] for own, each in names.items()}
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", init_lora_weights=False)
    adapted, stacked = peft.get_peft_model(model, settings), {}
    for own, each in names.items():
        if all(part.endswith("_proj.weight") for part in each):
            layers = [model.get_submodule(part.removesuffix(".weight")) for part in each]
            stacked[own.replace("weight", "lora_a")] = [layer.lora_A["default"].weight for layer in layers]
            stacked[own.replace("weight", "lora_b")] = [layer.lora_B["default"].weight for layer in layers]
    return adapted, stacked


def labelled(style, chat):
    ids, targets = map(torch.tensor, expected(style, chat))
    return {"input_ids": ids[None], "labels": ids.where(targets, -100)[None]}


def mean_loss(model, examples):
    count = sum(int((example["labels"] != -100).sum()) for example in examples)
    return sum(model(**example, num_items_in_batch=count).loss for example in examples)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    for style, family in MODELS.items():
        sizes = [len(expected(style, chat)[0]) for chat in CHATS]
        assert max(sizes[0], sizes[1] + sizes[2] + 1) <= LENGTH < sum(sizes), (style, sizes)
        tokenizer_of(style).save(save_random(root / style / "model", family, changes={"num_hidden_layers": 2}))
        write(root / style / "chats.jsonl", [{"messages": chat} for chat in CHATS])
        if style in WITH_LORA:
            _, stacked = reference(root / style, lora=True)
            save_file({name: torch.cat(each).detach() for name, each in stacked.items()}, root / style / "adapters")
        chat_worker.run(root / style, ALONE)
    run(deepspeed(2, ROOT / "tests/helpers/chat_worker.py", *(root / style for style in MODELS)))
    return root


@pytest.mark.parametrize(("style", "lora"), [*((x, False) for x in STYLES), *((x, True) for x in WITH_LORA)])
def test_the_loss_and_every_gradient_equal_those_with_hand_set_labels(folders, style, lora):
    model, stacked = reference(folders / style, lora)
    loss = mean_loss(model, [labelled(style, chat) for chat in CHATS])
    loss.backward()
    assert sum(map(len, stacked.values())) == sum(parameter.requires_grad for parameter in model.parameters())
    wanted = {name: torch.cat([x.grad for x in each]) for name, each in stacked.items()} | {"loss": loss.detach()}
    for layout in ALONE | LAUNCHED:
        ours = load_file(folders / style / (f"{layout} LoRA" if lora else layout))
        assert ours.keys() == wanted.keys()
        errors = {name: error(ours[name], wanted[name]) for name in wanted}
        assert max(errors.values()) < 1e-5, (layout, errors)


def test_a_base_model_takes_a_template_learns_to_answer_and_exports_with_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = tokenizer_of("smollm2").raw
    end_of_text, end_of_turn = map(raw.token_to_id, ["<|endoftext|>", "<|im_end|>"])
    Tokenizer(raw, end_of_text).save(save_random(Path("base"), changes={"eos_token_id": end_of_text}))
    Path("chatml.jinja").write_text(SMOLLM2)
    chats, held = [turns("Is it warm?", "Yes, it is."), turns("Sure?", "No")], turns("and " * 9, "It is not.")
    write(Path("chats.jsonl"), [{"messages": chat} for chat in chats])
    write(Path("held.jsonl"), [{"messages": held}])
    settings = "model: {pretrained: base}\ntrain: {steps: 30, lr: 1.0e-2}\nwandb: {mode: disabled}\n"
    data = "data: {path: chats.jsonl, validation_path: held.jsonl, chat_template: chatml.jinja, length: 128}"
    Path("tuned.yaml").write_text(settings + data)
    assert "set data.chat_template" in command("generate", "base", "--chat", "--prompt", "a", code=1).stderr

    command("train", "tuned.yaml")
    assert command("generate", "runs/tuned", "--chat", "--prompt", "Is it warm?").stdout == "Yes, it is.\n"
    command("export", "runs/tuned", "out")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), their_model("out").requires_grad_(False)
    prompt = tokenizer.apply_chat_template(chats[1][:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert answer.tolist() == [*raw.encode("No").ids, end_of_turn]

    example = labelled("smollm2", held)
    loss = float(mean_loss(model, [example]))
    assert metrics("runs/tuned")[-1]["validation_loss"] == pytest.approx(loss, rel=1e-4)
    (listed,) = (json.loads(path.read_text()) for path in Path("runs/tuned/held-out").iterdir())
    assert listed["labels"] == example["labels"][0].tolist()

    Path("chatml.jinja").write_text(SMOLLM2.replace("small", "large"))
    assert re.search("data.chat_template.*another template", command("train", "tuned.yaml", code=1).stderr)
