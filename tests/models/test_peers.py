"""Agreement with Hugging Face's T5, and with PyTorch's 2017 Transformer."""

import dataclasses

import numpy as np
import pytest

from bigbird_jax.config import AttentionConfig, DataConfig, DecodeConfig
from bigbird_jax.data import batches
from bigbird_jax.data.aclsum import aclsum_source
from bigbird_jax.data.tokens import tokenize
from bigbird_jax.models.positions import relative_buckets, sinusoids
from bigbird_jax.models.pretrained import find_pretrained
from bigbird_jax.models.transformer import ModelSpec
from tests.models.cases import (
    END,
    VASWANI,
    generate,
    logits_of,
    make_batch,
    make_spec,
    random_params,
)
from tests.models.peers import peer, their_logits

pytestmark = pytest.mark.peers
NAME = "google-t5/t5-small"


@pytest.fixture(scope="module")
def t5_small():
    theirs = peer("transformers").T5ForConditionalGeneration.from_pretrained(NAME).eval()
    ours = find_pretrained(NAME)
    long, short, *_ = aclsum_source().splits["validation"]()
    papers = [long, short._replace(article=short.article[:900])]
    examples = tokenize(papers, ours.tokenizer, "summarize: ")
    batch = batches.make_batch(examples, ours.tokenizer, DataConfig("aclsum", 600, 160))
    return theirs, ModelSpec(ours.shape, AttentionConfig(), 600, 160), ours.params(), batch


def test_full_matches_t5_smalls_logits(t5_small):
    theirs, spec, params, batch = t5_small
    np.testing.assert_allclose(
        logits_of(spec, params, batch), their_logits(theirs, batch), atol=1e-3
    )


@pytest.mark.parametrize(("min_length", "ngram"), [(0, 0), (45, 3)])
@pytest.mark.usefixtures("_optimised")
@pytest.mark.thorough
def test_full_matches_t5_smalls_greedy_tokens(t5_small, min_length, ngram):
    theirs, spec, params, batch = t5_small
    source, mask = (peer("torch").tensor(x).long() for x in batch[:2])
    wanted = theirs.generate(
        source,
        attention_mask=mask,
        max_new_tokens=60,
        min_new_tokens=min_length,
        no_repeat_ngram_size=ngram,
        pad_token_id=END,
    ).numpy()[:, 1:]
    got = generate(spec, params, batch, DecodeConfig(1, min_length, 60, no_repeat_ngram=ngram))
    np.testing.assert_array_equal(got[:, : wanted.shape[1]], wanted)


def test_the_tokenizer_matches_t5_smalls():
    theirs, ours = peer("transformers").AutoTokenizer.from_pretrained(NAME), find_pretrained(NAME)
    text = next(aclsum_source().splits["validation"]()).summary
    assert [*ours.tokenizer.encode(text), END] == theirs(text).input_ids
    assert not {0, END, 32099} & set(ours.tokenizer.encode("a </s> b <pad> <extra_id_0>"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("buckets", "distance"), [(32, 128), (8, 12), (64, 256)])
def test_relative_buckets_match_t5s(causal, buckets, distance):
    attention = peer("transformers").models.t5.modeling_t5.T5Attention
    offsets = peer("torch").arange(-400, 401)
    wanted = attention._relative_position_bucket(offsets, not causal, buckets, distance).numpy()
    ours = relative_buckets(buckets, distance, causal)
    np.testing.assert_array_equal(np.pad(ours, 400 - len(ours) // 2, mode="edge"), wanted)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("norm_position", ["post", "pre"])
def test_the_2017_options_match_pytorchs_transformer(norm_position):
    torch, batch = peer("torch"), make_batch()
    spec = make_spec(shape=dataclasses.replace(VASWANI, norm_position=norm_position))
    params = random_params(spec)
    p = {name: torch.tensor(np.asarray(x)) for name, x in params.items()}
    theirs = torch.nn.Transformer(
        16,
        2,
        2,
        2,
        32,
        0.0,
        layer_norm_eps=1e-6,
        batch_first=True,
        norm_first=norm_position == "pre",
    )
    weights = {}
    for side, sublayers in (
        ("encoder", ["attention", "mlp"]),
        ("decoder", ["attention", "cross", "mlp"]),
    ):
        if norm_position == "post":
            getattr(theirs, side).norm = None
        else:
            weights[f"{side}.norm.weight"] = p[f"{side}/final_norm/scale"]
            weights[f"{side}.norm.bias"] = p[f"{side}/final_norm/bias"]
        for i in range(2):
            weights |= torch_layer(torch, p, side, sublayers, i)
    theirs.load_state_dict(weights)

    def embed(tokens):
        positions = torch.tensor(np.asarray(sinusoids(np.arange(tokens.shape[1]), 16)))
        return 4 * p["embedding"][torch.tensor(tokens).long()] + positions

    padding = torch.tensor(~batch.source_mask_BxS)
    wanted = (
        theirs(
            embed(batch.source_BxS),
            embed(batch.previous_BxT),
            tgt_mask=theirs.generate_square_subsequent_mask(20),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        @ p["embedding"].T
    )
    np.testing.assert_allclose(logits_of(spec, params, batch), wanted.detach(), atol=1e-4)


def torch_layer(torch, p, side, sublayers, i):
    def ours(name, part):
        return p[f"{side}/layers/{name}/{part}"][i].t()

    layer = {}
    for part, own, own_norm in (("weight", "kernel", "scale"), ("bias", "bias", "bias")):
        layer[f"linear1.{part}"] = ours("mlp/hidden", own)
        layer[f"linear2.{part}"] = ours("mlp/out", own)
        for number, name in enumerate(sublayers, 1):
            layer[f"norm{number}.{part}"] = ours(f"{name}_residual/norm", own_norm)
        for name, module in zip(sublayers[:-1], ("self_attn", "multihead_attn"), strict=False):
            qkv = [ours(f"{name}/{x}", own) for x in ("query", "key", "value")]
            layer[f"{module}.in_proj_{part}"] = torch.cat(qkv)
            layer[f"{module}.out_proj.{part}"] = ours(f"{name}/out", own)
    return {f"{side}.layers.{i}.{name}": x for name, x in layer.items()}
