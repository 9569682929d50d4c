"""Scoring a program on labelled runs, by the same `cut` that a call makes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import dspy
import numpy as np

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import question_key
from spin_dspy.errors import InputError
from spin_dspy.lm.usage import Usage, active_meters, metered
from spin_dspy.optimizers.calls import CallCache, map_with_progress, require_health
from spin_dspy.optimizers.measures import (
    Interval,
    Kept,
    auc,
    baselines,
    intervals,
    measure,
    needed_steps,
    needless_steps,
    scenario_scores,
)
from spin_dspy.program import Spin
from spin_dspy.scorers.critics import NO_VERDICT
from spin_dspy.scorers.general import GeneralGate
from spin_dspy.selection import Selection

CURVE_POINTS = 100
STANDARD_ERRORS = 1.645  # a win must be by more than luck would give

Row = dict[str, Any]

logger = logging.getLogger(__name__)


def labelled_runs(runs: Sequence[Run]) -> list[Run]:
    labelled = [run for run in runs if run.label and run.steps]
    if not labelled:
        raise InputError(
            f"none of the {len(runs)} runs has a label. Have a model write labels with "
            "`spin-dspy label LOGS --lm MODEL --out outcomes.jsonl`, or fill in the sheet from "
            "`spin-dspy label LOGS --out outcomes.csv`. Then add --outcomes with that file."
        )
    return labelled


def uncut(runs: Sequence[Run]) -> list[Run]:
    """Plans that were already cut say little about savings, so they count only if alone."""
    return [run for run in runs if not run.already_cut] or list(runs)


def unseen_by(spin: Spin, runs: Sequence[Run]) -> list[Run]:
    trained_on = set(spin.origin.trained_on)
    unseen = [run for run in runs if question_key(run.query) not in trained_on]
    if isinstance(gate := spin.gate, GeneralGate):
        return [run for run in unseen if not gate.encoder.was_trained_on(run.query)]
    return unseen


@dataclass(frozen=True)
class Cuts:
    """How a program, or a fixed rule, cut some runs, and what each cut cost."""

    runs: Sequence[Run]
    kept: Kept
    selections: Sequence[Selection] = ()
    costs: Sequence[Usage] = field(default=())

    @property
    def usage(self) -> Usage:
        return sum(self.costs, Usage())

    @property
    def lifted(self) -> list[dict[int, float]]:
        return [selection.lifted for selection in self.selections]

    @property
    def failures(self) -> list[str]:
        """The cause for each plan on which the critic gave no verdict."""
        failed = (each.scores for each in self.selections if each.scores.by == "failure")
        return [scores.rationale.removeprefix(NO_VERDICT) for scores in failed]

    @property
    def auc(self) -> float | None:
        scores = [list(row.values()) for row in self.lifted]
        return auc(self.runs, scores) if scores else None

    def at(self, threshold: float) -> "Cuts":
        """The same scores at another threshold."""
        selections = [replace(each, threshold=threshold) for each in self.selections]
        return Cuts(self.runs, [each.kept for each in selections], selections, self.costs)

    def sweep(self) -> list["Cuts"]:
        """At thresholds from the one that keeps all to the one that keeps least."""
        scores = np.unique([0, *(s for each in self.selections for s in each.lifted.values())])
        return [self.at(score) for score in (*scores[:: len(scores) // CURVE_POINTS + 1], 1.0)]

    def row(self, name: str) -> Row:
        plans, usage = len(self.runs) or 1, self.usage
        return {
            "name": name,
            "auc": self.auc,
            **asdict(measure(self.runs, self.kept)),
            "critic_share": sum(each.scores.by == "critic" for each in self.selections) / plans,
            "calls_per_plan": usage.calls / plans,
            "tokens_per_plan": (usage.tokens_sent + usage.tokens_received) / plans,
        }


def assured_gain(new: Cuts, old: Cuts, call_price: float) -> float:
    """The gain in `cut_score`, less the price of the extra calls and a margin for luck."""
    gains = scenario_scores(new.runs, new.kept) - scenario_scores(old.runs, old.kept)
    waste = sum(len(needless_steps(run)) for run in new.runs) or 1
    price = call_price * (new.usage.calls - old.usage.calls) / waste
    margin = STANDARD_ERRORS * np.std(gains) * len(gains) ** 0.5 if len(gains) else 0
    return float(gains.sum() - price - margin)


def cut_runs(
    spin: Spin, runs: Sequence[Run], threads: int = 1, cache: CallCache | None = None
) -> Cuts:
    """Cut each plan as it was logged, before any mending.

    A run's own scenario is kept out of the demos and the memory. A call that `cache` has seen is
    not made again, but counts in the plan's cost.
    """
    calls = cache or CallCache()

    def cut(run: Run) -> tuple[Selection, Usage]:
        used: list[Usage] = []
        with dspy.context(spin_scenario=run.scenario, spin_cache=partial(calls.ask, used)):
            selection = spin.cut(run.query, run.steps)
        for meter in active_meters():
            require_health(meter)
        return selection, sum(used, Usage())

    with spin.model(), metered(strict=True), dspy.context(spin_brief=True):
        done = map_with_progress(cut, runs, threads, "plans")
    selections = [selection for selection, _ in done]
    return Cuts(runs, [each.kept for each in selections], selections, [cost for _, cost in done])


@dataclass(frozen=True)
class Evidence:
    """What a user needs to judge one program on one set of runs."""

    runs: int
    scenarios: int
    synthetic: bool
    measures: Row
    intervals: dict[str, Interval]
    baselines: list[Row]
    by_source: list[Row]
    curve: list[tuple[float, float]]  # premature, waste removed
    wrong_stops: list[Row]


def baseline_rows(runs: Sequence[Run]) -> list[Row]:
    return [Cuts(runs, kept).row(name) for name, kept in baselines(runs).items()]


def warn_of_failures(name: str, cuts: Cuts) -> None:
    if failures := cuts.failures:
        share = f"{len(failures)} of {len(cuts.runs)} plans"
        logger.warning("%s gave no verdict on %s, which ran whole: %s", name, share, failures[-1])


def gather(cuts: Cuts) -> Evidence:
    warn_of_failures("The critic", cuts)
    pairs = list(zip(cuts.runs, cuts.kept, strict=True))
    sources = defaultdict(list)
    for run, kept in pairs:
        sources[run.source].append((run, kept))
    # Of thresholds with the same share of premature stops, the last removes the most waste.
    swept = (measure(each.runs, each.kept) for each in cuts.sweep())
    curve = {m.premature or 0.0: m.waste_removed for m in swept if m.waste_removed is not None}
    return Evidence(
        runs=len(pairs),
        scenarios=len({run.scenario for run in cuts.runs}),
        synthetic=any(run.synthetic for run in cuts.runs),
        measures=cuts.row("this program"),
        intervals=intervals(cuts.runs, cuts.kept),
        baselines=baseline_rows(cuts.runs),
        by_source=[
            {"source": source, "runs": len(group), **asdict(measure(*zip(*group, strict=True)))}
            for source, group in sorted(sources.items())
        ],
        curve=list(curve.items()),
        wrong_stops=[
            {
                "run": run.name,
                "query": run.query,
                "kept": len(kept),
                "covered_at": run.covered_at,
                "lost": lost,
                "last_kept": run.steps[max(kept) - 1].task,
                "first_skipped": run.steps[lost[0] - 1].task,
            }
            for run, kept in pairs
            if (lost := sorted(needed_steps(run).difference(kept)))
        ],
    )


def against_baseline(new: Cuts, baseline: Spin, threads: int) -> Row | None:
    """Compare on the runs that the baseline did not see either."""
    runs = unseen_by(baseline, new.runs)
    if not runs:
        logger.warning("The baseline was trained on every test scenario, so it is not compared.")
        return None
    kept_by_run = dict(zip(map(id, new.runs), new.kept, strict=True))
    kept_new = [kept_by_run[id(run)] for run in runs]
    kept_old = cut_runs(baseline, runs, threads).kept
    return {
        "runs": len(runs),
        "scenarios": len({run.scenario for run in runs}),
        "new": asdict(measure(runs, kept_new)),
        "old": asdict(measure(runs, kept_old)),
        "new_minus_old": intervals(runs, kept_new, minus=kept_old),
    }
