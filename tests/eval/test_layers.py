import json

import numpy as np
import pytest
import torch
from commands import BYTES, command
from hf_models import save_random
from tiny import tiny_model
from torch.nn import functional as F

import farspan
from farspan.eval import layers

TEXT = np.array(BYTES.encode("Some plain text, which goes on and on. "))
PROBE = layers.probe(BYTES, TEXT, length=300, window=8, samples=2, seed=0)


@pytest.mark.parametrize("settings", [[], ["model.sink_tokens=2", "model.positions.full=none"]])
@torch.no_grad()
def test_a_trial_costs_what_a_model_built_with_its_pattern_does(settings):
    def predictions(pattern):
        built = tiny_model(f"model.pattern={pattern}", *settings)
        return torch.cat([built.logits(tokens) for tokens in PROBE.row.tokens.view(2, -1)]).log_softmax(-1)

    costs = dict(layers.Trials(tiny_model(*settings), PROBE).each_local("FLFF"))
    original, patterns = predictions("F")[PROBE.text], {0: "LLFF", 2: "FLLF", 3: "FLFL"}
    assert costs.keys() == patterns.keys()
    for index, pattern in patterns.items():
        own = predictions(pattern)
        divergence = (original.exp() * (original - own[PROBE.text])).sum(-1).mean()
        loss = F.nll_loss(own[PROBE.answers], PROBE.row.tokens[PROBE.answers + 1])
        assert costs[index] == pytest.approx((divergence.item(), loss.item()), rel=1e-4)


@pytest.mark.parametrize("needed", [[0], [1, 4], [2, 5]])
def test_the_only_layers_whose_attention_is_used_stay_full(needed):
    built = tiny_model("model.layers=6").requires_grad_(False)
    for index, block in enumerate(built.blocks):
        block.attention.out.weight *= 8 * (index in needed)
    report = layers.choose(built, PROBE, len(needed))
    assert report["full_layers"] == needed
    assert report["rounds"][-1]["text_divergence"] == pytest.approx(0, abs=1e-6)


def test_the_probe_scores_text_beyond_the_window_and_digits():
    assert PROBE.row.positions[PROBE.text].min() >= 8
    assert set(PROBE.row.targets[PROBE.text].tolist()) <= set(TEXT.tolist())
    assert BYTES.decode(PROBE.row.targets[PROBE.answers].tolist()).isdigit()


@pytest.mark.parametrize("budget", [0, 1])
def test_the_printed_settings_load(tmp_path, budget):
    BYTES.save(folder := save_random(tmp_path / "all-full", "llama"))
    arguments = "layers", folder, "--budget", budget, "model.window=16", "model.sink_tokens=2"
    report = json.loads(command(*arguments, "--json").stdout)
    config = farspan.load(folder, *command(*arguments).stdout.splitlines()[-1].split()).config
    assert (config.pattern, config.window, config.sink_tokens) == (report["pattern"], 16, 2)
    assert (len(config.pattern), config.pattern.count("F")) == (config.layers, budget)
    assert report["rounds"][-1]["text_divergence"] > report["rounds"][0]["text_divergence"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 99], "use a smaller one"),
        (["--budget", 1, "model.pattern=LF"], "what this command chooses"),
        (["--budget", 1, "--length", 64, "model.window=64"], "--length of at least 384"),
        (["--budget", 1, "model.positions.full=none"], "cannot change sides"),
        (["--budget", 1, "--data", "missing/"], "no file matches"),
        (["--budget", 1, "data.column=body"], "has no effect here"),
    ],
)
def test_mistakes(model, arguments, message):
    assert message in command("layers", model, *arguments, code=1).stderr
