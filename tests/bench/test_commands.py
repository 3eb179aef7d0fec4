"""Each benchmark from its command line, at a tiny size."""

import json
import pkgutil
import sys

import jax
import numpy as np
import pytest

from bigbird_jax.bench import process, workload
from bigbird_jax.bench.display import format_results
from bigbird_jax.bench.race import Entry
from bigbird_jax.bench.settings import AttentionSettings
from experiments import bench
from tests.models.peers import peer
from tests.study.cases import small_tokenizer

HEADS = "--block-size 4 --heads 2 --head-dim 8 --repeats 2"
# Compiling FlexAttention takes longer than all these tests together.
ATTENTION = f"attention {HEADS} --length 48 --long-length 48 --without flex"


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(process, "call", lambda name, *given: pkgutil.resolve_name(name)(*given))


@pytest.fixture(scope="module")
def tiny_t5(tmp_path_factory):
    transformers, folder = peer("transformers"), tmp_path_factory.mktemp("t5")
    ours = small_tokenizer()
    peer("torch").manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(vocab_size=ours.vocab_size, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    # So that it does not write the start token, which CTranslate2 counts in no trigram.
    model.shared.weight.data[0] *= 0.01
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(ours.to_json())
    pad, end, unknown = list(json.loads(ours.to_json())["model"]["vocab"])[:3]
    marks = {"pad_token": pad, "eos_token": end, "unk_token": unknown}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **marks}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def results_of(command, capsys):
    assert bench.main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def missing(results):
    return {x["name"] for table in results["tables"] for x in table["entries"] if x["missing"]}


@pytest.mark.peers
def test_attention_agrees_with_its_peers_and_gives_every_ratio(capsys, monkeypatch):
    # Each arm is four programs to compile.
    monkeypatch.setattr("bigbird_jax.bench.attention.WITHOUT_BIAS", ("bigbird+remainder",))
    monkeypatch.setattr("bigbird_jax.bench.attention.WITH_BIAS", ("aft",))
    peer("transformers")
    results = results_of(f"{ATTENTION} --only forward backward", capsys)
    assert missing(results) == {"flex"}
    unmeasured = [x["ratio"] for x in results["ratios"] if x["value"] is None]
    assert unmeasured == ["forward, 48 tokens: speed of bigbird over flex"]
    # Two global rows of 12 blocks; 10 rows of 8, of which the outer two overlap a global block.
    one_product_each = 2 * (24 + 80 - 2) * 2 * 4 * 4 * 8
    assert [x["floor"]["flops"] / one_product_each for x in results["tables"]] == [2, 7]
    assert "flex is missing: left out" in format_results(results)


@pytest.mark.peers
def test_a_wrong_peer_ends_the_command_with_no_figures(capsys, monkeypatch):
    peer("torch")
    monkeypatch.setattr("bigbird_jax.bench.attention_peers.sdpa", lambda: lambda q, k, v: v)
    assert bench.main(f"{ATTENTION} --only forward".split()) == 1
    output = capsys.readouterr()
    assert (output.out, "error: sdpa differs from ours" in output.err) == ("", True)


def test_without_pytorch_the_peers_are_missing(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "bigbird_jax.bench.attention_peers", raising=False)
    monkeypatch.setattr(
        "bigbird_jax.bench.attention._add", lambda race, *_: race.add("bigbird", Entry(list))
    )
    assert missing(results_of(f"{ATTENTION} --only backward", capsys)) == {
        "sdpa",
        "flex",
        "huggingface",
    }


def test_the_blocks_given_to_flexattention_are_those_that_we_attend():
    inputs = workload.make_inputs(AttentionSettings("float32", 4, 2, 8, 48), 48).without_bias()
    ours = workload.forward("bigbird", 4)(inputs)
    connected = workload.connected_blocks(np.asarray(ours.extra[0])).repeat(4, 1).repeat(4, 2)
    wanted = jax.nn.dot_product_attention(*inputs.qkv, mask=connected[None])
    np.testing.assert_allclose(ours.output, wanted, atol=1e-5)


@pytest.mark.peers
@pytest.mark.slow
def test_the_model_agrees_with_its_peers(tiny_t5, capsys):
    peer("ctranslate2")
    sizes = "--length 48 --summary-length 6 --block-size 4 --repeats 1 --only greedy train"
    results = results_of(f"model --model {tiny_t5} {sizes}", capsys)
    assert not missing(results)
    assert [x["value"] > 0 for x in results["ratios"]] == [True] * 10


@pytest.mark.peers
@pytest.mark.slow
def test_scaling_measures_attention_and_the_encoder_and_draws_them(tiny_t5, tmp_path, capsys):
    sizes = "--lengths 64 256 --fit-from 64 --full-up-to 64 --arms aft full --milliseconds 1"
    plot = tmp_path / "plot.svg"
    results = results_of(f"scaling {HEADS} {sizes} --model {tiny_t5} --plot {plot}", capsys)
    assert [(x["arm"], x["length"]) for x in results["points"]] == [
        ("aft", 64),
        ("full", 64),
        ("aft", 256),
    ]
    # At the least: q, k, v and the output.
    assert all(x["memory_bytes"] > 4 * x["length"] * 2 * 8 * 4 for x in results["points"])
    assert results["encoders"][0]["peak_memory_bytes"] > 0
    assert "peak GB" in format_results(results)
    assert "tokens" in plot.read_text()
