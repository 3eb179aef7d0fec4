"""A user's own selectors, mixers and systems, with options, parameters and losses."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bigbird_jax import Summarizer
from bigbird_jax.attention import BlockPattern, BlockSelector, WithParams, attend
from bigbird_jax.config import RunConfig, arm_config, build_config, plugins
from bigbird_jax.config.arms import with_changes
from bigbird_jax.models.layers import NO_DROPOUT
from bigbird_jax.runtime.errors import UserError
from bigbird_jax.systems.transformer import EncoderDecoder
from examples.linear_mixer import LinearAttention
from experiments import selectors
from tests.attention.cases import inputs
from tests.models.cases import T5, logits_of, make_batch, make_spec, random_params
from tests.study.cases import ROOT, predictions_of, records, rows_of, run, write_corpus

GATE, LINEAR = "examples.learned_gate:Gate", "examples.linear_mixer:LinearAttention"
HERE = __name__


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("learned") / "work"
    write_corpus(workdir.parent / "corpus")
    process = run(
        workdir,
        "gate,cues",
        "--config.overrides.cues.system=my_system:CueWords",
        "--config.system_options.sentences=2",
        config="examples/learned_study.py",
    )
    assert process.returncode == 0, process.stderr
    return workdir


@pytest.mark.slow
def test_a_selectors_parameters_are_trained_saved_and_restored(learned):
    summarizer = Summarizer(learned / "gate/seed_0")
    query = summarizer.system.params["encoder/layers/attention/selector/query"]
    assert query.shape == (2, 2, 32, 8)
    assert abs(query).max((2, 3)).min() > 0
    articles = {row["id"]: row["article"] for row in records(4, "test")}
    line = predictions_of(learned, "gate")[0]
    assert summarizer.system.summarize(articles[line["id"]]).text == line["prediction"]

    events = EventAccumulator(str(learned / "tensorboard/gate/seed_0")).Reload()
    tags = [*events.Tags()["scalars"], *events.Tags()["tensors"]]
    assert {"train/encoder/selector/distillation", "validation/attention_mass"} <= set(tags)


@pytest.mark.slow
def test_the_selectors_command_measures_a_selector_as_it_was_trained(learned, capsys):
    line = ["--model", learned / "gate/seed_0", "--data", learned.parent / "corpus", "--json"]
    line += ["--no-kl", "--documents", "1", "--selectors", "own,learned_gate:Gate@rank=4,pooled"]
    assert selectors.main(list(map(str, line))) == 0
    output, errors = capsys.readouterr()
    own, fresh, pooled = (x["mass"] for x in json.loads(output)["selectors"].values())
    assert fresh["value"] == pytest.approx(pooled["value"], rel=1e-5)
    assert own["value"] != pytest.approx(pooled["value"], rel=1e-5)
    assert errors.count("are not trained") == 1


@pytest.mark.slow
def test_a_users_system_is_an_arm_and_summarizes_from_its_folder(learned):
    assert rows_of(learned)["cues"]["rouge1"] > 0
    articles = {row["id"]: row["article"] for row in records(4, "test")}
    line = predictions_of(learned, "cues")[0]
    assert len(line["prediction"].splitlines()) == 2
    result = Summarizer(learned / "cues/seed_0").summarize(articles[line["id"]])
    assert result.text == line["prediction"]


@pytest.mark.slow
def test_the_linear_study_trains(grid):
    small = "data.source=corpus", "train.steps=40", "train.eval_every=0", "eval.num_examples=2"
    flags = [f"--config.{x}" for x in ("arms=linear", *small)]
    grid(f"--config={ROOT}/examples/linear_study.py", *flags, workdir="new")
    assert rows_of(Path("new"))["linear"]["eval_loss"] < 0.8 * np.log(290)


def test_a_selectors_loss_trains_it_and_leaves_the_model_alone():
    spec, batch = make_spec(graph=GATE, graph_options={"rank": 2}), make_batch()

    def loss(params):
        return spec.bind(params).losses(batch, 0, NO_DROPOUT, False)[
            "encoder/selector/distillation"
        ]

    gradient = jax.jit(jax.grad(loss))(random_params(spec))
    moved = {name.rpartition("attention/")[2] for name, x in gradient.items() if x.any()}
    assert moved == {"selector/query", "selector/key"}


def test_a_linear_time_form_is_used_and_equals_its_definition():
    q, k, v, mask = inputs((96, 70))
    projection = np.random.default_rng(0).normal(size=(q.shape[2], q.shape[3], 5))
    mixer = WithParams(LinearAttention(5), {"projection": jnp.asarray(projection)})

    def call(q, k, v):
        return attend(q, k, v, mixer=mixer, mask=mask, scale=1).output

    phi_q, phi_k = (jax.nn.elu(np.einsum("blhd,hdf->blhf", x, projection)) + 1 for x in (q, k))
    weight = np.einsum("bthf,bshf,bs->bhts", phi_q, phi_k, mask)
    wanted = np.einsum("bhts,bshd->bthd", weight / weight.sum(3, keepdims=True), v)
    np.testing.assert_allclose(call(q, k, v)[mask], wanted[mask], atol=1e-5)
    assert "96,96]" not in str(jax.make_jaxpr(call)(q, k, v))


def test_a_mixers_parameters_serve_step_by_step_decoding():
    spec, batch = make_spec(mixer=LINEAR), make_batch((24,), (5,))
    params = random_params(spec)

    def stepwise(params):
        model = spec.bind(params)
        memory, _ = model.encode(batch.source_BxS, batch.source_mask_BxS)
        step, cache = model.start_decoding(memory, batch.source_mask_BxS, 1, 5)
        tokens = (batch.previous_BxT.T[:, :, None], jnp.arange(5))
        return jax.lax.scan(lambda cache, x: step(*x, cache)[::-1], cache, tokens)[1][:, 0, 0]

    wanted = logits_of(spec, params, batch)[0]
    np.testing.assert_allclose(jax.jit(stepwise)(params), wanted, atol=1e-4)


def test_options_reach_a_plug_in_from_flags_and_sweeps():
    study = build_config(
        {
            "arms": "gate,bayes,full",
            "overrides.gate.attention.graph": GATE,
            "attention.graph_options.exploration": "2",
            "sweep.attention.graph_options.rank": "4,8",
        }
    )
    found = [plugins.configured(arm_config(study, x).attention, "graph") for x in study.arms]
    assert sorted(x.rank for x in found if hasattr(x, "rank"))[:2] == [4, 8]
    assert [x.exploration for x in found if hasattr(x, "exploration")] == [2.0]
    assert found.count(None) == 1


def test_an_arms_field_wins_over_the_studys_option_of_the_same_meaning():
    study = build_config({"arms": "bayes@attention.rounds=1", "attention.graph_options.rounds": 2})
    assert plugins.configured(arm_config(study, study.arms[0]).attention, "graph").rounds == 1


def scores_for_picks(head):
    return head.mean(head.q) @ head.mean(head.k).T


def forgets_partial(q, k, v, bias, visible):
    return v[: len(q)]


def misspells(head):
    return head.queries


@dataclasses.dataclass(frozen=True)
class LossPerRow(BlockSelector):
    def __call__(self, head):
        return head.best(scores_for_picks(head))

    def losses(self, head):
        return {"rows": head.q.mean((1, 2))}


@dataclasses.dataclass(frozen=True)
class BareParameter(LossPerRow):
    def init(self, key, sizes):
        return jnp.zeros(3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"graph": f"{HERE}:scores_for_picks"}, ["scores_for_picks", "integer", "float32"]),
        ({"mixer": f"{HERE}:forgets_partial"}, ["forgets_partial", "Partial"]),
        ({"graph": f"{HERE}:misspells"}, ["misspells", "queries", "test_plug_ins.py, line"]),
        ({"graph": f"{HERE}:LossPerRow"}, ["LossPerRow.losses", "scalars"]),
        ({"graph": f"{HERE}:BareParameter"}, ["BareParameter.init", "dictionary"]),
        ({"graph": "no_such_file:gate"}, ["no_such_file:gate", "import"]),
        ({"graph": GATE, "graph_options.rnak": 2}, ["rnak", "rank"]),
        ({"graph": GATE, "graph_options.rank": "many"}, ["graph_options.rank", "whole number"]),
    ],
)
def test_a_faulty_plug_in_gets_one_message_that_names_it(changes, named):
    def check():
        changed = {f"attention.{name}": value for name, value in changes.items()}
        small = {
            "data.max_input_length": 32,
            "data.max_target_length": 4,
            "attention.block_size": 4,
        }
        EncoderDecoder.check(with_changes(RunConfig(), small | changed), T5)

    with pytest.raises(UserError) as caught:
        check()
    assert "\n" not in str(caught.value)
    assert [word for word in named if word not in str(caught.value)] == []


def test_attend_takes_a_class_with_its_parameters():
    @dataclasses.dataclass(frozen=True)
    class Favourite(BlockSelector):
        def __call__(self, head):
            return head.best(jnp.broadcast_to(self.params["score"], head.graph.open_NxN.shape))

    q, k, v, _ = inputs((40,), heads=2)
    selector = WithParams(Favourite(), {"score": jnp.eye(10)[jnp.array([7, 8])]})
    picks = attend(q, k, v, pattern=BlockPattern(4, 3, 1, 1), selector=selector).extra
    assert picks[0, :, 2:5, 0].tolist() == [[7] * 3, [8] * 3]
