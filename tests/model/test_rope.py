import math

import pytest
import torch
import transformers
from tiny import random_tokens, tiny_config, tiny_model
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from farspan.batch import Batch
from farspan.config.model import RopeConfig
from farspan.errors import UserError
from farspan.hf.families import LLAMA
from farspan.hf.settings import to_config
from farspan.model.attend import WholeRow
from farspan.model.positions import frequencies, position_tables, rotate

SCALINGS = ["linear", "dynamic", "yarn", "llama3"]


def scaled(scaling, factor=4, section="model.rope"):
    return [f"{section}.scaling={scaling}", f"{section}.factor={factor}", "model.rope.original_length=16"]


def share_of_base(scaling):
    extents = torch.tensor([1])
    return frequencies(RopeConfig(1e5, scaling, 4, 8192), 64, extents) / frequencies(RopeConfig(1e5), 64, extents)


def test_yarn_ramp_is_placed_by_the_original_length():
    assert share_of_base("yarn")[[10, 11, 15, 19, 20]].tolist() == pytest.approx([1, 0.925, 0.625, 0.325, 0.25])
    assert RopeConfig(1e5, "yarn", 4, 8192).amplitude == pytest.approx(1.1386294)


def test_llama3_ramp():
    assert share_of_base("llama3")[19].item() == pytest.approx(0.350268, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        *map(scaled, SCALINGS),
        [*scaled("yarn"), "model.rope.beta_fast=8", "model.rope.beta_slow=2", "model.rope.attention_factor=1.5"],
        [*scaled("llama3"), "model.rope.low_freq_factor=2", "model.rope.high_freq_factor=16"],
    ],
)
def test_rotations_match_transformers(settings):
    config = tiny_config(*settings, "model.pattern=F", "model.head_dim=64", "model.rope.original_length=200").model
    batch = Batch.pack([random_tokens(500)])
    theirs = LlamaRotaryEmbedding(transformers.AutoConfig.for_model(**to_config(LLAMA, config)))
    cos, sin = theirs(torch.zeros(1), batch.positions[None])
    ours = position_tables(config, batch)[0]
    assert_close(ours.cos[:, 0], cos[0], atol=2e-4, rtol=0)
    assert_close(ours.sin[:, 0, 32:], sin[0, :, 32:], atol=2e-4, rtol=0)


def test_scaling_on_full_layers_leaves_a_local_layer_alone():
    def outputs(factor):
        model, seen = tiny_model("model.pattern=LF", *scaled("yarn", factor, "model.rope.full")), []
        for block in model.blocks:
            block.register_forward_hook(lambda block, inputs, output: seen.append(output))
        model.logits(random_tokens(40))
        return seen

    small, large = outputs(2), outputs(8)
    assert small[0].equal(large[0])
    assert (small[1] - large[1]).abs().max() > 0.01


def test_positions_are_not_rounded_in_bf16():
    model, positions = tiny_model().bfloat16(), torch.tensor([256, 257, 8191, 1_000_000])
    batch = Batch(*[torch.zeros_like(positions)] * 2, positions, positions + 1, (0, 4))
    keys = []

    def attend(q, k, v, rule):
        keys.append(k)
        return WholeRow(batch.bounds)(q, k, v, rule)

    model(batch, attend, lambda hidden, head: hidden)
    model(Batch.pack([[0]] * 4), attend, lambda hidden, head: hidden)
    turned, plain = keys[0].double(), keys[4].double()
    angles = torch.tensor([[[p * 1e4 ** (-i / 4) for i in range(4)]] for p in positions.tolist()], dtype=torch.float64)
    expected = torch.complex(*plain.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    assert_close(turned, torch.cat([expected.real, expected.imag], -1), atol=1e-6, rtol=2**-8)
    cos, sin, *_ = position_tables(model.config, batch)[0]
    assert rotate(torch.eye(8)[[1, 1, 1, 1], None], cos, sin)[3, 0, 1] == pytest.approx(math.cos(1e5), abs=1e-6)


def test_dynamic_scaling_remembers_nothing():
    model, tokens = tiny_model(*scaled("dynamic")), random_tokens(256)
    first, longer, again = (model.logits(tokens[:n]) for n in (128, 256, 128))
    assert first.equal(again)
    assert (first - longer[:128]).abs().max() > 0.01


@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_factor_has_an_effect(scaling):
    small, large = (tiny_model(*scaled(scaling, factor)).logits(random_tokens(64)) for factor in (4, 32))
    assert (small - large).abs().max() > 0.01


@pytest.mark.parametrize(
    ("setting", "named"),
    [("model.rope.factr=4", "factor"), ("model.rope.factor=4", "no effect"), ("model.pattern=3:1", "LLLF")],
)
def test_a_setting_that_would_go_unused_is_refused(setting, named):
    with pytest.raises(UserError, match=named):
        tiny_config(setting)
