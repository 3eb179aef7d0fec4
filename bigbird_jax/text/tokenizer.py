"""Subword tokenizers: a checkpoint's own, or one learned from the training documents."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from bigbird_jax.errors import UserError

PAD, END = "<pad>", "</s>"


class Tokenizer:
    """Text to ids and back. As in T5, the padding token also starts the decoder."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self.vocab_size: int = backend.get_vocab_size()
        pad, end = backend.token_to_id(PAD), backend.token_to_id(END)
        if pad is None or end is None:
            raise ValueError(f"it has no {PAD} or no {END} token")
        self.pad_id: int = pad
        self.start_id: int = pad
        self.end_id: int = end
        special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
        self._inside_special = re.compile(
            "|".join(
                f"(?<={re.escape(t[0])})(?={re.escape(t[1:])})"
                for t in sorted({PAD, END, *special})
            )
        )

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Byte-level BPE, which can spell any text, with at most `vocab_size` tokens."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[PAD, END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def load(cls, path: Path) -> Self:
        """The tokenizer in a tokenizer.json."""
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:
            raise UserError(f"{path} is not a usable tokenizer: {error}.") from error

    def to_json(self) -> str:
        """The contents of a tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str) -> list[int]:
        """The text's ids, with no end token. A special token's name in the text stays text."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        pieces = [self._inside_special.split(text) for text in texts]
        flat = [piece for each in pieces for piece in each]
        encoded = iter(self._backend.encode_batch_fast(flat, add_special_tokens=False))
        return [[i for _ in each for i in next(encoded).ids] for each in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without special tokens."""
        return self._backend.decode(list(ids), skip_special_tokens=True)
