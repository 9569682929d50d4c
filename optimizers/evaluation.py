"""Scoring a compiled program on logs, by the same path as a call takes."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import asdict

from spin_dspy.data.runs import Run
from spin_dspy.data.splits import question_key
from spin_dspy.errors import InputError
from spin_dspy.lm.usage import Usage, metered
from spin_dspy.modules.gate.features import embed_ahead
from spin_dspy.modules.gate.gate import MAX_STEPS
from spin_dspy.optimizers.calls import call_module, map_with_progress
from spin_dspy.optimizers.evidence import Cuts, Row
from spin_dspy.optimizers.gate_training import score
from spin_dspy.optimizers.measures import measure, paired_intervals
from spin_dspy.program import Spin

EMBEDDED_AHEAD = 2000  # runs; the texts of many more would not fit the cache of embeddings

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
    return [run for run in runs if question_key(run.query) not in trained_on]


def gate_scores(spin: Spin, runs: Sequence[Run]) -> list[list[float]]:
    """The gate does not speak for an unfamiliar plan, whose prefixes therefore score 0."""
    gate = spin.stopper.gate
    assert gate is not None
    embed_ahead((run.query, run.steps[:MAX_STEPS]) for run in runs[:EMBEDDED_AHEAD])
    return [score(gate, run).trusted_scores for run in runs]


def cut_runs(spin: Spin, runs: Sequence[Run], threads: int = 1) -> Cuts:
    """Cut each plan as it was logged, before any mending."""
    stopper = copy.copy(spin.stopper)
    stopper.critic = stopper.critic.deepcopy()
    stopper.critic.explain = False
    with spin.model(), metered(strict=True):
        inputs = [
            {"query": run.query, "steps": run.steps, "settings": spin.settings} for run in runs
        ]
        calls = map_with_progress(
            lambda given: call_module(stopper, given), inputs, threads, "plans"
        )
    cuts = [call.prediction for call in calls if call.prediction is not None]
    return Cuts(
        runs,
        [cut.kept for cut in cuts],
        gate_scores(spin, runs) if stopper.gated(spin.settings) else None,
        sum(verdict.by == "critic" for cut in cuts for verdict in cut.verdicts),
        sum((call.usage for call in calls), Usage()),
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
        "new_minus_old": paired_intervals(runs, kept_new, kept_old),
    }
