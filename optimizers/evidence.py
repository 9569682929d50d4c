"""What a user needs to judge a program: rows of measures, a curve, and the wrong stops."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from spin_dspy.data.runs import Run
from spin_dspy.lm.usage import Usage
from spin_dspy.optimizers.measures import Interval, auc, baselines, intervals, kept_steps, measure

CURVE_POINTS = 200

Row = dict[str, Any]


@dataclass(frozen=True)
class Cuts:
    """How a rule cut some runs. `scores` are there where every prefix has one."""

    runs: Sequence[Run]
    kept: Sequence[int]
    scores: Sequence[Sequence[float]] | None = None
    critic_decisions: int = 0
    usage: Usage = field(default_factory=Usage)

    def row(self, name: str) -> Row:
        decisions = sum(min(s, len(r.steps) - 1) for r, s in zip(self.runs, self.kept, strict=True))
        plans = len(self.runs) or 1
        return {
            "name": name,
            "auc": auc(self.runs, self.scores) if self.scores else None,
            **asdict(measure(self.runs, self.kept)),
            "critic_share": self.critic_decisions / (decisions or 1),
            "calls_per_plan": self.usage.calls / plans,
            "tokens_per_plan": (self.usage.tokens_sent + self.usage.tokens_received) / plans,
        }


@dataclass(frozen=True)
class Evidence:
    """One program on one set of runs."""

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


def gather(cuts: Cuts) -> Evidence:
    pairs = list(zip(cuts.runs, cuts.kept, strict=True))
    sources = defaultdict(list)
    for run, kept in pairs:
        sources[run.source].append((run, kept))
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
        curve=_curve(cuts),
        wrong_stops=[_wrong_stop(run, s) for run, s in pairs if s < (run.covered_at or 0)],
    )


def _wrong_stop(run: Run, kept: int) -> Row:
    return {
        "run": run.name,
        "query": run.query,
        "kept": kept,
        "covered_at": run.covered_at,
        "last_kept": run.steps[kept - 1].task,
        "first_skipped": run.steps[kept].task,
    }


def _curve(cuts: Cuts) -> list[tuple[float, float]]:
    """The most waste removed at each share of premature stops, as the threshold falls."""
    rows = cuts.scores or []
    values = np.unique([score for row in rows for score in row if score > 0])[::-1]
    best: dict[float, float] = {}
    for threshold in values[:: len(values) // CURVE_POINTS + 1]:
        measures = measure(cuts.runs, [kept_steps(row, threshold) for row in rows])
        if measures.premature is not None and measures.waste_removed is not None:
            best[measures.premature] = measures.waste_removed
    return list(best.items())
