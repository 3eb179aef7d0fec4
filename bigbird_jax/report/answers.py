"""The three questions that open the report, answered in sentences."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from bigbird_jax.report.arms import grouped
from bigbird_jax.report.inference import POWER, Effect
from bigbird_jax.report.speed import LINEAR_WITHIN, Timing, flaws, has_mixed_kernels
from bigbird_jax.report.trial import LOSS, ROUGE_1, Measure, Trial
from bigbird_jax.report.wording import figures, listed, number, with_margin

QUESTIONS = (
    "Which arm summarizes best?",
    "How fast is each?",
    "Does its time grow linearly with length?",
)
NOT_TIMED = "These runs say nothing of speed: {}."


@dataclasses.dataclass(frozen=True)
class Answer:
    """A question, its answer in a line, and the grounds."""

    question: str
    short: str
    details: list[str]


def answers(trial: Trial, timings: Sequence[Timing]) -> list[Answer]:
    """For one sample of papers."""
    real = [timing for timing in timings if not timing.flaw]
    if not real:
        short = NOT_TIMED.format(flaws(timings))
        return [best(trial), *(Answer(question, short, []) for question in QUESTIONS[1:])]
    fast = _fastest(real)
    for flaw, group in grouped((x for x in timings if x.flaw), lambda x: x.flaw).items():
        labels = (run.label for timing in group for arm in timing.arms for run in arm.runs)
        fast.details.append(f"The times of {listed(labels)} are left out: {flaw}.")
    return [best(trial), fast, _linearity(real)]


def best(trial: Trial) -> Answer:
    """By ROUGE-1 and by loss, and by any other measure that has a winner."""
    if len(trial.contenders) == 1:
        name, besides = trial.contenders[0], ", upper bounds aside" * (len(trial.arms) > 1)
        score = number(trial.means[ROUGE_1][name].value, 1)
        short = f"There is nothing to compare{besides}: only {name} has scores on these papers."
        return Answer(QUESTIONS[0], short, [f"Its ROUGE-1 is {score}."])
    if trial.num_papers == 1:
        return Answer(QUESTIONS[0], "One paper cannot tell the arms apart.", [])
    titles: dict[str, list[str]] = {}
    details = []
    for measure in trial.families:
        gaps = trial.against(trial.leader(measure), measure)
        gaps = {name: gap for name, gap in gaps.items() if name in trial.contenders}
        has_winner = all(gap.is_found for gap in gaps.values())
        if gaps and (has_winner or measure in (ROUGE_1, LOSS)):
            verdict = _verdict(trial.leader(measure), gaps, measure)
            if measure is LOSS and trial.other_losses:
                verdict = f"among the {len(gaps) + 1} arms scored on the same tokens, {verdict}"
            titles.setdefault(verdict, []).append(measure.title)
            if measure in (ROUGE_1, LOSS):
                details.append(_grounds(trial, measure, gaps))
    short = " ".join(f"By {listed(each)}, {verdict}." for verdict, each in titles.items())
    return Answer(QUESTIONS[0], short, details + _on_seeds(trial))


def _ahead(gaps: dict[str, Effect], measure: Measure) -> list[str]:
    """Those that beat the leader on the seeds that they share with it, if it has others too."""
    return [name for name, gap in gaps.items() if measure.better * gap.value > gap.paper_margin]


def _verdict(leader: str, gaps: dict[str, Effect], measure: Measure) -> str:
    if ahead := _ahead(gaps, measure):
        return f"{leader} leads, but trails {listed(ahead)} on the seeds that they share"
    tied = [name for name, gap in gaps.items() if not gap.is_found]
    if not tied:
        scope = "" if all(gap.counts_seeds for gap in gaps.values()) else " in these runs"
        return f"{leader} is best{scope}"
    others = listed(tied, "or") if len(tied) < 3 else f"{len(tied)} of the {len(gaps)} other arms"
    if len(tied) == len(gaps) > 1:
        others = "any other arm"
    verdict = f"no detectable difference between {leader}, which leads, and {others}"
    if lucky := [name for name in tied if gaps[name].is_found_in_these_runs]:
        beaten = listed(lucky) if len(lucky) < 3 else f"{len(lucky)} of them"
        verdict += f", allowing for seeds; in these runs it beats {beaten}"
    return verdict


def _grounds(trial: Trial, measure: Measure, gaps: dict[str, Effect]) -> str:
    leader, means = trial.leader(measure), trial.means[measure]
    gaps = dict(sorted(gaps.items(), key=lambda item: abs(item[1].value)))

    def scored(names: Iterable[str], joint: str = "and") -> str:
        return listed((f"{x} ({number(means[x].value, measure.digits)})" for x in names), joint)

    extreme = "highest" if measure.better > 0 else "lowest"
    sentences = [f"The {extreme} {measure.title} is that of {scored([leader])}."]
    if ahead := _ahead(gaps, measure):
        sentences.append(f"On the seeds that they share, it trails {scored(ahead)}.")
        gaps = {name: gap for name, gap in gaps.items() if name not in ahead}
    if beaten := [name for name, gap in gaps.items() if gap.is_found]:
        sentences.append(f"It is detectably better than {scored(beaten)}.")
    if tied := [name for name in gaps if name not in beaten]:
        sentences.append(f"It cannot be told from {scored(tied, 'or')}.")
        sentences.append(_sensitivity([gaps[name] for name in tied], measure))
    if lucky := [name for name in tied if gaps[name].is_found_in_these_runs]:
        sentences.append(
            f"Its trained model does beat that of {listed(lucky)} on these papers, but the seeds "
            "are too few, or vary too much, to rule out luck."
        )
    return " ".join(sentences)


def _sensitivity(gaps: Sequence[Effect], measure: Measure) -> str:
    sizes = [gap.detectable for gap in gaps if math.isfinite(gap.detectable)]
    if not sizes:
        return (
            "The gap is the same on every paper, so the smallest difference that the study could "
            "have found is unknown."
        )
    low, high = (number(f(sizes), measure.digits + 1) for f in (min, max))
    unit = "nats a token" if measure is LOSS else "points"
    size = f"{low} {unit}" if low == high else f"{low} to {high} {unit}, depending on the pair"
    return (
        f"The smallest difference that the study could have found, with {POWER:.0%} power, "
        f"is {size}."
    )


def _on_seeds(trial: Trial) -> list[str]:
    trained = [arm for arm in trial.arms if not arm.is_fixed]
    single = [arm.name for arm in trained if len(arm.runs) == 1]
    if not single:
        return ["This allows for both the papers and the seeds."] if trained else []
    if not trial.counts_seeds:
        return [
            "One seed cannot show that an arm is better. It shows only that one trained model is "
            "better than another: a second training run might reverse any gap. Run several seeds "
            "to rank the arms."
        ]
    repeated = [arm.name for arm in trained if len(arm.runs) > 1]
    return [
        f"This allows for both the papers and the seeds, but only {listed(repeated)} had several "
        "seeds. One seed cannot show how much an arm varies between training runs, so the others "
        "are assumed to vary as much. If one is less steady, its gaps are less sure than they look."
    ]


def _fastest(timings: Sequence[Timing]) -> Answer:
    details = []
    for timing in timings:
        medians = sorted((x.median, name) for name, x in timing.shapes.items())
        each = listed(f"{name} ({figures(seconds)})" for seconds, name in medians)
        details.append(f"Median seconds for a summary on {timing.hardware}: {each}.")
        details += _against_baseline(timing)
    timing = timings[0]
    models = [x for x in timing.arms if x.has_model] or timing.arms
    ends = sorted((timing.shapes[arm.name].median, arm.name) for arm in models)
    first, last = (f"{figures(seconds)} s ({name})" for seconds, name in (ends[0], ends[-1]))
    short = f"A summary takes {first}." if len(ends) == 1 else f"From {first} to {last} a summary."
    if len(timings) > 1:
        short += (
            f" That is on {timing.hardware}. Other runs were timed on different hardware, so their "
            "times are not compared with these."
        )
    return Answer(QUESTIONS[1], short, details)


def _against_baseline(timing: Timing) -> list[str]:
    baseline = timing.baseline.name
    ratios = {
        arm.name: timing.log_ratios[arm.name]
        for arm in timing.arms
        if arm is not timing.baseline and arm.has_model
    }
    sentences = []
    for word, sign in (("faster", -1), ("slower", 1)):
        found = {k: x for k, x in ratios.items() if x.is_found and sign * x.value > 0}
        if found:
            each = listed(f"{k} ({math.exp(abs(x.value)):.2f} times)" for k, x in found.items())
            sentences.append(f"Detectably {word} than {baseline}: {each}.")
    if tied := {name: x for name, x in ratios.items() if not x.is_found}:
        sentences.append(f"No detectable difference from {baseline}: {listed(tied)}.")
        if (least := min(x.detectable for x in tied.values())) < math.log(100):
            sentences.append(
                f"The study could have found a ratio of {math.exp(least):.2f} at best."
            )
    if not all(x.counts_seeds for x in ratios.values()):
        sentences.append(
            "Each arm was timed in one run, so a busy machine would pass for a slow arm."
        )
    if has_mixed_kernels(timing.arms):
        sentences.append(
            "Some arms ran fused attention kernels and others did not, so a gap between those is "
            "partly one of implementation."
        )
    return [" ".join(sentences)] if sentences else []


def _linearity(timings: Sequence[Timing]) -> Answer:
    timings = [timing for timing in timings if timing.growth]
    if not timings:
        details = [
            "The trial needs eval.timing_papers above 0, and papers long enough to fill two of "
            "its eval.timing_lengths. Runs from before it existed have none."
        ]
        return Answer(QUESTIONS[2], "Not measured: no run has a trial of lengths.", details)
    details = []
    verdicts: dict[str, str] = {}
    for timing in timings:
        encoding = {name: parts["encoding"] for name, parts in timing.growth.items()}
        where = f" on {timing.hardware}" * (len(timings) > 1)
        for verdict, group in grouped(encoding.items(), lambda item: item[1].verdict).items():
            each = (f"{name} ({with_margin(growth.exponent, 2)})" for name, growth in group)
            details.append(f"{verdict.capitalize()}{where}: {listed(each)}.")
        verdicts |= {name: x.verdict for name, x in encoding.items() if name not in verdicts}
    if sum(len(timing.growth) for timing in timings) > len(verdicts):
        details.append("The answer gives an arm the verdict of the first machine that lists it.")
    counts = [
        f"{verdict} for {listed(names) if len(names) < 3 else f'{len(names)} arms'}"
        for verdict, names in grouped(verdicts, verdicts.get).items()
    ]
    fits = [parts for timing in timings for parts in timing.growth.values()]
    lengths = [n for parts in fits for n in parts["encoding"].lengths]
    whole = sorted(parts["whole summary"].exponent.value for parts in fits)
    ends = " to ".join(dict.fromkeys(number(x, 2) for x in (whole[0], whole[-1])))
    details.append(
        "These are exponents of the time to encode, with 95% intervals: 1 is linear and 2 "
        f"quadratic, and up to {1 + LINEAR_WITHIN} counts as linear. They come from "
        f"the same papers cut to between {min(lengths):,} and {max(lengths):,} tokens, and say "
        f"nothing of longer ones. For a whole summary of fixed length the exponent is {ends}."
    )
    return Answer(QUESTIONS[2], f"Growth in encoding time is {'; '.join(counts)}.", details)
