"""A study of selectors, from a model's name and a corpus to the figures."""

import dataclasses
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bigbird_jax.config import DataConfig
from bigbird_jax.data.batches import make_batch
from bigbird_jax.data.corpus import load_corpus
from bigbird_jax.data.documents import Document, sample
from bigbird_jax.data.sources import open_source
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.selection import pictures
from bigbird_jax.selection.measure import Measurer, parse_selectors
from bigbird_jax.selection.probe import Probe
from bigbird_jax.selection.summary import summarise
from bigbird_jax.study import environment
from bigbird_jax.systems.summarizer import Summarizer, SummarizerWarning
from bigbird_jax.systems.transformer import EncoderDecoder

FORMAT_VERSION = 1
# By default: the tokens read by a model whose positions set no limit, and the fewest blocks.
LENGTH, NUM_BLOCKS = 4096, 64


@dataclasses.dataclass(frozen=True)
class Request:
    """The command's arguments. None is the model's own, or what suits it."""

    model: str
    data: DataConfig
    split: str
    documents: int
    selectors: Sequence[str]
    attention: str | None
    length: int | None
    block_size: int | None
    divergence: bool
    pictures: Path | None
    layer: int
    head: int


def study_selectors(request: Request) -> dict[str, Any]:
    """The settings, the environment, and `summarise`'s figures."""
    documents, split = _documents(request)
    is_run, length = (Path(request.model).expanduser() / "run.json").exists(), request.length
    if not is_run and not length and find_pretrained(request.model).shape.positions == "relative":
        length = LENGTH
    with warnings.catch_warnings():
        # No summary is written here, so the warnings about summaries do not apply.
        warnings.filterwarnings("ignore", ".*(conversion|generation)", SummarizerWarning)
        model = Summarizer(request.model, request.attention, max_input_length=length)
    system, base = model.system, model.config.attention
    if not isinstance(system, EncoderDecoder):
        raise UserError(f"{request.model} is no encoder-decoder, and so has no selectors.")
    data = dataclasses.replace(model.config.data, num_buckets=1)
    size = base.block_size
    if not is_run and "block_size" not in (request.attention or ""):
        size = min(size, max(data.max_input_length // NUM_BLOCKS, 1))
    base = dataclasses.replace(base, block_size=request.block_size or size)
    if not base.num_extra:
        raise UserError("There are no extra blocks to pick: attention.num_extra is 0.")
    shape = system.card.shape
    if not (0 <= request.layer < shape.encoder_layers and 0 <= request.head < shape.num_heads):
        raise UserError(
            f"--layer must be below {shape.encoder_layers}, and --head below {shape.num_heads}."
        )

    selectors = parse_selectors(request.selectors, dataclasses.replace(base, remainder=False))
    probe = Probe(system.spec, system.params)
    for name in filter(lambda name: probe.is_untrained(selectors[name]), selectors):
        print(
            f"Warning: the parameters of {name} are not trained. Train it in the grid, and name "
            "that run's folder as the model.",
            file=sys.stderr,
        )
    measurer = Measurer(probe, base, selectors, request.divergence)
    batches = [make_batch([system.example(x)], system.card.tokenizer, data) for x in documents]
    lengths = [int(batch.source_mask_BxS.sum()) for batch in batches]
    if max(lengths) <= (base.num_window + base.num_global) * base.block_size:
        raise UserError(
            f"The longest document has {max(lengths)} tokens, which leaves nothing to pick in "
            f"blocks of {base.block_size}. Give longer documents, or a smaller --block-size."
        )
    if request.pictures:
        longest, where = batches[lengths.index(max(lengths))], (request.layer, request.head)
        pictures.draw(probe, measurer, selectors, longest, where, request.pictures)
    measured = [measurer.measure(batch) for batch in tqdm(batches, "selectors", unit="document")]
    settings = {
        "model": request.model,
        "mixer": _with_form(base.mixer, probe.mixer),
        "data": request.data.source,
        "split": split,
        "documents": len(documents),
        "length": data.max_input_length,
        "mean_tokens": sum(lengths) / len(lengths),
        **dataclasses.asdict(measurer.pattern),
        "bayes": dataclasses.asdict(measurer.bayes),
    }
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "environment": environment.describe(),
        **summarise(list(selectors), measured),
    }


def _with_form(name: str, mixer: Any) -> str:
    """The mixer's name, with its form if it has several, as in "aft (relative)"."""
    return f"{name} ({mixer.form})" if hasattr(mixer, "form") else name


def _documents(request: Request) -> tuple[list[Document], str]:
    """The sample, and its split. All of a lone file's documents may be drawn."""
    with tempfile.TemporaryDirectory() as cache:
        corpus = load_corpus(request.data, Path(cache))
        is_lone = "all" in open_source(request.data).splits
        split, pool = request.split, corpus.splits[request.split]
        if is_lone:
            split, pool = "all", [x for documents in corpus.splits.values() for x in documents]
        if not pool:
            raise UserError(f"{request.data.source} has no usable documents in the split {split}.")
        print(*corpus.notes[is_lone:], sep="\n", file=sys.stderr)
        return list(sample(pool, request.documents, 0)), split
