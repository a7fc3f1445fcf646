import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from chat_styles import tokenizer_of, turns, write
from commands import BYTES, command
from hf_models import save_random, tensors, their_logits
from tiny import random_tokens, tiny_model
from torch.nn import functional as F

import farspan
from farspan.convert import defaults, distill, sinks
from farspan.convert.passages import Passage, groups
from farspan.eval.tasks import haystack
from farspan.model import weights

FIRSTS = np.zeros(8, np.int64)


def passages_of(*seeds):
    return [Passage(np.append(0, random_tokens(95, seed).clip(1)), np.arange(96) > 93) for seed in seeds]


def model_with_a_sink(*settings):
    """Every query gives much of its attention to the token 0, as trained models do."""
    model = tiny_model("model.layers=2", "model.pattern=F", "model.rope.theta=1e12", *settings).requires_grad_(False)
    model.embed.weight[:, :2] = torch.tensor([1.0, 0.0])
    model.embed.weight[0] = 50 * torch.eye(32)[1]
    for block in model.blocks:
        q, k, _ = block.attention.qkv.weight.split(block.attention.qkv.widths)
        for matrix in (q, k):
            matrix.mul_(0.2)
        q[3::8, 0], k[3::8, 1] = 1.5, 1.5  # the fourth value of a head barely turns
        block.attention.out.weight[:2] = block.mlp.down.weight[:2] = 0
    return model


def divergence(model, original):
    (passage,) = passages_of(99)
    own, theirs = (each.logits(passage.tokens)[1:].float().log_softmax(-1) for each in (model, original))
    return F.kl_div(own, theirs, reduction="batchmean", log_target=True).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fitted_sinks_repair_a_model_that_parks_its_attention(dtype, monkeypatch):
    monkeypatch.setattr(sinks, "STEPS", 20)
    original = model_with_a_sink().to(dtype)
    before = {name: value.clone() for name, value in original.state_dict().items()}
    hybrid = sinks.fit(original, "LF", passages_of(0, 1), FIRSTS, seed=0)
    sinkless = weights.twin(original, replace(original.config, pattern="LF"))
    assert divergence(hybrid, original) < divergence(sinkless, original) / 20
    assert all(torch.equal(value, before[name]) for name, value in original.state_dict().items())


def test_the_fit_keeps_the_first_tokens_own_output():
    """Trained models mark their first token by what attention gives it, and their full layers rely on the mark."""
    original = tiny_model("model.layers=1", "model.pattern=F").requires_grad_(False)

    def error(trained_on):
        hybrid = sinks.fit(original, "L", passages_of(0), trained_on, seed=0)
        return np.mean([(hybrid.logits([n]) - original.logits([n])).square().mean().item() for n in (5, 6, 7)])

    assert error(np.resize([5, 6, 7], 64)) < error(np.full(64, 100))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distillation_brings_the_hybrid_nearer_by_its_sinks_and_query_biases_alone(dtype, monkeypatch):
    monkeypatch.setattr(sinks, "STEPS", 1)
    monkeypatch.setattr(distill, "SINK_LR", 2.0)  # a dozen steps must show
    original = model_with_a_sink("model.qkv_bias=true").to(dtype)
    hybrid = sinks.fit(original, "LF", passages_of(0), FIRSTS, seed=0)
    hybrid.blocks[0].attention.sinks -= 15  # something to repair
    before, fitted = ({name: x.clone() for name, x in each.state_dict().items()} for each in (original, hybrid))
    nearness = divergence(hybrid, original)
    distill.distill(hybrid, original, [passages_of(seed) * 3 for seed in range(4)])
    assert divergence(hybrid, original) < 0.8 * nearness
    assert all(torch.equal(value, before[name]) for name, value in original.state_dict().items())
    changed = {name: (x != fitted[name]).nonzero() for name, x in hybrid.state_dict().items()}
    last_changed = {name.removeprefix("blocks."): int(places.max()) for name, places in changed.items() if len(places)}
    assert last_changed == {"0.attention.sinks": 3, "0.attention.qkv.bias": 31, "1.attention.qkv.bias": 31}


def test_each_ending_of_a_group_has_the_loss_that_it_has_in_a_whole_pass():
    original = model_with_a_sink()
    hybrid = weights.twin(original, replace(original.config, pattern="LF"))
    endings = [np.append(random_tokens(200), random_tokens(size, seed=size)) for size in (9, 20, 5)]
    group = [Passage(tokens, np.arange(len(tokens)) >= len(tokens) - 3) for tokens in endings]
    for tokens, loss in zip(endings, distill._losses(hybrid, original, group), strict=True):
        own, theirs = (each.logits(tokens).log_softmax(-1) for each in (hybrid, original))
        text = slice(200 - distill.TEXT_TOKENS, -4)
        expected = distill.TEXT_WEIGHT * F.kl_div(own[text], theirs[text], reduction="batchmean", log_target=True)
        torch.testing.assert_close(loss, expected + F.nll_loss(own[-4:-1], torch.from_numpy(tokens[-3:])))


def test_a_group_of_conversations_asks_other_questions_of_one_passage():
    tokenizer = tokenizer_of("smollm2")
    made = groups(tokenizer, haystack(tokenizer, 4000), 4000, 64, count=14, seed=0, chat=True)
    assert [len(group) for group in made] == [12, 2]
    asked = [tokenizer.decode(each.tokens[~each.answers].tolist()) for each in made[0]]
    answers = [tokenizer.decode(each.tokens[each.answers].tolist()).partition("<|")[0] for each in made[0]]
    assert (
        len({text.rpartition("<|im_end|>")[0].rpartition("\n\n")[0] for text in asked}) == 1 and len(set(answers)) == 12
    )
    assert all(asked[0].count(answer) == 1 for answer in answers)


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "STEPS", 3)
    monkeypatch.setattr(defaults, "CHAT_STEPS", 2)
    folder = save_random(tmp_path / "original", "llama3", torch.bfloat16, {"max_position_embeddings": 768})
    BYTES.save(folder)
    return folder


def test_the_result_is_a_stock_class_with_the_originals_matrices(original, tmp_path):
    report = json.loads(command("convert", original, tmp_path / "hybrid", "--distill", 1, "--json").stdout)
    assert report["export"]["class"] == "GraniteSWAForCausalLM"
    assert (report["pattern"].count("F"), report["window"], report["length"]) == (1, 64, 768)
    assert report["converted"]["cache_bytes"] < 0.4 * report["original"]["cache_bytes"]

    before, after = tensors(original), tensors(tmp_path / "hybrid")
    assert all(torch.equal(before[name], after[name]) for name in before)
    for index, kind in enumerate(report["pattern"]):
        assert after[f"model.layers.{index}.self_attn.k_proj.bias"].any() == (kind == "L")
    tokens = random_tokens(200)
    ours = farspan.load(tmp_path / "hybrid").logits(tokens)
    torch.testing.assert_close(ours, their_logits(tmp_path / "hybrid", tokens), atol=1e-4, rtol=1e-4)


def test_a_chat_model_on_conversations_with_a_given_pattern(original, tmp_path):
    tokenizer_of("smollm2").save(original)
    write(tmp_path / "chats.jsonl", [{"messages": turns(f"Question {n} " * 40, "An answer.")} for n in range(20)])
    arguments = "model.pattern=LF", "model.window=32", "--data", tmp_path / "chats.jsonl", "--length", 1000
    shown = command("convert", original, tmp_path / "hybrid", *arguments).stdout
    assert "GraniteSWAForCausalLM: LF, window 32" in shown and "multi_key answers" in shown
    assert tensors(tmp_path / "hybrid")["model.layers.1.self_attn.q_proj.bias"].any()  # it was distilled
    assert (tmp_path / "hybrid" / "tokenizer_config.json").read_text().count("chat_template") == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mistral", [], "has local layers already"),
        ("qwen3", ["--length", 768], "no class that servers run"),
        ("llama", ["--budget", 99], "use a smaller one"),
        ("llama", ["--budget", 1, "model.pattern=LF"], "leave it or --budget out"),
        ("llama", ["model.pattern=F"], "nothing to convert"),
        ("llama", ["model.sink_tokens=4"], "leave it out"),
        ("llama", ["model.window=[8,8,9,9]"], "give one model.window"),
        ("llama", ["--length", 600, "model.window=600"], "--length of at least"),
        ("llama", ["--length", 500_000], "give more with --data"),
        ("llama", ["train.steps=5"], "has no effect here"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, monkeypatch, name, arguments, message):
    monkeypatch.setattr("farspan.convert.run.from_config", None)
    BYTES.save(folder := save_random(tmp_path / "original", name))
    assert message in command("convert", folder, tmp_path / "hybrid", *arguments, code=1).stderr
    assert not (tmp_path / "hybrid").exists()


def test_a_folder_in_use_is_refused(original):
    assert "not an empty folder" in command("convert", original, original, code=1).stderr
