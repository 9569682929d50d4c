"""What a program would have skipped in logged runs. With no labels, these are predictions."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spin_dspy.data.runs import Decision, Run, StepRecord
from spin_dspy.optimizers.table import cut_runs
from spin_dspy.plan.steps import NO_TOOL
from spin_dspy.program import Spin
from spin_dspy.scorers.gate import acting_steps
from spin_dspy.shadowing import cost_of, decision_of

COSTS = ("calls", "tokens", "seconds")
KINDS_SHOWN = 8
EXAMPLES_SHOWN = 2  # of each kind

Cut = tuple[Run, Decision]


@dataclass(frozen=True)
class Saving:
    """Of the `total` in the `runs` that log this measure by step. `share` is net of `cost`."""

    skipped: float
    cost: float  # SPIN's own
    total: float
    share: float
    runs: int


@dataclass(frozen=True)
class Example:
    run: str
    query: str
    step: int
    task: str
    reason: str


@dataclass(frozen=True)
class SkippedKind:
    name: str
    skipped: int
    total: int
    examples: list[Example]


@dataclass(frozen=True)
class Savings:
    runs: int
    shortened: int
    logged_decisions: int  # runs whose cut is the shadow log's own
    tool_loops: int
    not_judged: dict[str, int]  # runs that were kept whole, by the scorer's reason
    acting: int  # runs that were kept whole because a kept step acts
    follow_ups: int  # runs with earlier turns
    synthetic: bool
    cost: dict[str, float]  # SPIN's own model calls, tokens and seconds, in all
    steps: Saving | None
    tool_calls: Saving | None
    tokens: Saving | None
    seconds: Saving | None
    kinds: list[SkippedKind]


def decide(spin: Spin, runs: Sequence[Run]) -> list[Cut]:
    """Each run with its logged decision, or else the program's. A tool loop has only a cache's."""
    plans = [run for run in runs if not (run.decision or run.tool_loop)]
    cuts = cut_runs(spin, plans)
    predicted = map(decision_of, cuts.selections, map(cost_of, cuts.costs))
    return [
        (run, run.decision or (_cached_repeats(run) if run.tool_loop else next(predicted)))
        for run in runs
    ]


def _cached_repeats(run: Run) -> Decision:
    """The reads that an earlier call had answered alike, with no action in between."""
    calls = {
        step.number: json.dumps([step.agent, step.tool, step.args, step.output], sort_keys=True)
        for step in run.steps
        if step.state == "done" and step.output is not None
    }
    acting = acting_steps(run.steps) if len(set(calls.values())) < len(calls) else frozenset()
    cache: dict[str, int] = {}
    repeats = {}
    for number in (step.number for step in run.steps):
        if number in acting:
            cache.clear()
        elif number in calls and (first := cache.setdefault(calls[number], number)) < number:
            repeats[number] = f"it repeats step {first}, with the same result"
    return Decision(repeats, decider="cache")


def savings(cuts: Sequence[Cut]) -> Savings:
    unjudged = [each for _, each in cuts if each.decider in ("unfamiliar", "failure")]
    # Nobody knows what a step that was really skipped would have taken.
    uncut = [(run, decision) for run, decision in cuts if not decision.applied]
    return Savings(
        runs=len(cuts),
        shortened=sum(bool(decision.skipped) for _, decision in cuts),
        logged_decisions=sum(run.decision is not None for run, _ in cuts),
        tool_loops=sum(run.tool_loop for run, _ in cuts),
        not_judged=dict(Counter(each.why_whole or "" for each in unjudged).most_common()),
        acting=sum(bool(decision.held_by) for _, decision in cuts),
        follow_ups=sum(bool(run.context) for run, _ in cuts),
        synthetic=any(run.synthetic for run, _ in cuts),
        cost={name: sum(each.cost.get(name, 0) for _, each in cuts) for name in COSTS},
        steps=_saving(cuts, "steps", lambda *_: 1),
        tool_calls=_saving(cuts, "tool_calls", _tool_calls),
        tokens=_saving(uncut, "tokens", lambda _, step: step.tokens),
        seconds=_saving(uncut, "seconds", lambda _, step: step.seconds),
        kinds=_kinds(cuts),
    )


def _tool_calls(run: Run, step: StepRecord) -> int:
    """The shadow log has no outputs, so there a step's tool stands for its call."""
    is_made = run.decision is not None or step.state in ("done", "failed")
    return is_made and step.tool not in (None, NO_TOOL)


def _saving(
    cuts: Sequence[Cut], measure: str, amount: Callable[[Run, StepRecord], float | None]
) -> Saving | None:
    skipped = cost = total = 0.0
    logged = 0
    for run, decision in cuts:
        amounts = {step.number: amount(run, step) or 0 for step in run.steps}
        if not any(amounts.values()):
            continue
        logged += 1
        cost += decision.cost.get(measure, 0)
        # The run's own total also holds what no step did, such as the answer.
        whole = sum(count for name, count in run.effort.items() if name.startswith(measure))
        total += max(sum(amounts.values()), whole)
        if not (run.tool_loop and measure == "tokens"):  # its model still asks, and still reads
            skipped += sum(amounts[number] for number in decision.skipped)
    return Saving(skipped, cost, total, (skipped - cost) / total, logged) if total else None


def _kinds(cuts: Sequence[Cut]) -> list[SkippedKind]:
    totals = Counter(_kind(step) for run, _ in cuts for step in run.steps)
    skipped: dict[str, list[Example]] = defaultdict(list)
    for run, decision in cuts:
        for number, reason in decision.skipped.items():
            step = run.steps[number - 1]
            skipped[_kind(step)].append(Example(run.name, run.query, number, step.task, reason))
    commonest = sorted(skipped, key=lambda name: -len(skipped[name]))[:KINDS_SHOWN]
    return [
        SkippedKind(name, len(skipped[name]), totals[name], _of_different_queries(skipped[name]))
        for name in commonest
    ]


def _kind(step: StepRecord) -> str:
    """The tool or, where a plan names none, the agent and the task's first word."""
    if step.tool not in (None, NO_TOOL):
        return str(step.tool)
    verb = "".join(step.task.split()[:1]).capitalize()
    return f"{step.agent}: {verb}" if step.agent else verb


def _of_different_queries(examples: Sequence[Example]) -> list[Example]:
    return list({example.query: example for example in examples}.values())[:EXAMPLES_SHOWN]
