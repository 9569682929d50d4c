"""Writing a plan, and repairing one."""

import dspy

PLAN_FORMAT = (
    "Four lines for each step N, counting from 1: '#TaskN: what to do', '#AgentN: an agent's exact "
    "name', '#DependencyN: None, or earlier steps such as #S1 #S2', '#ExpectedOutputN: the result'"
)


class WritePlan(dspy.Signature):
    """Write the shortest plan that answers the query. Give each step to one of the agents."""

    agents: str = dspy.InputField(desc="One agent a line, with what it does")
    query: str = dspy.InputField()
    plan: str = dspy.OutputField(desc=PLAN_FORMAT)


class RepairPlan(dspy.Signature):
    """Rewrite the draft so that the problems are gone. Keep the tasks that the query needs."""

    agents: str = dspy.InputField(desc="One agent a line, with what it does")
    query: str = dspy.InputField()
    draft: str = dspy.InputField()
    problems: str = dspy.InputField()
    plan: str = dspy.OutputField(desc=PLAN_FORMAT + ". Keep any #Tool and #Args lines")
