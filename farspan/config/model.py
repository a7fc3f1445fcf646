"""The settings of the model, and what they come to for each layer."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, Literal

from farspan.config.limits import MAX_LAYERS, MAX_SINK_TOKENS, MAX_VOCABULARY, within
from farspan.errors import require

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
SHAPE_KEYS = [
    *("layers", "dim", "heads", "kv_heads", "head_dim", "mlp_dim", "vocab_size", "tie_embeddings"),
    *("activation", "norms", "qk_norm", "qk_norm_over", "qkv_bias", "out_bias", "learned_sinks"),
]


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
    local: dict[str, Any] = field(default_factory=dict, hash=False)  # any of the keys above, for local layers alone
    full: dict[str, Any] = field(default_factory=dict, hash=False)  # the same for full layers

    def of(self, kind: str) -> "RopeConfig":
        """The settings in force on layers of one kind, "L" or "F"."""
        own = self.local if kind == "L" else self.full
        base = RopeConfig(theta=self.theta) if own.get("scaling") == "none" else self
        return replace(base, **own, local={}, full={})

    @property
    def scaled(self) -> dict[str, Any]:
        """The scaling, and the values that it reads."""
        keys = ["scaling", *ROPE_KEYS[self.scaling]]
        if self.scaling not in ("none", "linear"):
            keys.append("original_length")
        return {key: getattr(self, key) for key in keys}

    @property
    def amplitude(self) -> float:
        """The scale of cos and sin."""
        if self.scaling != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(self.factor)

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
    pattern: str | None = None  # which layers take the `local` positions and RoPE; null follows model.pattern


@dataclass(frozen=True)
class Layer:
    """What the model's settings come to for one layer."""

    window: int | None  # None on a full layer
    sink_tokens: int
    positions: Scheme
    rope: RopeConfig | None  # with only the keys that its scaling reads; None unless `positions` is rope

    @property
    def kind(self) -> str:
        return "F" if self.window is None else "L"


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None  # a run folder, Hugging Face folder or hub id; its shape is the default below
    family: str | None = None  # the transformers model_type that an export takes between equals; an import sets it
    context_length: int | None = None  # tokens that an export says it handles, if its rows were no longer
    layers: int = 4  # decoder layers
    dim: int = 256  # width of the residual stream
    heads: int = 4  # query heads
    kv_heads: int = 2  # key and value heads; must divide heads
    head_dim: int = 64  # width of each head
    mlp_dim: int = 768  # hidden width of the MLP
    activation: Literal["swiglu", "geglu"] = "swiglu"  # of the MLP's gate: SiLU, or GELU in its tanh form
    vocab_size: int | None = None  # rows of the embedding; null takes the tokenizer's size
    tie_embeddings: bool = True  # the output head is the embedding
    norms: Literal["pre", "post", "both"] = "pre"  # RMSNorm on the input of attention and the MLP, or on their output
    qk_norm: bool = False  # RMSNorm on queries and keys
    qk_norm_over: Literal["head", "all"] = "head"  # each head apart, or all heads at once
    qkv_bias: bool = False  # biases on the query, key and value projections
    out_bias: bool = False  # a bias on attention's output projection
    embedding_scale: float = 1.0  # multiplies the embeddings
    attention_scale: float | None = None  # multiplies attention's scores; null is 1 / sqrt(head_dim)
    residual_scale: float = 1.0  # multiplies what attention and the MLP add to the residual stream
    logit_scale: float = 1.0  # multiplies the logits
    norm_eps: float = 1e-5  # of RMSNorm
    init_std: float = 0.02  # of new weights
    pattern: str = "LLLF"  # L local, F full, repeated over the layers
    window: int | list[int] = 512  # keys that a query sees, itself included; or one for each layer
    sink_tokens: int = 0  # the first tokens of each document stay visible to local layers
    learned_sinks: bool = False  # each head learns a logit that takes attention and gives no value
    kernel: KernelName = "auto"  # the attention back end
    rope: RopeConfig = field(default_factory=RopeConfig)
    positions: PositionsConfig = field(default_factory=PositionsConfig)

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "ModelConfig":
        """From keys that are already typed, such as those of a checkpoint."""
        sections: dict[str, Any] = {
            "rope": RopeConfig(**settings["rope"]),
            "positions": PositionsConfig(**settings["positions"]),
        }
        return cls(**settings | sections)

    @cached_property
    def schedule(self) -> list[Layer]:
        """
        >>> [layer.window for layer in ModelConfig(layers=3, pattern="LF", window=8).schedule]
        [8, None, 8]
        """
        windows = [self.window] * self.layers if isinstance(self.window, int) else self.window
        ropes = self.ropes
        layers = []
        for window, kind, position_kind in zip(windows, self._repeated(self.pattern), self.position_kinds, strict=True):
            positions, rope = self._scheme(position_kind), ropes.get(position_kind)
            if kind == "L":
                layers.append(Layer(window, self.sink_tokens, positions, rope))
            else:
                layers.append(Layer(None, 0, positions, rope))
        return layers

    @property
    def position_kinds(self) -> str:
        """For each layer, "L" if it takes the `local` positions and RoPE, or "F" if the `full` ones."""
        return self._repeated(self.positions.pattern or self.pattern)

    @property
    def ropes(self) -> dict[str, RopeConfig]:
        """For each of the `position_kinds` that uses RoPE."""
        kinds = [kind for kind in dict.fromkeys(self.position_kinds) if self._scheme(kind) == "rope"]
        ropes = {kind: self.rope.of(kind) for kind in kinds}
        return {kind: RopeConfig(rope.theta, **rope.scaled) for kind, rope in ropes.items()}

    def _repeated(self, pattern: str) -> str:
        return "".join(islice(cycle(pattern), self.layers))

    def _scheme(self, kind: str) -> Scheme:
        return self.positions.local if kind == "L" else self.positions.full

    @property
    def receptive_field(self) -> int | None:
        """How many tokens, itself included, can reach a token through the stack. None if a layer is full."""
        windows = [layer.window for layer in self.schedule]
        return None if None in windows else 1 + sum(window - 1 for window in windows if window)

    @property
    def shape(self) -> dict[str, Any]:
        """The settings that decide which weights exist and how they are read. No run can change them."""
        return {name: getattr(self, name) for name in SHAPE_KEYS}

    def check(self) -> None:
        within("model", self, ["dim", "heads", "kv_heads", "head_dim", "mlp_dim", "context_length"], 1)
        within("model", self, ["layers"], 1, MAX_LAYERS)
        within("model", self, ["vocab_size"], 1, MAX_VOCABULARY)
        within("model", self, ["sink_tokens"], 0, MAX_SINK_TOKENS)
        within("model", self, ["norm_eps", "init_std"], 1e-12, 1)
        within("model", self, ["embedding_scale", "attention_scale", "residual_scale", "logit_scale"], 1e-6, 1e6)
        within("model.positions", self.positions, ["scale_length"], 2)
        divisors = [n for n in range(1, min(self.heads, 1024) + 1) if self.heads % n == 0]
        require(
            self.heads % self.kv_heads == 0,
            f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}; use one of {divisors}",
        )
        require(self.head_dim % 2 == 0, f"model.head_dim={self.head_dim} is odd, and RoPE turns pairs; use an even one")
        require(
            self.qk_norm or self.qk_norm_over == "head",
            "model.qk_norm_over has no effect without QK-norm; set model.qk_norm=true",
        )
        self._check_windows()
        self._check_positions()

    def _check_windows(self) -> None:
        _check_pattern("model.pattern", self.pattern)
        if isinstance(self.window, int):
            windows = [self.window]
        else:
            count = len(self.window)
            require(count == self.layers, f"model.window lists {count} windows; give all {self.layers}")
            kinds = self._repeated(self.pattern)
            windows = [window for window, kind in zip(self.window, kinds, strict=True) if kind == "L"]
        require(
            min(windows, default=1) >= 1,
            f"model.window={self.window} must be at least 1; for no window use model.pattern=F",
        )

    def _check_positions(self) -> None:
        if self.positions.pattern is not None:
            _check_pattern("model.positions.pattern", self.positions.pattern)
        require(
            self.positions.scale_length is None or "none" in (self.positions.local, self.positions.full),
            "model.positions.scale_length acts only on layers with positions `none`; set model.positions.full=none",
        )
        for kind, name in SECTIONS.items():
            self.rope.of(kind).check(f"model.rope.{name}" if getattr(self.rope, name) else "model.rope")
        unused = {kind: self.rope.of(kind).unused() for kind in SECTIONS}
        for key in unused["L"]:
            require(
                key not in unused["F"],
                f"model.rope.{key} has no effect with this model.rope.scaling; set one that reads it",
            )
        for kind, name in SECTIONS.items():
            for key in unused[kind]:
                require(
                    key not in getattr(self.rope, name),
                    f"model.rope.{name}.{key} has no effect with that scaling; set one that reads it",
                )


def _check_pattern(key: str, pattern: str) -> None:
    require(
        re.fullmatch("[LF]+", pattern),
        f"{key}={pattern} must be the letters L (local) and F (full): for 3:1 write LLLF",
    )
