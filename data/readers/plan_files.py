"""Plans that were never run: saved plan files, and rows of raw planner replies."""

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.logged_steps import run_of_text
from spin_dspy.data.readers.records import (
    Id,
    Location,
    LoggedRun,
    Reader,
    Record,
    Text,
    Unreadable,
    content_hash,
    has,
    id_text,
)
from spin_dspy.plan.text import read_question


class _Reply(Struct):
    query: Text
    reply: str | None
    planner: Id = None


def read_plan_file(record: Record, origin: Location) -> list[LoggedRun]:
    text = str(record["content"]).replace("\N{NO-BREAK SPACE}", " ")
    question = read_question(text)
    if question is None:
        raise Unreadable("not a saved plan: it does not begin with 'Question:'")
    # Planners often agree word for word, so equal text is a copy only under an equal name.
    content = content_hash((origin.path.rpartition("/")[2], text.split()))
    warnings: list[str] = []
    return [LoggedRun(run_of_text(question, text, warnings), content, warnings=warnings)]


def _read_reply(record: Record, _: Location) -> list[LoggedRun]:
    logged = msgspec.convert(record, _Reply)
    warnings: list[str] = []
    run = run_of_text(logged.query, logged.reply or "", warnings)
    run.source = id_text(logged.planner) or ""
    return [LoggedRun(run, content_hash(logged), warnings=warnings)]


PLAN_FILES = Reader(lambda record: has(record, "text_file", "content"), read_plan_file)
REPLIES = Reader(lambda record: has(record, "query") and "reply" in record, _read_reply)
