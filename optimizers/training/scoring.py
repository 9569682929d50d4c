"""The rows that the general gate is judged on, and how its threshold is chosen."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spin_dspy.optimizers.training.sets import GOLD, WRITTEN, Case
from spin_dspy.scorers.encoder import Encoder

THRESHOLDS = (0.002, 0.003, 0.005, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
RISK = 0.02

_ROWS = {
    "assetopsbench": "AssetOpsBench",
    "transformers": "Transformer plans",
    "replies": "Planner replies",
    "taskbench": "TaskBench",
    "own-words": "Plant queries as typed",
    "logs": "Your logs",
    **dict.fromkeys([*GOLD, "bfcl"], "Gold plans"),
    **{source: f"Written, {source}" for source in WRITTEN},
}


@dataclass
class Tally:
    """Counts over plans that cover their query. Unscored steps count neither way."""

    plans: int = 0
    premature: int = 0
    needless: int = 0
    removed: int = 0

    def add(self, case: Case, kept: set[int]) -> None:
        needless = {step.number for step in case.steps} - case.needed - case.unscored
        self.plans += 1
        self.premature += bool(case.needed - case.unscored - kept)
        self.needless += len(needless)
        self.removed += len(needless - kept)

    @property
    def waste_removed(self) -> float | None:
        return self.removed / self.needless if self.needless else None


def row_of(case: Case) -> str:
    if case.source == "edited":
        return f"Edited queries, {case.group.partition(':')[0]}"
    if case.source == "agentdojo":
        return f"AgentDojo, {case.group.removeprefix('dojo_')}"
    if case.source == "fresh":
        return f"Freshly written, {'plant' if case.group == 'plant' else 'ten other domains'}"
    return _ROWS.get(case.source, case.source)


def measurable(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.complete and not case.already_cut]


def scores_of(encoder: Encoder, cases: Sequence[Case]) -> list[list[float]]:
    """Where the gate abstains, every step runs."""
    readings = ((case, encoder.read(case.query, case.steps)) for case in cases)
    return [[1.0] * len(c.steps) if isinstance(r, str) else r.needed for c, r in readings]


def kept_at(scores: Sequence[float], threshold: float) -> set[int]:
    """The gate's scores are already lifted along dependencies, so this is what `select` keeps."""
    return {number for number, score in enumerate(scores, 1) if score >= threshold}


def tally(cases: Sequence[Case], kept: Sequence[set[int]]) -> dict[str, Tally]:
    rows: dict[str, Tally] = defaultdict(Tally)
    for case, numbers in zip(cases, kept, strict=True):
        rows[row_of(case)].add(case, numbers)
    return dict(sorted(rows.items()))


def choose_threshold(cases: Sequence[Case], scores: Sequence[Sequence[float]]) -> float:
    """The highest threshold that, like every lower one, is safe enough on real and written plans.

    Each of the two is held to half the promised risk, since these plans also chose the design.
    WorfBench does not count: its gold holds steps that no query needs, such as a second try.
    """
    chosen = 0.0
    for threshold in THRESHOLDS:
        pools: dict[bool, Tally] = defaultdict(Tally)
        for case, each in zip(cases, scores, strict=True):
            if case.source != "worfbench":
                pools[case.source in WRITTEN].add(case, kept_at(each, threshold))
        if any(pool.premature > pool.plans * RISK / 2 for pool in pools.values()):
            break
        chosen = threshold
    return chosen
