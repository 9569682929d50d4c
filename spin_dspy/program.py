"""`Spin`: plan, mend, repair, simulate and stop."""

import asyncio
import copy
import json
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import dspy
from pydantic import ValidationError

from spin_dspy.data.shadow import log_shadow
from spin_dspy.errors import InputError, ModelError
from spin_dspy.files import write_text
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.identity import ModelSource
from spin_dspy.lm.models import using
from spin_dspy.modules.drafter import Drafter
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.stop_rule import Verdict
from spin_dspy.modules.stopper import Stopper
from spin_dspy.plan.agents import Agent, Agents, as_agents
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Plan
from spin_dspy.program_file import Origin, parse_program, read_program
from spin_dspy.program_inputs import Outputs, PlanLike, as_records, as_steps
from spin_dspy.program_state import restore, snapshot
from spin_dspy.result import Result, steps_to_keep, warn_of_unknown

if TYPE_CHECKING:
    from spin_dspy.execution.answering import Answer

logger = logging.getLogger(__name__)


class Spin(dspy.Module):
    """Uncompiled, it is the paper's loop. `spin_dspy.load` gives a compiled one.

    A call changes nothing in the program, so one program serves many threads.
    """

    def __init__(self, lm: dspy.BaseLM | None = None) -> None:
        super().__init__()
        self.drafter = Drafter()
        self.stopper = Stopper()
        self.settings = Settings()
        self.agents = as_agents(None)
        self.origin = Origin()
        self.models = ModelSource(lm)

    def forward(self, query: str, draft: str | None = None, agents: Agents | None = None) -> Result:
        """Return the steps to execute. Raises `InvalidPlan` once the repairs are used up."""
        if not isinstance(query, str) or not query.strip():
            raise InputError("the query must be text, and not empty")
        team = self._team(agents)
        warn_of_unknown(self.settings.never_skip, team)
        with self.model():
            plan, repairs = self.drafter(query, team, draft, self.settings.repairs)
            cut = self.stopper(query, plan.steps, self.settings)
            if cut.kept == len(plan.steps) and self._replans(own_plan=draft is None):
                plan, cut = self._replanned(query, team, plan, cut, repairs)
        keep = steps_to_keep(plan.steps, cut.kept, self.settings.never_skip)
        # Not the global generator, which optimizers and users seed.
        shadowed = random.SystemRandom().random() < self.settings.shadow
        if shadowed:
            log_shadow(Path(self.settings.shadow_log), query, plan.steps, cut.kept)
            keep = {step.number for step in plan.steps}
        return Result.of(plan, keep, cut.verdicts, shadowed)

    async def aforward(
        self, query: str, draft: str | None = None, agents: Agents | None = None
    ) -> Result:
        return await asyncio.to_thread(self.forward, query, draft, agents)

    def run(self, query: str, agents: Agents, **options: Any) -> "Answer":
        """Plan and execute, stopping on real outputs. docs/execution.md lists the options."""
        from spin_dspy.execution.answering import answer_query

        return answer_query(self, query, agents, **options)

    def should_stop(self, query: str, plan: PlanLike, outputs: Outputs) -> bool:
        """For your own executor: given the outputs so far, can the rest of the plan be dropped?"""
        steps = as_steps(plan)
        records = as_records(steps, outputs)
        owed = steps_to_keep(steps, 0, self.settings.never_skip) - {r.number for r in records}
        # A result was drawn for shadow mode once; a bare plan can only follow an all-in setting.
        shadowed = plan.shadowed if isinstance(plan, Result) else self.settings.shadow == 1
        return not owed and not shadowed and self.review(query, steps, records).stop

    def review(self, query: str, plan: PlanLike, outputs: Outputs) -> Verdict:
        """The verdict on real outputs that `should_stop` acts on, with its reason."""
        steps = as_steps(plan)
        with self.model():
            return self.stopper.review(query, steps, as_records(steps, outputs), self.settings)

    def should_go_on(self, query: str, plan: PlanLike, outputs: Outputs) -> bool:
        """Once the kept steps are done: could the skipped ones still help?"""
        steps = as_steps(plan)
        records = as_records(steps, outputs)
        with self.model():
            return self.stopper.worth_continuing(query, steps, records, self.settings)

    def write_plan(self, query: str, agents: Agents | None = None) -> Plan:
        """A valid plan, uncut."""
        with self.model():
            return self.drafter(query, self._team(agents), None, self.settings.repairs)[0]

    def revise_plan(self, query: str, agents: Agents | None, plan: Plan, feedback: str) -> Plan:
        """A valid plan that repair wrote from `plan` and the feedback."""
        with self.model():
            repairs = max(self.settings.repairs, 1)
            return self.drafter.revise(query, self._team(agents), plan, feedback, repairs)[0]

    def with_settings(self, **changes: Any) -> Self:
        """A program with other settings, which shares everything learned with this one."""
        if isinstance(changes.get("shadow_log"), Path):
            changes["shadow_log"] = str(changes["shadow_log"])
        program = copy.copy(self)
        try:
            program.settings = Settings(**{**self.settings.model_dump(), **changes})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"setting {first['loc'][0]}: {first['msg']}") from error
        return program

    @contextmanager
    def model(self) -> Iterator[None]:
        """Run DSPy modules on this program's model."""
        lm = self.models.resolve(self.origin.model)
        if self.stopper.rule and self.stopper.asks_critic(self.settings):
            self.models.warn_if_other(lm, self.origin.model)
        with using(lm):
            yield

    def save(self, path: str | Path) -> None:
        write_text(Path(path), json.dumps(self.dump_state(), separators=(",", ":")) + "\n")

    def load(self, path: str | Path, memory: str | None = None) -> None:
        restore(self, read_program(Path(path)), memory)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return snapshot(self).model_dump(mode="json")

    def load_state(self, state: dict[str, Any], **_: Any) -> None:
        restore(self, parse_program(state, "the program's state"))

    def _team(self, agents: Agents | None) -> list[Agent]:
        return self.agents if agents is None else as_agents(agents)

    def _replans(self, own_plan: bool) -> bool:
        if self.settings.replan is not None:
            return self.settings.replan and self.settings.criticise
        # The embedded model's yes and no mean nothing, and a gate is there to spare a draft calls.
        return (
            self.stopper.asks_critic(self.settings)
            and capabilities().reliable
            and (own_plan or not self.stopper.gated(self.settings))
        )

    def _replanned(
        self, query: str, team: list[Agent], plan: Plan, cut: dspy.Prediction, repairs: int
    ) -> tuple[Plan, dspy.Prediction]:
        """Have repair rewrite a plan that the critic finds insufficient even when whole.

        If no rewrite is accepted either, the first plan stands.
        """
        candidate, judged = plan, cut
        while not any(verdict.by == "failure" for verdict in judged.verdicts):
            whole = len(candidate.steps)
            if judged.kept < whole:
                return candidate, judged
            verdict = self.stopper.consult(query, candidate.steps, whole, self.settings)
            judged.verdicts.append(verdict)
            if verdict.can_answer_now:
                return candidate, judged
            if verdict.by == "failure" or not repairs:
                break
            feedback = f"Even the whole plan would not answer the query. {verdict.rationale}"
            try:
                candidate, repairs = self.drafter.revise(query, team, candidate, feedback, repairs)
            except (InvalidPlan, ModelError) as error:
                logger.warning("Replanning failed, so the first plan stands: %s", error)
                break
            judged = self.stopper(query, candidate.steps, self.settings)
        return plan, cut
