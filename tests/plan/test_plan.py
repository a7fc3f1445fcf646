import json
import math

import pytest
from launching import farspan, run
from tiny import random_row, tiny_config

from farspan.config.load import RECIPES, load_config
from farspan.kernels.mask import Mask
from farspan.model.weights import shapes
from farspan.plan import compute, report

CLEAN = "# café\nmodel:\n  window: 64\n  pattern: LF\ntrain:\n  lr: 0.001\n  steps: 2000\n"
from farspan.plan.hardware import gpus


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_every_recipe_plans_and_fits_eight_large_gpus(recipe):
    result = json.loads(run(farspan("plan", recipe, "--devices", 8, "--memory", 80, "--json")).stdout)
    assert result["parameters"] > 0 and all(stage["fits"] for stage in result["stages"])


@pytest.mark.parametrize(
    "extras",
    [
        "",
        "model.qk_norm=true model.qkv_bias=true model.learned_sinks=true model.tie_embeddings=false",
        "model.norms=both model.qk_norm=true model.qk_norm_over=all model.out_bias=true",
    ],
)
def test_the_planned_parameters_are_exact(extras):
    model = tiny_config("model.heads=9", "model.kv_heads=3", *extras.split()).model
    assert compute.parameters(model) == sum(map(math.prod, shapes(model).values()))


def test_flops_count_visible_pairs_only():
    model, bounds = tiny_config().model, random_row([3, 50, 20]).bounds
    pairs = 3 * Mask(bounds, 73, 8).pairs + Mask(bounds, 73, None).pairs
    matrices = sum(math.prod(shape) for shape in shapes(model).values() if len(shape) == 2)
    assert compute.training_flops(model, bounds) == 6 * matrices * 73 + 12 * 4 * 8 * pairs


def test_a_proposal_fits_or_there_is_none():
    settings = ["data.length=1048576", "model.vocab_size=49152"]
    config = load_config("1b", settings)
    result = report.plan(config, 49152, gpus(1), propose=True)
    assert not result["fits"] and result["proposal"]["train.chunk"]
    proposed = load_config("1b", settings + [f"{key}={json.dumps(value)}" for key, value in result["proposal"].items()])
    assert report.plan(proposed, 49152, gpus(1))["peak_memory_bytes"] < 80 * 2**30
    assert report.plan(config, 49152, gpus(1, gib=4), propose=True)["proposal"] is None


def test_the_planned_peak_is_near_a_real_runs(tmp_path):
    settings = (
        "tiny",
        "model.pattern=L",
        "data.length=16384",
        "train.rows=1",
        "train.steps=2",
        "eval.every=0",
        f"run.dir={tmp_path / 'run'}",
        "--json",
    )
    planned, real = (
        json.loads(run(farspan(*x, *settings)).stdout)["peak_memory_bytes"]
        for x in (["plan", "--device=cpu"], ["train"])
    )
    assert planned == pytest.approx(real, rel=0.15)
