"""A `tokenizers` tokenizer, with the end token and the files that make it whole."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers, trainers

from farspan.config.limits import MAX_VOCABULARY
from farspan.errors import UserError, require

EOS = "<|endoftext|>"
COMPANIONS = "special_tokens_map.json", "chat_template.jinja"  # carried from the original to every copy


def _settings(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}); mend it or fetch it again") from None


class Tokenizer:
    """
    A document's tokens are `prefix + encode(text) + [eos]`.

    >>> tokenizer = Tokenizer.train([], 257)
    >>> tokenizer.size, tokenizer.decode(tokenizer.encode("naïve")), len(tokenizer.encode("<|endoftext|>"))
    (257, 'naïve', 13)
    """

    def __init__(
        self, raw: tokenizers.Tokenizer, eos: int, settings: dict[str, Any], companions: dict[str, bytes] | None = None
    ) -> None:
        raw.no_truncation()
        raw.no_padding()
        raw.encode_special_tokens = True  # text that spells a control token stays text
        if getattr(raw.model, "dropout", None):
            raw.model.dropout = None
        self.raw, self.eos, self._settings, self._companions = raw, eos, settings, companions or {}
        self.size: int = max(raw.get_vocab().values()) + 1
        require(self.size <= MAX_VOCABULARY, f"the tokenizer has {self.size:,} ids; use at most {MAX_VOCABULARY:,}")
        self.special = {eos} | {index for index, token in raw.get_added_tokens_decoder().items() if token.special}
        probe = raw.encode("a")
        self.prefix: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """From a tokenizer.json, a folder that holds one, a run folder or a hub id."""
        path = Path(source).expanduser()
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.is_file():
            from farspan.config.pretrained import locate

            file = locate(str(source), weights=False) / "tokenizer.json"
        require(file.is_file(), f"{source} has no tokenizer.json; set data.tokenizer to a folder or hub id that has")
        try:
            raw = tokenizers.Tokenizer.from_buffer(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is not a tokenizer ({error}); name a tokenizer.json or its folder") from None

        settings = _settings(file.with_name("tokenizer_config.json"))
        eos: Any
        if token := settings.get("eos_token"):
            eos = raw.token_to_id(token["content"] if isinstance(token, dict) else token)
        else:
            eos = _settings(file.with_name("config.json")).get("eos_token_id")
            eos = next(iter(eos), None) if isinstance(eos, list) else eos
        require(
            isinstance(eos, int) and eos >= 0 and raw.id_to_token(eos) is not None,
            f'{file} has no known token to end documents with; name one of its tokens as {{"eos_token": "..."}} '
            "in a tokenizer_config.json beside it",
        )
        companions = {path.name: path.read_bytes() for path in map(file.with_name, COMPANIONS) if path.exists()}
        return cls(raw, eos, settings, companions)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """A byte-level BPE. It has fewer tokens than asked if the texts run out of pairs to merge."""
        raw = tokenizers.Tokenizer(models.BPE())
        raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        raw.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
        )
        raw.train_from_iterator(texts, trainer)
        return cls(raw, raw.get_vocab()[EOS], {"clean_up_tokenization_spaces": False})

    def encode(self, text: str) -> list[int]:
        return self.raw.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.raw.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The ids that are not special."""
        return np.delete(np.arange(self.size), list(self.special))

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.eos} {self.raw.to_str()}".encode())

    def save(self, folder: str | Path) -> None:
        # A model's own class rebuilds the pre-tokenizer from its code; this one takes tokenizer.json as it is.
        fixed = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.raw.id_to_token(self.eos)}
        files = {
            "tokenizer.json": self.raw.to_str().encode(),
            "tokenizer_config.json": json.dumps(self._settings | fixed, indent=2).encode(),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in (files | self._companions).items():
            Path(folder, name).write_bytes(content)
