"""Mending a plan without a model."""

import json

from spin_dspy.plan.agents import Agents
from spin_dspy.plan.problems import InvalidPlan
from spin_dspy.plan.steps import Plan, Step
from spin_dspy.plan.text import read_steps, render
from spin_dspy.plan.validate import validate


def mend(text: str, agents: Agents | None = None) -> Plan:
    if text.lstrip().startswith(("{", "[")):
        value = json.loads(text)
        rows = value["steps"] if isinstance(value, dict) else value
        steps = [Step(**{**row, "number": n}) for n, row in enumerate(rows, 1)]
        plan = Plan(steps=steps, dialect="json")
    else:
        plan = Plan(steps=read_steps(text))
    report = validate(render(Plan(steps=plan.steps)), agents)
    if not report.ok:
        raise InvalidPlan(report.problems)
    return plan
