"""A tokenizer from a SentencePiece model, for checkpoints that ship no tokenizer.json."""

from pathlib import Path

import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bigbird_jax.runtime.errors import UserError

# Pegasus keeps this many ids for masks, after <pad> and </s>.
PEGASUS_OFFSET = 103


def from_spiece(path: Path, offset: int) -> tokenizers.Tokenizer:
    """The unigram model in `path`, with `offset` unused ids put after its first two."""
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is not a SentencePiece model.") from error
    if not model.pieces or model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise UserError(f"{path} is not a unigram SentencePiece model.")
    pieces = [(x.piece, x.score) for x in model.pieces]
    unused = [f"<unused_{i}>" for i in range(offset)]
    pieces[2:2] = [(name, 0.0) for name in unused]
    unknown = model.trainer_spec.unk_id
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown + offset * (unknown > 1)))
    if table := model.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(
        [x.piece for x in model.pieces if x.type in (x.CONTROL, x.UNKNOWN)] + unused
    )
    return backend
