"""What the logs of agents share. An agent writes no plan, so each tool call stands for a step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spin_dspy.data.outcomes import label_in
from spin_dspy.data.readers.found import (
    EmptyRun,
    FoundRun,
    Record,
    Unreadable,
    arguments,
    check_size,
    id_text,
    logged_step,
)
from spin_dspy.data.runs import Run, StepRecord

_ARGUMENTS_IN_TASK = 300  # characters


@dataclass(slots=True)
class Call:
    """One tool call. The calls of a `round` were all made before any of their results was seen."""

    name: str
    args: object
    round: int
    id: str | None = None
    output: object = None
    error: object = None
    ran: bool = True
    seconds: float | None = None
    tokens: float | None = None


def agent_run(query: str, calls: Sequence[Call]) -> Run:
    if not calls:
        raise EmptyRun("it called no tool")
    check_size(query, len(calls))
    return Run(query, call_steps(calls), inferred_dependencies=True)


def call_steps(calls: Sequence[Call]) -> list[StepRecord]:
    """Each call depends on the whole round before it.

    The model had read those results, and a log cannot show which of them it used. Matching
    arguments to earlier outputs would miss a look-up that only informed a decision.
    """
    steps: list[StepRecord] = []
    before: list[int] = []
    current: list[int] = []
    for number, call in enumerate(calls, 1):
        if current and call.round != calls[number - 2].round:
            before, current = current, []
        current.append(number)
        # Some runners qualify a tool's name, as in mcp__iot__sites.
        server, _, tool = call.name.removeprefix("mcp__").rpartition("__")
        args = arguments(call.args)
        if args is None and call.args:
            args = {"input": call.args}  # a bare value, or JSON that the model broke off
        listed = ", ".join(f"{name}={value}" for name, value in (args or {}).items())
        step = logged_step(
            call.output,
            call.error,
            call.ran,
            number=number,
            task=f"Call {tool} with {listed[:_ARGUMENTS_IN_TASK]}" if listed else f"Call {tool}",
            agent=server or tool,
            depends_on=before,
            tool=tool,
            args=args,
            seconds=call.seconds,
            tokens=call.tokens,
        )
        steps.append(step)
    return steps


def share_tokens(calls: Sequence[Call], tokens: float) -> None:
    """Divide the tokens of a model's reply among the calls that it asked for."""
    for call in calls if tokens else ():
        call.tokens = (call.tokens or 0) + tokens / len(calls)


def add_our_keys(runs: Sequence[FoundRun], record: Record) -> None:
    """Apply the minimal form's keys where they stand beside another format's own."""
    source = record.get("source")
    for found in runs:
        found.run.synthetic |= record.get("synthetic") is True
        found.run.already_cut |= record.get("already_cut") is True
        found.run.source = source if isinstance(source, str) else ""
        found.group = None if found.turn > 1 else id_text(record.get("scenario"))
    found = runs[-1]
    try:
        label = label_in(
            {k: v for k, v in record.items() if v is not None}, "answered_at" in record
        )
        if label and len(runs) > 1:
            raise Unreadable("several turns call tools, so label them in an outcomes file")
        if label and label.last_step > len(found.run.steps):
            raise Unreadable("it points past the last step")
        found.run.label = label and label.for_plan(found.run.steps)
    except Unreadable as error:
        found.warnings += (f"the label is not used: {error}",)


def merge_snapshots(runs: Sequence[FoundRun]) -> None:
    """A log of each request holds a turn again as it grows. Make the shorter ones its copies.

    Each has the tokens of only its own last reply, so the whole turn takes those over.
    """
    turns = defaultdict(list)
    for found in runs:
        if found.opening is not None:
            turns[found.opening].append(found)
    for snapshots in turns.values():
        whole = max(snapshots, key=lambda f: (_progress(f.run), len(f.run.effort)))
        for found in snapshots:
            if _progress(found.run) < _progress(whole.run) and _begins(whole.run, found.run):
                found.content, found.snapshot = whole.content, True
                _take_tokens(whole.run, found.run)


def _progress(run: Run) -> tuple[int, int, bool]:
    return len(run.steps), sum(step.state != "planned" for step in run.steps), bool(run.answer)


def _begins(whole: Run, part: Run) -> bool:
    return not part.answer and all(
        early.task == late.task and early.output in (None, late.output)
        for early, late in zip(part.steps, whole.steps, strict=False)
    )


def _take_tokens(whole: Run, part: Run) -> None:
    new = [s for s in part.steps if s.tokens and whole.steps[s.number - 1].tokens is None]
    for step in new:
        known = whole.steps[step.number - 1]
        whole.steps[step.number - 1] = known.model_copy(update={"tokens": step.tokens})
    if new:
        names = ("tokens_sent", "tokens_received")
        sums = {name: whole.effort.get(name, 0) + part.effort.get(name, 0) for name in names}
        whole.effort = {**whole.effort, **sums}
