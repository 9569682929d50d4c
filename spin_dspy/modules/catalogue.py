"""The agents and their tools as a model reads them. The tools get a fixed share of the prompt."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from spin_dspy.clipping import clip
from spin_dspy.errors import ModelError
from spin_dspy.lm.embeddings import embed
from spin_dspy.lm.small import prompt_characters
from spin_dspy.plan.agents import Agent

logger = logging.getLogger(__name__)

TOOL_CHARACTERS = 12_000
NAMES_SHARE = 0.6  # of the budget, at most, so that the best fits are always explained
AGENT_CHARACTERS = 400
SUMMARY_CHARACTERS = 200
MAX_SENTENCES = 40


@dataclass(frozen=True)
class _Listing:
    agent: str
    name: str
    required: str
    summary: str

    @property
    def line(self) -> str:
        return f"\n  {self.name}({self.required}): {self.summary}".removesuffix(": ")


def describe(agents: Sequence[Agent], query: str = "", budget: int | None = None) -> str:
    """Each agent on a line, with its tools below it in at most `budget` characters in all.

    Where that is too few to explain every tool, those that fit the query best are explained, and
    the next best are only named.
    """
    if budget is None:
        budget = min(TOOL_CHARACTERS, prompt_characters() // 4)
    tools = [tool for agent in agents for tool in _listings(agent)]
    explained, named = _choose(tools, query, budget)
    lines = []
    for agent in agents:
        own = [tool for tool in tools if tool.agent == agent.name]
        text = f"- {agent.name}: {clip(agent.description, AGENT_CHARACTERS)}".rstrip(": ")
        text += "".join(tool.line for tool in own if tool in explained)
        rest = [tool.name for tool in own if tool in named]
        if unseen := sum(tool not in explained and tool not in named for tool in own):
            rest.append(f"{unseen} not shown")
        lines.append(text + (f"\n  Other tools: {', '.join(rest)}" if rest else ""))
    return "\n".join(lines)


def _listings(agent: Agent) -> list[_Listing]:
    return [
        _Listing(
            agent.name,
            clip(name, SUMMARY_CHARACTERS),
            clip(", ".join(map(str, schema.get("required") or ())), SUMMARY_CHARACTERS),
            clip(str(schema.get("description", "")).strip().split("\n\n")[0], SUMMARY_CHARACTERS),
        )
        for name, schema in agent.tools.items()
    ]


def _choose(tools: list[_Listing], query: str, budget: int) -> tuple[set[_Listing], set[_Listing]]:
    """The tools to explain, and those to name only."""
    if sum(len(tool.line) for tool in tools) <= budget:
        return set(tools), set()
    named, spent = [], 0
    for tool in _by_fit(tools, query):
        if spent + len(tool.name) + 2 > NAMES_SHARE * budget:
            break
        named.append(tool)
        spent += len(tool.name) + 2
    explained = set()
    for tool in named:
        spent += len(tool.line) - len(tool.name) - 2
        if spent > budget:
            break
        explained.add(tool)
    return explained, set(named) - explained


def _by_fit(tools: list[_Listing], query: str) -> list[_Listing]:
    """A tool's place is its best for the whole query or any sentence, so each request gets some."""
    if not query.strip():
        return tools
    parts = [query, *re.split(r"(?<=[.?!;])\s+", query.strip())[:MAX_SENTENCES]]
    texts = [f"{t.agent}: {re.sub(r'[_-]', ' ', t.name)}. {t.summary}" for t in tools]
    try:
        similarity = embed(parts) @ embed(texts).T
    except ModelError as error:
        logger.warning("the planner gets the first tools, not those that fit best: %s", error)
        return tools
    places = (-similarity).argsort(axis=1).argsort(axis=1).min(axis=0)
    return [
        tools[n] for n in sorted(range(len(tools)), key=lambda n: (places[n], -similarity[0, n]))
    ]
