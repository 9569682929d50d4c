"""Answer the example plant's 30 questions over MCP, with and without stopping.

python benchmarks/plant_questions.py [--program FILE] [--lm MODEL] [--start N] [--count N]

The plant and the questions are synthetic. Each query is planned once, for both arms.
"""

import argparse
from collections import Counter
from pathlib import Path

from spin_dspy import InvalidPlan, ModelError, Spin, load
from spin_dspy.cli.options import add_model_arguments, model_from
from spin_dspy.cli.output import note, print_table
from spin_dspy.data.plant.config import mcp_config
from spin_dspy.data.plant.questions import QUESTIONS, Question
from spin_dspy.execution.answering import draft_from_tools, question_about
from spin_dspy.execution.mcp import mcp_agents
from spin_dspy.plan.agents import Agent
from spin_dspy.plan.text import render

ARMS = {"with stopping": True, "without stopping": False}
COUNTS = (
    "right",
    "wrong",
    "no answer",
    "asked back",
    "steps run",
    "planned by rule",
    "of those right",
)


def attempt(
    spin: Spin, question: Question, agents: dict[str, list[Agent]]
) -> dict[str, Counter[str]]:
    """No one is there to reply, so a question asked back is not a right answer."""
    team = next(iter(agents.values()))
    by_name = {agent.name: agent for agent in team}
    try:
        with spin.model():
            if question_about(question.query, by_name):
                return {arm: Counter(["asked back"]) for arm in ARMS}
        draft = draft_from_tools(spin, question.query, by_name)
        draft = draft or render(spin.write_plan(question.query, team))
    except (InvalidPlan, ModelError) as error:
        note(f"  no plan: {error}")
        return {arm: Counter(["no answer"]) for arm in ARMS}
    counts = {}
    for arm, stop in ARMS.items():
        run = spin.run(question.query, agents[arm], draft=draft, stop=stop, journals=None)
        right = run.found and question.is_right(run.answer or "")
        verdict = "right" if right else "wrong" if run.found else "no answer"
        steps = sum(step.state in ("done", "failed") for step in run.steps)
        counts[arm] = Counter({verdict: 1, "steps run": steps})
        if "#Tool1" in draft:  # the model's own plans name no tools
            counts[arm].update({"planned by rule": 1, "of those right": int(right)})
        note(f"  {arm}: {verdict} after {steps} of {len(run.steps)} steps")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, help="default: the shipped program")
    parser.add_argument("--start", type=int, default=1, help="the first question, from 1")
    parser.add_argument("--count", type=int, default=len(QUESTIONS))
    add_model_arguments(parser)
    arguments = parser.parse_args()
    spin = load(arguments.program, lm=model_from(arguments))
    chosen = list(enumerate(QUESTIONS, 1))[arguments.start - 1 :][: arguments.count]
    totals: dict[str, Counter[str]] = {arm: Counter() for arm in ARMS}
    # Each arm has its own plant, so that it does not see the other's work orders.
    with mcp_agents(mcp_config()) as first, mcp_agents(mcp_config()) as second:
        agents = dict(zip(ARMS, (first, second), strict=True))
        for number, question in chosen:
            note(f"{number}. {question.query}")
            for arm, counts in attempt(spin, question, agents).items():
                totals[arm] += counts
    rows = [[arm, *(totals[arm][name] for name in COUNTS)] for arm in ARMS]
    print_table(f"{len(chosen)} synthetic questions", ["arm", *COUNTS], rows)


if __name__ == "__main__":
    main()
