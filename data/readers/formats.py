"""Telling the formats apart by their keys."""

from collections.abc import Callable

import msgspec

from spin_dspy.data.readers.artifact import read_trajectory
from spin_dspy.data.readers.assetopsbench import read_saved_run
from spin_dspy.data.readers.found import Found, Record, Unreadable
from spin_dspy.data.readers.judgements import read_judge_log, read_report, read_scenario
from spin_dspy.data.readers.minimal import read_minimal
from spin_dspy.data.readers.plan_files import read_reply
from spin_dspy.errors import InputError

_KEYS_SHOWN = 6


def read_record(record: object) -> Found:
    """Read one decoded JSON object or table row, or raise `Unreadable`."""
    if not isinstance(record, dict):
        raise Unreadable("not a JSON object")
    try:
        return _reader_for(record)(record)
    except (msgspec.ValidationError, InputError) as error:
        raise Unreadable(str(error)) from error


def _reader_for(record: Record) -> Callable[[Record], Found]:
    # A table gives every row every column, so a null value counts as an absent key.
    get = record.get
    if get("format") == "spin-run" or (get("query") is not None and get("steps") is not None):
        return read_minimal
    history = get("trajectory")
    if get("question") is not None and (
        history is not None or get("history") is not None or get("plan") is not None
    ):
        return read_saved_run
    if get("text") is not None and history is not None:
        return read_trajectory
    if isinstance(get("score"), dict):
        return read_report
    if get("trajectory_file") is not None:
        return read_judge_log
    if get("text") is not None and ("characteristic_form" in record or "id" in record):
        return read_scenario
    if get("query") is not None and "reply" in record:
        return read_reply
    if "run" in record and "covered_at" in record:
        raise Unreadable("an outcomes file, not a log: pass it with --outcomes")
    filled = [str(key)[:30] for key, value in record.items() if value is not None]
    keys = ", ".join(filled[:_KEYS_SHOWN]) or "none"
    raise Unreadable(
        f"not a known log format (its keys: {keys}); the minimal form needs `query` and `steps`"
    )
