"""How far a judge's labels agree with existing ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from spin_dspy.data.runs import Label, Run

ENOUGH_TO_TELL = 20  # runs


@dataclass(frozen=True)
class Agreement:
    """Shares of runs with the same label, beside those of a judge that reads nothing."""

    runs: int
    covered_at: float
    whole_plan: float  # the agreement of "always the last step"
    too_early: float | None  # of runs with a covered_at: the judge's lies before it
    executed_runs: int
    answered_at: float | None
    never_answered: float | None  # the agreement of "always none"

    @property
    def unfit(self) -> bool:
        """No better than reading nothing. Where that is always right, a tie is no fault."""
        return self.runs >= ENOUGH_TO_TELL and 1 > self.covered_at <= self.whole_plan


def agreement(pairs: Sequence[tuple[Run, Label]]) -> Agreement | None:
    """Compare each labelled run with the judge's label for it."""
    if not pairs:
        return None
    early = [
        judged.covered_at is not None and judged.covered_at < run.covered_at
        for run, judged in pairs
        if run.covered_at is not None
    ]
    executed = [(run, judged) for run, judged in pairs if run.answer_judged]
    return Agreement(
        runs=len(pairs),
        covered_at=fmean(judged.covered_at == run.covered_at for run, judged in pairs),
        whole_plan=fmean(len(run.steps) == run.covered_at for run, _ in pairs),
        too_early=_share(early),
        executed_runs=len(executed),
        answered_at=_share([judged.answered_at == run.answered_at for run, judged in executed]),
        never_answered=_share([run.answered_at is None for run, _ in executed]),
    )


def _share(flags: list[bool]) -> float | None:
    return fmean(flags) if flags else None
