"""Whole runs in this process, on the real engine."""

import math
import resource
import shutil

import pytest
import torch
from launching import metrics
from tiny_run import assert_same_tensors, final_tensors, losses

import farspan
from farspan import store
from farspan.config.load import load_stages
from farspan.errors import UserError
from farspan.train import loop, step


def test_a_run_learns_and_leaves_its_record(unbroken, job):
    records = metrics(unbroken)
    assert [record["step"] for record in records] == list(range(1, 13))
    assert records[0]["loss"] == pytest.approx(math.log(300), abs=0.1)
    assert records[-1]["loss"] < records[0]["loss"] - 1.5
    assert all(records[-1][key] > 0 for key in ("grad_norm", "lr", "tokens_per_second", "mfu", "peak_memory_bytes"))
    assert [path.name for path in store.checkpoints(unbroken)] == [f"step-{n:08d}" for n in (12, 8, 4)]
    assert load_stages(unbroken / "config.yaml") == load_stages(job, [f"run.dir={unbroken}", "model.vocab_size=300"])
    assert torch.equal(farspan.load(unbroken).embed.weight, final_tensors(unbroken)["embed.weight"])


@pytest.mark.parametrize(
    "settings", ["", "parallel.zero=2", "parallel.zero=3", "train.precision=bf16", "parallel.offload=true"]
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(train, settings):
    train(*settings.split(), stop_after=7)
    resumed, whole = train(*settings.split()), train(*settings.split(), name="whole")
    assert losses(resumed) == losses(whole)
    assert_same_tensors(resumed, whole)


@pytest.mark.parametrize("settings", ["parallel.zero=1", "parallel.zero=3", "parallel.zero=2 parallel.offload=true"])
def test_many_buckets_and_groups_change_nothing_and_resume_exactly(train, unbroken, monkeypatch, settings):
    monkeypatch.setattr("farspan.kernels.sizes.bucket", lambda *_: 4000)
    train(*settings.split(), stop_after=7)
    resumed, whole = train(*settings.split()), train(*settings.split(), name="whole")
    assert_same_tensors(resumed, whole)
    torch.testing.assert_close(final_tensors(whole), final_tensors(unbroken), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fatal", [1, 3])
def test_an_evaluation_cut_short_after_a_save_is_made_on_resume(train, monkeypatch, fatal):
    settings, calls, real = ("eval.every=4", "data.validation=0.3"), iter(range(1, 9)), loop.periodic.evaluate

    def report(*arguments):
        if next(calls) == fatal:
            raise KeyboardInterrupt
        return real(*arguments)

    def scores(run):
        return [(record["step"], record["loss"], record.get("validation_loss")) for record in metrics(run)]

    whole = train(*settings, name="whole")
    monkeypatch.setattr(loop.periodic, "evaluate", report)
    with pytest.raises(KeyboardInterrupt):
        train(*settings)
    assert scores(train(*settings)) == scores(whole)
    assert [step for step, _, score in scores(whole) if score] == [4, 8, 12]


@pytest.mark.parametrize("setting", ["train.micro_rows=3", "train.recompute=true", "train.chunk=10"])
def test_ways_of_saving_memory_do_not_change_the_run(train, unbroken, setting):
    assert dict(losses(train(setting))) == pytest.approx(dict(losses(unbroken)), abs=1e-4)


@pytest.mark.parametrize(
    "setting", ["run.seed=1", "train.clip=0", "train.weight_decay=0", "train.beta2=0.5", "train.schedule=wsd"]
)
def test_a_setting_takes_effect(train, unbroken, setting):
    assert abs(losses(train(setting))[-1][1] - losses(unbroken)[-1][1]) > 1e-4


def test_stages_change_the_model_and_rows_and_resume(train, job, tmp_path):
    staged = tmp_path / "staged.yaml"
    staged.write_text(f"""
base: {job}
stages:
  - {{train: {{steps: 3}}, data: {{length: 32}}, model: {{sink_tokens: 2, window: 6}}}}
  - train: {{steps: 4, lr: 1e-3, schedule: constant}}
    data: {{path: {{{job.parent / "text"}: 3, "synthetic:copy": 1}}}}
    model: {{rope: {{scaling: yarn, factor: 2, original_length: 32}}}}
    parallel: {{zero: 3}}
""")
    for stop_after in (2, 1, 2, None):  # inside a stage, at its end, and inside the next
        resumed = train(config=staged, stop_after=stop_after)
    assert [record["stage"] for record in metrics(resumed)] == [1] * 3 + [2] * 4
    assert metrics(resumed)[-1]["lr"] == 1e-3
    assert_same_tensors(resumed, train(config=staged, name="whole"))
    model = farspan.load(resumed).config
    assert (model.sink_tokens, model.window, model.rope.scaling) == (0, 12, "yarn")


def test_distillation_measures_the_distance_from_the_unconverted_model(train):
    teacher = train("model.init_std=0.3", "train.steps=1", name="teacher")  # large weights, so that context counts
    settings = f"model.pretrained={teacher}", "train.distill=1", "train.steps=1"
    assert abs(losses(train(*settings))[0][1]) < 1e-6
    assert losses(train(*settings, "model.pattern=L", "model.window=1", name="converted"))[0][1] > 1e-2


def test_the_teacher_uses_the_named_kernel(train, unbroken, monkeypatch):
    monkeypatch.setattr("farspan.kernels.cpu.forward", None)
    run = train(f"model.pretrained={unbroken}", "train.distill=1", "train.steps=1", "model.kernel=reference")
    assert metrics(run)[0]["loss"] == pytest.approx(0, abs=1e-5)


def test_a_resume_goes_by_the_rope_that_each_layer_gets(train):
    train("model.rope.theta=500", stop_after=1)
    with pytest.raises(UserError, match=r"model.rope.full.theta: 500.0 -> 10000.0"):
        train("model.rope.local.theta=500")
    assert len(metrics(train("model.rope.local.theta=500", "model.rope.full.theta=500", "train.steps=2"))) == 2


def test_a_new_learning_rate_and_step_count_take_effect(train, capsys):
    train("train.steps=4")
    run = train("train.steps=6", "train.lr=0.002", "train.schedule=constant")
    assert "changed train.lr: 0.01 -> 0.002" in capsys.readouterr().err
    assert [record["lr"] for record in metrics(run)[4:]] == [0.002, 0.002]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.dim=64", "model.dim: 32 -> 64"),
        ("model.window=5", "model.window: 12 -> 5"),
        ("data.vocab_size=290", "data.vocab_size: 300 -> 290"),
        ("data.path={other}", r"corpus.documents: 12 -> 11"),
    ],
)
def test_another_model_tokenizer_or_corpus_is_refused(train, job, tmp_path, change, shown):
    shutil.copytree(job.parent / "text", tmp_path / "other")
    (tmp_path / "other" / "3.txt").unlink()
    run = train(stop_after=1)
    before = (run / "config.yaml").read_text()
    with pytest.raises(UserError, match=shown):
        train(change.format(other=tmp_path / "other"))
    assert (run / "config.yaml").read_text() == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped bit": lambda folder: flip(next(folder.glob("optimizer-*"))),
    "flipped bit in the manifest": lambda folder: flip(folder / "manifest.json"),
    "truncated file": lambda folder: next(folder.glob("model-*")).open("r+b").truncate(999),
    "missing shard": lambda folder: next(folder.glob("model-*")).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(train, unbroken, damage, capsys):
    run = train(stop_after=8)
    DAMAGE[damage](store.folder_of(run, 8))
    train()
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert len(list(run.glob("checkpoints/step-00000008.*.damaged"))) == 1
    assert losses(run) == losses(unbroken)
    assert_same_tensors(run, unbroken)


def test_a_run_never_starts_afresh_over_lost_checkpoints(train):
    run = train(stop_after=2)
    flip(next(run.glob("checkpoints/*/model-*")))
    with pytest.raises(UserError, match="does not match its checksum"):
        farspan.load(run)
    for _ in range(2):
        with pytest.raises(UserError, match=r"no usable checkpoint.*step-00000002"):
            train()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="checkpoints are gone"):
        train()
    assert len(metrics(run)) == 2


def test_a_failed_write_harms_nothing(train, unbroken):
    run = train("train.keep=1", stop_after=4)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"could not save .*step-00000008.*Earlier checkpoints are intact"):
            train("train.keep=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-00000004"]
    assert losses(train("train.keep=1")) == losses(unbroken)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-00000012"]


def test_a_users_own_files_are_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text("# mine\n")
    with pytest.raises(UserError, match="would overwrite"):
        train()
    assert (tmp_path / "run" / "config.yaml").read_text() == "# mine\n"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("parallel", ["zero=1", "zero=2", "zero=3", "offload=true"])
def test_a_non_finite_step_changes_nothing(train, monkeypatch, parallel, precision):
    settings = f"parallel.{parallel}", f"train.precision={precision}", "train.micro_rows=2"
    before = final_tensors(train(*settings, stop_after=1))
    real, factors = step.summed_loss, iter([math.nan])
    monkeypatch.setattr(step, "summed_loss", lambda *args, **named: real(*args, **named) * next(factors, 1))
    run = train(*settings, "train.steps=3", "train.save_every=1", "train.lr=0", "train.beta1=0")
    skipped, following = metrics(run)[1:]
    assert (skipped["loss"], skipped["grad_norm"], following["skipped_steps"]) == (None, None, 1)
    assert following["grad_norm"] > 0
    assert store.read_manifest(store.folder_of(run, 3))["updates"] == 2
    assert all(
        torch.equal(x, before[name]) if "/" not in name else x.isfinite().all()
        for name, x in final_tensors(run).items()
    )


def test_divergence_stops_the_run_with_its_checkpoint_intact(train, unbroken):
    train(stop_after=4)
    with pytest.raises(UserError, match=r"3 steps in a row had a wild loss or a non-finite gradient.*step-00000004"):
        train("train.lr=1e30", "train.max_skipped=3", "train.keep=1")
    assert losses(train()) == losses(unbroken)


def test_running_out_of_memory_names_the_settings(train, monkeypatch):
    with pytest.raises(UserError, match=r"this needs about .*train\.chunk"):
        train("model.dim=8192", "model.layers=64", "data.length=16000000")
    monkeypatch.setattr(step, "summed_loss", lambda *_, **__: torch.empty(2**50))
    with pytest.raises(UserError, match=r"out of memory.*train\.recompute"):
        train()


@pytest.mark.parametrize(
    ("setting", "warning"), [("model.window=64", "no layer is local"), ("model.pattern=L", "only the last 23")]
)
def test_a_window_that_defeats_the_row_is_warned_of(train, capsys, setting, warning):
    train(setting, "train.steps=1")
    assert warning in capsys.readouterr().err


def test_nothing_is_unpickled(train, monkeypatch):
    run = train(stop_after=1)
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    monkeypatch.setattr(torch, "load", None)
    assert len(metrics(train("train.steps=2"))) == 2


def test_a_stale_stop_file_and_bf16_leave_the_run_and_stdout_alone(train, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "STOP").touch()
    assert len(metrics(train("train.steps=3", "train.precision=bf16"))) == 3
    assert capsys.readouterr().out == ""
