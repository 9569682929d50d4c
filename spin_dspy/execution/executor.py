"""Execute a plan with the caller's agents. No model is involved."""

from collections.abc import Iterable, Mapping, Sequence

from spin_dspy.data.runs import Run
from spin_dspy.errors import InputError
from spin_dspy.execution.records import LiveRecord
from spin_dspy.execution.scheduler import Limits, OnStep, Scheduler
from spin_dspy.plan.agents import Agent, Agents, as_agents
from spin_dspy.plan.steps import Plan, Step


def execute(
    plan: Plan | Iterable[Step] | str,
    agents: Agents,
    *,
    query: str = "",
    concurrency: int = Limits.concurrency,
    timeout: float | None = Limits.timeout,
    retries: int = Limits.retries,
    on_step: OnStep | None = None,
) -> Run:
    """Run independent steps side by side. A step that fails is recorded, and does not raise."""
    limits = Limits(concurrency, timeout, retries)
    by_name = {agent.name: agent for agent in as_agents(agents)}
    if isinstance(plan, str):
        from spin_dspy.plan.mend import mend

        plan = mend(plan, by_name.values())
    steps = plan.steps if isinstance(plan, Plan) else list(plan)
    check_runnable(steps, by_name)
    with Scheduler(query, map(LiveRecord.of, steps), by_name, limits, [on_step]) as scheduler:
        scheduler.run(scheduler.records)
    return Run(query, list(scheduler.records.values()))


def check_runnable(steps: Sequence[Step], agents: Mapping[str, Agent]) -> None:
    """Refuse a faulty plan before any of it has had an effect."""
    earlier: set[int] = set()
    last = 0
    for step in steps:
        if not isinstance(step, Step):
            raise InputError(f"a plan is text, a Plan or a list of Step; it held {step!r:.60}")
        if step.number <= last:
            raise InputError(f"step {step.number} is out of order: numbers must rise from 1")
        if missing := set(step.depends_on) - earlier:
            raise InputError(
                f"step {step.number} needs step {min(missing)}, which is not before it"
            )
        if step.agent not in agents:
            raise InputError(
                f"step {step.number} names the agent {step.agent!r}; there are: {', '.join(agents)}"
            )
        if not callable(agents[step.agent].call):
            raise InputError(
                f"agent {step.agent!r} cannot be called: pass Agent(name, description, call)"
            )
        earlier.add(last := step.number)
