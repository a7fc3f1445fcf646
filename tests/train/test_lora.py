"""LoRA through a whole job: train, resume, load, and export both ways."""

import json
import shutil

import peft
import pytest
import torch
from commands import BYTES, command
from hf_models import save_random, their_logits, their_model
from launching import metrics
from tiny import random_tokens
from tiny_run import assert_same_tensors, final_tensors
from torch.testing import assert_close

import farspan
from farspan.errors import UserError

TOKENS = random_tokens(40) % 256


@pytest.fixture
def lora(train, job, tmp_path):
    """Trains adapters on a small Hugging Face model in `base`."""
    BYTES.save(save_random(tmp_path / "base", "llama"))
    config = tmp_path / "lora.yaml"
    config.write_text(f"""
model: {{pretrained: {tmp_path / "base"}}}
data: {{path: {job.parent / "text"}, length: 64, cache: {tmp_path / "prepared"}}}
train: {{steps: 4, rows: 2, lr: 1e-2, lora: {{rank: 2, alpha: 6}}}}
eval: {{every: 0}}
wandb: {{mode: disabled}}
""")
    return lambda *overrides, **options: train(*overrides, **{"config": config} | options)


@pytest.mark.parametrize("settings", ["parallel.zero=1", "parallel.zero=3 train.precision=bf16 train.chunk=16"])
def test_a_checkpoint_holds_only_adapters_and_resumes_bit_for_bit(lora, settings):
    lora(*settings.split(), stop_after=2)
    resumed = lora(*settings.split())
    assert_same_tensors(resumed, lora(*settings.split(), name="whole"))
    assert all(".lora_" in name for name in final_tensors(resumed))


def test_it_starts_as_the_base_and_both_exports_give_its_logits(lora, tmp_path):
    run = lora()
    assert metrics(run)[0]["loss"] == pytest.approx(
        metrics(lora("train.lora={rank: 5}", name="b"))[0]["loss"], abs=1e-5
    )
    ours = farspan.load(run).logits(TOKENS)
    assert (ours - their_logits(tmp_path / "base", TOKENS)).abs().max() > 0.1

    command("export", run, tmp_path / "merged")
    command("export", run, tmp_path / "adapter", "--adapter")
    adapted = peft.PeftModel.from_pretrained(their_model(tmp_path / "base"), tmp_path / "adapter")
    assert_close(their_logits(tmp_path / "merged", TOKENS), ours, atol=1e-4, rtol=0)
    assert_close(adapted(torch.as_tensor(TOKENS)[None]).logits[0].detach(), ours, atol=1e-4, rtol=0)
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path / "base")


def test_the_base_is_known_by_its_content(lora, tmp_path):
    run = lora()
    expected = farspan.load(run).logits(TOKENS)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    BYTES.save(save_random(tmp_path / "base", "llama", torch.bfloat16))
    with pytest.raises(UserError, match=r"is gone or has changed.*model\.pretrained=PLACE"):
        farspan.load(run)
    with pytest.raises(UserError, match="no longer holds"):
        lora("train.steps=5")
    command("train", run / "config.yaml", f"model.pretrained={tmp_path / 'moved'}")
    assert farspan.load(run).logits(TOKENS).equal(expected)


def test_an_adapter_that_would_compute_another_model_is_refused(lora, tmp_path):
    run = lora("model.pattern=LF", "model.window=8", "train.steps=1")
    assert "other windows" in command("export", run, tmp_path / "out", "--adapter", code=1).stderr
    assert "has no adapter" in command("export", tmp_path / "base", tmp_path / "out", "--adapter", code=1).stderr
    assert not (tmp_path / "out").exists()


def test_weights_that_lora_would_leave_untrained_are_refused(lora, train):
    with pytest.raises(UserError, match=r"train\.lora needs model\.pretrained"):
        train("train.lora.rank=2")
    with pytest.raises(UserError, match=r"model\.learned_sinks.*frozen"):
        lora("model.learned_sinks=true")
