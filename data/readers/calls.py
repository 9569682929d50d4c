"""What the logs of agents share. An agent writes no plan, so each tool call stands for a step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from spin_dspy.data.outcomes import label_in
from spin_dspy.data.readers.records import (
    LoggedRun,
    Record,
    Unreadable,
    arguments,
    id_text,
    logged_step,
)
from spin_dspy.data.runs import StepRecord

_ARGUMENTS_IN_TASK = 300  # characters


@dataclass(slots=True, eq=False)
class LoggedCall:
    """One tool call. The calls of a `round` were all made before any of their results was seen."""

    name: str
    args: object
    round: Hashable
    id: str | None = None
    output: object = None
    error: object = None
    ran: bool = True
    started: float | None = None  # set where it has a span of its own
    seconds: float | None = None
    tokens: float | None = None


def call_steps(calls: Sequence[LoggedCall]) -> list[StepRecord]:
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


def share_tokens(calls: Sequence[LoggedCall], tokens: float) -> None:
    """Divide the tokens of a model's reply among the calls that it asked for."""
    if tokens:
        for call in calls:
            call.tokens = (call.tokens or 0) + tokens / len(calls)


def add_our_keys(runs: Sequence[LoggedRun], record: Record) -> None:
    """Apply the minimal form's keys where they stand beside another format's own."""
    source = record.get("source")
    for found in runs:
        found.run.synthetic |= record.get("synthetic") is True
        found.run.already_cut |= record.get("already_cut") is True
        found.run.source = source if isinstance(source, str) else ""
        found.group = id_text(record.get("scenario"))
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
        found.warnings.append(f"the label is not used: {error}")
