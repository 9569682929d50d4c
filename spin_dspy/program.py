"""`Spin`: plan, validate and repair, then skip the steps that the query does not need."""

import asyncio
import copy
import json
import logging
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import dspy

from spin_dspy.data.shadow import log_shadow
from spin_dspy.errors import ModelError
from spin_dspy.execution.answering import Answer, answer_query
from spin_dspy.failing_open import or_else, or_the_draft
from spin_dspy.files import write_text
from spin_dspy.lm.capabilities import capabilities
from spin_dspy.lm.identity import ModelSource
from spin_dspy.lm.models import using
from spin_dspy.lm.waiting import in_background
from spin_dspy.memory.store import Memory
from spin_dspy.modules.critic import Critic
from spin_dspy.modules.plan_critic import PlanCritic
from spin_dspy.modules.planner import Planner, Repair
from spin_dspy.modules.repairs import Repairs
from spin_dspy.modules.settings import Settings
from spin_dspy.modules.simulator import Simulator
from spin_dspy.plan.agents import Agent, Agents, as_agents
from spin_dspy.plan.drafts import Draft, read_draft
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.program_inputs import OutputsLike, PlanLike, as_records, as_steps, check_call
from spin_dspy.result import Result
from spin_dspy.saving import Origin, parameters, parse_program, read_program, restore, snapshot
from spin_dspy.scorers.cascade import Cascade, Rule
from spin_dspy.scorers.critics import (
    OWN_WORD,
    PlanScorer,
    PrefixScorer,
    Simulation,
    judges_prefixes,
    prompt_digest,
)
from spin_dspy.scorers.general import GeneralGate
from spin_dspy.scorers.linear.band import BandScorer
from spin_dspy.scorers.linear.outputs import OutputGate, OutputScorer
from spin_dspy.scorers.outputs import CheckedOutputs
from spin_dspy.selection import Outputs, Scorer, Scores, Selection, Verdict, protected_steps, select

PROMPT_CHANGED = "the critic has changed since it was calibrated, so the risk may not hold"

logger = logging.getLogger(__name__)


class Spin(dspy.Module):
    """Uncompiled, it is the paper's loop. `spin_dspy.load` gives a compiled one.

    A call changes nothing in the program, so one program serves many threads.
    """

    def __init__(self, lm: dspy.BaseLM | None = None) -> None:
        super().__init__()
        self.planner = Planner()  # query -> plan
        self.repair = Repair()  # plan and its problems -> plan
        self.simulator = Simulator()  # steps -> what they would return, with no tool called
        self.critic: dspy.Module = Critic(paper=True)  # steps -> are they needed?
        # What compiling adds:
        self.memory: Memory | None = None  # logged steps, for the simulator
        self.gate: Scorer | None = None  # scores steps in milliseconds, with no language model
        self.output_gate: OutputGate | None = None
        self.rule = Rule()  # who decides, and at what threshold
        self.origin = Origin()
        self.report: dict[str, Any] | None = None  # the comparison; not saved
        self.agents = as_agents(None)
        self.settings = Settings()
        self.models = ModelSource(lm)

    @or_the_draft
    def forward(self, query: str, draft: Any = None, agents: Agents | None = None) -> Result:
        """Return the steps to execute. Raises `InvalidPlan` once the repairs are used up."""
        given = None if draft is None else self._read(draft, agents)
        team = given.agents if given else self._team(agents)
        check_call(query, given, team, self.settings.never_skip)
        repairs = Repairs(self.repair, query, team, self.settings.repairs)
        with self.model():
            # 1. Plan, unless the caller has brought a draft.
            source = given or Draft(self.planner(query, team).plan, team)
            # 2. Validate it as a DAG, and repair what rules cannot mend.
            plan = repairs.until_valid(source)
            # 3. Simulate and criticise, or ask the gate, and skip what is not needed.
            selection = self.cut(query, plan.steps)
            # 4. If the critic accepts not even the whole plan, it goes back to repair.
            if len(selection.needed) == len(plan.steps) and self._replans(own_plan=draft is None):
                plan, selection = self._replan(query, plan, selection, repairs)
        return Result.of(plan, selection, self._shadowed(query, plan, selection), source)

    def cut(self, query: str, steps: Sequence[Step], outputs: Outputs | None = None) -> Selection:
        """Score each step of a valid plan, and keep those that reach the threshold."""
        rule = self.rule_in_force()
        if (rule.decider == "gate" and self.settings.criticise) or self.asks_critic():
            scores = self._scorer(rule, on_outputs=bool(outputs))(query, steps, outputs)
        else:
            scores = Scores([1.0] * len(steps), "gate", "nothing is cut", verdicts=[])
        return select(steps, scores, rule.threshold, self.settings.never_skip)

    def rule_in_force(self) -> Rule:
        """The rule as compiled, unless a setting or the lack of a capable model overrides it."""
        wish = self.settings.ask_critic
        if self.gate is None:
            return self.rule
        if not self.settings.use_gate:
            return Rule()  # a threshold that was set behind a gate says nothing of the critic alone
        if wish == "never" or not self._critic_can_judge():
            return self.rule.gate_alone()
        return Rule() if wish == "always" and self.rule.decider != "critic" else self.rule

    def _scorer(self, rule: Rule, on_outputs: bool) -> Scorer:
        """The gate, the critic, or the gate first and the critic where the gate is unsure."""
        gate = None if rule.decider == "critic" else self.gate
        if gate and self.output_gate and on_outputs:
            return OutputScorer(gate, self.output_gate)
        if gate and rule.decider == "gate":
            return CheckedOutputs(gate, rule.threshold)
        if rule.version1:
            band = BandScorer(rule.version1, gate, self._prefix_critic())
            return CheckedOutputs(band, rule.threshold)
        critic: Scorer = PlanScorer(self.critic, self._simulation())
        if judges_prefixes(self.critic) or not self._critic_can_judge():
            critic = self._prefix_critic(OWN_WORD if gate else rule.threshold)
        scorer = Cascade(gate, critic, rule.low, rule.high) if gate else critic
        return CheckedOutputs(scorer, rule.threshold)

    def _prefix_critic(self, threshold: float = OWN_WORD) -> PrefixScorer:
        critic = self.critic if judges_prefixes(self.critic) else Critic(paper=True)
        return PrefixScorer(critic, self._simulation(), threshold)

    def _simulation(self) -> Simulation:
        settings = self.settings
        if self.gate and not settings.use_gate and not self.memory:
            settings = settings.changed(stand_in=False)  # there is nothing to stand in from
        return Simulation(self.simulator, self.memory, settings)

    def _critic_can_judge(self) -> bool:
        """Our plan critic needs a capable model, unless a compile has measured it on another."""
        if self.origin.variant or not isinstance(self.critic, PlanCritic):
            return True
        lm = self.critic.predictor.lm or self.models.resolve(self.origin.model)
        return capabilities(lm).reliable

    def _replans(self, own_plan: bool) -> bool:
        if self.settings.replan is not None:
            may_ask = self.settings.criticise and self.settings.ask_critic != "never"
            return self.settings.replan and may_ask
        # It costs model calls, which a gate and the plan critic are there to save.
        wanted = own_plan or self.rule_in_force().decider == "critic"
        by_prefix = judges_prefixes(self.critic) and capabilities().reliable
        return wanted and by_prefix and self.asks_critic()

    def _replan(
        self, query: str, first: Plan, first_cut: Selection, repairs: Repairs
    ) -> tuple[Plan, Selection]:
        """Rewrite the plan until the critic accepts it. If it never does, the first plan stands."""
        critic = self._prefix_critic()
        plan, selection = first, first_cut
        while selection.scores.by != "failure":
            if len(selection.needed) < len(plan.steps):
                return plan, selection
            verdict, _ = critic.judge(query, plan.steps, len(plan.steps))
            selection = selection.with_verdict(verdict)
            first_cut = selection if plan is first else first_cut
            if verdict.can_answer_now:
                return plan, selection
            if verdict.by == "failure" or not repairs.left:
                break
            feedback = f"Even the whole plan would not answer the query. {verdict.rationale}"
            try:
                plan = repairs.revise(plan, feedback)
            except (InvalidPlan, ModelError) as error:
                logger.warning("Replanning failed, so the first plan stands: %s", error)
                break
            selection = self.cut(query, plan.steps)
        return first, first_cut

    def _shadowed(self, query: str, plan: Plan, selection: Selection) -> bool:
        # Not the global generator, which optimizers and users seed.
        if shadowed := random.SystemRandom().random() < self.settings.shadow:
            log_shadow(Path(self.settings.shadow_log), query, plan.steps, selection.kept)
        return shadowed

    async def aforward(self, query: str, draft: Any = None, agents: Agents | None = None) -> Result:
        call = partial(type(self).forward, self, query, draft, agents)
        if self.settings.time_limit:  # which must not be spent in the queue of asyncio's pool
            return await asyncio.wrap_future(in_background(call))
        return await asyncio.to_thread(call)

    # Deciding on real outputs

    def run(self, query: str, agents: Agents, **options: Any) -> Answer:
        """Plan and execute, stopping on real outputs. docs/execution.md lists the options."""
        return answer_query(self, query, agents, **options)

    @or_else(False)
    def should_stop(self, query: str, plan: PlanLike, outputs: OutputsLike) -> bool:
        """For your own executor: given the outputs so far, can the rest of the plan be dropped?"""
        steps = as_steps(plan)
        records = as_records(steps, outputs)
        owed = protected_steps(steps, self.settings.never_skip) - {r.number for r in records}
        # A plain Plan has no shadow flag, so it counts as shadowed only if shadow is 1.
        shadowed = plan.shadowed if isinstance(plan, Result) else self.settings.shadow == 1
        return not owed and not shadowed and self.review(query, steps, records).stop

    def review(self, query: str, plan: PlanLike, outputs: OutputsLike) -> Verdict:
        """The verdict on real outputs that `should_stop` acts on, with its reason."""
        steps = as_steps(plan)
        if not (records := as_records(steps, outputs)) or not self.settings.criticise:
            return Verdict(len(records), False, "gate", "nothing to judge yet")
        with self.model():
            return self.cut(query, steps, records).verdict_after({r.number for r in records})

    @or_else(True)
    def should_go_on(self, query: str, plan: PlanLike, outputs: OutputsLike) -> bool:
        """Once the kept steps are done: could the skipped ones still help?"""
        steps = as_steps(plan)
        records = as_records(steps, outputs)
        with self.model():
            return not self.cut(query, steps, records).needed <= {r.number for r in records}

    def write_plan(self, query: str, agents: Agents | None = None) -> Plan:
        """A valid plan, uncut."""
        return self.with_settings(criticise=False, shadow=0)(query=query, agents=agents).plan

    def revise_plan(self, query: str, agents: Agents | None, plan: Plan, feedback: str) -> Plan:
        """A valid plan that repair wrote from `plan` and the feedback."""
        repairs = Repairs(self.repair, query, self._team(agents), max(self.settings.repairs, 1))
        with self.model():
            return repairs.revise(plan, feedback)

    # Settings, the model and the file

    def with_settings(self, **changes: Any) -> Self:
        """A program with other settings, which shares everything learned with this one."""
        program = copy.copy(self)
        program.settings = self.settings.changed(**changes)
        return program

    def asks_critic(self) -> bool:
        rule, settings = self.rule_in_force(), self.settings
        wanted = settings.criticise and settings.ask_critic != "never"
        # At a threshold of 0 no answer could change a cut.
        return wanted and rule.decider != "gate" and bool(rule.threshold or rule.version1)

    @contextmanager
    def model(self) -> Iterator[None]:
        """Run DSPy modules on this program's model."""
        lm = self.models.resolve(self.origin.model)
        if self.rule.risk and self.asks_critic():
            self.models.warn_if_other(lm, self.origin.model)
            if self.rule.prompt not in (None, prompt_digest(self.critic)):
                warnings.warn(PROMPT_CHANGED, stacklevel=3)
        with using(lm):
            yield

    def save(self, path: str | Path, save_program: bool = False, **options: Any) -> None:
        """Write one JSON file; or, with `save_program`, DSPy's pickle for `dspy.load`."""
        if save_program:
            super().save(path, save_program=True, **options)
            return
        write_text(Path(path), json.dumps(self.dump_state(), separators=(",", ":")) + "\n")

    def load(self, path: str | Path, memory: str | None = None) -> None:
        restore(self, read_program(Path(path)), memory)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return snapshot(self).model_dump(mode="json")

    def load_state(self, state: dict[str, Any], **_: Any) -> None:
        restore(self, parse_program(state, "the program's state"))

    def named_parameters(self) -> list[tuple[str, Any]]:
        """A module that holds this one saves only parameters, so the whole program is one."""
        return parameters(self, super().named_parameters())

    # DSPy leaves a module that an optimizer has marked as compiled out of its parent's file.
    _compiled = property(lambda self: False, lambda self, value: None)

    def _read(self, draft: Any, agents: Agents | None) -> Draft:
        # The paper's loop and version 1 programs hold a plan's text to their own agents.
        held = isinstance(draft, str) and not isinstance(self.gate, GeneralGate)
        return read_draft(draft, self._team(agents), named=agents is not None or held)

    def _team(self, agents: Agents | None) -> list[Agent]:
        return self.agents if agents is None else as_agents(agents)
