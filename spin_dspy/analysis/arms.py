"""The paper's table of outcomes and effort. An arm is a folder of runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.plan.repeats import repeats

Arms = Mapping[str, Sequence[Run]]

GRADES: dict[str, Callable[[StepRecord], bool]] = {
    "accomplished": lambda step: step.grade == "accomplished",
    "at_least_partly": lambda step: step.grade in ("accomplished", "partially accomplished"),
    "not_accomplished": lambda step: step.grade == "not accomplished",
    "error": lambda step: step.grade is None and step.error is not None,
    "ungraded": lambda step: step.grade is None and step.error is None,
}
COUNTS = ("tool_calls", "api_calls", "tokens_sent", "tokens_received")
MEASURES = (
    *GRADES,
    "steps_per_run",
    *(f"{count}_per_step" for count in COUNTS),
    *COUNTS,
    "seconds",
    "with_repeats",
)


@dataclass(frozen=True, slots=True)
class ArmSummary:
    """Means and sample standard deviations over runs, None where the logs do not tell."""

    source: str
    runs: int
    steps: int
    synthetic: bool
    means: dict[str, float | None]
    deviations: dict[str, float | None]


def arms_of(runs: Sequence[Run]) -> Arms:
    """Group runs by folder. Plans that never ran are left out, unless there is nothing else."""
    arms = defaultdict(list)
    for run in [run for run in runs if run.executed] or runs:
        arms[run.source].append(run)
    return dict(sorted(arms.items()))


def steps_taken(run: Run) -> list[StepRecord]:
    """The steps that ran, or all of a plan that was never executed."""
    return [step for step in run.steps if step.state in ("done", "failed")] or run.steps


def has_repeats(run: Run) -> bool:
    return bool(repeats(steps_taken(run)))


def by_scenario(runs: Iterable[Run], value: Callable[[Run], float | None]) -> dict[str, float]:
    """Each scenario's mean, so that one that was run many times counts once."""
    values = defaultdict(list)
    for run in runs:
        if (found := value(run)) is not None:
            values[run.scenario].append(found)
    return {scenario: fmean(found) for scenario, found in values.items()}


def summarise(source: str, runs: Sequence[Run]) -> ArmSummary:
    is_graded = any(step.grade for run in runs for step in run.steps)
    rows = [_measures(run, is_graded) for run in runs]
    columns = {name: [row[name] for row in rows if name in row] for name in MEASURES}
    return ArmSummary(
        source,
        runs=len(runs),
        steps=sum(len(steps_taken(run)) for run in runs),
        synthetic=any(run.synthetic for run in runs),
        means={name: fmean(column) if column else None for name, column in columns.items()},
        deviations={
            name: stdev(column) if len(column) > 1 else None for name, column in columns.items()
        },
    )


def _measures(run: Run, is_graded: bool) -> dict[str, float]:
    steps = steps_taken(run)
    row = {"steps_per_run": len(steps), "with_repeats": float(has_repeats(run)), **run.effort}
    row |= {f"{name}_per_step": row[name] / len(steps) for name in COUNTS if name in row}
    # Logs with no grades at all have not accomplished nothing: they do not say.
    for name in GRADES if is_graded else ("error",) if run.executed else ():
        row[name] = fmean(map(GRADES[name], steps))
    return row
