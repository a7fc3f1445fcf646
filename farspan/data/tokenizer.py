"""A `tokenizers` tokenizer, with the end token and the files that make it whole."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers, trainers

from farspan.config.limits import MAX_VOCABULARY
from farspan.config.pretrained import locate, small_files
from farspan.data.companions import Companions, listed
from farspan.errors import UserError, require

EOS = "<|endoftext|>"
FILE = "tokenizer.json"


class Tokenizer:
    """
    A document's tokens are `prefix + encode(text) + [eos]`.

    >>> tokenizer = Tokenizer.train([], 257)
    >>> tokenizer.size, tokenizer.decode(tokenizer.encode("naïve")), len(tokenizer.encode("<|endoftext|>"))
    (257, 'naïve', 13)
    """

    def __init__(self, raw: tokenizers.Tokenizer, eos: int, companions: Companions | None = None) -> None:
        raw.no_truncation()
        raw.no_padding()
        raw.encode_special_tokens = True  # text that spells a control token stays text
        if getattr(raw.model, "dropout", None):
            raw.model.dropout = None
        self.raw, self.eos, self.companions = raw, eos, companions or Companions()
        self.size: int = max(raw.get_vocab().values()) + 1
        require(self.size <= MAX_VOCABULARY, f"the tokenizer has {self.size:,} ids; use at most {MAX_VOCABULARY:,}")
        self.special = {eos} | {index for index, token in raw.get_added_tokens_decoder().items() if token.special}
        probe = raw.encode("a")
        first_of_text = [*probe.special_tokens_mask, 0].index(0)
        self.prefix: list[int] = probe.ids[:first_of_text]

    @staticmethod
    def exists(model: str) -> bool:
        return FILE in small_files(locate(model, weights=False))

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """From a tokenizer.json, a folder that holds one, a run folder or a hub id."""
        path = Path(source).expanduser()
        if path.is_file():
            files = small_files(path.parent) | {FILE: path}
        else:
            files = small_files(locate(str(source), weights=False))
        require(FILE in files, f"{source} has no {FILE}; set data.tokenizer to a folder or hub id that has")
        try:
            raw = tokenizers.Tokenizer.from_buffer(files[FILE].read_bytes())
        except ValueError as error:
            raise UserError(f"{files[FILE]} is not a tokenizer ({error}); name a {FILE} or its folder") from None

        companions = Companions.read(files)
        eos = _end_token(raw, companions)
        if eos is None or eos < 0 or raw.id_to_token(eos) is None:
            raise UserError(
                f"{files[FILE]} has no known token to end documents with; name one of its tokens as "
                '{"eos_token": "..."} in a tokenizer_config.json beside it'
            )
        return cls(raw, eos, companions)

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
        return cls(raw, raw.get_vocab()[EOS], Companions({"clean_up_tokenization_spaces": False}))

    def encode(self, text: str) -> list[int]:
        return self.raw.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.raw.decode(list(ids), skip_special_tokens=False)

    @property
    def stops(self) -> list[int]:
        """The tokens that end a generation: the model's own, and the one that ends documents in training."""
        return self.companions.stopping_at([self.eos]).stops

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The ids that are not special."""
        return np.delete(np.arange(self.size), list(self.special))

    @cached_property
    def line_ends(self) -> np.ndarray:
        """The ids whose text has a line break."""
        texts = self.raw.decode_batch([[token] for token in range(self.size)])
        return np.flatnonzero(["\n" in text for text in texts])

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.eos} {self.raw.to_str()}".encode())

    def save(self, folder: str | Path) -> None:
        """With its companions, in a form that transformers loads as the same tokenizer."""
        # These two name code that is not saved.
        settings = {k: v for k, v in self.companions.settings.items() if k not in ("auto_map", "processor_class")}
        settings["eos_token"] = self.raw.id_to_token(self.eos)
        # A model's own class rebuilds the pre-tokenizer from its code; this one takes tokenizer.json as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # In transformers 4 that class would add token_type_ids, which `generate` refuses.
        settings["model_input_names"] = ["input_ids", "attention_mask"]

        files = replace(self.companions, settings=settings).files() | {FILE: self.raw.to_str().encode()}
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)


def _end_token(raw: tokenizers.Tokenizer, companions: Companions) -> int | None:
    if token := companions.settings.get("eos_token"):
        return raw.token_to_id(token["content"] if isinstance(token, dict) else token)
    return next(iter(listed(companions.token_ids.get("eos_token_id"))), None)
