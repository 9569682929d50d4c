"""Steering a run by its real outputs: stop sooner, fall back, or go on past the cut."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any, Protocol, Self

import dspy

from spin_dspy.data.readers.journal import FallbackEvent, StopEvent
from spin_dspy.data.runs import StepRecord
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.execution.executor import check_runnable
from spin_dspy.execution.fallback import feedback, steps_to_add, unmet_failures
from spin_dspy.execution.journal import Journal
from spin_dspy.execution.records import ENDED, LiveRecord
from spin_dspy.execution.scheduler import Scheduler
from spin_dspy.modules.misses import looks_like_a_miss
from spin_dspy.modules.settings import Settings
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.selection import Verdict, protected_steps

COVERED = "the earlier steps cover the query"
NO_HELP = "it was cut from the plan, and would not make up for the failure"
LIKELY = 0.5  # no threshold for "the answer has arrived" is set below this

logger = logging.getLogger(__name__)


class Program(Protocol):
    """What a run needs of the program that plans it. `Spin` provides all of this."""

    settings: Settings

    def __call__(self, *, query: str, draft: str | None, agents: list[Agent]) -> dspy.Prediction:
        """The whole `plan`, the `steps` to execute, and whether the call was `shadowed`."""

    def review(self, query: str, plan: Plan, outputs: Sequence[StepRecord]) -> Verdict: ...

    def should_go_on(self, query: str, plan: Plan, outputs: Sequence[StepRecord]) -> bool: ...

    def write_plan(self, query: str, agents: list[Agent]) -> Plan: ...

    def revise_plan(self, query: str, agents: list[Agent], plan: Plan, feedback: str) -> Plan: ...

    def with_settings(self, **changes: Any) -> Self: ...

    def model(self) -> AbstractContextManager[None]: ...


class Steering:
    """Every decision goes into the journal, so a resumed run takes up where it was."""

    def __init__(self, spin: Program, scheduler: Scheduler, journal: Journal) -> None:
        self._spin = spin
        self._scheduler = scheduler
        self._journal = journal
        self._records = scheduler.records
        self._query, self._plan = journal.header.query, journal.header.plan
        self._protected = protected_steps(self._plan.steps, spin.settings.never_skip)
        self._judged = 0  # the longest prefix after which the run chose to go on

    def run(self, fallbacks: int) -> None:
        """Bring every step to an end: done, failed, or skipped with the reason."""
        journal, whole_plan = self._journal, [step.number for step in self._plan.steps]
        self._execute(journal.header.kept)
        if self._goes_on():
            self._execute(whole_plan)
        while True:
            # With no stopping: the threshold was not set on plans that were patched in mid-run.
            self._scheduler.run(step.number for step in journal.steps[len(whole_plan) :])
            if len(journal.fallbacks) >= fallbacks or not self._needs_fallback():
                break
            journal.add(fallback := FallbackEvent(steps=self._other_steps()))
            self._records.update({step.number: LiveRecord.of(step) for step in fallback.steps})
        states = {record.state for record in self._records.values()}
        if "planned" in states and not journal.stop:
            journal.add(StopEvent(reason=NO_HELP if "failed" in states else COVERED))
        if journal.stop:
            self._scheduler.skip(whole_plan, journal.stop.reason)

    def _execute(self, numbers: list[int]) -> None:
        if self._journal.stop:
            self._scheduler.run(self._protected)
        else:
            stop_after = self._stops_after if self._journal.header.stop_early else None
            self._scheduler.run(numbers, stop_after, self._protected)

    def _outputs(self) -> list[StepRecord]:
        """The plan's first steps, as far as they have all ended."""
        ended = takewhile(lambda record: record.state in ENDED, self._records.values())
        return [record.as_logged() for record in ended]

    def _stops_after(self, number: int) -> bool:
        outputs = self._outputs()
        # There are fewer than `number` after a never_skip step from beyond the cut.
        if len(outputs) < number or len(outputs) <= self._judged:
            return False
        try:
            verdict = self._spin.review(self._query, self._plan, outputs)
        except ModelError as error:
            logger.warning("no verdict after step %d, so the run goes on: %s", number, error)
            return False
        if verdict.stop:
            self._journal.add(_stop_event(verdict, outputs))
        return verdict.stop

    def _goes_on(self) -> bool:
        """Whether to run the steps that were cut, since the predicted answer did not arrive."""
        journal = self._journal
        cut = {step.number for step in self._plan.steps} - set(journal.header.kept)
        if not cut or journal.stop or journal.fallbacks:
            return False
        if cut & journal.latest.keys():
            return True  # it had gone on before it was interrupted
        self._judged = len(outputs := self._outputs())
        try:
            go_on = self._spin.should_go_on(self._query, self._plan, outputs)
        except ModelError as error:
            logger.warning("no verdict on the outputs, so the run goes on: %s", error)
            return True
        if go_on:
            logger.info("the predicted answer did not arrive: going on into the skipped steps")
        return go_on

    def _needs_fallback(self) -> bool:
        """Whether a step of the latest plan failed, and the answer may depend on it."""
        journal = self._journal
        latest = (journal.fallbacks[-1] if journal.fallbacks else self._plan).steps
        failed = {record.number for record in unmet_failures(self._records.values())}
        return not journal.answered and any(step.number in failed for step in latest)

    def _other_steps(self) -> list[Step]:
        logger.info("a step failed: planning the rest again")
        agents = self._scheduler.agents
        # The steps as planned, not their records, whose arguments may come from outputs.
        plan = self._plan.model_copy(update={"steps": self._journal.steps})
        try:
            faults = feedback(self._records.values())
            revised = self._spin.revise_plan(self._query, list(agents.values()), plan, faults)
            check_runnable(revised.steps, agents)
            return steps_to_add(revised.steps, self._records, agents)
        except SpinError as error:
            logger.warning("no other plan was found: %s", error)
            return []


def _stop_event(verdict: Verdict, outputs: list[StepRecord]) -> StopEvent:
    """A stop may also mean that no answer came, and that the later steps cannot bring one."""
    misses = [record.number for record in outputs if looks_like_a_miss(record)]
    if misses:
        return StopEvent(reason=f"it would not make up for step {misses[0]}, which gave no result")
    if verdict.by == "gate" and (verdict.probability or 0) < LIKELY:
        return StopEvent(reason=COVERED)
    reason = f"the outputs up to step {len(outputs)} answer the query"
    return StopEvent(reason=reason, answered=True)
