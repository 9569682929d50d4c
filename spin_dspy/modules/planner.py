"""The planner, and the repair module that rewrites its faulty plans."""

import re

import dspy

from spin_dspy.clipping import clip
from spin_dspy.data.prefixes import QUERY_CHARACTERS
from spin_dspy.lm.small import is_small, plan_pattern
from spin_dspy.modules.catalogue import describe
from spin_dspy.modules.prompted import Demo, Prompted
from spin_dspy.plan.agents import Agents, as_agents
from spin_dspy.signatures.planning import PLAN_FORMAT, RepairPlan, WritePlan

_DEMO_AGENT = re.compile(r"^#Agent\d+: (.+)$", re.MULTILINE)


class PlanWriter(Prompted):
    """The small model is held to a pattern of valid plans. Others write freely."""

    def write(self, inputs: Demo, team: Agents | None, scenario: str | None) -> dspy.Prediction:
        agents = as_agents(team)
        names = {agent.name for agent in agents}
        inputs = {**inputs, "query": clip(inputs["query"], QUERY_CHARACTERS)}
        demos = self.demos_for(
            inputs,
            scenario,
            lambda demo: "plan" in demo and set(_DEMO_AGENT.findall(demo["plan"])) <= names,
        )
        signature, listed = self.predictor.signature, describe(agents, inputs["query"])
        if is_small():
            # The agents go in once, ahead of the demos, where the prompt's prefix is reused.
            signature = signature.with_instructions(
                f"{signature.instructions}\n{listed}\n{PLAN_FORMAT}"
            ).with_updated_fields("plan", text_pattern=plan_pattern(agent.name for agent in agents))
            listed = ""
        demos = [{**demo, "agents": listed} for demo in demos]
        reply = self.predict(signature=signature, demos=demos, agents=listed, **inputs)
        # The adapter lets no cut-off reply through, and a closing line break tells `mend` so.
        return dspy.Prediction(plan=reply.plan + "\n")


class Planner(PlanWriter):
    """Turns a query into plan text."""

    def __init__(self) -> None:
        super().__init__(WritePlan)

    def forward(
        self, query: str, agents: Agents | None = None, scenario: str | None = None
    ) -> dspy.Prediction:
        return self.write({"query": query}, agents, scenario)


class Repair(PlanWriter):
    """Rewrites a draft, given the validator's problems or the critic's rationale."""

    NEIGHBOURS = 2
    SHOWN = frozenset({"draft"})

    def __init__(self) -> None:
        super().__init__(RepairPlan)

    def forward(
        self,
        query: str,
        agents: Agents | None,
        draft: str,
        problems: str,
        scenario: str | None = None,
    ) -> dspy.Prediction:
        inputs = {"query": query, "draft": draft, "problems": problems}
        return self.write(inputs, agents, scenario)
