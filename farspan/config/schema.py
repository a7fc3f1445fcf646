"""Every setting, with its default, its meaning and the values that it refuses."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from farspan.config.data import DataConfig
from farspan.config.limits import MAX_LENGTH, within
from farspan.config.lora import LoraConfig
from farspan.config.model import ModelConfig
from farspan.errors import require

# The keys of `train` that decide what a step computes. The rest decide only how, and when it is saved.
SHAPING = (
    "steps",
    "rows",
    "lr",
    "schedule",
    "warmup",
    "decay",
    "final_lr",
    "beta1",
    "beta2",
    "weight_decay",
    "clip",
    "precision",
    "distill",
)


@dataclass(frozen=True)
class RunConfig:
    dir: str = "runs/NAME"  # holds the checkpoints, metrics and settings; NAME is that of the config file
    seed: int = 0  # of the initial weights and the order of the rows
    time_limit: float | None = None  # minutes, after which the run saves and stops

    def check(self) -> None:
        require(self.dir.strip(), "run.dir is empty; name a folder")
        within("run", self, ["seed"], 0, 2**32 - 1)
        within("run", self, ["time_limit"], 0)


@dataclass(frozen=True)
class TrainConfig:
    steps: int = 1000  # optimizer steps; with stages, in each stage
    epochs: float | None = None  # passes over the data, in place of steps
    rows: int = 1  # rows per optimizer step over all ranks
    micro_rows: int | None = None  # rows per forward pass; null is as many as suit the device, and at least one
    lr: float = 3e-4  # peak learning rate of AdamW
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"  # after the warm-up; wsd holds, then decays linearly
    warmup: float = 0.05  # below 1, a share of the steps; else a number of steps
    decay: float = 0.2  # wsd: the share of the steps spent decaying
    final_lr: float = 0.1  # where the decay ends, as a share of lr
    beta1: float = 0.9  # decay of the first moment
    beta2: float = 0.95  # decay of the second moment
    weight_decay: float = 0.1  # on matrices, not on norms, biases or sinks
    clip: float = 1.0  # largest gradient norm; 0 for no clipping
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 on a GPU and fp32 on a CPU
    recompute: bool = False  # keep only each layer's input, and run the layer again in the backward pass
    lora: LoraConfig = field(default_factory=LoraConfig)
    compile: bool | None = None  # torch.compile the layers, but for attention, and the loss; null is on for GPUs only
    chunk: int | None = None  # tokens; train each row chunk by chunk, in bounded memory
    distill: float = 0.0  # share of the loss that is the divergence from the unchanged model.pretrained
    save_every: int = 500  # steps between checkpoints; the last step is always saved
    keep: int = 3  # newest checkpoints kept, besides each stage's last and the last sound one
    max_skipped: int = 5  # steps in a row with a non-finite gradient or a wild loss that fail the run
    # A resume that changes settings writes the old ones here, each entry `until` the last step that ran with them.
    earlier: list[dict[str, Any]] = field(default_factory=list)

    def check(self) -> None:
        within("train", self, ["steps", "rows", "micro_rows", "chunk", "save_every", "keep", "max_skipped"], 1)
        within("train", self, ["lr", "warmup", "weight_decay", "clip"], 0)
        within("train", self, ["decay", "final_lr", "distill"], 0, 1)
        within("train", self, ["beta1", "beta2"], 0, 0.999999)
        within("train", self, ["epochs"], 1e-9)
        previous = 0
        for entry in self.earlier:
            until, settings = entry.get("until"), {key: entry[key] for key in entry.keys() - {"until", "weights"}}
            require(
                isinstance(until, int) and until > previous and settings.keys() <= set(SHAPING),
                f"train.earlier holds {entry}; each entry takes a rising `until`, `weights`, and keys such as lr",
            )
            replace(self, earlier=[], **settings).check()
            previous = entry["until"]


@dataclass(frozen=True)
class ParallelConfig:
    sp: int = 1  # ranks that share each row
    zero: int = 1  # ZeRO stage: 1 shards the optimizer, 2 also the gradients, 3 also the weights
    offload: bool = False  # keep the optimizer in host memory
    offload_keys: str | None = None  # with train.chunk: keep earlier keys in `host` memory, or in this folder

    def check(self) -> None:
        within("parallel", self, ["sp"], 1)
        within("parallel", self, ["zero"], 1, 3)


@dataclass(frozen=True)
class EvalConfig:
    every: int = 500  # steps between evaluations, with one more after the last step; 0 for none
    rows: int = 8  # validation rows scored, shared among the sources, with at least one for each
    tasks: list[str] = field(default_factory=list)  # retrieval tasks
    lengths: list[int] = field(default_factory=list)  # of their prompts; empty is data.length
    samples: int = 2  # prompts per task, length and depth

    def check(self) -> None:
        within("eval", self, ["every"], 0)
        within("eval", self, ["rows", "samples"], 1)
        require(self.tasks or not self.lengths, "eval.lengths is for retrieval; set eval.tasks too")
        require(all(2 <= n <= MAX_LENGTH for n in self.lengths), f"eval.lengths must be from 2 to {MAX_LENGTH}")


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"  # auto is online when logged in, else offline
    project: str | None = None  # where the run is listed; null is WANDB_PROJECT, or else farspan
    entity: str | None = None  # team or user; null is your default
    name: str | None = None  # null is the run folder's name


@dataclass(frozen=True)
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def check(self) -> None:
        for section in (self.run, self.model, self.data, self.train, self.train.lora, self.parallel, self.eval):
            section.check()
        sp, train = self.parallel.sp, self.train
        require(sp <= self.data.length, f"parallel.sp={sp} is more than data.length={self.data.length}; lower it")
        require(
            sp <= (train.chunk or sp),
            f"train.chunk={train.chunk} is too short to share among parallel.sp={sp} ranks; raise it",
        )
        for weights in (entry["weights"] for entry in train.earlier if "weights" in entry):
            fits = isinstance(weights, list) and len(weights) == len(self.data.mixture)
            require(
                fits and all(isinstance(weight, int | float) and weight > 0 for weight in weights),
                f"train.earlier has the weights {weights}, which do not fit data.path; set train.earlier=[]",
            )
        require(self.model.pretrained or not train.distill, "train.distill needs model.pretrained as its teacher")
        require(train.chunk or not self.parallel.offload_keys, "parallel.offload_keys needs train.chunk; try 4096")
        require(self.parallel.offload_keys != "", "parallel.offload_keys is empty; use `host`, or name a folder")
