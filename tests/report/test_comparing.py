"""What the report concludes from a work folder, and what it refuses to compare."""

import json
import re

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from bigbird_jax.report.answers import answers, best
from bigbird_jax.report.caveats import caveats
from bigbird_jax.report.quality_tables import comparison_tables, main_table
from bigbird_jax.report.runs import read_runs
from bigbird_jax.report.sections import sections
from bigbird_jax.report.speed_tables import seconds_table
from bigbird_jax.report.trial import LOSS, ROUGE_1
from tests.report.cases import GPU, MACHINE, SIX, add_run, analysed


def only_sample(workdir):
    ((trial, timings),) = analysed(workdir).items()
    return trial, timings


def said(workdir):
    """Each answer, as one text."""
    return [" ".join([x.short, *x.details]) for x in answers(*only_sample(workdir))]


def warned(workdir):
    return " ".join(caveats(read_runs(workdir), analysed(workdir)))


def tabulated_seconds(trial, timings):
    table = main_table(trial, timings)
    place = table.columns.index("seconds")
    return {row[0]: float(row[place]) for row in table.rows if row[place] != "-"}


def plots_named(workdir, name):
    blocks = (x for each in sections(read_runs(workdir), analysed(workdir)) for x in each.blocks)
    return [x for x in blocks if getattr(x, "name", "") == name]


def scores_against_time(workdir):
    first, second = plots_named(workdir, "rouge_against_time")
    return first, second


def column(folder, key):
    lines = (folder.path / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)[key] for line in lines]


def test_the_answers_follow_the_data(tmp_path):
    for seed in range(3):
        add_run(tmp_path, "full", seed, rouge1=30, loss=2.5, seconds=4, exponent=2)
        add_run(tmp_path, "bayes", seed, rouge1=45, loss=3, seconds=1)
    best, fast, growth = said(tmp_path)
    assert "ROUGE-Lsum, bayes is best. By loss, full is best." in best
    ratio = re.search(r"Detectably faster than full: bayes \((.*?) times", fast)[1]
    assert float(ratio) == pytest.approx(4, rel=0.05)
    assert "more than linear for full; linear for bayes" in growth


def test_alike_arms_get_the_smallest_difference_that_could_have_been_found(tmp_path):
    for arm in ("full", "bayes"):
        add_run(tmp_path, arm)
    size = only_sample(tmp_path)[0].against("full", ROUGE_1)["bayes"].detectable
    best = said(tmp_path)[0]
    assert "no detectable difference" in best
    assert f"could have found, with 80% power, is {size:.2f} points" in best


def test_one_seed_speaks_only_of_these_runs_even_if_lead_has_three(tmp_path):
    add_run(tmp_path, "bayes", rouge1=50)
    for seed in range(3):
        add_run(tmp_path, "lead", seed)
    best = said(tmp_path)[0]
    assert "bayes is best in these runs" in best
    assert "One seed cannot show that an arm is better" in best


def test_a_gap_within_the_seeds_spread_is_not_a_win(tmp_path):
    for seed, loss in enumerate((3.0, 2.8, 3.2)):
        add_run(tmp_path, "bigbird", seed, loss=loss)
    add_run(tmp_path, "bayes", loss=2.85)
    assert "is best" not in said(tmp_path)[0]
    assert "bigbird, allowing for seeds; in these runs it beats bigbird." in said(tmp_path)[0]
    assert "too few, or vary too much, to rule out luck" in said(tmp_path)[0]
    (row,) = comparison_tables(only_sample(tmp_path)[0], "bigbird")[-1].rows
    assert row[2] == "better in these runs"


def test_further_seeds_of_some_arms_change_no_comparison_with_the_rest(tmp_path):
    for arm in (*SIX, "lead"):
        add_run(tmp_path, arm)
    before = only_sample(tmp_path)[0]
    assert "same seeds" not in warned(tmp_path)
    for arm, loss in (("bigbird", 2.7), ("bayes", 2.4)):
        for seed in (1, 2):
            add_run(tmp_path, arm, seed, loss=loss, rouge1=44)
    after = only_sample(tmp_path)[0]
    for compare in (lambda x: x.against("full", LOSS), lambda x: x.factors(LOSS)):
        old, new = ({k: (x.value, x.p) for k, x in compare(t).items()} for t in (before, after))
        assert old == new
    assert after.against("bigbird", LOSS)["bayes"].value == pytest.approx(-0.2, abs=0.02)
    assert after.against("lead", ROUGE_1)["bayes"].value == pytest.approx(6, abs=1.5)
    assert "did not all run with the same seeds" in warned(tmp_path)


def test_arms_that_share_no_seed_are_compared_on_all_of_theirs(tmp_path):
    for arm, seed, loss in (("full", 0, 3), ("bayes", 1, 2), ("bayes", 2, 3)):
        add_run(tmp_path, arm, seed, loss=loss)
    gap = only_sample(tmp_path)[0].against("full", LOSS)["bayes"]
    assert gap.value == pytest.approx(-0.5, abs=0.02)


def test_a_lead_that_comes_from_further_seeds_alone_is_not_a_win(tmp_path):
    for arm, seed, loss in (("full", 0, 2.9), ("bayes", 0, 3), ("bayes", 1, 2)):
        add_run(tmp_path, arm, seed, loss=loss)
    words = said(tmp_path)[0]
    assert "By loss, bayes leads, but trails full on the seeds that they share." in words
    assert "does beat" not in words


def test_neither_few_seeds_nor_a_far_arm_squeeze_the_paired_intervals_out_of_sight(tmp_path):
    runs = (("bigbird", 0, 3), ("bigbird", 1, 4), ("bayes", 0, 3), ("aft", 0, 9))
    for arm, seed, loss in runs:
        add_run(tmp_path, arm, seed, loss=loss)
    gaps = only_sample(tmp_path)[0].against("bigbird", LOSS)
    (plot,) = plots_named(tmp_path, "against_bigbird")
    axes, near = plot.figure.axes[-1], gaps["bayes"]
    across = (axes.transData + axes.transAxes.inverted()).transform
    places = (near.low, near.value, near.value + near.paper_margin, gaps["aft"].value)
    thin_end, mark, thick_end, far = (across((x, 0))[0] for x in places)
    assert thin_end < 0 < mark < thick_end - 0.02 < far < 1


def test_papers_pair_by_id_and_the_correction_covers_every_pair_and_measure(tmp_path):
    scores = {"full": 35, "bayes": 39, "lead": 35}
    folders = {arm: add_run(tmp_path, arm, rouge1=x) for arm, x in scores.items()}
    raw = stats.ttest_rel(column(folders["bayes"], "rouge1"), column(folders["full"], "rouge1"))
    path = folders["bayes"].path / "predictions.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::-1]))
    # Three pairs on four kinds of ROUGE, and one on the loss.
    expected = multipletests([raw.pvalue, *[1] * 12], method="bonferroni")[1][0]
    assert expected < 1
    assert only_sample(tmp_path)[0].against("full", ROUGE_1)["bayes"].p == pytest.approx(expected)


def test_the_factors_effects_are_recovered(tmp_path):
    for arm, loss in zip(SIX, (3.0, 3.2, 3.1, 3.5, 3.7, 3.9), strict=True):
        add_run(tmp_path, arm, loss=loss, papers=40)
    effects = only_sample(tmp_path)[0].factors(LOSS)
    assert {title: x.value for title, x in effects.items()} == pytest.approx(
        {
            "mixer: AFT vs softmax": 0.6,
            "graph: random blocks vs dense": 0.2,
            "graph: Bayesian blocks vs dense": 0.25,
            "graph: Bayesian blocks vs random blocks": 0.05,
            "interaction: random blocks vs dense": 0,
            "interaction: Bayesian blocks vs dense": 0.3,
            "interaction: Bayesian blocks vs random blocks": 0.3,
        },
        abs=0.02,
    )
    assert [x for x in effects if not effects[x].is_found] == [
        "interaction: random blocks vs dense"
    ]


def test_times_from_other_hardware_are_not_compared_and_scores_are(tmp_path):
    add_run(tmp_path, "full")
    add_run(tmp_path, "bayes", 0, result={"environment": MACHINE | {"memory_bytes": 1}})
    add_run(tmp_path, "bayes", 1, seconds=0.1, result={"environment": GPU})
    trial, (cpu, gpu) = only_sample(tmp_path)
    assert (list(cpu.log_ratios), list(gpu.log_ratios)) == (["bayes"], [])
    assert cpu.seconds["bayes"].min() > 1 > gpu.seconds["bayes"].max()
    assert trial.families[ROUGE_1].scores["bayes"].shape == (2, 12)
    assert tabulated_seconds(trial, [cpu, gpu]) == pytest.approx({"full": 2, "bayes": 2}, rel=0.1)
    assert "different hardware, so their times are not compared" in said(tmp_path)[1]
    assert "1 x Some GPU" in warned(tmp_path)


def test_a_run_held_to_one_core_is_timed_apart(tmp_path):
    add_run(tmp_path, "full")
    add_run(tmp_path, "bayes", result={"environment": MACHINE | {"cores": 1}})
    _, timings = only_sample(tmp_path)
    assert {x.hardware for x in timings} == {"Some CPU, 1 core", "Some CPU, 2 cores"}


def test_the_speed_that_is_headlined_is_that_of_the_most_transformers(tmp_path):
    add_run(tmp_path, "full", seconds=4, exponent=2)
    add_run(tmp_path, "bayes", seconds=1)
    add_run(tmp_path, "bayes", 1, rouge1=45, seconds=9, exponent=2, result={"environment": GPU})
    for arm in ("lead", "textrank"):
        add_run(tmp_path, arm, result={"environment": GPU})
    trial, timings = only_sample(tmp_path)
    assert tabulated_seconds(trial, timings) == pytest.approx({"full": 4, "bayes": 1}, rel=0.1)
    _, fast, growth = (x.short for x in answers(trial, timings))
    assert re.match(r"From \S+ s \(bayes\) to \S+ s \(full\) a summary. That is on Some CPU", fast)
    assert growth == "Growth in encoding time is more than linear for full; linear for bayes."
    assert "verdict of the first machine" in " ".join(answers(trial, timings)[2].details)
    for plot in scores_against_time(tmp_path):
        drawn = [line.get_ydata()[0] for line in plot.figure.axes[0].lines]
        assert trial.means[ROUGE_1]["bayes"].value in drawn


def test_fused_against_unfused_is_flagged(tmp_path):
    for arm, path in (("full", "cudnn"), ("bigbird", "cudnn"), ("aft", "portable")):
        add_run(tmp_path, arm, result={"attention_path": path})
    rows = seconds_table(only_sample(tmp_path)[1][0]).rows
    assert {row[0]: row[-1] for row in rows if row[-1]} == {"aft": "fused against unfused"}
    assert "(cudnn: full and bigbird; portable: aft)" in warned(tmp_path)
    assert "fused" in said(tmp_path)[1]


def test_quick_compile_says_nothing_of_speed(tmp_path):
    for arm, seconds in (("full", 9), ("bayes", 1)):
        add_run(tmp_path, arm, seconds=seconds, settings={"quick_compile": True})
    assert said(tmp_path)[1:] == ["These runs say nothing of speed: quick_compile was on."] * 2
    assert "seconds" not in main_table(*only_sample(tmp_path)).columns
    add_run(tmp_path, "aft")
    assert "The times of full/seed_0 and bayes/seed_0 are left out" in said(tmp_path)[1]
    assert "full" not in said(tmp_path)[2]


def test_a_run_on_a_busy_host_counts_for_its_scores_and_not_for_its_times(tmp_path):
    add_run(tmp_path, "bayes", 1, seconds=9, result={"stolen_share": 0.25})
    assert all("host took over 2%" in x for x in said(tmp_path)[1:])
    add_run(tmp_path, "bayes", 0, seconds=1, result={"stolen_share": 0.02})
    add_run(tmp_path, "full", seconds=2)
    trial, (real, busy) = only_sample(tmp_path)
    assert [len(arm.runs) for arm in trial.arms] == [1, 2]
    assert [[run.seed for arm in x.arms for run in arm.runs] for x in (real, busy)] == [[0, 0], [1]]
    assert real.shapes["bayes"].mean == pytest.approx(1, rel=0.1)
    assert "The times of bayes/seed_1 are left out" in said(tmp_path)[1]
    assert "The times of bayes/seed_1 (25%) say nothing" in warned(tmp_path)
    assert tabulated_seconds(trial, [real, busy]) == pytest.approx({"full": 2, "bayes": 1}, rel=0.1)
    assert ["frontier" in plot.caption for plot in scores_against_time(tmp_path)] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"papers": 8},
        {"settings": {"eval.split": "validation"}},
        {"inputs": {"scored documents": "other articles"}},
        {"edit": lambda paper: paper | {"id": paper["id"] + "b"}},
    ],
)
def test_runs_on_other_papers_are_never_paired(tmp_path, change):
    add_run(tmp_path, "full")
    add_run(tmp_path, "bayes")
    add_run(tmp_path, "aft", **change)
    assert [[x.name for x in trial.arms] for trial in analysed(tmp_path)] == [
        ["full", "bayes"],
        ["aft"],
    ]
    assert "scored on different papers" in warned(tmp_path)


def test_scores_under_two_versions_of_the_text_handling_are_flagged_and_not_pooled(tmp_path):
    add_run(tmp_path, "bayes", 0)
    add_run(tmp_path, "bayes", 1, result={"text_version": 2, "hit_limit": 5})
    assert "version 1 for bayes/seed_0; version 2 for bayes/seed_1" in warned(tmp_path)
    assert "separate rows" in warned(tmp_path)
    assert "bayes/seed_1 (5 of 12)" in warned(tmp_path)


def test_weights_kept_from_other_training_documents_are_flagged_and_not_pooled(tmp_path):
    add_run(tmp_path, "bayes", 0)
    add_run(tmp_path, "bayes", 1)
    path = tmp_path / "bayes/seed_1/run.json"
    earlier = {"earlier_inputs": {"training documents": "another"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | earlier))
    assert "other documents than data.source gives now: bayes/seed_1" in warned(tmp_path)
    assert "separate rows" in warned(tmp_path)


def test_seeds_under_other_settings_are_no_repeats(tmp_path):
    add_run(tmp_path, "bayes", 0)
    add_run(tmp_path, "bayes", 1, settings={"train.log_every": 7, "eval.timing_papers": 1})
    add_run(tmp_path, "bayes", 2, settings={"decode.beams": 4})
    names = [arm.name for arm in only_sample(tmp_path)[0].arms]
    assert names == ["bayes (seed 0, 1)", "bayes (seed 2)"]
    assert "separate rows" in warned(tmp_path)


def test_a_loss_over_other_tokens_is_compared_with_none(tmp_path):
    add_run(tmp_path, "full")
    add_run(tmp_path, "bayes")
    add_run(tmp_path, "aft", loss=1, edit=lambda paper: paper | {"loss_tokens": 8})
    trial = only_sample(tmp_path)[0]
    assert list(trial.against("full", LOSS)) == ["bayes"]
    assert list(trial.against("full", ROUGE_1)) == ["bayes", "aft"]
    assert "The loss of aft is compared with no other" in warned(tmp_path)
    assert "By loss, among the 2 arms scored on the same tokens, " in best(trial).short


def test_like_runs_get_no_warning_and_unlike_settings_or_software_do(tmp_path):
    for arm in ("full", "bayes", "bayes@attention.rounds=1", "lead"):
        add_run(tmp_path, arm)
    assert not warned(tmp_path)
    changed = {"environment": MACHINE | {"xla_flags": "-x"}}
    folder = add_run(tmp_path, "aft", settings={"train.learning_rate": 0.1}, result=changed)
    folder.write("run.json", folder.read("run.json") | {"code": {"a.py": "2"}})
    for words in ("differ in train.learning_rate", "differs in XLA_FLAGS", "the same code"):
        assert words in warned(tmp_path)


def test_a_sweeps_points_are_rows_in_the_order_of_their_values(tmp_path):
    points = [f"bayes@attention.block_size={size}" for size in (8, 64, 128)]
    for arm in ("lead", *points):
        add_run(tmp_path, arm)
    add_run(tmp_path, "mine", like="aft")
    trial, timings = only_sample(tmp_path)
    assert [row[0] for row in main_table(trial, timings).rows] == [*points, "mine", "lead"]
    assert list(trial.against(trial.baselines[0], LOSS)) == [*points[1:], "mine"]


def test_the_shape_of_the_seconds_is_that_of_the_textbook(tmp_path):
    x = np.array(column(add_run(tmp_path, "full"), "seconds"))
    shape, n, z = only_sample(tmp_path)[1][0].shapes["full"], 12, (x - x.mean()) / x.std(ddof=1)
    skew = n / (n - 1) / (n - 2) * np.sum(z**3)
    kurtosis = (n * (n + 1) / (n - 1) * np.sum(z**4) - 3 * (n - 1) ** 2) / (n - 2) / (n - 3)
    assert [*vars(shape).values()] == pytest.approx([np.median(x), x.mean(), skew, kurtosis])


def test_a_sweeps_baseline_is_the_point_with_the_studys_own_value(tmp_path):
    for arm in ("bayes", "bigbird"):
        for length in (1024, 2048):
            add_run(tmp_path, f"{arm}@data.max_input_length={length}")
    trial, (timing,) = only_sample(tmp_path)
    assert trial.baselines == [timing.baseline.name] == ["bigbird@data.max_input_length=2048"]


def test_a_setting_that_the_release_lacked_counts_as_its_default(tmp_path):
    old = add_run(tmp_path, "full", 0)
    request = old.read("run.json")
    del request["config"]["model"]["precision"]
    old.write("run.json", request)
    add_run(tmp_path, "full", 1)
    add_run(tmp_path, "full", 2, settings={"model.precision": "bfloat16"})
    trial, _ = only_sample(tmp_path)
    assert [arm.name for arm in trial.arms] == ["full (seed 0, 1)", "full (seed 2)"]
