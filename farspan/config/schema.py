"""Every setting, with its default, its meaning and the values that it refuses."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from farspan.errors import UserError, require

MAX_LENGTH = 2**24  # tokens in a row
MAX_VOCABULARY = 2**21
MAX_LAYERS = 1024
MAX_SINK_TOKENS = 256

KernelName = Literal["auto", "flash", "triton", "cpu", "reference"]
Scheme = Literal["rope", "none", "alibi"]
SECTIONS = {"L": "local", "F": "full"}  # where each kind of layer has its own settings
# The keys that each scaling reads. transformers spells them alike.
ROPE_KEYS = {
    "none": [],
    "linear": ["factor"],
    "dynamic": ["factor"],
    "yarn": ["factor", "beta_fast", "beta_slow", "attention_factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
}
SCALING_KEYS = {key for keys in ROPE_KEYS.values() for key in keys}


def _within(section: str, settings: object, names: str, low: float, high: float = math.inf) -> None:
    for name in names.split():
        value = getattr(settings, name)
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        fits = value is None or (math.isfinite(value) and low <= value <= high)
        require(fits, f"{section}.{name}={value} is impossible; use a value {allowed}")


@dataclass(frozen=True)
class RunConfig:
    dir: str = "runs/example"  # holds the checkpoints, metrics and resolved config
    seed: int = 0  # of the initial weights and the order of the rows
    time_limit: float | None = None  # minutes, after which the run saves and stops

    def check(self) -> None:
        require(self.dir.strip(), "run.dir is empty; name a folder")
        _within("run", self, "seed", 0, 2**32 - 1)
        _within("run", self, "time_limit", 0)


@dataclass(frozen=True)
class RopeConfig:
    theta: float = 10000.0  # the base of the wavelengths
    scaling: Literal["none", "linear", "dynamic", "yarn", "llama3"] = "none"  # as transformers defines them
    factor: float = 1.0  # how many times the context is extended
    original_length: int | None = None  # tokens per row before the extension; dynamic, yarn and llama3 need it
    beta_fast: float = 32.0  # yarn: frequencies that turn more often than this in original_length are kept
    beta_slow: float = 1.0  # yarn: those that turn less often than this are divided by factor
    attention_factor: float | None = None  # yarn: the scale of cos and sin; null is 1 + 0.1 ln(factor)
    low_freq_factor: float = 1.0  # llama3: as beta_slow
    high_freq_factor: float = 4.0  # llama3: as beta_fast
    local: dict[str, Any] = field(default_factory=dict)  # any of the keys above, for local layers alone
    full: dict[str, Any] = field(default_factory=dict)  # the same for full layers

    def of(self, kind: str) -> "RopeConfig":
        """The settings in force on layers of one kind, "L" or "F"."""
        own = self.local if kind == "L" else self.full
        base = RopeConfig(theta=self.theta) if own.get("scaling") == "none" else self
        return replace(base, **own, local={}, full={})

    @property
    def scaled(self) -> dict[str, Any]:
        """The scaling, and the values that it reads."""
        keys = ROPE_KEYS[self.scaling] + ["original_length"] * (self.scaling not in ("none", "linear"))
        return {key: getattr(self, key) for key in ["scaling", *keys]}

    def check(self, key: str) -> None:
        _within(key, self, "theta", 1.001)
        _within(key, self, "factor original_length", 1)
        _within(key, self, "beta_slow low_freq_factor attention_factor", 0.001)
        require(self.beta_fast > self.beta_slow, f"{key}.beta_fast must be above beta_slow")
        require(self.high_freq_factor > self.low_freq_factor, f"{key}.high_freq_factor must be above low_freq_factor")
        require(
            self.original_length or self.scaling in ("none", "linear"),
            f"{key}.scaling={self.scaling} needs {key}.original_length, the row length before the extension",
        )

    def unused(self) -> list[str]:
        """The keys that are set although this scaling does not read them."""
        unread = SCALING_KEYS - set(ROPE_KEYS[self.scaling])
        return [key.name for key in fields(self) if key.name in unread and getattr(self, key.name) != key.default]


@dataclass(frozen=True)
class PositionsConfig:
    local: Scheme = "rope"  # how local layers know where a key is
    full: Scheme = "rope"  # the same for full layers
    scale_length: int | None = None  # n: layers with `none` scale a query at position p by max(1, log(p + 1) / log n)


@dataclass(frozen=True)
class Layer:
    """What the model's settings come to for one layer."""

    kind: str  # "L" or "F"
    window: int | None  # None on a full layer
    sink_tokens: int
    positions: Scheme


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None  # a run folder, Hugging Face folder or hub id; its shape is the default below
    layers: int = 4  # decoder layers
    dim: int = 256  # width of the residual stream
    heads: int = 4  # query heads
    kv_heads: int = 2  # key and value heads; must divide heads
    head_dim: int = 64  # width of each head
    mlp_dim: int = 768  # hidden width of the SwiGLU
    vocab_size: int | None = None  # rows of the embedding; null takes the tokenizer's size
    tie_embeddings: bool = True  # the output head is the embedding
    qk_norm: bool = False  # RMSNorm on each head's query and key
    qkv_bias: bool = False  # biases on the query, key and value projections
    norm_eps: float = 1e-5  # of RMSNorm
    init_std: float = 0.02  # of new weights
    pattern: str = "LLLF"  # L local, F full, repeated over the layers
    window: int | list[int] = 512  # keys that a query sees, itself included; or one for each layer
    sink_tokens: int = 0  # the first tokens of each document stay visible to local layers
    learned_sinks: bool = False  # each head learns a logit that takes attention and gives no value
    kernel: KernelName = "auto"  # the attention back end
    rope: RopeConfig = field(default_factory=RopeConfig)
    positions: PositionsConfig = field(default_factory=PositionsConfig)

    @property
    def schedule(self) -> list[Layer]:
        """
        >>> [layer.window for layer in ModelConfig(layers=3, pattern="LF", window=8).schedule]
        [8, None, 8]
        """
        windows = [self.window] * self.layers if isinstance(self.window, int) else self.window
        return [
            Layer("L", window, self.sink_tokens, self.positions.local)
            if self.pattern[index % len(self.pattern)] == "L"
            else Layer("F", None, 0, self.positions.full)
            for index, window in enumerate(windows)
        ]

    @property
    def ropes(self) -> dict[str, RopeConfig]:
        """For each kind of layer that is present and uses RoPE."""
        return {layer.kind: self.rope.of(layer.kind) for layer in self.schedule if layer.positions == "rope"}

    @property
    def receptive_field(self) -> int | None:
        """How many tokens, itself included, can reach a token through the stack. None if a layer is full."""
        windows = [layer.window for layer in self.schedule]
        return None if None in windows else 1 + sum(window - 1 for window in windows if window)

    @property
    def shape(self) -> dict[str, Any]:
        """The settings that decide which weights exist and how they are read. No run can change them."""
        names = "layers dim heads kv_heads head_dim mlp_dim vocab_size tie_embeddings qk_norm qkv_bias learned_sinks"
        return {name: getattr(self, name) for name in names.split()}

    def check(self) -> None:
        _within("model", self, "dim heads kv_heads head_dim mlp_dim", 1)
        _within("model", self, "layers", 1, MAX_LAYERS)
        _within("model", self, "vocab_size", 1, MAX_VOCABULARY)
        _within("model", self, "sink_tokens", 0, MAX_SINK_TOKENS)
        _within("model", self, "norm_eps init_std", 1e-12, 1)
        _within("model.positions", self.positions, "scale_length", 2)
        divisors = [n for n in range(1, min(self.heads, 1024) + 1) if self.heads % n == 0]
        require(
            self.heads % self.kv_heads == 0,
            f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}; use one of {divisors}",
        )
        require(self.head_dim % 2 == 0, f"model.head_dim={self.head_dim} is odd, and RoPE turns pairs; use an even one")
        require(
            re.fullmatch("[LF]+", self.pattern),
            f"model.pattern={self.pattern} must be the letters L (local) and F (full): for 3:1 write LLLF",
        )
        windows = [self.window] * self.layers if isinstance(self.window, int) else self.window
        require(len(windows) == self.layers, f"model.window lists {len(windows)} windows; give all {self.layers}")
        # Only a list has entries for full layers, and those are ignored.
        sizes = windows if isinstance(self.window, int) else [x.window for x in self.schedule if x.window is not None]
        fits = min(sizes, default=1) >= 1
        require(fits, f"model.window={self.window} must be at least 1; for no window use model.pattern=F")
        require(
            self.positions.scale_length is None or "none" in (self.positions.local, self.positions.full),
            "model.positions.scale_length acts only on layers with positions `none`; set model.positions.full=none",
        )
        for kind, name in SECTIONS.items():
            key = f"model.rope.{name}" if getattr(self.rope, name) else "model.rope"
            self.rope.of(kind).check(key)
        for name in set(self.rope.of("L").unused()) & set(self.rope.of("F").unused()):
            raise UserError(f"model.rope.{name} has no effect with this model.rope.scaling; set one that reads it")
        for kind, name in SECTIONS.items():
            for key in set(self.rope.of(kind).unused()) & set(getattr(self.rope, name)):
                raise UserError(f"model.rope.{name}.{key} has no effect with that scaling; set one that reads it")


@dataclass(frozen=True)
class DataConfig:
    path: Any = None  # a file, folder, glob or hub data set; a list of them; or a mapping from each to its weight
    column: str = "text"  # the field that holds the text, in records
    encoding: str = "utf-8"  # of the files
    tokenizer: str | None = None  # hub id or path; null takes the pretrained model's, else trains a byte-level BPE
    vocab_size: int = 8192  # of a tokenizer trained here
    length: int = 16384  # tokens in a row
    validation: float = 0.01  # share of documents held out; 0 for none
    cache: str | None = None  # folder of prepared data; null is `prepared` beside the run folder

    @property
    def sources(self) -> dict[str, float | None]:
        """Each source with its weight. With no weights, sources count by their size."""
        if isinstance(self.path, dict):
            return {str(path): weight for path, weight in self.path.items()}
        paths = self.path if isinstance(self.path, list) else [self.path]
        return {str(path): None for path in paths if path is not None}

    def check(self) -> None:
        _within("data", self, "length", 2, MAX_LENGTH)
        _within("data", self, "vocab_size", 257, MAX_VOCABULARY)
        _within("data", self, "validation", 0, 0.5)
        for path, weight in self.path.items() if isinstance(self.path, dict) else ():
            fits = isinstance(weight, int | float) and 0 < weight < math.inf
            require(fits, f"data.path gives {path} the weight {weight}; use a number above 0")


@dataclass(frozen=True)
class TrainConfig:
    steps: int = 1000  # optimizer steps; with stages, in each stage
    rows: int = 1  # rows per optimizer step over all ranks
    micro_rows: int | None = None  # rows per forward pass; null is as many as make 4,096 tokens, and at least one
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
    compile: bool | None = None  # torch.compile the layers, but for attention, and the loss; null is on for GPUs only
    chunk: int | None = None  # tokens; train each row chunk by chunk, in bounded memory
    distill: float = 0.0  # share of the loss that is the divergence from the unchanged model.pretrained
    save_every: int = 500  # steps between checkpoints; the last step is always saved
    keep: int = 3  # checkpoints kept
    max_skipped: int = 5  # non-finite steps in a row that stop the run

    def check(self) -> None:
        _within("train", self, "steps rows micro_rows chunk save_every keep max_skipped", 1)
        _within("train", self, "lr warmup weight_decay clip", 0)
        _within("train", self, "decay final_lr distill", 0, 1)
        _within("train", self, "beta1 beta2", 0, 0.999999)


@dataclass(frozen=True)
class ParallelConfig:
    sp: int = 1  # ranks that share each row
    zero: int = 1  # ZeRO stage: 1 shards the optimizer, 2 also the gradients, 3 also the weights
    offload: bool = False  # keep the optimizer in host memory

    def check(self) -> None:
        _within("parallel", self, "sp", 1)
        _within("parallel", self, "zero", 1, 3)


@dataclass(frozen=True)
class EvalConfig:
    every: int = 500  # steps between evaluations, with one more after the last step; 0 for none
    rows: int = 8  # most validation rows scored
    tasks: list[str] = field(default_factory=list)  # retrieval tasks
    lengths: list[int] = field(default_factory=list)  # of their prompts; empty is data.length
    samples: int = 2  # prompts per task, length and depth

    def check(self) -> None:
        _within("eval", self, "every", 0)
        _within("eval", self, "rows samples", 1)
        require(self.tasks or not self.lengths, "eval.lengths is for retrieval; set eval.tasks too")
        require(all(2 <= n <= MAX_LENGTH for n in self.lengths), f"eval.lengths must be from 2 to {MAX_LENGTH}")


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"  # auto is online when logged in, else offline
    project: str = "farspan"  # where the run is listed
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

    @property
    def micro_rows(self) -> int:
        return self.train.micro_rows or max(1, 4096 // self.data.length)

    def check(self) -> None:
        for section in (self.run, self.model, self.data, self.train, self.parallel, self.eval):
            section.check()
        sp, train = self.parallel.sp, self.train
        require(sp <= self.data.length, f"parallel.sp={sp} is more than data.length={self.data.length}; lower it")
        require(
            sp == 1 or train.chunk is None,
            f"train.chunk={train.chunk} runs a row on one rank and parallel.sp={sp} on several; set only one of them",
        )
        require(self.model.pretrained or not train.distill, "train.distill needs model.pretrained as its teacher")
        require(not (train.distill and train.chunk), "train.distill does not work with train.chunk; use parallel.sp")
