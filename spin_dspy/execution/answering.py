"""`Spin.run`: from a query to an answer that cites its steps."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dspy

from spin_dspy.clipping import clip_with_note
from spin_dspy.data.context import Context, as_context, with_context
from spin_dspy.data.readers.journal import EndEvent, Header
from spin_dspy.errors import InputError
from spin_dspy.execution.actions import account_of_actions
from spin_dspy.execution.executor import (
    LiveRun,
    callable_agents,
    check_runnable,
    checked_always_run,
)
from spin_dspy.execution.journal import JOURNALS, Journal, new_journal, resumed_journal
from spin_dspy.execution.records import LiveRecord
from spin_dspy.execution.resuming import Confirm
from spin_dspy.execution.scheduler import Limits, OnStep, Scheduler
from spin_dspy.execution.steering import Steering, unmet_failures
from spin_dspy.lm.small import is_small
from spin_dspy.modules.answerer import question_about, write_answer
from spin_dspy.plan.agents import Agent

logger = logging.getLogger(__name__)

TOO_SMALL = "the embedded model is too small to plan a run: pass {lm}, or {draft}"
MAX_TRACED = 10_000  # characters of an output


@dataclass(slots=True)
class Answer(LiveRun):
    """A run with its `answer`; or, with no steps, a `question` about what the query lacks."""

    question: str | None = None
    cites: list[int] = field(default_factory=list)

    @property
    def found(self) -> bool:
        """Whether there is an answer, with no action left undone. If not, the answer says why."""
        return bool(self.cites) and not self.actions_undone


def answer_query(
    spin: dspy.Module,
    query: str,
    agents: Iterable[Any],
    *,
    draft: Any = None,
    context: Context = None,
    stop: bool = True,
    clarify: bool = True,
    ask: Callable[[str], str | None] | None = None,
    fallbacks: int = 1,
    concurrency: int = Limits.concurrency,
    timeout: float | None = Limits.timeout,
    retries: int = Limits.retries,
    always_run: Collection[int] = (),
    on_step: OnStep | None = None,
    journals: str | Path | None = JOURNALS,
    resume: str | Path | None = None,
    confirm: Confirm | None = None,
    synthetic: bool = False,
    trace: bool = False,
) -> Answer:
    """Plan, cut, execute and answer. docs/execution.md describes the options."""
    limits = Limits(concurrency, timeout, retries)
    by_name = callable_agents(agents)
    earlier = as_context(context)
    with spin.model(), ExitStack() as stack:
        if resume:
            journal = stack.enter_context(resumed_journal(journals, resume, always_run))
            _check_same_request(journal, query, earlier)
        else:
            _check_request(query, draft, always_run)
            if clarify and draft is None:
                question = question_about(with_context(query, earlier), list(by_name.values()))
                if question and ask and (reply := ask(question)):
                    query = f"{query} {reply}"
                elif question:
                    return Answer(query, [], question=question, synthetic=synthetic)
            header = plan_run(spin, query, by_name, draft, stop, earlier, always_run)
            header.synthetic = synthetic
            journal = stack.enter_context(new_journal(journals, header))
        check_runnable(journal.steps, by_name)
        if journal.path:
            logger.info("run %s, journalled in %s", journal.id, journal.path)
        listeners = [on_step]
        if trace:
            import mlflow

            span = stack.enter_context(mlflow.start_span("spin.run", span_type="AGENT"))
            span.set_inputs({"query": journal.header.query})
            listeners.append(_step_tracer(span))
        with Scheduler(journal, by_name, limits, confirm, listeners) as scheduler:
            if journal.end is None:
                # A fallback is a plan too, so a small model writes none.
                Steering(spin, scheduler).run(0 if is_small() else fallbacks)
        end = journal.end or _write_end(scheduler)
        run = replace(Answer.of(scheduler), answer=end.answer, cites=end.cites)
        if trace:
            shown = ("id", "answer", "cites", "already_cut", "synthetic")
            span.set_outputs({name: getattr(run, name) for name in shown})
        return run


def _check_request(query: str, draft: Any, always_run: Collection[int]) -> None:
    if not isinstance(query, str) or not query.strip():
        raise InputError("the query must be text, and not empty")
    if draft is None and is_small():
        raise InputError(TOO_SMALL.format(lm="a capable model as lm", draft="a draft"))
    if draft is None and always_run:
        raise InputError("always_run names steps by number, so it needs a draft")


def _check_same_request(journal: Journal, query: str, context: str) -> None:
    # The reply to a question may have been added to the query.
    if not journal.header.query.startswith(query):
        raise InputError(f"run {journal.id} had another query: {journal.header.query}")
    if context and context != journal.header.context:
        raise InputError(f"run {journal.id} had another context, which its journal holds")


def plan_run(
    spin: dspy.Module,
    query: str,
    agents: Mapping[str, Agent],
    draft: Any,
    stop: bool,
    context: str = "",
    always_run: Collection[int] = (),
) -> Header:
    """The plan and its cut. Without `stop`, with a marked step or in shadow mode, it is whole."""
    stop = stop and not always_run
    spin = spin.with_settings(fail_open=False, time_limit=None)  # only a valid plan can be run
    planner = spin if stop else spin.with_settings(criticise=False, shadow=0)
    result = planner(query=query, draft=draft, agents=list(agents.values()), context=context)
    check_runnable(result.plan.steps, agents)
    return Header(
        query=query,
        context=context,
        plan=result.plan,
        kept=[step.number for step in result.steps],
        reasons=result.reasons,
        always_run=checked_always_run(always_run, result.plan.steps),
        stop_early=stop and not result.shadowed,
    )


def _write_end(scheduler: Scheduler) -> EndEvent:
    """The answer is written once. A resumed run gets it from the journal."""
    journal, records = scheduler.journal, scheduler.records.values()
    unmet = [] if journal.answered else unmet_failures(records)
    answer, cites = write_answer(
        scheduler.request,
        [record.as_logged() for record in records],
        [record.as_logged() for record in unmet],
    )
    end = EndEvent(answer=f"{answer}\n{account_of_actions(records)}".strip(), cites=cites)
    journal.add(end)
    return end


def _step_tracer(run_span: Any) -> OnStep:
    """A listener that gives each step a span in the run's MLflow trace."""
    import mlflow

    open_spans: dict[int, Any] = {}

    def trace_step(record: LiveRecord) -> None:
        if record.number not in open_spans:
            inputs = record.model_dump(include={"task", "agent", "depends_on", "expected_output"})
            open_spans[record.number] = mlflow.start_span_no_context(
                f"step {record.number}", span_type="TOOL", parent_span=run_span, inputs=inputs
            )
        if record.state != "running":
            open_spans.pop(record.number).end(
                outputs={"output": clip_with_note(record.text, MAX_TRACED), "error": record.error},
                attributes={"state": record.state, "tool": record.tool, "args": record.args},
                status="ERROR" if record.state == "failed" else "OK",
            )

    return trace_step
