"""Hugging Face's T5 and CTranslate2, on token ids, so that no time goes to a tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

from bigbird_jax.bench import pytorch
from bigbird_jax.bench.race import Entry
from bigbird_jax.config import DecodeConfig, TrainConfig
from bigbird_jax.data.batches import Batch
from bigbird_jax.training.loss_scale import FIRST_SCALE


class HuggingFace:
    """`generate`, with its cache, and with the weights themselves in the given precision."""

    def __init__(self, name: str, precision: str) -> None:
        self._model = _load(name, precision)

    def summarizer(self, sources: list[list[int]], decode: DecodeConfig) -> Entry:
        """Returns each summary's tokens."""
        source_BxS = torch.tensor(sources, device=self._model.device)

        @torch.inference_mode()
        def summarize() -> list[list[int]]:
            return self._model.generate(
                source_BxS,
                do_sample=False,
                num_beams=decode.beams,
                min_new_tokens=decode.min_length,
                max_new_tokens=decode.max_length,
                no_repeat_ngram_size=decode.no_repeat_ngram,
            )[:, 1:].tolist()

        return pytorch.entry(summarize)

    @torch.inference_mode()
    def log_probs(self, source: list[int], summary: list[int]) -> np.ndarray:
        """Of each token of a summary."""
        source_BxS, target_BxT = (
            torch.tensor([x], device=self._model.device) for x in (source, summary)
        )
        logits_TxV = self._model(input_ids=source_BxS, labels=target_BxT).logits[0].float()
        return logits_TxV.log_softmax(1).gather(1, target_BxT.T)[:, 0].cpu().numpy()


class CTranslate2:
    """The converted model in the given precision, with all the cores on the one batch."""

    def __init__(self, name: str, precision: str) -> None:
        import ctranslate2

        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
            self._words = json.loads(Path(folder, "shared_vocabulary.json").read_bytes())
            self._translator = ctranslate2.Translator(
                folder,
                device=pytorch.device().type,
                compute_type=precision,
                intra_threads=torch.get_num_threads(),
            )

    def summarizer(self, sources: list[list[int]], decode: DecodeConfig) -> Entry:
        """Returns each summary's tokens."""
        words, ids = self._spell(*sources), {word: i for i, word in enumerate(self._words)}

        def summarize() -> list[list[int]]:
            results = self._translator.translate_batch(
                words,
                max_input_length=0,
                beam_size=decode.beams,
                min_decoding_length=decode.min_length,
                max_decoding_length=decode.max_length,
                no_repeat_ngram_size=decode.no_repeat_ngram,
            )
            return [[ids[word] for word in result.hypotheses[0]] for result in results]

        return Entry(summarize)

    def log_probs(self, source: list[int], summary: list[int]) -> np.ndarray:
        """Of each token of a summary."""
        texts = self._spell(source), self._spell(summary)
        (result,) = self._translator.score_batch(*texts, max_input_length=0)
        return np.array(result.log_probs[: len(summary)])

    def _spell(self, *texts: list[int]) -> list[list[str]]:
        return [[self._words[token] for token in tokens] for tokens in texts]


def training_step(name: str, precision: str, config: TrainConfig, batch: Batch) -> Entry:
    """Hugging Face's T5 with no dropout, clipping and fused Adam. Returns the step's metrics."""
    model = _load(name, "float32")
    kind, dtype = model.device.type, getattr(torch, precision)
    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, fused=True)
    scaler = torch.amp.GradScaler(kind, FIRST_SCALE, enabled=precision == "float16")
    source_BxS, target_BxT = (
        torch.tensor(jax.device_get(x), device=model.device).long()
        for x in (batch.source_BxS, batch.target_BxT)
    )

    def step() -> dict[str, Any]:
        optimizer.zero_grad()
        with torch.autocast(kind, dtype, enabled=precision != "float32"):
            loss = model(input_ids=source_BxS, labels=target_BxT, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm)
        scaler.step(optimizer)
        scaler.update()
        return {"loss": loss.detach(), "gradient_norm": norm}

    return pytorch.entry(step)


def _load(name: str, precision: str) -> Any:
    kind: Any = transformers.T5ForConditionalGeneration
    return kind.from_pretrained(name, dtype=getattr(torch, precision)).to(pytorch.device()).eval()
