"""Plans that were never run: saved plan files, and rows of raw planner replies."""

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.found import (
    MAX_TEXT,
    FoundRun,
    Id,
    Record,
    Text,
    Unreadable,
    check_size,
    content_hash,
    id_text,
)
from spin_dspy.data.runs import Run, StepRecord
from spin_dspy.plan.text import read_question, read_steps


class _Reply(Struct):
    query: Text
    reply: str | None
    planner: Id = None


def read_plan_file(text: str, file_name: str) -> FoundRun:
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    question = read_question(text)
    if question is None:
        raise Unreadable("not a saved plan: it does not begin with 'Question:'")
    if len(question) > MAX_TEXT:
        raise Unreadable(f"the question is longer than the limit of {MAX_TEXT:,} characters")
    # Planners often agree word for word, so equal text is a copy only under an equal name.
    return FoundRun(_planned(question, text), content_hash((file_name, text.split())))


def read_reply(record: Record) -> FoundRun:
    logged = msgspec.convert(record, _Reply)
    run = _planned(logged.query, logged.reply or "")
    run.source = id_text(logged.planner) or ""
    return FoundRun(run, content_hash(logged))


def _planned(question: str, text: str) -> Run:
    steps = read_steps(text)
    if not steps:
        raise Unreadable("the plan has no line such as '#Task1: ...'")
    check_size(question, len(steps))
    return Run(question, [StepRecord(**dict(step)) for step in steps])
