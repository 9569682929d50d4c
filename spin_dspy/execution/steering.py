"""Steering a run by its real outputs: stop sooner, fall back, or go on past the cut."""

import logging

from spin_dspy.data.readers.journal import FallbackEvent, StopEvent
from spin_dspy.data.runs import StepRecord
from spin_dspy.errors import ModelError, SpinError
from spin_dspy.execution.executor import check_runnable
from spin_dspy.execution.fallback import feedback, steps_to_add, unmet_failures
from spin_dspy.execution.journal import Journal
from spin_dspy.execution.program import Program
from spin_dspy.execution.records import ENDED, LiveRecord
from spin_dspy.execution.scheduler import Scheduler
from spin_dspy.modules.gate.evidence import looks_like_a_miss
from spin_dspy.modules.stop_rule import Verdict
from spin_dspy.plan.graph import ancestors

COVERED = "the earlier steps cover the query"
LIKELY = 0.5  # no threshold for "the answer has arrived" is set below this

logger = logging.getLogger(__name__)


class Steering:
    """Every decision goes into the journal, so a resumed run takes up where it was."""

    def __init__(self, spin: Program, scheduler: Scheduler, journal: Journal) -> None:
        self._spin = spin
        self._scheduler = scheduler
        self._journal = journal
        self._records = scheduler.records
        self._history = journal.history
        self._header = journal.history.header
        steps = self._header.plan.steps
        names = {name.strip().casefold() for name in spin.settings.never_skip}
        owed = {step.number for step in steps if step.agent.casefold() in names}
        self._protected = {*owed, *ancestors(steps, owed)}
        self._judged = 0  # the longest prefix after which the run chose to go on

    def run(self, fallbacks: int) -> None:
        """Bring every step to an end: done, failed, or skipped with the reason."""
        planned = [step.number for step in self._header.plan.steps]
        self._execute(self._header.kept)
        if self._goes_on():
            self._execute(planned)
        self._run_fallback_steps()
        while len(self._history.fallbacks) < fallbacks and self._needs_fallback():
            self._fall_back()
            self._run_fallback_steps()
        if self._history.stop:
            self._scheduler.skip(planned, self._history.stop.reason)
        elif any(self._records[number].state == "planned" for number in planned):
            self._journal.add(StopEvent(reason=self._cut_reason()))
            self._scheduler.skip(planned, self._cut_reason())

    def _execute(self, numbers: list[int]) -> None:
        if self._history.stop:
            self._scheduler.run(self._protected)
        else:
            stop_after = self._stop_after if self._header.stop_early else None
            self._scheduler.run(numbers, stop_after, self._protected)

    def _outputs(self) -> list[StepRecord]:
        """The plan's first steps, as far as they have all ended."""
        outputs = []
        for step in self._header.plan.steps:
            if self._records[step.number].state not in ENDED:
                break
            outputs.append(self._records[step.number].as_logged())
        return outputs

    def _stop_after(self, number: int) -> str | None:
        outputs = self._outputs()
        if len(outputs) < number:
            return None  # a step that is never skipped, from beyond the cut
        if len(outputs) <= self._judged:
            return None
        try:
            verdict = self._spin.review(self._header.query, self._header.plan, outputs)
        except ModelError as error:
            logger.warning("no verdict after step %d, so the run goes on: %s", number, error)
            return None
        if not verdict.stop:
            return None
        self._journal.add(stop := _stop_event(verdict, outputs))
        return stop.reason

    def _goes_on(self) -> bool:
        kept = set(self._header.kept)
        cut = [step.number for step in self._header.plan.steps if step.number not in kept]
        if not cut or self._history.stop or self._history.fallbacks:
            return False
        if any(number in self._history.latest for number in cut):
            return True  # it had gone on before it was interrupted
        outputs = self._outputs()
        self._judged = len(outputs)
        try:
            go_on = self._spin.should_go_on(self._header.query, self._header.plan, outputs)
        except ModelError as error:
            logger.warning("no verdict on the outputs, so the run goes on: %s", error)
            return True
        if go_on:
            logger.info("the predicted answer did not arrive: going on into the skipped steps")
        return go_on

    def _cut_reason(self) -> str:
        if any(record.state == "failed" for record in self._records.values()):
            return "it was cut from the plan, and would not make up for the failure"
        return COVERED

    def _needs_fallback(self) -> bool:
        """Whether a step of the latest round failed, and the answer may depend on it."""
        history = self._history
        latest = history.fallbacks[-1].steps if history.fallbacks else self._header.plan.steps
        failed = {record.number for record in unmet_failures(list(self._records.values()))}
        answered = history.stop and history.stop.answered
        return not answered and any(step.number in failed for step in latest)

    def _fall_back(self) -> None:
        logger.info("a step failed: planning the rest again")
        agents, planned = self._scheduler.agents, self._history.steps
        try:
            # The steps as planned, not their records, whose arguments may come from outputs.
            revised = self._spin.revise_plan(
                self._header.query,
                list(agents.values()),
                self._header.plan.model_copy(update={"steps": planned}),
                feedback(list(self._records.values())),
            )
            check_runnable(revised.steps, agents)
        except SpinError as error:
            logger.warning("no other plan was found: %s", error)
            added = []
        else:
            found = steps_to_add(revised.steps, planned, self._records, agents)
            if found is None:
                logger.warning("the other plan is not used: it could repeat a side effect")
            added = found or []
        self._journal.add(FallbackEvent(steps=added))
        self._records.update({step.number: LiveRecord.of(step) for step in added})

    def _run_fallback_steps(self) -> None:
        # With no stopping: the critic's threshold was not set on plans patched in mid-run.
        self._scheduler.run(s.number for each in self._history.fallbacks for s in each.steps)


def _stop_event(verdict: Verdict, outputs: list[StepRecord]) -> StopEvent:
    """A stop may also mean that no answer came, and that the later steps cannot bring one."""
    misses = [record.number for record in outputs if looks_like_a_miss(record)]
    if misses:
        return StopEvent(reason=f"it would not make up for step {misses[0]}, which gave no result")
    if verdict.by == "gate" and (verdict.probability or 0) < LIKELY:
        return StopEvent(reason=COVERED)
    reason = f"the outputs up to step {len(outputs)} answer the query"
    return StopEvent(reason=reason, answered=True)
