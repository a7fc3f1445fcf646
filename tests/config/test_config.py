import codecs
import re
import sys
from dataclasses import asdict, replace

import pytest
from launching import ROOT, run
from tiny import tiny_config

from farspan.config import saved
from farspan.config.load import load_config, load_stages
from farspan.config.schema import Config
from farspan.config.tree import flatten
from farspan.errors import UserError

CLEAN = "# café\nmodel:\n  window: 64\n  pattern: LF\ntrain:\n  lr: 0.001\n  steps: 2000\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.rstrip().encode(),
        f"---\n{CLEAN}data:\n\n".encode(),
        CLEAN.replace("0.001", "1e-3").replace("2000", "2e3").encode(),
        CLEAN.replace("2000", "2_000").replace("64", '"64"').encode(),
        CLEAN.replace("2000", "02000").encode(),
        b'{"model": {"window": 64, "pattern": "LF"}, "train": {"lr": 1e-3, "steps": 2000}}',
    ],
)
def test_yaml_as_people_save_it(tmp_path, data):
    (tmp_path / "My [1] 設定.YML").write_bytes(data)
    expected = load_config(None, ["model.window=64", "model.pattern=LF", "train.lr=0.001", "train.steps=2000"])
    assert load_config(tmp_path / "My [1] 設定.YML", ["run.dir=runs/NAME"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\twindow: 3\n", "line 2"),
        ("train: {lr: 1}\ntrain: {lr: 2}\n", "duplicate key"),
        ("model: {pattern: 3:1}", "LLLF"),
        ("model: 3", "model must hold keys"),
        ("- a\n- b\n", "key: value"),
        ("train: {steps: 1, epochs: 2}", "only one of them"),
        ("train: {earlier: [{until: 3, keep: 1}]}", "train.earlier holds"),
        ("train: {earlier: [{until: 3, lr: -1}]}", "train.lr=-1.0 is impossible"),
        ("base: a.yaml", "builds on itself"),
        ("base: tinny", "bundled recipe .*tiny"),
        ("stages: [{}, {model: {dim: 64}}]", "stage 2 cannot change model.dim"),
        ("stages: [{steps: 3}]", "did you mean train.steps"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_stages(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.rope.factr=4", "did you mean model.rope.factor"),
        ("model.rope.full.factr=4", "did you mean model.rope.full.factor"),
        ("model.rope.factor=4", "no effect"),
        ("model.rope.scaling=yarn model.rope.factor=4", "needs model.rope.original_length"),
        ("model.window=0", "at least 1"),
        ("model.window=-1", "at least 1"),
        ("model.window=[4,4]", "give all 4"),
        ("model.kv_heads=3", r"use one of \[1, 2, 4\]"),
        ("model.kernel=fast", "model.kernel.*triton"),
        ("train.lr=.nan", "train.lr=nan is impossible"),
        ("train.steps=1.5", "train.steps"),
        ("train.steps", "write key=value"),
        ("parallel.zero=0", "from 1 to 3"),
        ("parallel.sp=4 train.chunk=2", "too short to share"),
        ("parallel.offload_keys=host", "needs train.chunk"),
        ("train.lora.alpha=8", "no effect without LoRA"),
        ("data.length=99999999", "from 2 to 16777216"),
        ("data.vocab_size=9999999", "to 2097152"),
        ("model.pretrained=./nowhere/at/all", "no folder"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(None, overrides.split())


def test_recipes_build_on_one_another_and_overrides_come_last(tmp_path):
    (tmp_path / "a.yaml").write_text("base: tiny\ndata: {path: {x.txt: 1}}\ntrain: {lr: 0.5}")
    (tmp_path / "b.yaml").write_text("base: a.yaml\nstages:\n- train: {rows: 2}\n- data: {path: {y.txt: 2}}")
    first, second = stages = load_stages(
        tmp_path / "b.yaml", ["train.rows=8", "stages.1.train.steps=7", "train.steps=9", "run.dir=007"]
    )
    assert (first.model.dim, first.train.lr, first.train.rows, first.run.dir) == (128, 0.5, 8, "007")
    assert (first.data.mixture, second.data.mixture) == ({("x.txt",): 1}, {("y.txt",): 2})
    assert (first.train.steps, second.train.steps) == (9, 7)
    saved.write_config(tmp_path, stages)
    assert load_stages(tmp_path / "config.yaml", ["run.dir=007"]) == stages


def test_each_file_has_its_own_run_folder(tmp_path):
    (tmp_path / "trial").mkdir()
    files = {
        "common.yaml": "run: {dir: shared, seed: 3}",
        "a.yaml": "base: common.yaml",
        "b.yaml": "base: tiny",
        "c.yaml": "train: {lr: 1}",
        "trial/config.yaml": "base: ../common.yaml",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    folders = [load_config(tmp_path / name).run.dir for name in files]
    assert folders == ["shared", "runs/a", "runs/b", "runs/c", "runs/trial"]
    assert (load_config(tmp_path / "a.yaml").run.seed, load_config("tiny").run.dir) == (3, "runs/tiny")


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"a\${oc.env:HOME}\\${x", "1e3", "007", "no", "3:1", "é\n'"])
def test_text_in_a_runs_config_stays_text(tmp_path, text):
    config = load_config("tiny", [f"run.dir={tmp_path}"])
    config = replace(config, wandb=replace(config.wandb, name=text), data=replace(config.data, path={text: 1}))
    saved.write_config(tmp_path, [config])
    (tmp_path / "metrics.jsonl").touch()
    assert load_config(tmp_path / "config.yaml") == config


def test_epochs_and_steps_stand_in_for_one_another(tmp_path):
    (tmp_path / "a.yaml").write_text("base: tiny\ntrain: {epochs: 2}")
    assert load_config(tmp_path / "a.yaml").train.epochs == 2
    assert load_config(tmp_path / "a.yaml", ["train.steps=3"]).train.epochs is None


def test_the_manual_lists_every_key_with_its_default():
    rows = re.findall(r"^\| `([a-z]+\.[\w.]+)` \| `(.*?)` \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert [key for key, _ in rows] == list(flatten(asdict(Config())))
    assert load_config(None, [f"{key}={default}" for key, default in rows]) == Config()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "tiny", "train.step=3"], ["plan", "1b", "--memory", "80"]])
def test_help_mistakes_and_plans_import_no_torch(arguments):
    done = run([sys.executable, "-X", "importtime", "-m", "farspan", *arguments], ok="train" not in arguments)
    assert "click" in done.stderr and not re.search(r"\| +torch$|Traceback", done.stderr, re.M)


LAYERED = "{scaling: linear, factor: 2, original_length: 64, local: {scaling: none}, full: {theta: 1e6, factor: 3}}"


@pytest.mark.parametrize("source", ["command line", "file", "stage"])
def test_a_new_scaling_drops_the_old_factor_and_nothing_else(tmp_path, source):
    (tmp_path / "a.yaml").write_text(f"model: {{rope: {LAYERED}}}")
    change = "model: {rope: {scaling: yarn, factor: 4}}"
    (tmp_path / "b.yaml").write_text(
        "base: a.yaml\n" + {"file": change, "stage": f"stages: [{change}]"}.get(source, "")
    )
    overrides = ["model.rope.factor=4", "model.rope.scaling=yarn"] * (source == "command line")
    local, full = load_config(tmp_path / "b.yaml", overrides).model.ropes.values()
    assert (local.scaling, full.scaling, full.factor, full.theta, full.original_length) == ("none", "yarn", 4, 1e6, 64)


@pytest.mark.parametrize(
    ("rope", "override"),
    [
        ("{scaling: yarn, factor: 4, original_length: 32, full: {scaling: linear}}", "scaling=none"),
        ("{full: {scaling: yarn, factor: 4, beta_fast: 16, original_length: 32}}", "full.scaling=linear"),
    ],
)
def test_one_kind_of_layer_keeps_the_factor_that_it_still_reads(tmp_path, rope, override):
    (tmp_path / "a.yaml").write_text(f"model: {{rope: {rope}}}")
    local, full = load_config(tmp_path / "a.yaml", [f"model.rope.{override}"]).model.ropes.values()
    assert (local.scaled, full.scaled) == ({"scaling": "none"}, {"scaling": "linear", "factor": 4})


def test_one_override_switches_off_the_scaling_of_one_kind_of_layer(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: {rope: {full: {theta: 1e6, scaling: yarn, factor: 4, original_length: 8}}}"
    )
    full = load_config(tmp_path / "a.yaml", ["model.rope.full.scaling=none"]).model.ropes["F"]
    assert (full.scaling, full.theta) == ("none", 1e6)
    for empty in ("null", "{}"):
        with pytest.raises(UserError, match="no effect"):
            load_config(tmp_path / "a.yaml", [f"model.rope.full={empty}"])


def test_interpolation_inside_one_kind_of_layer_sees_the_users_values():
    scaling = "model.rope.full={scaling: yarn, factor: '4', original_length: '${data.length}'}"
    full = load_config(None, [scaling, "data.length=2048"]).model.ropes["F"]
    assert (full.original_length, full.factor) == (2048, 4)


@pytest.mark.parametrize("text", ["1e-3", "1.10", "007", "1_0", "no", "a #b"])
def test_text_on_a_command_line_stays_as_typed(text):
    config = load_config(None, [f"{key}={text}" for key in ("wandb.name", "wandb.project", "data.column", "run.dir")])
    assert {config.wandb.name, config.wandb.project, config.data.column, config.run.dir} == {text}


def test_the_window_of_a_full_layer_is_ignored():
    assert tiny_config("model.window=[8,8,8,0]").model.schedule == tiny_config().model.schedule
    with pytest.raises(UserError, match="at least 1"):
        tiny_config("model.window=[8,8,0,8]")
    with pytest.raises(UserError, match="at least 1"):
        tiny_config("model.pattern=F", "model.window=0")


def test_an_empty_run_folder_is_refused_and_an_unset_model_is_none():
    with pytest.raises(UserError, match="is empty; name a folder"):
        load_config(None, ["run.dir="])
    assert load_config(None, ["model.pretrained=${oc.env:FARSPAN_NO_SUCH_VARIABLE,null}"]) == Config()
