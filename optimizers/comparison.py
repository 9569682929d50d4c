"""Every variant beside the winner on the same test cases, and which differences are only noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import permutation_test

from spin_dspy.data.runs import Run
from spin_dspy.mlflow_store import COMPARISON_VERSION
from spin_dspy.optimizers.evaluation import Cuts, Row
from spin_dspy.optimizers.measures import (
    NAMES,
    RESAMPLES,
    counts_by_scenario,
    needed_steps,
    needless_steps,
    ratio_intervals,
)
from spin_dspy.optimizers.report import Compiled

MOST_SHOWN = 6
SIGNIFICANCE = 0.05
FIRST = ("waste_removed", "premature", "steps_saved", "answers_lost")
COSTS = ("calls_per_plan", "tokens_per_plan")
LOWER_IS_BETTER = ("premature", "answers_lost", *COSTS)


@dataclass(frozen=True)
class Tested:
    """What one variant did with each test case."""

    counts: dict[str, np.ndarray]  # for each measure, each case's numerator and denominator
    outcomes: list[str]


def compare(compiled: Compiled, prompts: Mapping[str, str]) -> Row:
    """`prompts` has each variant's address in the registry. docs/mlflow.md describes the result."""
    critic, cases = compiled.options.module == "critic", compiled.tested
    tested = {name: _cut(cuts) for name, cuts in compiled.compared.items()}
    tested |= {t.variant.name: _written(t.scores) for t in compiled.trials if t.scores}
    winner = compiled.chosen_row or compiled.chosen
    trials = {trial.variant.name: trial for trial in compiled.trials}
    table = {row["name"]: row for row in compiled.table}
    _, scenarios = np.unique([case.scenario for case in cases], return_inverse=True)

    def row(name: str) -> Row:
        figures = _figures(tested[name], tested[winner], scenarios) if name in tested else {}
        other = {**(trials[name].figures if name in trials else {}), **table.get(name, {})}
        return {
            "name": name,
            "winner": name == winner,
            "dropped": name in trials and trials[name].dropped,
            "prompt": prompts.get(name),
            "figures": figures,
            "other": {
                key: value
                for key, value in other.items()
                if key not in ("name", *figures) and not key.startswith("test_")
            },
        }

    rows = [row(name) for name in dict.fromkeys([winner, *tested, *trials])]
    return {
        "version": COMPARISON_VERSION,
        "module": compiled.options.module,
        "lm": compiled.options.lm.model if compiled.trials else None,
        "synthetic": compiled.program.origin.synthetic,
        "winner": winner,
        "best_variant": compiled.best,
        "decision": compiled.decision(),
        "promise": compiled.promise(),
        "unit": "plans" if critic else "examples",
        "cases": len(cases),
        "scenarios": len(set(scenarios)),
        "shown": _differing(rows),
        "rows": rows,
        "disagreements": [
            {"query": case.query, "steps": _steps(case) if critic else [], "outcomes": outcomes}
            for index, case in enumerate(cases)
            if len({*(outcomes := {n: t.outcomes[index] for n, t in tested.items()}).values()}) > 1
        ],
    }


def _cut(cuts: Cuts) -> Tested:
    pairs = list(zip(cuts.runs, cuts.kept, strict=True))
    counts = np.array([counts_by_scenario([run], [kept])[0] for run, kept in pairs])
    costs = [[(c.calls, 1), (c.tokens_sent + c.tokens_received, 1)] for c in cuts.costs]
    measures = {name: counts[:, NAMES.index(name)] for name in FIRST}
    measures |= dict(zip(COSTS, np.array(costs, float).swapaxes(0, 1), strict=True))
    return Tested(measures, [_outcome(run, set(kept)) for run, kept in pairs])


def _outcome(run: Run, kept: set[int]) -> str:
    skipped = {step.number for step in run.steps} - kept
    action = f"skips {', '.join(map(str, sorted(skipped)))}" if skipped else "keeps all"
    if skipped & needed_steps(run):
        return f"premature: {action}"
    if not run.needed:
        return action
    return f"{'wasteful' if kept & needless_steps(run) else 'right'}: {action}"


def _written(scores: Sequence[Mapping[str, float]]) -> Tested:
    """A bad reply has no scores, and counts as 0."""
    names = max(scores, key=len) or ["score"]
    counts = {name: np.array([(each.get(name, 0.0), 1) for each in scores]) for name in names}
    return Tested(counts, [f"scores {s['score']:.2f}" if s else "unusable reply" for s in scores])


def _steps(run: Run) -> list[Row]:
    needless = needless_steps(run)
    return [{"task": step.task, "needless": step.number in needless} for step in run.steps]


def _figures(tested: Tested, winner: Tested, scenarios: np.ndarray) -> dict[str, Row]:
    def summed(counts: np.ndarray) -> np.ndarray:
        return np.transpose([np.bincount(scenarios, column) for column in counts.T])

    counted = {name: counts for name, counts in tested.counts.items() if counts[:, 1].any()}
    totals = np.stack([summed(counts) for counts in counted.values()], axis=1)
    intervals = ratio_intervals(totals, [name not in COSTS for name in counted])
    figures = {}
    for index, (name, counts) in enumerate(counted.items()):
        gaps = summed(counts - winner.counts.get(name, 0))[:, 0]
        figures[name] = {
            "value": float(counts[:, 0].sum() / counts[:, 1].sum()),
            "interval": intervals.get(index),
            "n": int(np.count_nonzero(counts[:, 1])),
            "against_winner": None if tested is winner else _verdict(name, gaps),
        }
    return figures


def _verdict(measure: str, gaps: np.ndarray) -> str:
    """If the two were alike, each scenario's gap could as well have had the other sign."""
    if np.isclose(gaps.sum(), 0):
        return "same"
    if len(gaps := gaps[gaps != 0]) < 2:
        return "within noise"
    test: Any = permutation_test(
        [gaps], np.sum, permutation_type="samples", n_resamples=4 * RESAMPLES, random_state=0
    )
    if test.pvalue > SIGNIFICANCE:
        return "within noise"
    return "better" if (gaps.sum() < 0) == (measure in LOWER_IS_BETTER) else "worse"


def _differing(rows: list[Row]) -> list[str]:
    """The first two measures are the point of a compile, so they are shown even where equal."""
    figures = [row["figures"] for row in rows if row["figures"]]
    names: Row = max(figures, key=len, default={})
    differing = [
        name
        for place, name in enumerate(names)
        if place < 2 or len({each[name]["value"] for each in figures if name in each}) > 1
    ]
    return differing[:MOST_SHOWN]
