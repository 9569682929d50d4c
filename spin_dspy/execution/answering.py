"""`Spin.run`: from a query to an answer that cites its steps."""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spin_dspy.data.readers.journal import EndEvent
from spin_dspy.errors import InputError
from spin_dspy.execution.executor import callable_agents, check_runnable
from spin_dspy.execution.fallback import unmet_failures
from spin_dspy.execution.journal import JOURNALS, Confirm, Journal, new_journal, resumed_journal
from spin_dspy.execution.planning import plan_run, question_about
from spin_dspy.execution.program import Program
from spin_dspy.execution.records import LiveRecord, LiveRun
from spin_dspy.execution.scheduler import Limits, OnStep, Scheduler
from spin_dspy.execution.steering import Steering
from spin_dspy.modules.answerer import Answerer

logger = logging.getLogger(__name__)

Ask = Callable[[str], str | None]


@dataclass(slots=True)
class Answer(LiveRun):
    """A run with its `answer`; or, with no steps, a `question` about what the query lacks."""

    question: str | None = None
    cites: list[int] = field(default_factory=list)

    @property
    def found(self) -> bool:
        """Otherwise the answer says that none was found, and why."""
        return bool(self.cites)


def answer_query(
    spin: Program,
    query: str,
    agents: Iterable[Any],
    *,
    draft: str | None = None,
    stop: bool = True,
    clarify: bool = True,
    ask: Ask | None = None,
    fallbacks: int = 1,
    concurrency: int = Limits.concurrency,
    timeout: float | None = Limits.timeout,
    retries: int = Limits.retries,
    on_step: OnStep | None = None,
    journals: str | Path | None = JOURNALS,
    resume: str | Path | None = None,
    confirm: Confirm | None = None,
    synthetic: bool = False,
    trace: bool = False,
) -> Answer:
    """Plan, cut, execute and answer. docs/execution.md describes each option."""
    limits = Limits(concurrency, timeout, retries)
    by_name = callable_agents(agents)
    with spin.model(), ExitStack() as stack:
        if resume:
            journal = stack.enter_context(resumed_journal(journals, resume))
            if not (asked := journal.history.header.query).startswith(query):
                raise InputError(f"run {journal.id} had another query: {asked}")
            query = asked
        else:
            if not isinstance(query, str) or not query.strip():
                raise InputError("the query must be text, and not empty")
            if clarify and draft is None and (question := question_about(query, by_name)):
                if not (reply := ask(question) if ask else None):
                    return Answer(query, [], question=question, synthetic=synthetic)
                query = f"{query} {reply}"
            header = plan_run(spin, query, by_name, draft, stop)
            header.synthetic = synthetic
            journal = stack.enter_context(new_journal(journals, header))
        check_runnable(journal.history.steps, by_name)
        if journal.path:
            logger.info("run %s, journalled in %s", journal.id, journal.path)
        listeners = [journal.add_step, on_step]
        if trace:
            from spin_dspy.execution.tracing import traced

            tracer = stack.enter_context(traced(query))
            listeners.append(tracer.add_step)
        records = journal.restore(by_name, confirm)
        with Scheduler(query, records, by_name, limits, listeners) as scheduler:
            if journal.history.end is None:
                Steering(spin, scheduler, journal).run(fallbacks)
        run = _answered(journal, list(scheduler.records.values()))
        if trace:
            tracer.end(run, run.cites)
        return run


def _answered(journal: Journal, records: list[LiveRecord]) -> Answer:
    history = journal.history
    if (end := history.end) is None:
        unmet = [] if history.stop and history.stop.answered else unmet_failures(records)
        written = Answerer()(
            history.header.query,
            [record.as_logged() for record in records],
            [record.as_logged() for record in unmet],
        )
        journal.add(end := EndEvent(answer=written.answer, cites=written.cites))
    return Answer(
        history.header.query,
        list(records),
        already_cut=history.already_cut,
        synthetic=history.header.synthetic,
        answer=end.answer,
        id=journal.id,
        journal=journal.path,
        cites=end.cites,
    )
