"""Plans that were never run: saved plan files, and rows of raw planner replies."""

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.collect import Reader
from spin_dspy.data.readers.found import (
    FoundRun,
    Id,
    Origin,
    Record,
    Text,
    Unreadable,
    check_size,
    content_hash,
    has,
    id_text,
)
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.plan.text import read_question, read_steps


class _Reply(Struct):
    query: Text
    reply: str | None
    planner: Id = None


def read_plan_file(record: Record, origin: Origin) -> list[FoundRun]:
    text = str(record["content"]).replace("\N{NO-BREAK SPACE}", " ")
    question = read_question(text)
    if question is None:
        raise Unreadable("not a saved plan: it does not begin with 'Question:'")
    # Planners often agree word for word, so equal text is a copy only under an equal name.
    content = content_hash((origin.path.rpartition("/")[2], text.split()))
    warnings: list[str] = []
    steps = planned_steps(question, text, warnings)
    return [FoundRun(Run(question, steps), content, warnings=tuple(warnings))]


def _read_reply(record: Record, _: Origin) -> list[FoundRun]:
    logged = msgspec.convert(record, _Reply)
    warnings: list[str] = []
    steps = planned_steps(logged.query, logged.reply or "", warnings)
    run = Run(logged.query, steps, source=id_text(logged.planner) or "")
    return [FoundRun(run, content_hash(logged), warnings=tuple(warnings))]


def planned_steps(question: str, text: str, warnings: list[str]) -> list[StepRecord]:
    steps = read_steps(text, warnings)
    if not steps:
        raise Unreadable("the plan has no line such as '#Task1: ...'")
    check_size(question, len(steps))
    return [StepRecord(**dict(step)) for step in steps]


PLAN_FILES = Reader(lambda record: has(record, "text_file", "content"), read_plan_file)
REPLIES = Reader(lambda record: has(record, "query") and "reply" in record, _read_reply)
