import json
import random
import re

import pytest
import torch
import transformers
from commands import BYTES, command
from hf_models import SMOL, save_random, save_run, tensors, their_logits
from safetensors.torch import save_file
from tiny import random_tokens, tiny_config
from torch.testing import assert_close

import farspan
from farspan import store
from farspan.config.pretrained import locate
from farspan.hf import check, export
from farspan.hf.choose import choose, describe
from farspan.hf.settings import to_config

YARN = "model.rope.scaling=yarn model.rope.factor=4 model.rope.original_length=16"
GEMMA = "model.norms=both model.activation=geglu model.qk_norm=true"
EXAONE = "model.norms=post model.qk_norm=true"
OLMO = f"{EXAONE} model.qk_norm_over=all"
FULL_YARN = YARN.replace("rope.", "rope.full.")


@pytest.mark.parametrize(
    ("settings", "family"),
    [
        ("model.pattern=F model.tie_embeddings=false", "llama"),
        ("model.pattern=F model.heads=3 model.kv_heads=1", "mistral"),
        ("model.pattern=F model.rope.scaling=linear model.rope.factor=2", "llama"),
        ("model.pattern=L", "granite_swa"),
        ("model.pattern=L model.head_dim=16", "ministral"),
        ("model.head_dim=16", "ministral"),
        ("model.window=[8,8,8,5]", "granite_swa"),
        (YARN, "granite_swa"),
        (YARN.replace("yarn", "llama3"), "granite_swa"),
        (YARN.replace("yarn", "dynamic"), "ministral"),
        ("model.qkv_bias=true model.head_dim=16 model.pattern=F model.family=qwen2", "qwen2"),
        ("model.qkv_bias=true model.out_bias=true model.pattern=F", "llama"),
        ("model.qk_norm=true model.pattern=FL", "qwen3"),
        ("model.pattern=F model.positions.pattern=LLLF model.positions.full=none", "smollm3"),
        ("model.positions.full=none model.head_dim=16", "granite_swa"),
        ("model.positions.full=none model.positions.local=none", "granite_swa"),
        (f"model.rope.local.theta=50 {YARN}", "granite_swa"),
        ("model.learned_sinks=true model.positions.full=none model.head_dim=16", "granite_swa"),
        ("model.learned_sinks=true model.pattern=F", "granite_swa"),
        ("model.logit_scale=0.3 model.residual_scale=0.5 model.embedding_scale=3", "granite_swa"),
        (f"{GEMMA} model.embedding_scale={32**0.5} model.attention_scale=0.25 {FULL_YARN}", "gemma3_text"),
        (f"{OLMO} model.pattern=F", "olmo2"),
        (f"{OLMO} model.rope.local.theta=50 {FULL_YARN}", "olmo3"),
        (f"{EXAONE} model.positions.full=none", "exaone4"),
        (f"{EXAONE} model.pattern=F", "exaone4"),
    ],
)
def test_transformers_and_import_agree_with_the_run(tmp_path, settings, family):
    run, out, tokens = save_run(tmp_path / "run", settings), tmp_path / "out", random_tokens(40)
    assert json.loads(command("export", run, out, "--json").stdout)["check"]["error"] < 1e-5
    assert transformers.AutoConfig.from_pretrained(out).model_type == family
    ours, back = farspan.load(run, device="cpu"), farspan.load(out, device="cpu")
    assert_close(their_logits(out, tokens), ours.logits(tokens), atol=1e-4, rtol=0)
    assert back.logits(tokens).equal(ours.logits(tokens))
    assert (back.config.schedule, back.config.shape) == (ours.config.schedule, ours.config.shape)


@pytest.mark.parametrize("settings", ["model.qkv_bias=true", "model.out_bias=true model.qk_norm=true"])
def test_a_class_with_more_biases_gets_zeros(tmp_path, settings):
    run, out, tokens = save_run(tmp_path / "run", settings), tmp_path / "out", random_tokens(40)
    command("export", run, out)
    assert_close(their_logits(out, tokens), farspan.load(run).logits(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("own", ["local.attention_factor=1", "full.attention_factor=1.5"])
def test_an_attention_factor_for_one_type_of_layer_goes_into_its_queries(tmp_path, own):
    run = save_run(tmp_path / "run", f"{YARN} model.rope.{own} model.qkv_bias=true")
    out, tokens = tmp_path / "out", random_tokens(40)
    assert "attention_factor" not in command("export", run, out).stderr + (out / "config.json").read_text()
    assert_close(their_logits(out, tokens), farspan.load(run).logits(tokens), atol=1e-4, rtol=0)


def test_export_keeps_the_pattern_the_tokenizer_and_generation(tmp_path):
    run, out, tokens = save_run(tmp_path / "run"), tmp_path / "a" / "b", random_tokens(32)
    command("export", run, out)
    assert (their_logits(out, tokens) - farspan.load(run, "model.pattern=F").logits(tokens)).abs().max() > 0.1
    ids = transformers.AutoTokenizer.from_pretrained(out)("naïve text", return_tensors="pt")
    assert ids.input_ids[0].tolist() == BYTES.encode("naïve text")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    ours = json.loads(command("generate", run, "--prompt", "naïve text", "--max-tokens", 20, "--json").stdout)
    new = theirs.generate(**ids, max_new_tokens=20, suppress_tokens=list(range(257, 300)))[0, ours["prompt_tokens"] :]
    assert new.tolist() == ours["tokens"]


@pytest.mark.hub
def test_smollm2_as_an_extended_hybrid(tmp_path):
    command("export", SMOL, tmp_path, "model.pattern=LLLF", "model.rope.scaling=yarn", "model.rope.factor=4")
    exported = tensors(tmp_path)
    sinks = [exported.pop(f"model.layers.{index}.self_attn.sinks") for index in range(30)]
    assert torch.cat(sinks).max() < -9000  # the class has them, and they take no attention
    assert_close(exported, tensors(locate(SMOL)), atol=0, rtol=0)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.max_position_embeddings, config.rope_parameters["original_max_position_embeddings"]) == (32768, 8192)


def test_precision_sets_the_type(tmp_path):
    command("export", save_run(tmp_path / "run"), tmp_path / "out", "train.precision=bf16")
    assert {value.dtype for value in tensors(tmp_path / "out").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("model.sink_tokens=2", "sink tokens"),
        ("model.positions.local=alibi model.window=[4,8,8,8]", "several sizes or ALiBi"),
        ("model.positions.full=none model.positions.scale_length=8", "scaled by position"),
        ("model.positions.full=none model.qk_norm=true", "without RoPE"),
        ("model.rope.local.theta=50 model.qk_norm=true", "a theta"),
        (GEMMA, "model.embedding_scale=1.0"),
        (f"{GEMMA} model.attention_scale=0.3 model.logit_scale=2", "model.logit_scale=2"),
        (EXAONE, "RoPE on full layers"),
        (f"{OLMO} model.rope.local.theta=50 model.positions.pattern=LF", "do not follow the windows"),
        (YARN.replace("rope.", "rope.full."), "scaling for each type"),
        (YARN.replace("rope.", "rope.local."), "scaling for each type"),
        (f"{YARN} model.rope.local.scaling=linear model.rope.full.factor=2 model.rope.local.factor=2", "each type"),
        (f"{YARN} model.rope.local.scaling=none", "scaling for each type"),
    ],
)
def test_refusal_names_the_nearest_model_that_exports(tmp_path, settings, reason):
    run, out = save_run(tmp_path / "run", settings), tmp_path / "out"
    message = command("export", run, out, code=1).stderr
    assert reason in message
    assert not out.exists()
    command("export", run, out, *re.search("`(.*)`", message)[1].split())


CHOICES = [
    ["", "", "model.qk_norm=true", GEMMA, EXAONE, OLMO, "model.norms=both"],
    ["", "", "model.qkv_bias=true", "model.out_bias=true", "model.learned_sinks=true"],
    ["", "", f"model.embedding_scale={32**0.5}", "model.attention_scale=0.3", "model.logit_scale=0.7"],
    ["", "model.pattern=F", "model.pattern=L", "model.window=[4,8,8,8]", "model.sink_tokens=2"],
    ["", "", "model.positions.full=none", "model.positions.local=none", "model.positions.local=alibi"],
    ["", "", "model.positions.pattern=FL", "model.rope.local.theta=50", "model.heads=6"],
    [
        "",
        YARN,
        FULL_YARN,
        FULL_YARN.replace("yarn", "dynamic"),
        YARN.replace("yarn", "linear").replace("rope.", "rope.local."),
    ],
]


def test_any_model_exports_or_names_one_that_does(tmp_path):
    rng, classes = random.Random(0), set()
    for number in range(60):
        settings = " ".join(map(rng.choice, CHOICES))
        architecture, sentence = describe(tiny_config(*settings.split()).model)
        if not architecture:
            settings += " " + re.search("`(.*)`", sentence)[1]
            architecture, sentence = describe(tiny_config(*settings.split()).model)
        assert architecture, (settings, sentence)
        if architecture not in classes:  # transformers confirms the first of each class
            classes.add(architecture)
            report = command("export", save_run(tmp_path / f"run{number}", settings), tmp_path / str(number), "--json")
            assert json.loads(report.stdout)["check"]["error"] < 1e-5, settings
    assert len(classes) >= 6


def test_a_block_that_no_class_has_is_refused_with_the_nearest():
    architecture, sentence = describe(tiny_config("model.activation=geglu").model)
    assert architecture is None and "`model.activation=swiglu`" in sentence and "from the start" in sentence


def test_plan_says_how_the_last_stage_exports(tmp_path):
    (tmp_path / "job.yaml").write_text("base: tiny\nstages: [{model: {sink_tokens: 4}}, {data: {length: 64}}]")
    report = json.loads(command("plan", tmp_path / "job.yaml", "--device", "cpu", "--json").stdout)
    assert [plan["export"] for plan in (*report["stages"], report)] == [None, *["GraniteSWAForCausalLM"] * 2]
    assert "`model.sink_tokens=0`" in command("plan", "tiny", "model.sink_tokens=4", "--device", "gpu").stdout


def test_a_class_that_is_named_is_kept_and_the_servers_that_fail_it_are_named(tmp_path):
    source = save_random(tmp_path / "source", "mistral")
    report = json.loads(command("export", source, tmp_path / "granite", "--json").stdout)
    assert (report["class"], report["warnings"]) == ("GraniteSWAForCausalLM", [])
    message = command("export", source, tmp_path / "mistral", "model.family=mistral").stderr
    assert "SGLang would run another model, as it ignores the windows; llama.cpp would" in message
    assert "as granite_swa" in command("export", source, tmp_path / "llama", "model.family=llama", code=1).stderr


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ("model.family=ministral", "GraniteSWAForCausalLM"),
        ("model.family=granite_swa model.pattern=F", "GraniteSWAForCausalLM"),
        ("model.family=qwen2 model.qkv_bias=true", "SGLang would run another model, as it skips the attention biases"),
        ("model.rope.local.theta=50", "but llama.cpp would run another model, as it uses one theta for all layers"),
        ("model.learned_sinks=true model.head_dim=16", "cannot load it, as it takes head_dim to be dim / heads"),
        ("model.qk_norm=true", "vLLM would run another model, as it ignores the windows"),
    ],
)
def test_the_class_that_is_served_best_is_taken_and_what_is_left_is_said(settings, ending):
    assert describe(tiny_config(*settings.split()).model)[1].endswith(ending)


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [("", "no_rope_layers", [1, 1, 1, 0] * 2), (EXAONE, "sliding_window_pattern", "LLLG")],
)
def test_keys_that_only_servers_read_are_written(settings, key, value):
    model = tiny_config("model.layers=8", "model.positions.full=none", *settings.split()).model
    assert to_config(choose(model), model)[key] == value


@pytest.mark.parametrize("override", ["train.precision=bf16", "data.tokenizer=a/b", "model.window=4"])
def test_an_override_is_not_taken_for_the_folder(tmp_path, monkeypatch, override):
    monkeypatch.chdir(tmp_path)
    run = save_run(tmp_path / "run")
    assert "name DIR before" in command("export", run, override, code=1).stderr
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("fault", [{"model_type": "llama"}, {"sliding_window": 100001}, {"rms_norm_eps": 0.1}])
def test_a_failed_check_leaves_nothing_even_with_a_long_window(tmp_path, monkeypatch, fault):
    run, right = save_run(tmp_path / "run", "model.window=100000"), export.to_config
    monkeypatch.setattr(export, "to_config", lambda *arguments: right(*arguments) | fault)
    assert "other logits" in command("export", run, tmp_path / "new" / "out", code=1).stderr
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("length", [32, 8192])
@pytest.mark.parametrize(
    "fault", [lambda c: c.update(max_position_embeddings=4096), lambda c: c["rope_scaling"].clear()]
)
def test_dynamic_scaling_is_checked_wherever_it_starts(tmp_path, monkeypatch, length, fault):
    def faulty(*arguments, right=export.to_config):
        fault(settings := right(*arguments))
        return settings | {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"} | settings["rope_scaling"]}

    run = save_run(tmp_path / "run", f"{YARN.replace('yarn', 'dynamic')} model.rope.original_length={length}")
    command("export", run, tmp_path / "right")
    monkeypatch.setattr(export, "to_config", faulty)
    assert "other logits" in command("export", run, tmp_path / "wrong", code=1).stderr


@pytest.mark.parametrize(("pattern", "most", "layers"), [("LF", 10**9, 2), ("LLLF", 10**9, 4), ("LLLF", 25_000, 3)])
def test_a_large_model_is_checked_through_its_first_layers(tmp_path, monkeypatch, pattern, most, layers):
    monkeypatch.setattr(check, "PARAMETERS", 1)
    monkeypatch.setattr(check, "MOST_PARAMETERS", most)
    run = save_run(tmp_path / "run", f"model.pattern={pattern} model.window=100000")
    assert json.loads(command("export", run, tmp_path / "out", "--json").stdout)["check"]["layers"] == layers
    assert len(farspan.load(tmp_path / "out").blocks) == 4


# The faintest faults that the check sees in a trained model.
@pytest.mark.hub
@pytest.mark.parametrize(
    "fault", [lambda c: c.update(rms_norm_eps=2e-5), lambda c: c["rope_parameters"].update(factor=8.0)]
)
def test_a_faint_fault_in_smollm2_is_refused(tmp_path, monkeypatch, fault):
    def faulty(*arguments, right=export.to_config):
        fault(settings := right(*arguments))
        return settings | {"rope_scaling": settings["rope_parameters"]}

    monkeypatch.setattr(export, "to_config", faulty)
    overrides = "model.pattern=LLLF", "model.rope.scaling=llama3", "model.rope.factor=4"
    assert "other logits" in command("export", SMOL, tmp_path, *overrides, code=1).stderr


@pytest.mark.parametrize("narrow", ["norm", "q_proj", "embed"])
def test_weights_of_mixed_types_stay_as_they_are(tmp_path, narrow):
    source, out = save_random(tmp_path / "source"), tmp_path / "out"
    mixed = {name: value.bfloat16() if narrow in name else value.clone() for name, value in tensors(source).items()}
    save_file(mixed, source / "model.safetensors")
    assert json.loads(command("export", source, out, "--json").stdout)["check"]["error"] < 1e-5
    assert_close(tensors(out), mixed, atol=0, rtol=0)


def test_a_shard_that_cannot_be_written_leaves_nothing(tmp_path, monkeypatch):
    def save(held, path, metadata):
        save_file(held, path.parent / "gone" / "file" if "00002-of" in path.name else path, metadata)

    run = save_run(tmp_path / "run")
    monkeypatch.setattr(export, "SHARD_BYTES", 30000)
    monkeypatch.setattr("farspan.model.save.save_file", save)
    assert "cannot take the weights" in command("export", run, tmp_path / "out", code=1).stderr
    assert list(tmp_path.iterdir()) == [run]


def test_every_file_is_on_the_disk_before_it_is_published(tmp_path, monkeypatch):
    run, out, synced = save_run(tmp_path / "run"), tmp_path / "out", []
    monkeypatch.setattr(export, "SHARD_BYTES", 30000)
    monkeypatch.setattr(store, "sync", lambda file: synced.append((file.name, file.stat().st_size)))
    command("export", run, out)
    assert sorted(synced) == sorted((file.name, file.stat().st_size) for file in out.iterdir())


def test_other_content_is_never_overwritten(tmp_path):
    run = save_run(tmp_path / "run")
    (tmp_path / "notes").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes", run):
        assert "not an empty folder" in command("export", run, taken, code=1).stderr
    assert sorted(tmp_path.iterdir()) == [tmp_path / "notes", run]


def test_a_window_with_no_local_layer_is_refused(tmp_path):
    message = command("export", save_random(tmp_path / "full"), tmp_path / "out", "model.window=8", code=1).stderr
    assert "model.pattern=LLLF" in message
