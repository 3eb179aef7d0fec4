"""What the comparisons with Hugging Face share."""

import importlib
import os

import pytest


def peer(name):
    """CI sets the variable, so that a broken installation cannot turn these tests off."""
    required = os.environ.get("REQUIRE_PEERS")
    return importlib.import_module(name) if required else pytest.importorskip(name)


def their_logits(model, batch):
    torch = peer("torch")
    source, mask, previous = (torch.tensor(x).long() for x in batch[:3])
    with torch.no_grad():
        return model(
            input_ids=source, attention_mask=mask, decoder_input_ids=previous
        ).logits.numpy()
