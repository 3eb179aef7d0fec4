"""A checkpoint as an arm of the grid would hold it, and a real paper of any length to read."""

import numpy as np

from bigbird_jax.bench.settings import Settings
from bigbird_jax.config import ARMS, AttentionConfig, DataConfig, RunConfig
from bigbird_jax.config.schema import ModelConfig
from bigbird_jax.data.aclsum import aclsum_source
from bigbird_jax.data.batches import Batch
from bigbird_jax.data.documents import Document
from bigbird_jax.data.tokens import Example
from bigbird_jax.models.pretrained import Pretrained
from bigbird_jax.systems.base import RunContext
from bigbird_jax.systems.card import ModelCard
from bigbird_jax.systems.model import Reading
from bigbird_jax.systems.transformer import EncoderDecoder


def config(settings: Settings, arm: str, length: int, target: int) -> RunConfig:
    """The grid's defaults for an arm, at these lengths."""
    attention = AttentionConfig(
        ARMS[arm]["attention.mixer"],
        ARMS[arm]["attention.graph"],
        block_size=settings.block_size,
    )
    data = DataConfig(max_input_length=length, max_target_length=target)
    return RunConfig(
        data=data, model=ModelConfig(precision=settings.precision), attention=attention
    )


def system(pretrained: Pretrained, config: RunConfig) -> EncoderDecoder:
    """The compiled programs, as yet without weights."""
    made = EncoderDecoder(RunContext(config))
    made.set_card(ModelCard(pretrained.shape, pretrained.tokenizer, pretrained.prefix, None))
    return made


def paper(reader: EncoderDecoder) -> Batch:
    """An ACL paper and its abstract, each repeated until it leaves no padding."""
    document = next(x for x in aclsum_source().splits["validation"]() if isinstance(x, Document))
    data, (source, target) = reader.config.data, reader.example(document)
    example = Example(
        np.resize(source, data.max_input_length), np.resize(target, data.max_target_length)
    )
    return reader.batch([example], [0], pad_fully=True)


def reading(batch: Batch) -> Reading:
    """The paper as a system encodes it."""
    return Reading(batch[:2], batch.source_BxS.size, batch.source_BxS.size)
