"""The settings of the model, and what they come to for each layer."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from farspan.config.limits import MAX_LAYERS, MAX_SINK_TOKENS, MAX_VOCABULARY, within
from farspan.errors import UserError, require

KernelName = Literal[
    "auto", "flash", "flash4", "flash3", "flash2", "flash-torch", "cudnn", "triton", "cpu", "reference"
]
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
        within(key, self, ["theta"], 1.001)
        within(key, self, ["factor", "original_length"], 1)
        within(key, self, ["beta_slow", "low_freq_factor", "attention_factor"], 0.001)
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
        within("model", self, ["dim", "heads", "kv_heads", "head_dim", "mlp_dim"], 1)
        within("model", self, ["layers"], 1, MAX_LAYERS)
        within("model", self, ["vocab_size"], 1, MAX_VOCABULARY)
        within("model", self, ["sink_tokens"], 0, MAX_SINK_TOKENS)
        within("model", self, ["norm_eps", "init_std"], 1e-12, 1)
        within("model.positions", self.positions, ["scale_length"], 2)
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
