"""MLflow traces: `Trace.to_dict()`, a row of `search_traces()`, or an experiment's pages."""

import base64
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from spin_dspy.data.readers.calls import add_our_keys
from spin_dspy.data.readers.judgements import tool_names
from spin_dspy.data.readers.messages import Responses, TokenCounts
from spin_dspy.data.readers.records import (
    Location,
    LoggedRun,
    Reader,
    Record,
    arguments,
    check_size,
    content_hash,
    decoded,
    first_of,
    has,
    id_text,
    logged_step,
    output_text,
)
from spin_dspy.data.readers.spans import Kind, Span, trace_runs
from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Trace

PAGE = 100  # traces; a page is held in memory with all its spans

_KINDS: dict[str, Kind] = {"TOOL": "tool", "LLM": "model", "CHAT_MODEL": "model"}
_REACT_ENDINGS = ("Tool.submit", "Tool.finish")  # how dspy.ReAct returns its answer
_OWN_STEP = re.compile(r"step (\d{1,9})")
_LABEL_NAMES = ("needed", "goals", "covered_at", "answered_at", "complete", "unscored")
# Feedback under another name, such as `safety` or `hallucination`, says nothing of the answer.
_GRADE_NAMES = ("passed", "pass", "pass_fail", "success", "correct", "correctness", "grade")
_GRADES = {
    **dict.fromkeys(("true", "yes", "pass", "passed", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "fail", "failed", "0", "0.0"), False),
}


class _Status(Struct):
    code: str | None = None
    message: str | None = None


class _Event(Struct):
    attributes: Record | None = None


class _Span(Struct):
    name: str
    span_id: str
    start_time_unix_nano: float
    attributes: Record
    parent_span_id: str | None = None
    end_time_unix_nano: float | None = None
    status: _Status | None = None
    events: list[_Event] | None = None

    def get(self, name: str) -> Any:
        """MLflow stores each attribute as JSON text."""
        return decoded(self.attributes.get(name), any_value=True)


class _Assessment(Struct):
    assessment_name: str
    source: Record = {}
    expectation: Record | None = None
    feedback: Record | None = None
    span_id: str | None = None
    last_update_time: str = ""
    valid: bool | None = None  # false once another has overridden it


class _Info(Struct):
    trace_id: str
    trace_metadata: Record | None = None
    assessments: list[_Assessment] | None = None


class _Data(Struct):
    spans: list[_Span]


class _Trace(Struct):
    info: _Info
    data: _Data


class _OwnStep(Struct):
    task: str
    agent: str = ""
    depends_on: list[int] | None = None  # absent from the first release's traces
    expected_output: str = ""


def experiment_traces(client: "MlflowClient", name: str, filter: str | None) -> Iterator["Trace"]:
    """Yield an experiment's traces, oldest first, a page at a time."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        known = ", ".join(found.name for found in client.search_experiments(max_results=20))
        raise InputError(f"MLflow has no experiment named {name!r}; it has {known}")
    token = None
    while True:
        page = client.search_traces(
            locations=[experiment.experiment_id],
            filter_string=filter,
            max_results=PAGE,
            order_by=["timestamp_ms ASC"],
            page_token=token,
        )
        yield from page
        if not (token := page.token):
            return


def reader(responses: Responses) -> Reader:
    return Reader(_recognises, partial(_read, responses))


def _recognises(record: Record) -> bool:
    return has(record, "trace_id", "trace") or has(record, "info", "data")


def _read(responses: Responses, record: Record, _: Location) -> list[LoggedRun]:
    trace = msgspec.convert(decoded(record.get("trace")) or record, _Trace, strict=False)
    trace_id, spans = trace.info.trace_id, trace.data.spans
    own = next((span for span in spans if span.name == "spin.run"), None)
    if own:
        runs = [_own_run(trace_id, own, spans)]
    else:
        runs = trace_runs(responses, [_span(trace_id, span) for span in spans])
    session = id_text((trace.info.trace_metadata or {}).get("mlflow.trace.session"))
    for logged in runs:
        logged.conversation = session or logged.conversation
    inner_spans = {_hex_id(span.span_id) for span in spans if span.parent_span_id}
    assessed = _assessed(trace.info.assessments or [], inner_spans)
    add_our_keys(runs, assessed)
    expected = first_of(assessed, ("expected_response", "expected_facts"))
    last = runs[-1].run
    last.expected, last.passed = output_text(expected), assessed.get("passed")
    last.expected_tools = tool_names(assessed.get("expected_tools"))
    return runs


def _span(trace_id: str, span: _Span) -> Span:
    kind = _KINDS.get(str(span.get("mlflow.spanType")), "other")
    return Span(
        trace_id,
        span.span_id,
        span.parent_span_id,
        span.name.removeprefix("Tool."),
        "other" if span.name in _REACT_ENDINGS else kind,
        span.start_time_unix_nano / 1e9,
        span.end_time_unix_nano and span.end_time_unix_nano / 1e9,
        span.get("mlflow.spanInputs"),
        span.get("mlflow.spanOutputs"),
        _error(span),
        TokenCounts.of_span(span.get("mlflow.chat.tokenUsage")),
    )


def _hex_id(span_id: str) -> str:
    """A span has its id in base 64, where an assessment of it has hexadecimal."""
    try:
        return base64.b64decode(span_id).hex() if span_id.endswith("=") else span_id
    except ValueError:
        return span_id


def _error(span: _Span) -> str | None:
    if not span.status or not str(span.status.code).endswith("ERROR"):
        return None
    raised = ((event.attributes or {}).get("exception.message") for event in span.events or ())
    return str(next(filter(None, raised), None) or span.status.message or "the span failed")


def _own_run(trace_id: str, root: _Span, spans: list[_Span]) -> LoggedRun:
    """Read a trace of `run(trace=True)`, whose spans hold the plan."""
    named = ((_OWN_STEP.fullmatch(span.name), span) for span in spans)
    numbered = {int(match[1]): span for match, span in named if match}
    positions = {number: position for position, number in enumerate(sorted(numbered), 1)}
    asked, result = (
        arguments(root.get(f"mlflow.span{side}")) or {} for side in ("Inputs", "Outputs")
    )
    run = Run(str(asked.get("query") or ""), [], answer=output_text(result.get("answer")))
    check_size(run.query, len(numbered))
    run.context = output_text(asked.get("context")) or None
    # A trace that does not say otherwise may lack steps that were cut.
    run.already_cut = result.get("already_cut") is not False
    run.synthetic = result.get("synthetic") is True
    for number, position in positions.items():
        span = numbered[number]
        planned = msgspec.convert(span.get("mlflow.spanInputs"), _OwnStep)
        ended = arguments(span.get("mlflow.spanOutputs")) or {}
        ran = span.get("state") in ("done", "failed")
        if planned.depends_on is None:
            run.inferred_dependencies = True
            planned.depends_on = list(positions)[: position - 1][-1:]
        step = logged_step(
            ended.get("output") if ran else None,
            ended.get("error") if ran else None,
            ran,
            number=position,
            task=planned.task,
            agent=planned.agent,
            depends_on=[positions[n] for n in planned.depends_on if n in positions],
            expected_output=planned.expected_output,
            tool=output_text(span.get("tool")),
            args=arguments(span.get("args")),
            seconds=_span(trace_id, span).seconds if ran else None,
        )
        run.steps.append(step)
    return LoggedRun(run, content_hash(trace_id), trace_id)


def _assessed(assessments: list[_Assessment], inner_spans: set[str]) -> Record:
    """Each name's value. A person's outranks a judge's or code's, and then the latest counts."""
    values: Record = {}
    ranked = sorted(
        assessments, key=lambda a: (a.source.get("source_type") == "HUMAN", a.last_update_time)
    )
    for assessment in ranked:
        name = re.sub(r"[ /-]", "_", assessment.assessment_name.strip().casefold())
        given = assessment.expectation or assessment.feedback or {}
        serialized = arguments(given.get("serialized_value")) or {}
        value = given.get("value", decoded(serialized.get("value"), any_value=True))
        if assessment.valid is False or value is None:
            continue
        is_of_a_span = assessment.span_id in inner_spans
        if name in _LABEL_NAMES:
            values |= {name: value, "labelled_by": assessment.source.get("source_id")}
        elif name.startswith("expected_"):
            values[name] = value
        elif name in _GRADE_NAMES and assessment.feedback and not is_of_a_span:
            values["passed"] = _GRADES.get(str(value).strip().casefold())
    return values
